import pickle

import numpy as np
import pytest
import tokenizers

from bertjax.core import tokenizer as module
from bertjax.core.tokenizer import Tokenizer
from tests.formats.samples import roberta_tokenizer
from tests.support.helpers import TOKENIZER, WORDS


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", ["wordpiece", "byte_pairs"])
def test_the_ids_are_those_of_the_librarys_truncation(tmp_path, monkeypatch, kind, side):
    monkeypatch.setattr(module, "_WINDOW", 300)
    monkeypatch.setattr(module, "_OVERLAP", 150)
    base = TOKENIZER if kind == "wordpiece" else roberta_tokenizer(tmp_path / "bpe")
    ours = pickle.loads(pickle.dumps(Tokenizer(base.backend, base.special, side)))
    theirs, rng = tokenizers.Tokenizer.from_str(base.backend.to_str()), np.random.default_rng(0)
    words = [*WORDS, "cards,", "[MASK]", "<mask>", "  ", "北京"]
    texts = [" ".join(rng.choice(words, count)) for count in (0, 2, 5, 12, 120)]
    texts += [texts[-1] + " a", "a" * 110 + " my" + " " * 400]
    texts += [(first, second) for first in texts for second in texts]
    for length in 16, 17:
        theirs.enable_truncation(length, direction=side)
        for one, other in zip(ours.encode_batch(texts, length), theirs.encode_batch(texts), strict=True):
            assert (one.ids, one.type_ids, bool(one.overflowing)) == (
                other.ids,
                other.type_ids,
                bool(other.overflowing),
            )


def test_what_is_cut_off_is_not_kept():
    [encoding] = TOKENIZER.encode_batch([("my card " * 400, "a refund " * 500)], 16)
    assert len(encoding) == 16 and 0 < sum(map(len, encoding.overflowing)) <= 3 * 16
