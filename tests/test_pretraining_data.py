import numpy as np
import pytest

from bertjax import BertjaxError
from bertjax.core.data_config import DataConfig
from bertjax.core.run_config import PretrainConfig
from bertjax.core.task import Grid
from bertjax.core.tokenizer import wordpiece
from bertjax.data.corpus import Corpus, Line, read_lines, tokenize
from bertjax.data.pretraining import MaskedRows
from bertjax.data.ragged import offsets_of
from bertjax.data.vocabulary import train_wordpiece
from tests.helpers import TOKENIZER, featurizer, public_data

CLS, SEP, MASK, FIRST_WORD = 2, 3, 4, 5
NUMBERS = wordpiece(
    {token: index for index, token in enumerate([*vars(TOKENIZER.special).values(), *map(str, range(20000))])},
    lowercase=True,
)


def counting_corpus(seed, documents=40, longest=150):
    """Each token's id is its place in the corpus, so a row shows where its text came from."""
    rng = np.random.default_rng(seed)
    edges = offsets_of(rng.integers(1, longest, documents))
    lines = np.union1d(edges, rng.integers(0, edges[-1], edges[-1] // 10))
    return Corpus(np.arange(edges[-1], dtype=np.int32) + FIRST_WORD, edges, lines)


def unmasked(batch):
    ids = batch.token_ids.copy()
    np.put_along_axis(ids, batch.masked_positions, batch.targets["masked_lm"], 1)
    return ids


def sequences_in(batch):
    for row, ids in enumerate(unmasked(batch)):
        for slot in range(batch.sequence_ids[row].max()):
            tokens = batch.sequence_ids[row] == slot + 1
            assert ids[tokens][0] == CLS and ids[tokens][-1] == SEP and batch.starts[row, slot] == tokens.argmax()
            assert list(batch.positions[row, tokens]) == list(range(tokens.sum()))
            yield row, slot, ids[tokens], batch.type_ids[row, tokens]


def document_of(corpus, ids):
    assert (np.diff(ids) == 1).all()
    [document] = set(np.searchsorted(corpus.documents, ids - FIRST_WORD, "right"))
    return document


@pytest.mark.parametrize("seed", range(12))
def test_an_epoch_holds_every_token_once(seed):
    corpus = counting_corpus(seed, documents=[1, 3, 40][seed % 3], longest=[4, 150][seed % 2])
    rows = MaskedRows(corpus, featurizer([5, 16, 33, 128][seed % 4], NUMBERS), PretrainConfig())
    epochs = [[rows.stream(seed, len(rows), 2, Grid())(epoch)] for epoch in range(2)]
    for batches in *epochs, [batch for batch, _ in rows.sweep(Grid(4, 1, 256))]:
        texts = [ids[1:-1] for batch in batches for _, _, ids, _ in sequences_in(batch)]
        assert all(document_of(corpus, text) for text in texts)
        np.testing.assert_array_equal(np.sort(np.concatenate(texts)), corpus.tokens)


def test_a_row_does_not_depend_on_the_batch_it_is_in():
    rows = MaskedRows(counting_corpus(0), featurizer(32, NUMBERS), PretrainConfig(next_sentence=True))
    whole, part = rows.stream(0, 300, 1, Grid())(0), rows.stream(0, 6, 50, Grid())(40)
    np.testing.assert_array_equal(whole.token_ids[240:246], part.token_ids)


def test_masks_follow_berts_proportions_and_change_each_epoch():
    rows = MaskedRows(counting_corpus(0, 200), featurizer(128, NUMBERS), PretrainConfig())
    chosen = []
    for batch in map(rows.stream(0, len(rows), 2, Grid()), range(2)):
        is_target = batch.weights["masked_lm"] > 0
        shown, targets = (
            np.take_along_axis(batch.token_ids, batch.masked_positions, 1)[is_target],
            batch.targets["masked_lm"][is_target],
        )
        assert batch.masked_positions.shape[1] == 20 and targets.min() >= FIRST_WORD and shown.min() >= MASK
        assert len(targets) / (unmasked(batch) >= FIRST_WORD).sum() == pytest.approx(0.15, abs=0.005)
        assert ((shown == MASK).mean(), (shown == targets).mean()) == pytest.approx((0.8, 0.1), abs=0.03)
        chosen.append(set(targets))
    assert len(chosen[0] & chosen[1]) / len(chosen[0]) == pytest.approx(0.15, abs=0.04)


def test_whole_word_masking_takes_all_of_a_word_or_none():
    corpus = tokenize([Line(0, "my cards is opened to shiping the orders " * 200)], TOKENIZER)
    rows = MaskedRows(corpus, featurizer(64), PretrainConfig(masking="whole_word", mask_rate=0.3))
    batch = rows.stream(0, 32, 1, Grid())(0)
    is_target = np.zeros(batch.token_ids.shape, bool)
    np.put_along_axis(is_target, batch.masked_positions, batch.weights["masked_lm"] > 0, 1)
    ids = unmasked(batch)
    joined = TOKENIZER.continues_word[ids[:, 1:]] & (ids[:, :-1] != CLS)
    np.testing.assert_array_equal(is_target[:, 1:][joined], is_target[:, :-1][joined])
    assert is_target[:, 1:][joined].mean() == pytest.approx(0.3, abs=0.06)


@pytest.mark.parametrize("seed", range(4))
def test_next_sentence_labels_tell_the_truth(seed):
    corpus = counting_corpus(seed, 100)
    rows = MaskedRows(corpus, featurizer(48, NUMBERS), PretrainConfig(next_sentence=True))
    batch, labels = rows.stream(seed, 256, 1, Grid())(0), []
    for row, slot, ids, types in sequences_in(batch):
        assert batch.weights["next_sentence"][row, slot] == types.any()
        if types.any():
            first, second = ids[types == 0][1:-1], ids[types == 1][:-1]
            labels.append(batch.targets["next_sentence"][row, slot])
            assert labels[-1] == (document_of(corpus, first) != document_of(corpus, second))
            assert labels[-1] or second[0] == first[-1] + 1
    assert np.mean(labels) == pytest.approx(0.5, abs=0.08)
    assert rows.summary()["random_pair_share"] == pytest.approx(0.5, abs=0.1)


def test_next_sentence_needs_real_documents(capsys):
    settings = PretrainConfig(next_sentence=True)
    with pytest.raises(BertjaxError, match="at least two documents"):
        MaskedRows(counting_corpus(0, 1), featurizer(), settings)
    MaskedRows(tokenize([Line(0, "my card"), Line(1, "the order")], TOKENIZER), featurizer(), settings)
    assert "every line is a document" in capsys.readouterr().err


def test_where_documents_end(tmp_path):
    (tmp_path / "a.txt").write_text("# the\nmy card\n \n\u200b\n\nhelp\n# a\n")
    (tmp_path / "b.jsonl").write_text('{"text": "my\\n\\ncard"}\n{"text": "a"}\n')

    def edges(name, start=None):
        return list(tokenize(read_lines([str(tmp_path / name)], DataConfig(), start), TOKENIZER).documents)

    assert (edges("a.txt"), edges("a.txt", "^#"), edges("b.jsonl")) == ([0, 4, 7], [0, 5, 7], [0, 2, 3])
    assert edges("*") == [0, 4, 7, 9, 10]


def test_vocabulary_training_is_repeatable():
    def texts():
        return (line.text for line in read_lines(["sample:corpus.txt"], DataConfig(), None))

    first, second = (train_wordpiece(texts, 500, lowercase=True) for _ in range(2))
    assert first.backend.get_vocab() == second.backend.get_vocab() and first.vocab_size == 500
    assert first.encode("The [MASK] ##s").tokens == ["[CLS]", "the", "[MASK]", "[UNK]", "[UNK]", "s", "[SEP]"]
    with pytest.raises(BertjaxError, match="characters alone"):
        train_wordpiece(texts, 20, lowercase=True)


@pytest.mark.parametrize("next_sentence", [False, True])
@pytest.mark.parametrize("length", [128, 512])
def test_rows_of_wikitext_are_full(length, next_sentence):
    lines = list(read_lines([str(public_data("wikitext2/valid.txt"))], DataConfig(), None))
    rows = MaskedRows(tokenize(lines, TOKENIZER), featurizer(length), PretrainConfig(next_sentence=next_sentence))
    assert (rows.stream(0, len(rows), 1, Grid())(0).sequence_ids > 0).mean() >= 0.97
