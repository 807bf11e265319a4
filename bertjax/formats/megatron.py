"""A checkpoint folder as Megatron-LM saves it, or the zip that NVIDIA ships one in."""

import math
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bertjax.architectures import bert_config, remap
from bertjax.base.errors import BertjaxError, some
from bertjax.base.files import read_text
from bertjax.base.notices import notice
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.model_config import ModelConfig
from bertjax.core.tokenizer import Tokenizer
from bertjax.formats import exporting, labels, tokenizer_files
from bertjax.formats.containers import torch
from bertjax.formats.containers.pickles import Inert
from bertjax.formats.containers.stored import parsing
from bertjax.formats.importing import Format, Overrides, assemble, read_weights
from bertjax.formats.megatron_names import QKV_ORDERS, MegatronNames
from bertjax.formats.megatron_ranks import FILE, RANK_FOLDER, Ranks, parallel_sizes

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"
# The dicts that Megatron nests its state in. Within each, names are dotted.
_NESTED = (
    *(f"language_model.embedding.{table}_embeddings" for table in ("word", "position", "tokentype")),
    *("language_model.encoder", "language_model.pooler"),
    *("lm_head", "binary_head", "classification_head", "multichoice_head"),
)

# The command-line arguments that it saves with a checkpoint.
POST_NORM = "apply_residual_connection_post_layernorm"
TRUE_VOCAB_SIZE = "unpadded_vocab_size"  # ours: Megatron asks its tokenizer
LOWERCASE = {"BertWordPieceLowerCase": True, "BertWordPieceCase": False}
VOCAB_MULTIPLE = 128
_KEYS = {
    "hidden_size": "hidden_size",
    "num_layers": "num_layers",
    "num_heads": "num_attention_heads",
    "norm_epsilon": "layernorm_epsilon",
    "dropout": "hidden_dropout",
    "attention_dropout": "attention_dropout",
    "init_std": "init_method_std",
}
_REQUIRED = {
    "position_embedding_type": "learned_absolute",
    "use_rotary_position_embeddings": False,
    "normalization": "LayerNorm",
    "apply_layernorm_1p": False,
    "layernorm_zero_centered_gamma": False,
    "swiglu": False,
    "squared_relu": False,
    "quick_geglu": False,
    "group_query_attention": False,
}


def _find(folder: Path) -> Path | None:
    """Return one rank's file, given the root folder, an iteration's or a rank's."""
    folder = _latest_save(folder)
    if any(folder.glob("*.distcp")):
        raise BertjaxError(f"{folder} is in Megatron's torch_dist format; save it again with --ckpt-format torch")
    if (folder / FILE).exists():
        return folder / FILE
    return min((rank / FILE for rank in folder.iterdir() if RANK_FOLDER.fullmatch(rank.name)), default=None)


def _latest_save(folder: Path) -> Path:
    """Return the iteration that the tracker file names, or else the only one, or else the folder itself."""
    if (folder / TRACKER).exists():
        latest = read_text(folder / TRACKER).strip()
        if latest == RELEASE:
            save = folder / RELEASE
        elif latest.isdecimal() and len(latest) < 20:
            save = folder / f"iter_{int(latest):07d}"
        else:
            raise BertjaxError(f"{folder / TRACKER} must hold an iteration number or {RELEASE!r}")
        if not save.is_dir():
            raise BertjaxError(f"{save} is missing, though {TRACKER} names it")
        return save
    saves = [*folder.glob(f"{RELEASE}/"), *sorted(folder.glob("iter_[0-9]*/"))]
    if len(saves) > 1:
        raise BertjaxError(f"{folder} has no {TRACKER} to choose from {some(save.name for save in saves)}; name one")
    return saves[0] if saves else folder


def _is_megatron(path: Path) -> bool:
    """Return whether this file, whatever its name, is one rank of a Megatron checkpoint."""
    if path.suffix not in torch.SUFFIXES:
        return False
    content = torch.open_archive(path).content
    if not isinstance(content, dict):
        return False
    model = content.get("model")
    return isinstance(model, dict) and ("language_model" in model or "embedding.word_embeddings.weight" in model)


def read(given: Path, overrides: Overrides) -> Checkpoint | None:
    """Read a folder, one rank's file or a zip. Return None if it is not Megatron's."""
    if given.suffix == ".zip" and given.is_file():
        return _read_zip(given, overrides)
    path = None
    if given.is_dir():
        path = _find(given)
    elif _is_megatron(given):
        path = given
    if path is None:
        return None
    root = path.absolute().parent
    if RANK_FOLDER.fullmatch(root.name):
        root = root.parent
        if tokenizer_files.find_file(root) is None and (root.name == RELEASE or root.name.startswith("iter_")):
            root = root.parent
    return _read(path, Ranks.read(path.absolute()), root, overrides)


def _read_zip(path: Path, overrides: Overrides) -> Checkpoint:
    with tempfile.TemporaryDirectory() as scratch:
        with parsing(path, "zip"), zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if Path(member.filename).name == FILE]
            if len({Path(member.filename).parent.parent for member in members}) != 1:
                raise BertjaxError(f"{path} is not a zip of one Megatron checkpoint; unpack it and name the folder")
            torch.check_expansion(path, sum(member.file_size for member in members))
            files = [Path(archive.extract(member, scratch)) for member in members]
        return _read(path, Ranks.read(files[0]), path.parent, overrides)


def write(checkpoint: Checkpoint, folder: Path) -> None:
    """Write the model as a release checkpoint of one rank."""
    checkpoint = exporting.with_token_types(checkpoint)
    config = checkpoint.config
    tensors = checkpoint.tensors
    tokenizer = checkpoint.tokenizer
    exporting.require_blocks(config)
    exporting.require(
        checkpoint,
        norm_position=("pre", "post"),
        activation=("gelu_erf", "gelu_tanh"),
        masked_lm_activation=("gelu_erf", config.activation),
        pooler_activation=("tanh",),
    )
    padded_size = config.vocab_size + -config.vocab_size % VOCAB_MULTIPLE
    is_post_norm = config.norm_position == "post"
    layout = MegatronNames(
        config.num_layers,
        config.num_heads,
        vocab_size=config.vocab_size,
        padded_size=padded_size,
        is_post_norm=is_post_norm,
    )
    model = _nest(remap.write(tensors, layout.table(), config.num_layers))
    lowercase = tokenizer is None or tokenizer_files.lowercases(tokenizer)
    args = {
        **_write_args(config, padded_size),
        **labels.write_task(checkpoint),
        "tokenizer_type": next(name for name, lowers in LOWERCASE.items() if lowers == lowercase),
        "bert_binary_head": "binary_head" in model,
    }
    rank = folder / RELEASE / "mp_rank_00"
    rank.mkdir(parents=True)
    saved = {"args": Inert("argparse.Namespace", (), args), "checkpoint_version": 3.0, "iteration": 0, "model": model}
    torch.write(rank / FILE, saved)
    (folder / TRACKER).write_text(RELEASE)
    tokenizer_files.write_tokenizer(checkpoint, folder, needs_wordpiece="Megatron's BERT")
    exporting.report_losses(checkpoint, "megatron")
    if "lm_head" in model and "binary_head" not in model and tensors["encoder/embeddings/types"][0].any():
        notice("without a next-sentence head, Megatron's pretraining script drops the token types that the model uses")
    if is_post_norm:
        notice(
            "the model is post-norm: run it in Megatron's legacy BERT with --apply-residual-connection-post-layernorm; "
            "megatron-core and Transformers' converter ignore that flag"
        )


def _read_args(args: Mapping[str, Any], version: int, is_core: bool) -> dict[str, Any]:
    """Return the fields of `ModelConfig` that `args` gives. The oldest checkpoints have none, and get the defaults."""
    bert_config.check(args, _REQUIRED)
    stated = {ours: args[theirs] for ours, theirs in _KEYS.items() if args.get(theirs) is not None}
    # The fused kernel computes the tanh GELU, in the layers only. It came, switched on, just before version 1.
    is_fused = args.get("bias_gelu_fusion", not args and version > 0)
    is_openai = args.get("openai_gelu")
    activation = "gelu_tanh" if is_fused or is_openai else "gelu_erf"
    head_activation = "gelu_tanh" if is_openai and not is_core else "gelu_erf"
    is_post_norm = args.get(POST_NORM) and not is_core  # megatron-core ignores the flag
    return stated | {
        "activation": activation,
        "masked_lm_activation": None if head_activation == activation else head_activation,
        "norm_epsilon": stated.get("norm_epsilon") or args.get("norm_epsilon") or 1e-5,
        "norm_position": "post" if is_post_norm else "pre",
        "classifier_dropout": stated.get("dropout", ModelConfig.dropout),
    }


def _write_args(config: ModelConfig, padded_size: int) -> dict[str, Any]:
    """Return the command-line arguments with which Megatron would build this model."""
    is_tanh = config.activation == "gelu_tanh"
    head_activation = config.masked_lm_activation or config.activation
    return {theirs: getattr(config, ours) for ours, theirs in _KEYS.items()} | {
        "norm_epsilon": config.norm_epsilon,
        "ffn_hidden_size": config.intermediate_size,
        "kv_channels": config.head_size,
        "max_position_embeddings": config.max_positions,
        "seq_length": config.max_positions,
        "make_vocab_size_divisible_by": VOCAB_MULTIPLE,
        "padded_vocab_size": padded_size,
        TRUE_VOCAB_SIZE: config.vocab_size,
        "openai_gelu": is_tanh and head_activation == "gelu_tanh",
        "bias_gelu_fusion": is_tanh and head_activation != "gelu_tanh",
        POST_NORM: config.norm_position == "post",
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
    }


def _nest(tensors: remap.Tensors) -> dict[str, Any]:
    """Put the tensors into the nested dicts that Megatron loads."""
    model: dict[str, Any] = {}
    for name in sorted(tensors, key=_place):
        scope = next(scope for scope in _NESTED if name.startswith(f"{scope}."))
        branch = model
        for part in scope.split("."):
            branch = branch.setdefault(part, {})
        branch[name.removeprefix(f"{scope}.")] = tensors[name]
    return model


def _place(name: str) -> float:
    """Return a tensor's place in Megatron's order, on which Transformers' converter relies: the final norm is last."""
    layer = name.partition(".layers.")[2].partition(".")[0]
    return int(layer) if layer else math.inf


def _read(path: Path, ranks: Ranks, root: Path, overrides: Overrides) -> Checkpoint:
    """Build the checkpoint from its ranks. `root` is the folder in which its vocabulary may lie."""
    args = ranks.args
    names = ranks.tensors[0]
    if not isinstance(ranks.version, int | float) or ranks.version not in QKV_ORDERS:
        raise BertjaxError(f"its checkpoint_version is {ranks.version!r}, and bertjax knows the versions up to 3.0")
    has_types = any("tokentype_embeddings" in name or "pooler." in name for name in names)
    if not has_types and not any(name.startswith("lm_head.") for name in names):
        raise BertjaxError("this is not a BERT: like a GPT, it has no token types, pooler or masked-LM head")
    is_core = not any(name.startswith("language_model.") for name in names)
    stated = _read_args(args, int(ranks.version), is_core)
    heads = overrides.num_heads(stated)
    tokenizer = _find_tokenizer(root, args, overrides)
    layout = MegatronNames(
        ranks.layers,
        heads,
        int(ranks.version),
        len(ranks.tensors),
        _true_vocab_size(path, args, tokenizer),
        has_types=has_types,
        is_post_norm=(overrides.architecture.norm_position or stated["norm_position"]) == "post",
    )
    table = layout.table()
    closed = ("language_model.", "embedding.", "encoder.", "decoder.")
    weights = read_weights(path, ranks.merged(table), table, stated.get("num_layers"), closed)
    if not args and overrides.architecture.activation is None:
        notice(
            f"{path} has no args; using {stated['activation']}, its release's default (architecture.activation sets it)"
        )
    return assemble("megatron", weights, stated, args, overrides, tokenizer)


def _find_tokenizer(root: Path, args: Mapping[str, Any], overrides: Overrides) -> Tokenizer | None:
    """Read the folder's tokenizer or, if it has none by a usual name, the vocabulary that `args` names."""
    vocab_file = root / str(args.get("vocab_file")).rpartition("/")[2][-200:]
    lowercase = LOWERCASE.get(str(args.get("tokenizer_type")))
    is_only_vocabulary = (
        tokenizer_files.find_file(root) is None and vocab_file.suffix == ".txt" and vocab_file.is_file()
    )
    path = vocab_file if is_only_vocabulary else root
    return overrides.find_tokenizer(path, lowercase, has_default=False)


def _true_vocab_size(path: Path, args: Mapping[str, Any], tokenizer: Tokenizer | None) -> int | None:
    """Return how many of the word table's rows are real tokens, if that can be known."""
    size = args.get(TRUE_VOCAB_SIZE)
    if type(size) is int and size > 0:
        return size
    if tokenizer is None:
        notice(f"{path} has no vocab.txt, so the rows that pad its vocabulary stay; tokenizer.source can name one")
        return None
    padded = args.get("padded_vocab_size")
    multiple = args.get("make_vocab_size_divisible_by")
    ranks = parallel_sizes(args)[0]
    if type(padded) is type(multiple) is type(ranks) is int and padded - tokenizer.vocab_size >= multiple * ranks:
        notice(
            f"{path}: {tokenizer.vocab_size} tokens would not be padded to its {padded} rows; is this its vocabulary?"
        )
    return tokenizer.vocab_size


FORMAT = Format(read, {"megatron": write}, files=(TRACKER, f"{RELEASE}/mp_rank_*/*"), pointer=TRACKER)
