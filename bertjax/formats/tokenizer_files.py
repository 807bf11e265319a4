"""A folder's tokenizer, in the files that Transformers, PaddleNLP, Google's code and Megatron read and write."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors

from bertjax.base.errors import BertjaxError, about, some
from bertjax.base.files import read_optional_json, read_text, write_json
from bertjax.base.notices import notice
from bertjax.core import unrun
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.run_config import TokenizerConfig
from bertjax.core.tokenizer import SpecialTokens, Tokenizer, wordpiece
from bertjax.formats import sentencepiece, vocabularies
from bertjax.formats.config_files import TOKENIZER_KEYS, ConfigFile

_SHARED_NAMES = ("spm.model", "spiece.model")  # which tokenizers of other kinds use too
MAIN_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "sentencepiece.bpe.model", *_SHARED_NAMES)
CONFIG, SPECIAL_TOKENS, ADDED_TOKENS = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
FILES = (*MAIN_FILES, "merges.txt", CONFIG, SPECIAL_TOKENS, ADDED_TOKENS)

# Transformers' classes, without "Tokenizer" and what follows it.
_WORDPIECE_CLASSES = (
    *("Bert", "DistilBert", "Ernie", "Electra", "MobileBert", "Sbert", "MPNet", "ConvBert", "SqueezeBert"),
    *("LayoutLM", "Lxmert", "RetriBert", "DPRQuestionEncoder", "DPRContextEncoder"),
)
_PLAIN_CLASSES = ("PreTrained", "TokenizersBackend")  # they take tokenizer.json as it is
_CLASS_OF_MODEL = {"albert": "Albert", "deberta-v2": "DebertaV2", "mpnet": "MPNet"}
_HARMLESS_KEYS = (*TOKENIZER_KEYS, "unk_id", 'vocab_type="spm"', "remove_space=true")
_STAND_INS = {"cls": "bos_token", "sep": "eos_token"}


def find_file(folder: Path) -> Path | None:
    path = next((folder / name for name in MAIN_FILES if (folder / name).exists()), None)
    if path and path.name in _SHARED_NAMES:
        model = read_optional_json(folder / "config.json")
        kind = _class_name(read_optional_json(folder / CONFIG), model) or model.get("model_type")
        if kind and kind not in sentencepiece.CLASSES:
            return None
    return path


def read_tokenizer(path: Path, lowercase: bool | None = None, *, has_default: bool = True) -> Tokenizer:
    """Where the framework lower-cases unless told, it `has_default`, and a vocabulary without capitals is no guess."""
    config = ConfigFile(path.with_name(CONFIG))
    config.update(read_optional_json(path.with_name(SPECIAL_TOKENS)) | config)
    model = read_optional_json(path.with_name("config.json"))
    kind = _class_name(config, model)
    if isinstance(stated := config.get("do_lower_case"), bool) and lowercase is None:
        lowercase = stated
    with about(path):
        if path.suffix == ".model":
            backend, kind = _read_sentencepiece(path, kind)
        elif path.name == "vocab.json":
            backend = vocabularies.read_byte_pairs(path, config.get("add_prefix_space") is True)
        elif path.suffix == ".json":
            backend = read_pipeline(path)
        else:
            backend = _read_wordpiece(path, kind, config, lowercase, has_default)
        if kind in sentencepiece.CLASSES and isinstance(backend.model, models.Unigram):
            _rebuild_unigram(backend, kind, config, lowercase)
        elif path.suffix == ".json" and path.name != "vocab.json" and kind not in _PLAIN_CLASSES:
            _rebuild(backend, kind, config)
        _add_tokens(backend, config, path, model.get("vocab_size"))
        side = config.get("truncation_side") or (backend.truncation or {}).get("direction", "right")
        if side not in ("left", "right"):
            raise BertjaxError(f"truncation_side must be left or right, not {side!r}")
    if isinstance(backend.normalizer, normalizers.BertNormalizer):
        if lowercase is not None:
            backend.normalizer.lowercase = lowercase
        elif path.suffix == ".json" and kind == "Bert" and not backend.normalizer.lowercase:
            conflict = f"{path} keeps case, but {CONFIG} has no do_lower_case, so Transformers would lower-case"
            notice(f"{conflict}; set tokenizer.lowercase=true to do that too")
    tokenizer = Tokenizer(backend, _special_tokens(config, kind, _added(backend)), side)
    config.report_unread(_HARMLESS_KEYS)
    return tokenizer


def read_pipeline(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path)
    with vocabularies.library_errors(path):
        return tokenizers.Tokenizer.from_str(text)


def read_max_length(folder: Path) -> int | None:
    limit = read_optional_json(folder / CONFIG).get("model_max_length")
    return limit if type(limit) is int and limit > 0 else None


def adjust(tokenizer: Tokenizer, given: TokenizerConfig) -> Tokenizer:
    normalizer, kind = tokenizer.backend.normalizer, type(tokenizer.backend.model).__name__
    if given.kind not in (None, kind.lower()):
        raise BertjaxError(f"tokenizer.kind={given.kind} is for a new vocabulary, and there is a {kind} one already")
    if isinstance(normalizer, normalizers.BertNormalizer):
        for key in "lowercase", "strip_accents":
            if getattr(given, key) is not None:
                setattr(normalizer, key, getattr(given, key))
        return tokenizer
    done = {"lowercase": lowercases(tokenizer), "strip_accents": _normalized(tokenizer, "\u00e9") == "e"}
    if given.strip_accents and not done["strip_accents"]:
        raise BertjaxError("tokenizer.strip_accents is for BERT's own tokenizer, and the model has another kind")
    if given.lowercase and not done["lowercase"]:
        lowercase_first(tokenizer)
    for key, is_done in done.items():
        if is_done and getattr(given, key) is False:
            raise BertjaxError(f"that step is a fixed part of this model's tokenizer, so leave tokenizer.{key} out")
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
    if tokenizer.special.cls != SpecialTokens.cls:
        special |= {other: special[f"{role}_token"] for role, other in _STAND_INS.items()}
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
    return _normalized(tokenizer, "A") == "a"


def padding_id(checkpoint: Checkpoint) -> dict[str, int]:
    """The config's `pad_token_id`, if the tokenizer has one."""
    tokenizer = checkpoint.tokenizer
    pad = tokenizer.backend.token_to_id(tokenizer.special.pad) if tokenizer else None
    return {} if pad is None else {"pad_token_id": pad}


def _normalized(tokenizer: Tokenizer, text: str) -> str:
    normalizer = tokenizer.backend.normalizer
    return normalizer.normalize_str(text) if normalizer else text


def _class_name(config: Mapping[str, Any], model: Mapping[str, Any]) -> str:
    stated = str(config.get("tokenizer_class") or config.get("init_class") or model.get("tokenizer_class") or "")
    return stated.partition("Tokenizer")[0] or stated or _CLASS_OF_MODEL.get(str(model.get("model_type")), "")


def _class_and_settings(tokenizer: Tokenizer, takes_types: bool) -> dict[str, Any]:
    """Transformers rebuilds a named class from these settings, so any other pipeline gets the class that does not."""
    backend = tokenizer.backend
    normalizer, splitter = backend.normalizer, backend.pre_tokenizer
    is_framed = backend.num_special_tokens_to_add(False) > 0
    if is_framed and isinstance(backend.model, models.WordPiece) and isinstance(normalizer, normalizers.BertNormalizer):
        kind = "Bert" if takes_types else "DistilBert"
        kind = "MPNet" if isinstance(backend.post_processor, processors.RobertaProcessing) else kind
        return {
            "tokenizer_class": f"{kind}Tokenizer",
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


def _special_tokens(config: Mapping[str, Any], kind: str, known: Collection[str]) -> SpecialTokens:
    """Each is the one that the config names, or else the first of its usual spellings that is `known`."""
    spellings = [SpecialTokens(), vocabularies.ROBERTA_TOKENS]
    if kind == "MPNet":  # whose vocabulary has both
        spellings.insert(0, vocabularies.MPNET_TOKENS)
    spellings.sort(key=lambda spelling: spelling.cls not in known)

    def choose(role: str) -> str:
        usual = [getattr(spelling, role) for spelling in spellings]
        found = next((token for token in usual if token in known), None)
        return _content(config.get(f"{role}_token") or found or config.get(_STAND_INS.get(role, "")) or usual[0])

    return SpecialTokens(*map(choose, vars(SpecialTokens())))


def _added(backend: tokenizers.Tokenizer) -> set[str]:
    return {token.content for token in backend.get_added_tokens_decoder().values()}


def _read_sentencepiece(path: Path, kind: str) -> tuple[tokenizers.Tokenizer, str]:
    model = sentencepiece.read(path)
    if kind not in sentencepiece.CLASSES:
        stated, kind = kind, model.likely_class
        if kind not in sentencepiece.CLASSES:
            return sentencepiece.as_xlm_roberta(model, path), kind
        if stated:
            unrun.report(f"the {stated}Tokenizer that {path} is for")
    return sentencepiece.as_it_is(model, path), kind


def _read_wordpiece(
    path: Path, kind: str, config: Mapping[str, Any], lowercase: bool | None, has_default: bool
) -> tokenizers.Tokenizer:
    vocab = vocabularies.read_lines(path)
    if kind not in ("", *_WORDPIECE_CLASSES, *_PLAIN_CLASSES, *sentencepiece.CLASSES):
        unrun.report(f"the {kind}Tokenizer that {path} is for")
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
            special=_special_tokens(config, kind, vocab),
        )
    except TypeError as error:
        raise BertjaxError(f"{CONFIG} is not valid: {error}") from None
    if is_guess and not lowercase:
        notice(f"{path} has capitals, so text keeps its case; set tokenizer.lowercase=true if it should not")
    elif is_guess and not has_default:
        notice(f"{path} has no capitals, so text is lower-cased; set tokenizer.lowercase=false if it should not be")
    if kind == "MPNet":
        _frame(tokenizer.backend, tokenizer.special, processors.RobertaProcessing)
    return tokenizer.backend


def _rebuild_unigram(backend: tokenizers.Tokenizer, kind: str, config: ConfigFile, lowercase: bool | None) -> None:
    if lowercase is not None:
        config["do_lower_case"] = lowercase
    special = _special_tokens(config, kind, backend.get_vocab())
    with vocabularies.library_errors(Path(CONFIG)):
        sentencepiece.rebuild(backend, kind, config, special)
        backend.add_special_tokens(_unmarked(backend, vars(special).values()))


def _rebuild(backend: tokenizers.Tokenizer, kind: str, config: Mapping[str, Any]) -> None:
    """Transformers' named classes build these parts from their settings, whatever tokenizer.json holds."""
    normalizer, splitter = backend.normalizer, backend.pre_tokenizer
    special = _special_tokens(config, kind, _added(backend))
    with vocabularies.library_errors(Path(CONFIG)):
        if isinstance(normalizer, normalizers.BertNormalizer):
            normalizer.strip_accents = config.get("strip_accents", normalizer.strip_accents)
            normalizer.handle_chinese_chars = config.get("tokenize_chinese_chars", normalizer.handle_chinese_chars)
        if isinstance(splitter, pre_tokenizers.ByteLevel):
            splitter.add_prefix_space = config.get("add_prefix_space", splitter.add_prefix_space)
        elif isinstance(backend.model, models.Unigram) and config.get("add_prefix_space") is False:
            unrun.report(f"add_prefix_space=false in the {CONFIG} of a SentencePiece tokenizer")
        if kind == "MPNet" or not backend.num_special_tokens_to_add(False):
            is_bert = isinstance(backend.model, models.WordPiece) and kind != "MPNet"
            _frame(backend, special, processors.BertProcessing if is_bert else processors.RobertaProcessing)
        backend.add_special_tokens(_unmarked(backend, vars(special).values()))


def _frame(backend: tokenizers.Tokenizer, special: SpecialTokens, processor: type) -> None:
    sep, cls = backend.token_to_id(special.sep), backend.token_to_id(special.cls)
    if sep is not None and cls is not None:
        backend.post_processor = processor((special.sep, sep), (special.cls, cls))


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
