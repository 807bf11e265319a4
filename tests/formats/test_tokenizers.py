import struct

import pytest

import bertjax
from bertjax import BertjaxError
from bertjax.base.notices import one_call
from bertjax.core.run_config import TokenizerConfig
from bertjax.formats import native
from bertjax.formats.containers import wire
from bertjax.formats.detect import read_checkpoint
from bertjax.formats.tokenizer_files import read_tokenizer
from tests.formats.samples import roberta_tokenizer, sample

SPECIALS = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n"


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_token_id_is_its_physical_line(tmp_path, ending):
    (tmp_path / "vocab.txt").write_bytes((SPECIALS + "\u2028\n##\u2028\n\nx\nx\ncat\n").replace("\n", ending).encode())
    assert read_tokenizer(tmp_path / "vocab.txt").encode("Cat").ids == [2, 10, 3]


def test_casing_is_inferred_announced_and_can_be_overridden(tmp_path, capsys):
    path = tmp_path / "vocab.txt"
    path.write_text(SPECIALS + "Cat\ncat\n")
    assert read_tokenizer(path).encode("Cat").ids[1] == 5
    assert "keeps its case" in capsys.readouterr().err
    assert read_tokenizer(path, lowercase=True).encode("Cat").ids[1] == 6
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    assert read_tokenizer(path).encode("Cat").ids[1] == 6


def test_limits_stored_in_a_tokenizer_are_ignored(hf_folder):
    backend = read_tokenizer(hf_folder / "vocab.txt").backend
    backend.enable_truncation(4)
    backend.enable_padding(length=9)
    backend.save(str(hf_folder / "tokenizer.json"))
    assert len(read_checkpoint(str(hf_folder)).tokenizer.encode("where is my card")) == 6


def test_a_vocabulary_longer_than_the_table_is_refused(hf_folder):
    with (hf_folder / "vocab.txt").open("a") as file:
        file.write("extra\n")
    with pytest.raises(BertjaxError, match="38 tokens, but the model embeds only 37"):
        read_checkpoint(str(hf_folder))


def test_a_preset_takes_its_vocabulary_size_from_the_tokenizer(hf_folder):
    assert read_checkpoint("tiny", tokenizer=TokenizerConfig(str(hf_folder))).config.vocab_size == 37


def test_an_editors_spaces_change_no_id(tmp_path):
    (tmp_path / "vocab.txt").write_text((SPECIALS + "cat\n\n").replace("\n", " \t\n"))
    tokenizer = read_tokenizer(tmp_path / "vocab.txt")
    assert (tokenizer.encode("cat").ids, tokenizer.vocab_size) == ([2, 5, 3], 6)


def test_a_vocabulary_is_written_back_line_for_line(tmp_path):
    content = (SPECIALS + "\u2028\n\nx\n\nx\ncat\n").encode()
    (tmp_path / "vocab.txt").write_bytes(content)
    native.write(sample(tokenizer=read_tokenizer(tmp_path / "vocab.txt")), tmp_path / "native")
    bertjax.convert(tmp_path / "native", tmp_path / "tf1", to="tf1")
    assert (tmp_path / "tf1/vocab.txt").read_bytes() == content


def test_accents_are_a_setting_of_their_own(hf_folder):
    (hf_folder / "vocab.txt").write_text(SPECIALS + "\ud55c\n\u304c\n\u304b\n\u00e9\ne\n", encoding="utf-8")

    def ids(**given):
        return (
            read_checkpoint(str(hf_folder), tokenizer=TokenizerConfig(**given))
            .tokenizer.encode("\ud55c \u304c \u00c9")
            .ids
        )

    assert ids() == [2, 1, 7, 9, 3] and ids(strip_accents=False) == [2, 5, 6, 8, 3]


def test_many_unknown_tokens_are_reported_once(hf_folder, capsys):
    tokenizer = read_tokenizer(hf_folder / "vocab.txt")
    with one_call():
        for text in "where is my card", "wo ist my card", "wo ist my card":
            tokenizer.encode_batch([text] * 40, 12)
    notices = capsys.readouterr().err
    assert notices.count("notice") == 1 and "33% of the tokens" in notices


def test_added_tokens_keep_their_ids(tmp_path):
    (tmp_path / "vocab.txt").write_text(SPECIALS + "cat\n")
    (tmp_path / "added_tokens.json").write_text('{"<e2>": 7, "<e1>": 6}')
    assert read_tokenizer(tmp_path / "vocab.txt").encode("<e2>cat<e1>").ids == [2, 7, 5, 6, 3]
    (tmp_path / "added_tokens.json").write_text('{"<e1>": 9}')
    with pytest.raises(BertjaxError, match="do not follow on"):
        read_tokenizer(tmp_path / "vocab.txt")


def test_robertas_two_files(tmp_path):
    tokenizer = roberta_tokenizer(tmp_path / "bpe")
    encoding = tokenizer.encode("where <mask>", "\U0001f600")
    assert encoding.ids[0] == 0 and encoding.ids[-8:-5] == [4, 2, 2] and not any(encoding.type_ids)
    assert tokenizer.decode(encoding.ids) == "where\U0001f600" and tokenizer.special.mask == "<mask>"


def test_sentencepiece_ids_are_shifted_as_fairseq_did(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "\u2581my", "\u2581card", "s"]
    fields = (wire.field(1, wire.field(1, text.encode()) + wire.fixed32(2, struct.pack("<f", -1))) for text in pieces)
    path = tmp_path / "sentencepiece.bpe.model"
    path.write_bytes(b"".join(fields) + wire.field(3, b""))
    assert read_tokenizer(path).encode("my  cards?", "<mask>").ids == [0, 4, 5, 6, 3, 2, 2, 7, 2]
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(BertjaxError, match="cut short"):
        read_tokenizer(path)
