"""A folder's tokenizer, in the files that Transformers, PaddleNLP, Google's code and Megatron read and write."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors

from bertjax.base.errors import BertjaxError, about, printable, some
from bertjax.base.files import read_optional_json, read_text, write_json
from bertjax.base.notices import notice
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.run_config import TokenizerConfig
from bertjax.core.tokenizer import SpecialTokens, Tokenizer, wordpiece
from bertjax.formats import vocabularies
from bertjax.formats.config_files import TOKENIZER_KEYS, ConfigFile

MAIN_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "sentencepiece.bpe.model")
CONFIG, SPECIAL_TOKENS, ADDED_TOKENS = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
FILES = (*MAIN_FILES, "merges.txt", CONFIG, SPECIAL_TOKENS, ADDED_TOKENS)

_WORDPIECE_CLASSES = ("Bert", "DistilBert", "Ernie", "Electra", "MobileBert", "Sbert")
_PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")  # they take tokenizer.json as it is


def find_file(folder: Path) -> Path | None:
    return next((folder / name for name in MAIN_FILES if (folder / name).exists()), None)


def read_tokenizer(path: Path, lowercase: bool | None = None, *, has_default: bool = True) -> Tokenizer:
    """Where the framework lower-cases unless told, it `has_default`, and a vocabulary without capitals is no guess."""
    config = ConfigFile(path.with_name(CONFIG))
    config.update(read_optional_json(path.with_name(SPECIAL_TOKENS)) | config)
    model = read_optional_json(path.with_name("config.json"))
    kind = str(config.get("tokenizer_class") or config.get("init_class") or model.get("tokenizer_class") or "")
    if isinstance(stated := config.get("do_lower_case"), bool) and lowercase is None:
        lowercase = stated
    with about(path):
        if path.suffix == ".model":
            backend = vocabularies.read_sentencepiece(path)
        elif path.name == "vocab.json":
            backend = vocabularies.read_byte_pairs(path, config.get("add_prefix_space") is True)
        elif path.suffix == ".json":
            backend = read_pipeline(path)
            if kind not in _PLAIN_CLASSES:
                _rebuild(backend, config)
        else:
            backend = _read_wordpiece(path, kind or "BertTokenizer", config, lowercase, has_default)
        _add_tokens(backend, config, path, model.get("vocab_size"))
        side = config.get("truncation_side") or (backend.truncation or {}).get("direction", "right")
        if side not in ("left", "right"):
            raise BertjaxError(f"truncation_side must be left or right, not {side!r}")
    if isinstance(backend.normalizer, normalizers.BertNormalizer):
        if lowercase is not None:
            backend.normalizer.lowercase = lowercase
        elif path.suffix == ".json" and kind.startswith("BertTokenizer") and not backend.normalizer.lowercase:
            conflict = f"{path} keeps case, but {CONFIG} has no do_lower_case, so Transformers would lower-case"
            notice(f"{conflict}; set tokenizer.lowercase=true to do that too")
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    tokenizer = Tokenizer(backend, _special_tokens(config, known), side)
    config.report_unread(TOKENIZER_KEYS)
    return tokenizer


def read_pipeline(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path)
    with vocabularies.library_errors(path):
        return tokenizers.Tokenizer.from_str(text)


def read_max_length(folder: Path) -> int | None:
    limit = read_optional_json(folder / CONFIG).get("model_max_length")
    return limit if type(limit) is int and limit > 0 else None


def adjust(tokenizer: Tokenizer, given: TokenizerConfig) -> Tokenizer:
    normalizer = tokenizer.backend.normalizer
    if isinstance(normalizer, normalizers.BertNormalizer):
        for key in "lowercase", "strip_accents":
            if getattr(given, key) is not None:
                setattr(normalizer, key, getattr(given, key))
    elif given.strip_accents:
        raise BertjaxError("tokenizer.strip_accents is for BERT's own tokenizer, and the model has another kind")
    elif given.lowercase:
        lowercase_first(tokenizer)
    return tokenizer


def lowercase_first(tokenizer: Tokenizer) -> None:
    """Lower-case text before the tokenizer's own steps, and change nothing else."""
    normalizer = tokenizer.backend.normalizer
    if not isinstance(normalizer, normalizers.BertNormalizer):
        steps = [normalizers.Lowercase(), *([] if normalizer is None else [normalizer])]
        tokenizer.backend.normalizer = normalizers.Sequence(steps)
    elif not normalizer.lowercase:
        normalizer.lowercase, normalizer.strip_accents = True, bool(normalizer.strip_accents)


def write_tokenizer(
    checkpoint: Checkpoint, folder: Path, *, takes_types: bool = True, needs_wordpiece: str = ""
) -> None:
    """`needs_wordpiece` names the reader, if it knows only `vocab.txt`."""
    if (tokenizer := checkpoint.tokenizer) is None:
        return
    backend = tokenizer.backend
    (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")
    if isinstance(backend.model, models.WordPiece):
        vocab = backend.get_vocab(with_added_tokens=False)
        vocabularies.write_lines(folder / "vocab.txt", vocab)
        if added := {token: index for token, index in backend.get_vocab().items() if token not in vocab}:
            write_json(folder / ADDED_TOKENS, added)
    elif needs_wordpiece:
        notice(f"{needs_wordpiece} reads only WordPiece; tokenize with the tokenizer.json beside the weights instead")
    special = {f"{role}_token": token for role, token in vars(tokenizer.special).items()}
    config = {
        **_class_and_settings(tokenizer, takes_types),
        **{key: token for key, token in special.items() if backend.token_to_id(token) is not None},
        "model_max_length": checkpoint.limit,
    }
    if tokenizer.truncation_side == "left":
        config["truncation_side"] = "left"
    if checkpoint.config.type_vocab_size == 1 and any(tokenizer.encode("a", "a").type_ids):
        config["model_input_names"] = ["input_ids", "attention_mask"]
    write_json(folder / CONFIG, config)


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
    is_framed = backend.num_special_tokens_to_add(False) > 0
    if is_framed and isinstance(backend.model, models.WordPiece) and isinstance(normalizer, normalizers.BertNormalizer):
        return {
            "tokenizer_class": "BertTokenizer" if takes_types else "DistilBertTokenizer",
            "do_lower_case": normalizer.lowercase,
            "strip_accents": normalizer.strip_accents,
            "tokenize_chinese_chars": normalizer.handle_chinese_chars,
        }
    if is_framed and tokenizer.special == vocabularies.ROBERTA_TOKENS:
        if normalizer is None and isinstance(splitter, pre_tokenizers.ByteLevel):
            return {"tokenizer_class": "RobertaTokenizer", "add_prefix_space": splitter.add_prefix_space}
        if isinstance(backend.model, models.Unigram) and isinstance(normalizer, normalizers.Precompiled):
            return {"tokenizer_class": "XLMRobertaTokenizer"}
    has_types = takes_types and any(tokenizer.encode("a", "a").type_ids)
    inputs = ["input_ids", *(["token_type_ids"] if has_types else []), "attention_mask"]
    return {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs}


def _special_tokens(config: Mapping[str, Any], known: Collection[str]) -> SpecialTokens:
    is_roberta = vocabularies.ROBERTA_TOKENS.cls in known and SpecialTokens.cls not in known
    defaults = vars(vocabularies.ROBERTA_TOKENS if is_roberta else SpecialTokens())
    return SpecialTokens(**{role: _content(config.get(f"{role}_token") or token) for role, token in defaults.items()})


def _read_wordpiece(
    path: Path, kind: str, config: Mapping[str, Any], lowercase: bool | None, has_default: bool
) -> tokenizers.Tokenizer:
    vocab = vocabularies.read_lines(path)
    if kind.partition("Tokenizer")[0] not in _WORDPIECE_CLASSES:
        notice(f"{path} is for a {printable(kind)}, and bertjax splits words as BERT does, so the ids may differ")
    is_guess = lowercase is None
    if lowercase is None:
        words = (token for token in vocab if token.isalpha())  # leaves out [CLS] and its like
        lowercase = all(word == word.lower() for word in words)
    try:
        tokenizer = wordpiece(
            vocab,
            lowercase=lowercase,
            strip_accents=config.get("strip_accents"),
            split_chinese=config.get("tokenize_chinese_chars", True),
            special=_special_tokens(config, vocab),
        )
    except TypeError as error:
        raise BertjaxError(f"{CONFIG} is not valid: {error}") from None
    if is_guess and not lowercase:
        notice(f"{path} has capitals, so text keeps its case; set tokenizer.lowercase=true if it should not")
    elif is_guess and not has_default:
        notice(f"{path} has no capitals, so text is lower-cased; set tokenizer.lowercase=false if it should not be")
    return tokenizer.backend


def _rebuild(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """Transformers' named classes build these parts from their settings, whatever tokenizer.json holds."""
    normalizer, splitter = backend.normalizer, backend.pre_tokenizer
    special = _special_tokens(config, [token.content for token in backend.get_added_tokens_decoder().values()])
    with vocabularies.library_errors(Path(CONFIG)):
        if isinstance(normalizer, normalizers.BertNormalizer):
            normalizer.strip_accents = config.get("strip_accents", normalizer.strip_accents)
            normalizer.handle_chinese_chars = config.get("tokenize_chinese_chars", normalizer.handle_chinese_chars)
        if isinstance(splitter, pre_tokenizers.ByteLevel):
            splitter.add_prefix_space = config.get("add_prefix_space", splitter.add_prefix_space)
        elif isinstance(backend.model, models.Unigram) and config.get("add_prefix_space") is False:
            notice(f"{CONFIG} sets add_prefix_space=false, which bertjax does not apply to this kind of tokenizer")
        sep, cls = backend.token_to_id(special.sep), backend.token_to_id(special.cls)
        if not backend.num_special_tokens_to_add(False) and sep is not None and cls is not None:
            is_bert = isinstance(backend.model, models.WordPiece)
            frame = processors.BertProcessing if is_bert else processors.RobertaProcessing
            backend.post_processor = frame((special.sep, sep), (special.cls, cls))
        backend.add_special_tokens(_unmarked(backend, vars(special).values()))


def _add_tokens(backend: tokenizers.Tokenizer, config: Mapping[str, Any], path: Path, rows: object) -> None:
    """The tokens that were added after the vocabulary was trained. `rows` is how many the model embeds, if known."""
    listed = read_optional_json(path.with_name(ADDED_TOKENS))
    added = {index: {"content": token} for token, index in listed.items() if isinstance(index, int)}
    with vocabularies.library_errors(path.with_name(CONFIG)):
        added |= {int(index): dict(token) for index, token in (config.get("added_tokens_decoder") or {}).items()}
        groups = (config.get(f"{kind}_special_tokens") or () for kind in ("additional", "extra"))
        extra = [_content(one) for group in groups for one in (group.values() if isinstance(group, dict) else group)]
        size = backend.get_vocab_size() if added else 0
        for index, token in sorted(added.items()):
            is_new = backend.token_to_id(token["content"]) is None
            if path.name == "tokenizer.json" and (not is_new or index != size or index == rows):
                continue  # the list is a copy of its own, or was left by another tokenizer
            if is_new or "special" in token:
                fields: dict[str, Any] = {"special": token["content"] in extra} | token
                fields.pop("__type", None)
                backend.add_tokens([tokenizers.AddedToken(**fields)])
                size += is_new
            if backend.token_to_id(token["content"]) != index:
                raise BertjaxError("the ids of its added tokens do not follow on from the vocabulary's")
        backend.add_special_tokens(_unmarked(backend, extra))
        wanted = dict.fromkeys([*(token["content"] for token in added.values()), *extra])
    if lost := [token for token in wanted if backend.token_to_id(token) is None]:
        notice(f"{path.parent}: the added tokens {some(lost)} have no place in the vocabulary, so they are plain text")


def _unmarked(backend: tokenizers.Tokenizer, tokens: Iterable[str]) -> list[str]:
    """Those that are in the vocabulary, and would still be split like other text."""
    marked = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    return [token for token in tokens if token not in marked and backend.token_to_id(token) is not None]


def _content(token: Any) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)
