import jax
import numpy as np
import pytest

from bertjax import BertjaxError, DataConfig
from bertjax.core.task import Grid
from bertjax.data.corpus import prng
from bertjax.data.corpus.cells import Line, read_lines, token_ids, tokenize
from bertjax.data.corpus.config import CorpusConfig, PretrainConfig
from bertjax.data.corpus.rows import MaskedRows
from bertjax.data.vocabulary import train_wordpiece
from tests.support.corpora import FIRST_WORD, NUMBERS, counting_corpus, tokenized, unmasked
from tests.support.helpers import TOKENIZER, featurizer, public_data

CLS, SEP, MASK = 2, 3, 4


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
    rows = MaskedRows(corpus.rings, featurizer([5, 16, 33, 128][seed % 4], NUMBERS), PretrainConfig())
    epochs = [[rows.stream(seed, len(rows), 2, Grid())(epoch)] for epoch in range(2)]
    for batches in *epochs, [batch for batch, _ in rows.eval_batches(Grid(4, 1, 256))]:
        texts = [ids[1:-1] for batch in batches for _, _, ids, _ in sequences_in(batch)]
        assert all(document_of(corpus, text) for text in texts)
        np.testing.assert_array_equal(np.sort(np.concatenate(texts)), corpus.tokens)


def test_a_row_does_not_depend_on_the_batch_it_is_in():
    rows = MaskedRows(counting_corpus(0).rings, featurizer(32, NUMBERS), PretrainConfig(next_sentence=True))
    whole, part = rows.stream(0, 300, 1, Grid())(0), rows.stream(0, 6, 50, Grid())(40)
    np.testing.assert_array_equal(whole.token_ids[240:246], part.token_ids)


@pytest.mark.parametrize("rows_per_read", [1, 3])
def test_hosts_build_disjoint_parts_of_the_same_batch(rows_per_read):
    corpora = counting_corpus(0).rings + counting_corpus(1, first=9000).rings
    order = CorpusConfig((3, 1), rows_per_read)
    rows = MaskedRows(corpora, featurizer(32, NUMBERS), PretrainConfig(next_sentence=True), order)

    def views(**host):
        grid = Grid(4, 1, 4096, **host)
        return [rows.stream(0, 8, 99, grid)(step) for step in (0, 4, 10**9)], list(rows.eval_batches(grid))

    joined = jax.tree.map(lambda *parts: np.concatenate(parts), *(views(hosts=4, host=host) for host in range(4)))
    jax.tree.map(np.testing.assert_array_equal, joined, views())


@pytest.mark.parametrize("size", [1, 2, 3, 17, 1000, 1025])
def test_the_shuffle_is_a_permutation(size):
    orders = [prng.shuffled(np.arange(size), size, np.full(size, key, np.uint64)) for key in (1, 2)]
    assert all(sorted(order) == list(range(size)) for order in orders)
    if size >= 1000:  # unrelated to the corpus's order, to the neighbour's place and to the other epoch
        series = [np.arange(size), orders[0], np.roll(orders[0], 1), orders[1]]
        assert np.abs(np.corrcoef(series) - np.eye(4)).max() < 0.12


@pytest.mark.parametrize("rows_per_read", [1, 4])
def test_corpora_are_mixed_by_weight_and_each_is_used_up_before_it_repeats(rows_per_read):
    corpora = [counting_corpus(seed, 30, first=FIRST_WORD + 5000 * seed) for seed in range(3)]
    order = CorpusConfig((0.5, 0.2, 0.3), rows_per_read)
    rows = MaskedRows([corpus.rings[0] for corpus in corpora], featurizer(16, NUMBERS), PretrainConfig(), order)
    ids = np.concatenate([unmasked(batch) for batch in map(rows.stream(0, 10, 200, Grid()), range(200))])
    owners = ids.max(1) // 5000
    assert np.bincount(owners[ids.any(1)]) / ids.any(1).sum() == pytest.approx(order.weights, abs=0.01)
    for corpus in corpora:
        visits = np.bincount(ids.ravel())[corpus.tokens]
        assert visits.min() >= 2 and visits.max() - visits.min() <= 1


def test_masks_follow_berts_proportions_and_change_each_epoch():
    rows = MaskedRows(counting_corpus(0, 200).rings, featurizer(128, NUMBERS), PretrainConfig())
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
    corpus = tokenized([Line(True, "my cards is opened to shiping the orders " * 200)])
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
    rows = MaskedRows(corpus.rings, featurizer(48, NUMBERS), PretrainConfig(next_sentence=True))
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
        MaskedRows(counting_corpus(0, 1).rings, featurizer(), settings)
    MaskedRows(tokenized([Line(True, "my card"), Line(True, "the order")]), featurizer(), settings)
    assert "every line is a document" in capsys.readouterr().err


def test_where_documents_end(tmp_path):
    (tmp_path / "a.txt").write_text("# the\nmy card\n \n\u200b\n\nhelp\n# a\n")
    (tmp_path / "b.jsonl").write_text('{"text": "my\\n\\ncard"}\n{"text": "a"}\n')

    def shape(name, start=None):
        """A gap as two dots, a line's first token as 1, and any other as 0."""
        cells = tokenize([list(read_lines([str(tmp_path / name)], DataConfig(), start))], TOKENIZER)
        return "".join(str(cell & 1) if cell else "." for cell in cells)

    assert (shape("a.txt"), shape("a.txt", "^#"), shape("b.jsonl")) == ("..1010....110", "..10101..10", "..11..1")
    assert shape("*") == shape("a.txt") + shape("b.jsonl")


def test_a_line_of_any_length_keeps_its_tokens(tmp_path):
    text = "where is my card " * 5000
    (tmp_path / "a.txt").write_text(text)
    lines = list(read_lines([str(tmp_path / "a.txt")], DataConfig(), None))
    assert [line.starts_document for line in lines] == [True, False, False]
    assert list(token_ids(tokenize([lines], TOKENIZER)[2:])) == TOKENIZER.encode(text).ids[1:-1]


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
    rows = MaskedRows(tokenized(lines), featurizer(length), PretrainConfig(next_sentence=next_sentence))
    assert (rows.stream(0, len(rows), 1, Grid())(0).sequence_ids > 0).mean() >= 0.97
