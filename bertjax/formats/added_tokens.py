"""`tokenizer.add_tokens`: new tokens, whose rows start at the mean of the pieces that they replace."""

import copy
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tokenizers import AddedToken, models

from bertjax.architectures.remap import WORDS
from bertjax.base import storage
from bertjax.base.errors import BertjaxError, some
from bertjax.base.files import check_header_size, file_errors, read_text
from bertjax.base.notices import notice, status
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.tokenizer import Tokenizer

_TOKEN_AXES = {WORDS: 0, "heads/masked_lm/bias": 0, "heads/masked_lm/output/kernel": 1}
_FIRST_UNSPACED = "\u0e00"  # from Thai on, scripts may have no spaces to tell where a word ends


def with_tokens(checkpoint: Checkpoint, given: Sequence[str]) -> Checkpoint:
    """Return the checkpoint with these tokens in its vocabulary and its tables."""
    if not given:
        return checkpoint
    if checkpoint.tokenizer is None:
        raise BertjaxError("tokenizer.add_tokens needs a tokenizer to add to; set tokenizer.source")
    tokenizer, pieces = extended(checkpoint.tokenizer, given)
    size = max(checkpoint.config.vocab_size, tokenizer.vocab_size)
    tensors = checkpoint.tensors
    for name in _TOKEN_AXES.keys() & tensors.keys():
        rows = np.moveaxis(tensors[name], _TOKEN_AXES[name], 0)
        rows = np.concatenate([rows, np.zeros((size - len(rows), *rows.shape[1:]), rows.dtype)])
        for token_id, piece_ids in pieces.items():
            rows[token_id] = rows[piece_ids].mean(0)
        tensors[name] = np.ascontiguousarray(np.moveaxis(rows, 0, _TOKEN_AXES[name]))
    config = dataclasses.replace(checkpoint.config, vocab_size=size)
    return checkpoint.with_tensors(tensors, config=config, tokenizer=tokenizer)


def extended(old: Tokenizer, given: Sequence[str]) -> tuple[Tokenizer, dict[int, list[int]]]:
    """Return a copy of the tokenizer that has the tokens, and for each new id the ids that spelt it before."""
    backend = copy.deepcopy(old.backend)
    unknown = [old.backend.token_to_id(old.special.unk)]
    new: dict[str, tuple[str, list[int]]] = {}  # by the normalized text, which two tokens may share
    known = []
    for token in dict.fromkeys(_tokens_in(given)):
        pieces = backend.encode(f" {token}", add_special_tokens=False).ids  # as it is spelt within a sentence
        if not pieces:
            raise BertjaxError(f"tokenizer.add_tokens has {token!r}, which the tokenizer wipes out")
        if backend.token_to_id(token) is not None or (len(pieces) == 1 and pieces != unknown):
            known.append(token)
        else:
            normalized = backend.normalizer.normalize_str(token) if backend.normalizer else token
            new.setdefault(normalized, (token, pieces))
    takes_space = not isinstance(backend.model, models.WordPiece)
    backend.add_tokens([AddedToken(text, single_word=_is_word(text), lstrip=takes_space) for text, _ in new.values()])
    tokenizer = Tokenizer(backend, old.special, old.truncation_side)
    pieces_by_id = {tokenizer.id_of(token): pieces for token, pieces in new.values()}
    if min(pieces_by_id, default=old.vocab_size) < old.vocab_size:
        raise BertjaxError("tokenizer.add_tokens cannot number new tokens, as the vocabulary's ids have gaps")
    if known:
        notice(f"tokenizer.add_tokens: the vocabulary already has {some(known)}")
    status(f"added {len(pieces_by_id):,} tokens to the vocabulary")
    return tokenizer, pieces_by_id


def _is_word(token: str) -> bool:
    """Return whether the token is a word, which is not looked for inside longer words."""
    return all(edge.isalnum() and edge < _FIRST_UNSPACED for edge in (token[0], token[-1]))


def _tokens_in(given: Sequence[str]) -> list[str]:
    """Return the tokens that are given, or those in the one file that is given."""
    lines = given
    if len(given) == 1 and (given[0].lower().endswith(".txt") or Path(given[0][:255]).is_file()):
        path = storage.as_path(given[0])
        with file_errors("read", path):
            check_header_size(path, path.stat().st_size)
        lines = read_text(path).splitlines()
    return [line.strip() for line in lines if line.strip()]
