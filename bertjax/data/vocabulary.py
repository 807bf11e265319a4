"""Training a vocabulary, and keeping a tokenizer beside what was made with it."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, Self

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer, WordPieceTrainer

from bertjax.base import storage
from bertjax.base.errors import BertjaxError
from bertjax.base.files import file_errors, read_text, staged, write_json
from bertjax.core.model_config import PRESETS
from bertjax.core.run_config import TokenizerConfig
from bertjax.core.tokenizer import SpecialTokens, Tokenizer, wordpiece

_FILE = "tokenizer.json"
_PROBE = "Mixed CASE, café naïve ＡＢ 中文 한국어"  # noqa: RUF001


class NewVocabulary(NamedTuple):
    """How to train a vocabulary. By default WordPiece lower-cases, as BERT does, and BPE keeps case."""

    size: int
    lowercase: bool
    strip_accents: bool | None
    is_bpe: bool

    @classmethod
    def of(cls, model: str, size: int, given: TokenizerConfig) -> Self:
        is_modern_preset = model in PRESETS and model.startswith("modernbert")
        is_bpe = given.kind == "bpe" if given.kind else is_modern_preset
        lowercase = not is_bpe if given.lowercase is None else given.lowercase
        return cls(size, lowercase, given.strip_accents, is_bpe)

    def __str__(self) -> str:
        return f"{'lower-case' if self.lowercase else 'cased'} {'byte-level BPE' if self.is_bpe else 'WordPiece'}"

    def train(self, texts: Callable[[], Iterable[str]]) -> Tokenizer:
        train = train_byte_pairs if self.is_bpe else train_wordpiece
        return train(texts, self.size, self.lowercase, self.strip_accents)


def train_byte_pairs(
    texts: Callable[[], Iterable[str]], size: int, lowercase: bool, strip_accents: bool | None = None
) -> Tokenizer:
    """Train a byte-level tokenizer of at most `size` tokens, to which no text is unknown."""
    special = SpecialTokens()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    # A mask stands for a word together with the space before it.
    names = vars(special).values()
    first = [tokenizers.AddedToken(name, lstrip=name == special.mask, special=True) for name in names]
    needed = len(first) + len(alphabet)
    if needed > size:
        raise BertjaxError(f"the bytes alone take {needed} tokens; raise architecture.vocab_size ({size})")
    steps: list[normalizers.Normalizer] = []
    if strip_accents:
        steps += [normalizers.NFD(), normalizers.StripAccents()]
    if lowercase:
        steps.append(normalizers.Lowercase())
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence([*steps, normalizers.NFC()])
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = BpeTrainer(vocab_size=size, special_tokens=first, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(texts(), trainer)
    tokenizer = Tokenizer(backend)
    sep, cls = ((token, tokenizer.id_of(token)) for token in (special.sep, special.cls))
    backend.post_processor = processors.BertProcessing(sep, cls)
    return tokenizer


def train_wordpiece(
    texts: Callable[[], Iterable[str]], size: int, lowercase: bool, strip_accents: bool | None = None
) -> Tokenizer:
    """Train a tokenizer of at most `size` tokens. The same text always gives the same vocabulary."""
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
    needed = len(special) + len(letters)
    if needed > size:
        raise BertjaxError(f"the text's characters alone take {needed} tokens; raise architecture.vocab_size ({size})")
    return build(train(size, special + letters))


def identify(tokenizer: Tokenizer) -> str:
    """Return a digest of the tokens and of the handling of case and accents, however the tokenizer was saved."""
    normalizer = tokenizer.backend.normalizer
    facts = sorted(tokenizer.backend.get_vocab().items()), normalizer.normalize_str(_PROBE) if normalizer else _PROBE
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def write(folder: Path, tokenizer: Tokenizer) -> None:
    """Save the tokenizer in Hugging Face's layout, so that the folder will do as a `tokenizer.source`."""
    write_json(
        folder / "special_tokens_map.json", {f"{role}_token": token for role, token in vars(tokenizer.special).items()}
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
    """Read a saved tokenizer, to tokenize or compare with. Its special tokens are not read."""
    text = read_text(folder / _FILE)
    try:
        return Tokenizer(tokenizers.Tokenizer.from_str(text))
    except Exception as error:  # the library raises nothing narrower
        raise BertjaxError(
            f"{folder / _FILE} is damaged ({error}); delete it and run `bertjax prepare` again"
        ) from None
