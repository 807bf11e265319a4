"""Training a WordPiece vocabulary, and keeping a tokenizer beside what was made with it."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path

import tokenizers
from tokenizers.trainers import WordPieceTrainer

from bertjax.base import storage
from bertjax.base.errors import BertjaxError
from bertjax.base.files import file_errors, read_text, staged, write_json
from bertjax.core.tokenizer import SpecialTokens, Tokenizer, wordpiece

_FILE = "tokenizer.json"
_PROBE = "Mixed CASE, café naïve ＡＢ 中文 한국어"  # noqa: RUF001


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


def identify(tokenizer: Tokenizer) -> str:
    """Equal for tokenizers with the same tokens and the same handling of case and accents, however they were saved."""
    normalizer = tokenizer.backend.normalizer
    facts = sorted(tokenizer.backend.get_vocab().items()), normalizer.normalize_str(_PROBE) if normalizer else _PROBE
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def write(folder: Path, tokenizer: Tokenizer) -> None:
    """In Hugging Face's layout, so that the folder will do as a `tokenizer.source`."""
    write_json(
        folder / "special_tokens_map.json", {f"{role}_token": one for role, one in vars(tokenizer.special).items()}
    )
    with staged(folder / _FILE) as draft:
        draft.write_text(tokenizer.backend.to_str(), encoding="utf-8")


def remove(folder: Path) -> None:
    with file_errors("write", folder):
        storage.remove(folder / _FILE)


def is_in(folder: Path) -> bool:
    with file_errors("read", folder):
        return (folder / _FILE).exists()


def read(folder: Path) -> Tokenizer:
    """To tokenize or compare with; its special tokens are not read."""
    text = read_text(folder / _FILE)
    try:
        return Tokenizer(tokenizers.Tokenizer.from_str(text))
    except Exception as error:  # the library raises nothing narrower
        raise BertjaxError(
            f"{folder / _FILE} is damaged ({error}); delete it and run `bertjax prepare` again"
        ) from None
