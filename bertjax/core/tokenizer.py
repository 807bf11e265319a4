"""A `tokenizers` pipeline, and the special tokens that BERT gives a meaning to."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice

Text = str | tuple[str, str]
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

    def __init__(self, backend: tokenizers.Tokenizer, special: SpecialTokens = SpecialTokens()) -> None:
        backend.no_padding()
        backend.no_truncation()
        self.backend, self.special = backend, special
        self._truncating: dict[int, tokenizers.Tokenizer] = {}
        self._has_reported_unknown = False

    def encode(self, text: str, pair: str | None = None) -> tokenizers.Encoding:
        """`[CLS] text [SEP]` or `[CLS] text [SEP] pair [SEP]`, with `.ids`, `.type_ids`, `.tokens` and `.offsets`."""
        return self.backend.encode(text, pair)

    def encode_batch(self, texts: Sequence[Text], max_length: int) -> list[tokenizers.Encoding]:
        """Encodings cut to `max_length`, from the longer side of a pair first. The special tokens always stay."""
        if max_length not in self._truncating:  # a copy for each limit, so that no caller sees another's
            backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
            backend.enable_truncation(max_length)
            self._truncating[max_length] = backend
        return self._checked(self._truncating[max_length].encode_batch_fast(list(texts)))

    def encode_whole(self, texts: Sequence[Text]) -> list[tokenizers.Encoding]:
        """Encodings of any length, with offsets."""
        return self._checked(self.backend.encode_batch(list(texts)))

    def _checked(self, encodings: list[tokenizers.Encoding]) -> list[tokenizers.Encoding]:
        """A vocabulary of another language, or the wrong casing, shows in no other way than in unknown tokens."""
        if self._has_reported_unknown:
            return encodings
        ids = [token for encoding in encodings[:_TEXTS_SAMPLED] for token in encoding.ids]
        unknown_id = self.backend.token_to_id(self.special.unk)
        unknown = sum(token == unknown_id for token in ids)
        if unknown >= max(_UNKNOWN_SHARE * len(ids), _UNKNOWN_COUNT):
            self._has_reported_unknown = True
            remedy = "check the model's language, tokenizer.lowercase and tokenizer.strip_accents"
            notice(f"{unknown / len(ids):.0%} of the tokens in a sample of the texts are {self.special.unk}; {remedy}")
        return encodings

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
