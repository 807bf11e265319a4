"""Tokenizers from `tokenizer.json` and `vocab.txt`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.normalizers import BertNormalizer

from bertjax.core.errors import BertjaxError
from bertjax.core.files import read_json, read_text
from bertjax.core.notices import notice
from bertjax.core.tokenizer import SpecialTokens, Tokenizer, wordpiece


def find_tokenizer(folder: Path, lowercase: bool | None = None) -> Tokenizer | None:
    """The folder's tokenizer, if it has one."""
    for name in "tokenizer.json", "vocab.txt":
        if (folder / name).exists():
            return read_tokenizer(folder / name, lowercase)
    return None


def read_tokenizer(path: Path, lowercase: bool | None = None) -> Tokenizer:
    """The tokenizer in this file, set up as a `tokenizer_config.json` beside it says."""
    config_path = path.with_name("tokenizer_config.json")
    config = read_json(config_path) if config_path.exists() else {}
    named = {role: config.get(f"{role}_token") for role in vars(SpecialTokens())}
    special = SpecialTokens(**{role: _content(token) for role, token in named.items() if token})
    if lowercase is None and isinstance(config.get("do_lower_case"), bool):
        lowercase = config["do_lower_case"]
    if path.suffix == ".json":
        return read_pipeline(path, special, lowercase)
    return _read_wordpiece(path, config, special, lowercase)


def read_pipeline(path: Path, special: SpecialTokens, lowercase: bool | None) -> Tokenizer:
    text = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise BertjaxError(f"{path} is not a tokenizer file: {error}") from None
    if lowercase is not None and isinstance(backend.normalizer, BertNormalizer):
        backend.normalizer.lowercase = lowercase
    return Tokenizer(backend, special)


def _read_wordpiece(path: Path, config: Mapping[str, Any], special: SpecialTokens, lowercase: bool | None) -> Tokenizer:
    # An id is a physical line. `splitlines` would also break at U+2028, which is a token in Chinese BERT.
    lines = read_text(path).removesuffix("\n").split("\n")
    vocab = {line.removesuffix("\r"): index for index, line in enumerate(lines)}
    if lowercase is None:
        words = (token for token in vocab if token.isalpha())  # leaves out [CLS] and its like
        lowercase = all(word == word.lower() for word in words)
        if not lowercase:  # Transformers would lower-case here, so say that we differ
            notice(f"{path} has capitals, so text keeps its case; set tokenizer.lowercase=true if it should not")
    try:
        tokenizer = wordpiece(
            vocab,
            lowercase=lowercase,
            strip_accents=config.get("strip_accents"),
            split_chinese=config.get("tokenize_chinese_chars", True),
            special=special,
        )
    except (BertjaxError, TypeError) as error:
        raise BertjaxError(f"{path}: {error}") from None
    _add_tokens(tokenizer, path.with_name("added_tokens.json"))
    return tokenizer


def _add_tokens(tokenizer: Tokenizer, path: Path) -> None:
    added = read_json(path) if path.exists() else {}
    if not all(isinstance(index, int) for index in added.values()):
        raise BertjaxError(f"{path} must map tokens to ids")
    tokenizer.backend.add_tokens([token for token in sorted(added, key=added.__getitem__) if token])
    if any(tokenizer.backend.token_to_id(token) != index for token, index in added.items()):
        raise BertjaxError(f"{path}: the ids do not follow on from the vocabulary's")


def _content(token: Any) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)
