"""A `tokenizers` pipeline, and the special tokens that BERT gives a meaning to."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice_once

Text = str | tuple[str, str]
Side = Literal["right", "left"]
_CHARACTERS_A_TOKEN = 8  # a generous guess
_CHARACTERS_THAT_FIT = 2  # a token, and a mean guess: a text that is shorter and must be cut is tokenized twice
_SPARE_WORDS = 16  # only this near a cut in a text can its tokens differ from the whole text's
_WINDOW, _OVERLAP = 50_000, 1000  # characters
_TEXTS_SAMPLED, _UNKNOWN_SHARE, _UNKNOWN_COUNT = 256, 0.1, 50


@dataclass(frozen=True)
class SpecialTokens:
    pad: str = "[PAD]"
    unk: str = "[UNK]"
    cls: str = "[CLS]"
    sep: str = "[SEP]"
    mask: str = "[MASK]"


class Tokenizer:
    """Text to token ids. It never pads, and cuts only when asked, whatever limits its file was saved with."""

    def __init__(
        self, backend: tokenizers.Tokenizer, special: SpecialTokens = SpecialTokens(), truncation_side: Side = "right"
    ) -> None:
        backend.no_padding()
        backend.no_truncation()
        self.backend, self.special, self.truncation_side = backend, special, truncation_side

    def encode(self, text: str, pair: str | None = None) -> tokenizers.Encoding:
        """`[CLS] text [SEP]` or `[CLS] text [SEP] pair [SEP]`, with `.ids`, `.type_ids`, `.tokens` and `.offsets`."""
        return self.backend.encode(text, pair)

    def encode_batch(
        self, texts: Sequence[Text], max_length: int, keep_second: bool = False
    ) -> list[tokenizers.Encoding]:
        """Encodings cut to `max_length`, from the longer side of a pair first. The special tokens always stay.

        With `keep_second`, a pair loses all of its first text before any of its second. An encoding that was cut has
        something in `.overflowing`, but not all that it lost.
        """
        short = [text if characters(text) <= _CHARACTERS_THAT_FIT * max_length else "" for text in texts]
        encodings = self.backend.encode_batch_fast(short)
        for size in 1, 2:
            long = {
                index: sides
                for index, text in enumerate(texts)
                if (text != short[index] or len(encodings[index]) > max_length) and len(sides := _sides(text)) == size
            }
            room = self.room(max_length, is_pair=size == 2)
            # A query stands beside each of its passages, and is tokenized only once.
            distinct = list(dict.fromkeys(side for sides in long.values() for side in sides))
            ends = dict(zip(distinct, self._kept_ends(distinct, room), strict=True))
            for end in ends.values():
                self._truncate(end, room + 1)
            count = functools.cache(self._count)
            for index, sides in long.items():
                copies = [tokenizers.Encoding.merge([ends[side]]) for side in sides]
                shares = _shares(sides, list(map(len, copies)), room, keep_second, count)
                for copy, share in zip(copies, shares, strict=True):
                    self._truncate(copy, share)
                encodings[index] = self.backend.post_process(copies[0], copies[1] if size == 2 else None)
        return self._checked(encodings)

    def room(self, max_length: int, is_pair: bool) -> int:
        """How many of a sequence's tokens the special ones leave for its texts."""
        return max(max_length - self.backend.num_special_tokens_to_add(is_pair), 0)

    def encode_whole(self, texts: Sequence[Text]) -> list[tokenizers.Encoding]:
        """Encodings of any length, with offsets."""
        return self._checked(self.backend.encode_batch(list(texts)))

    def _truncate(self, encoding: tokenizers.Encoding, length: int) -> None:
        """A cut forgets what the one before it dropped, so the second leaves a single token in `.overflowing`."""
        encoding.truncate(length + 1, direction=self.truncation_side)
        encoding.truncate(length, direction=self.truncation_side)

    def _kept_ends(self, texts: Sequence[str], tokens: int) -> list[tokenizers.Encoding]:
        """Of each whole text, or of enough of it to have more than this many of its tokens. On all cores."""
        is_left, size = self.truncation_side == "left", _CHARACTERS_A_TOKEN * (tokens + _SPARE_WORDS)
        found: dict[int, tokenizers.Encoding] = {}
        while waiting := [index for index in range(len(texts)) if index not in found]:
            whole = {index: texts[index] for index in waiting if len(texts[index]) <= size}
            ends = {at: texts[at][-size:] if is_left else texts[at][:size] for at in waiting if at not in whole}
            found |= zip(
                whole, self.backend.encode_batch_fast([*whole.values()], add_special_tokens=False), strict=True
            )
            for index, end in zip(
                ends, self.backend.encode_batch([*ends.values()], add_special_tokens=False), strict=True
            ):
                words = end.word_ids[::-1] if is_left else end.word_ids
                if len(set(words[tokens:])) > _SPARE_WORDS:
                    found[index] = end
            size *= 4
        return [found[index] for index in range(len(texts))]

    def _count(self, text: str) -> int:
        """The text's tokens, a window at a time. Taking away each overlap also takes away what the cuts changed."""
        total = 0
        for start in range(0, len(text), _WINDOW):
            overlap = text[max(start - _OVERLAP, 0) : start]
            parts = [overlap + text[start : start + _WINDOW], overlap]
            window, repeated = self.backend.encode_batch_fast(parts, add_special_tokens=False)
            total += len(window) - len(repeated)
        return total

    def _checked(self, encodings: list[tokenizers.Encoding]) -> list[tokenizers.Encoding]:
        """A vocabulary of another language, or the wrong casing, shows in no other way than in unknown tokens."""
        ids = [token for encoding in encodings[:_TEXTS_SAMPLED] for token in encoding.ids]
        unknown_id = self.backend.token_to_id(self.special.unk)
        unknown = sum(token == unknown_id for token in ids)
        if unknown >= max(_UNKNOWN_SHARE * len(ids), _UNKNOWN_COUNT):
            remedy = "check the model's language, tokenizer.lowercase and tokenizer.strip_accents"
            problem = f"{unknown / len(ids):.0%} of the tokens in a sample of the texts are {self.special.unk}"
            notice_once(f"{problem}; {remedy}", subject="unknown tokens")
        return encodings

    def prompt_length(self, prompt: str) -> int:
        """As sentence-transformers counts it: the prompt's tokens when it is alone, with [CLS] and without [SEP]."""
        ids = self.encode(prompt).ids if prompt else []
        return len(ids) - (bool(ids) and ids[-1] in self.special_ids)

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode([int(token) for token in ids])

    def id_of(self, token: str) -> int:
        if (found := self.backend.token_to_id(token)) is None:
            raise BertjaxError(f"the vocabulary has no {token} token")
        return found

    @functools.cached_property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    @functools.cached_property
    def special_ids(self) -> list[int]:
        found = (self.backend.token_to_id(token) for token in vars(self.special).values())
        return [token for token in found if token is not None]

    @functools.cached_property
    def continues_word(self) -> np.ndarray:
        """For each id, whether it is a later piece of a word."""
        if not isinstance(self.backend.model, models.WordPiece):
            raise BertjaxError("whole-word masking needs a WordPiece vocabulary; set pretrain.masking=token")
        prefix = self.backend.model.continuing_subword_prefix
        table = np.zeros(self.vocab_size, bool)
        table[[index for token, index in self.backend.get_vocab().items() if token.startswith(prefix)]] = True
        return table


def characters(text: Text) -> int:
    return len(text) if isinstance(text, str) else sum(map(len, text))


def _sides(text: Text) -> Sequence[str]:
    return [text] if isinstance(text, str) else text


def _shares(
    sides: Sequence[str], lengths: Sequence[int], room: int, keep_second: bool, count: Callable[[str], int]
) -> list[int]:
    """The tokens that each side keeps in the library's own truncation, which also builds all that it drops."""
    if len(sides) == 1:
        return [room]
    first, second = lengths
    if keep_second:
        return [max(room - second, 0), room]
    shorter = min(first, second, room // 2)
    if room % 2 and min(first, second) > room:  # the odd token goes to the longer text
        first, second = map(count, sides)
    return [room - shorter, shorter] if first > second else [shorter, room - shorter]


def wordpiece(
    vocab: Mapping[str, int],
    *,
    lowercase: bool,
    strip_accents: bool | None = None,
    split_chinese: bool = True,
    special: SpecialTokens = SpecialTokens(),
) -> Tokenizer:
    """BERT's own tokenizer over `vocab`. Accents go when the text is lower-cased, unless `strip_accents` says."""
    for token in special.unk, special.cls, special.sep:
        if token not in vocab:
            raise BertjaxError(f"the vocabulary has no {token} token")
    backend = tokenizers.Tokenizer(models.WordPiece(dict(vocab), unk_token=special.unk))
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=strip_accents, handle_chinese_chars=split_chinese
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(
        (special.sep, vocab[special.sep]), (special.cls, vocab[special.cls])
    )
    backend.decoder = decoders.WordPiece()
    backend.add_special_tokens([token for token in vars(special).values() if token in vocab])
    return Tokenizer(backend, special)
