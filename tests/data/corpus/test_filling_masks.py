import dataclasses

import pytest

from bertjax import BertjaxError, Record
from bertjax.tasks.pretrain import Pretrain
from tests.support.helpers import TOKENIZER, featurizer

RECORDS = [
    Record(text, None, "text") for text in ("my [MASK]", "[MASK] " + "my " * 30 + "card [MASK] refund" + " a" * 9)
]


def read(long_texts):
    return Pretrain().featurize(RECORDS, dataclasses.replace(featurizer(), max_length=12, long_texts=long_texts))


def test_each_mask_of_a_long_text_is_read_once_in_a_window_around_it():
    sequences = read("windows")
    assert [part.stop - part.start for part in sequences.by_record()] == [1, 2] and not sequences.was_cut.any()
    at = sequences.offsets[:-1] + sequences.masked_offsets
    assert set(sequences.token_ids[at]) == {TOKENIZER.id_of("[MASK]")}
    assert sequences.token_ids[at[2] + [-1, 1]].tolist() == [TOKENIZER.id_of("card"), TOKENIZER.id_of("refund")]


def test_a_mask_that_would_be_cut_off_is_refused():
    with pytest.raises(BertjaxError, match="beyond the first 12 tokens"):
        read("cut")
