"""The last word of a line stays apart from the first of the next, whatever the vocabulary."""

import shutil

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from bertjax import DataConfig
from bertjax.core.run_config import read_run_config
from bertjax.core.task import Grid
from bertjax.core.tokenizer import Tokenizer
from bertjax.data import vocabulary
from bertjax.data.corpus import shards
from bertjax.data.corpus.cells import read_lines, token_ids, tokenize
from bertjax.data.corpus.ring import Ring
from bertjax.tasks.pretrain import Pretrain
from tests.formats.samples import roberta_tokenizer
from tests.support.helpers import ROOT, TOKENIZER, edit_json, featurizer


def pieces(prepend, extra=""):
    """A SentencePiece vocabulary of single letters."""
    tokens = ["<unk>", *"▁abcdefghijklmnopqrstuvwxyz", *extra]
    backend = tokenizers.Tokenizer(models.Unigram([(token, -1.0) for token in tokens], 0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend)
    backend.decoder = decoders.Metaspace(prepend_scheme=prepend)
    return Tokenizer(backend)


def byte_pairs():
    return vocabulary.train_byte_pairs(lambda: ["a"], 261, lowercase=False)


def wrapped_decoder():
    tokenizer = byte_pairs()
    tokenizer.backend.decoder = decoders.Sequence([decoders.ByteLevel()])
    return tokenizer


def dropping_newlines():
    tokenizer = pieces("never")
    tokenizer.backend.normalizer = normalizers.Replace("\n", "")
    return tokenizer


def text_in(cells, tokenizer):
    return tokenizer.decode(token_ids(cells[cells > 0]))


def prepared_text(folder):
    tokenizer = vocabulary.read(folder)
    ring = Ring(shards.open_shards(folder, tokenizer))
    return text_in(ring.read(np.zeros(1, int), len(ring)).cells[0], tokenizer)


@pytest.fixture
def roberta(tmp_path):
    return roberta_tokenizer(tmp_path / "roberta")


@pytest.fixture
def prepare(cli, tmp_path, roberta):
    (tmp_path / "text.txt").write_text("the cat sat\non the mat\n")
    return lambda name, *keys, tokenizer=tmp_path / "roberta": cli(
        "prepare", tmp_path / "text.txt", "-o", tmp_path / name, "--tokenizer", tokenizer, *keys
    )


@pytest.mark.parametrize(
    ("make", "between"),
    [
        (lambda: TOKENIZER, " "),
        (byte_pairs, "\n"),
        (wrapped_decoder, "\n"),
        (lambda: pieces("always"), " "),
        (lambda: pieces("first"), " "),
        (lambda: pieces("never", "\n"), "\n"),
        (lambda: pieces("never"), " "),
        (dropping_newlines, " "),
    ],
)
def test_lines_stay_apart_in_every_kind_of_vocabulary(make, between, tmp_path):
    (tmp_path / "text.txt").write_text("where is\nmy card\n")
    tokenizer, lines = make(), list(read_lines([str(tmp_path / "text.txt")], DataConfig(), None))
    assert text_in(tokenize([lines[:1], lines[1:]], tokenizer), tokenizer) == f"where is{between}my card"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("text.txt", "one\n  two and a long line\n"),
        ("text.jsonl", '{"text": "one\\n  two and a long line"}\n'),
        ("pairs.jsonl", '{"sentence1": "one", "sentence2": "  two and a long line"}\n'),
    ],
)
def test_roberta_reads_a_document_as_it_was_written(name, content, roberta, tmp_path, monkeypatch):
    monkeypatch.setattr("bertjax.data.corpus.cells._LONGEST_LINE", 12)
    (tmp_path / name).write_text(content)
    cells = tokenize([list(read_lines([str(tmp_path / name)], DataConfig(), None))], roberta)
    assert text_in(cells, roberta) == "one\n  two and a long line"


def test_a_prepared_corpus_has_the_breaks_unless_they_are_turned_off(prepare, tmp_path):
    assert prepare("apart").code == prepare("joined", "corpus.line_breaks=false").code == 0
    assert prepared_text(tmp_path / "apart") == "the cat sat\non the mat"
    assert prepared_text(tmp_path / "joined") == "the cat saton the mat"
    assert "prepared with other corpus.line_breaks" in prepare("joined").error


def test_raw_lines_can_be_joined_as_the_first_release_did(tmp_path):
    (tmp_path / "text.txt").write_text("one\ntwo\n" * 9)

    def tokens(line_breaks):
        run = read_run_config({"data.train": str(tmp_path / "text.txt"), "corpus.line_breaks": line_breaks})
        return Pretrain().dataset(run.data.train, run, featurizer(tokenizer=byte_pairs())).summary()["tokens"]

    assert tokens(True) - tokens(False) == 17


def test_a_version_1_corpus_of_joined_lines_opens_but_is_not_added_to(prepare, tmp_path, capsys):
    folder = tmp_path / "corpus"
    prepare("corpus")
    for name in shards.MANIFEST, shards.PLAN:
        edit_json(folder / name, version=1)
    assert prepared_text(folder) and "prepare the text again in another folder" in capsys.readouterr().err
    assert "ran this vocabulary's lines together; choose another folder" in prepare("corpus").error
    assert prepare("another").code == 0
    assert prepared_text(tmp_path / "another") and "earlier release" not in capsys.readouterr().err


def test_a_version_1_corpus_that_was_right_can_be_finished(prepare, tmp_path):
    vocabulary.write(tmp_path / "words", TOKENIZER)
    prepare("corpus", tokenizer=tmp_path / "words")
    edit_json(tmp_path / "corpus" / shards.PLAN, version=1)
    assert prepare("corpus", tokenizer=tmp_path / "words").code == 0


def test_a_version_2_corpus_still_opens(tmp_path):
    """tests/stored/corpus_v2 is never written again."""
    folder = shutil.copytree(ROOT / "tests/stored/corpus_v2", tmp_path / "corpus")
    assert prepared_text(folder) == "the cat sat\non the mat"


def test_a_line_break_does_not_tell_a_true_second_text_from_a_random_one(tmp_path):
    (tmp_path / "text.txt").write_text("ab\ncd\nef\n\n" * 300)
    tokenizer, run = byte_pairs(), read_run_config({"data.train": str(tmp_path / "text.txt")})
    rows = Pretrain(next_sentence=True).dataset(run.data.train, run, featurizer(tokenizer=tokenizer))
    batch = rows.stream(0, 64, 1, Grid())(0)
    tokens = batch.token_ids.copy()
    np.put_along_axis(tokens, batch.masked_positions, batch.targets["masked_lm"], 1)
    row, column = np.nonzero(np.diff(batch.type_ids, axis=1, prepend=0) > 0)
    is_random = batch.targets["next_sentence"][row, batch.sequence_ids[row, column] - 1] > 0
    has_break = tokens[row, column] == tokenizer.id_of("Ċ")
    assert has_break[is_random].mean() == pytest.approx(has_break[~is_random].mean(), abs=0.1)
