"""Training a WordPiece vocabulary."""

import functools
from collections.abc import Callable, Iterable

from tokenizers.trainers import WordPieceTrainer

from bertjax.core.errors import BertjaxError
from bertjax.core.tokenizer import SpecialTokens, Tokenizer, wordpiece


def train_wordpiece(
    texts: Callable[[], Iterable[str]], size: int, lowercase: bool, strip_accents: bool | None = None
) -> Tokenizer:
    """A tokenizer of at most `size` tokens. The same text always gives the same vocabulary."""
    special = list(vars(SpecialTokens()).values())
    build = functools.partial(wordpiece, lowercase=lowercase, strip_accents=strip_accents)

    def train(limit: int, first: list[str]) -> dict[str, int]:
        backend = build({token: index for index, token in enumerate(special)}).backend
        trainer = WordPieceTrainer(vocab_size=limit, special_tokens=first, show_progress=False)
        backend.train_from_iterator(texts(), trainer)
        return backend.get_vocab(with_added_tokens=False)

    # The trainer numbers "##" letters in hash-map order and breaks ties between merges by those numbers. A first pass
    # finds the letters, so that the second starts with them in a fixed order.
    letters = sorted(set(train(0, special)) - set(special))
    if (needed := len(special) + len(letters)) > size:
        raise BertjaxError(f"the text's characters alone take {needed} tokens; raise architecture.vocab_size ({size})")
    return build(train(size, special + letters))
