"""A tokenizer in the files that Transformers, PaddleNLP, Google's code and Megatron read."""

from pathlib import Path
from typing import Any

from tokenizers import models, normalizers, pre_tokenizers

from bertjax.base.files import write_json
from bertjax.base.notices import notice
from bertjax.core.checkpoint import Checkpoint, length_limit
from bertjax.core.tokenizer import Tokenizer
from bertjax.formats import tokenizer_files, vocabularies


def write(checkpoint: Checkpoint, folder: Path, *, takes_types: bool = True, needs_wordpiece: str = "") -> None:
    """`needs_wordpiece` names the reader, if it knows only `vocab.txt`."""
    if (tokenizer := checkpoint.tokenizer) is None:
        return
    backend = tokenizer.backend
    (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")
    if isinstance(backend.model, models.WordPiece):
        vocab = backend.get_vocab(with_added_tokens=False)
        vocabularies.write_lines(folder / "vocab.txt", vocab)
        if added := {token: index for token, index in backend.get_vocab().items() if token not in vocab}:
            write_json(folder / tokenizer_files.ADDED_TOKENS, added)
    elif needs_wordpiece:
        notice(f"{needs_wordpiece} reads only WordPiece; tokenize with the tokenizer.json beside the weights instead")
    special = {f"{role}_token": token for role, token in vars(tokenizer.special).items()}
    config = {
        **_class_and_settings(tokenizer, takes_types),
        **{key: token for key, token in special.items() if backend.token_to_id(token) is not None},
        "model_max_length": length_limit(checkpoint.config, checkpoint.max_length, None),
    }
    write_json(folder / tokenizer_files.CONFIG, config)


def lowercases(tokenizer: Tokenizer) -> bool:
    normalizer = tokenizer.backend.normalizer
    return normalizer is not None and normalizer.normalize_str("A") == "a"


def padding_id(checkpoint: Checkpoint) -> dict[str, int]:
    """The config's `pad_token_id`, if the tokenizer has one."""
    tokenizer = checkpoint.tokenizer
    pad = tokenizer.backend.token_to_id(tokenizer.special.pad) if tokenizer else None
    return {} if pad is None else {"pad_token_id": pad}


def _class_and_settings(tokenizer: Tokenizer, takes_types: bool) -> dict[str, Any]:
    """Transformers rebuilds a named class from these settings, so any other pipeline gets the class that does not."""
    backend = tokenizer.backend
    normalizer, splitter = backend.normalizer, backend.pre_tokenizer
    if isinstance(backend.model, models.WordPiece) and isinstance(normalizer, normalizers.BertNormalizer):
        return {
            "tokenizer_class": "BertTokenizer" if takes_types else "DistilBertTokenizer",
            "do_lower_case": normalizer.lowercase,
            "strip_accents": normalizer.strip_accents,
            "tokenize_chinese_chars": normalizer.handle_chinese_chars,
        }
    if tokenizer.special == vocabularies.ROBERTA_TOKENS:
        if normalizer is None and isinstance(splitter, pre_tokenizers.ByteLevel):
            return {"tokenizer_class": "RobertaTokenizer", "add_prefix_space": splitter.add_prefix_space}
        if isinstance(backend.model, models.Unigram) and isinstance(normalizer, normalizers.Precompiled):
            return {"tokenizer_class": "XLMRobertaTokenizer"}
    has_types = takes_types and any(tokenizer.encode("a", "a").type_ids)
    inputs = ["input_ids", *(["token_type_ids"] if has_types else []), "attention_mask"]
    return {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs}
