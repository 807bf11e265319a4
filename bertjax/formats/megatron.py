"""A checkpoint folder as Megatron-LM saves it, or the zip that NVIDIA ships one in."""

import math
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bertjax.base.errors import BertjaxError, some
from bertjax.base.files import read_text
from bertjax.base.notices import notice
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.schema import flatten
from bertjax.core.tokenizer import Tokenizer
from bertjax.formats import exporting, labels, megatron_args, remap, tokenizer_files, tokenizer_writer
from bertjax.formats import megatron_names as megatron
from bertjax.formats.containers import torch
from bertjax.formats.containers.pickles import Inert
from bertjax.formats.containers.stored import parsing
from bertjax.formats.importing import Request, Weights, head_count
from bertjax.formats.megatron_ranks import FILE, RANK_FOLDER, Ranks

TRACKER, RELEASE = "latest_checkpointed_iteration.txt", "release"
# The dicts that Megatron nests its state in. Within each, names are dotted.
_NESTED = (
    *(f"language_model.embedding.{table}_embeddings" for table in ("word", "position", "tokentype")),
    *("language_model.encoder", "language_model.pooler"),
    *("lm_head", "binary_head", "classification_head", "multichoice_head"),
)


def find(folder: Path) -> Path | None:
    """One rank's file, from the root folder, an iteration's or a rank's."""
    if (folder / TRACKER).exists():
        latest = read_text(folder / TRACKER).strip()
        if latest != RELEASE and not (latest.isdecimal() and len(latest) < 20):
            raise BertjaxError(f"{folder / TRACKER} must hold an iteration number or {RELEASE!r}")
        folder = folder / (latest if latest == RELEASE else f"iter_{int(latest):07d}")
        if not folder.is_dir():
            raise BertjaxError(f"{folder} is missing, though {TRACKER} names it")
    elif len(saves := [*folder.glob(f"{RELEASE}/"), *sorted(folder.glob("iter_[0-9]*/"))]) > 1:
        raise BertjaxError(f"{folder} has no {TRACKER} to choose from {some(save.name for save in saves)}; name one")
    elif saves:
        folder = saves[0]
    if any(folder.glob("*.distcp")):
        raise BertjaxError(f"{folder} is in Megatron's torch_dist format; save it again with --ckpt-format torch")
    if (folder / FILE).exists():
        return folder / FILE
    return min((rank / FILE for rank in folder.iterdir() if RANK_FOLDER.fullmatch(rank.name)), default=None)


def is_megatron(path: Path) -> bool:
    """Whether a PyTorch file of any name is one."""
    content = torch.open_archive(path).content
    model = content.get("model") if isinstance(content, dict) else None
    return isinstance(model, dict) and ("language_model" in model or "embedding.word_embeddings.weight" in model)


def read(path: Path, request: Request) -> Checkpoint:
    root = path.absolute().parent
    if RANK_FOLDER.fullmatch(root.name):
        root = root.parent
        if tokenizer_files.find_file(root) is None and (root.name == RELEASE or root.name.startswith("iter_")):
            root = root.parent
    return _read(path, Ranks.read(path.absolute()), root, request)


def read_zip(path: Path, request: Request) -> Checkpoint:
    with tempfile.TemporaryDirectory() as scratch:
        with parsing(path, "zip"), zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if Path(member.filename).name == FILE]
            if len({Path(member.filename).parent.parent for member in members}) != 1:
                raise BertjaxError(f"{path} is not a zip of one Megatron checkpoint; unpack it and name the folder")
            torch.check_expansion(path, sum(member.file_size for member in members))
            files = [Path(archive.extract(member, scratch)) for member in members]
        return _read(path, Ranks.read(files[0]), path.parent, request)


def write(checkpoint: Checkpoint, folder: Path) -> None:
    checkpoint = exporting.with_token_types(checkpoint)
    config, tensors, tokenizer = checkpoint.config, flatten(checkpoint.params), checkpoint.tokenizer
    exporting.require(
        checkpoint,
        activation=("gelu_erf", "gelu_tanh"),
        masked_lm_activation=("gelu_erf", config.activation),
        pooler_activation=("tanh",),
    )
    padded_size = config.vocab_size + -config.vocab_size % megatron_args.VOCAB_MULTIPLE
    is_post_norm = config.norm_position == "post"
    dialect = megatron.Dialect(
        config.num_layers,
        config.num_heads,
        vocab_size=config.vocab_size,
        padded_size=padded_size,
        is_post_norm=is_post_norm,
    )
    model = _nest(remap.write(tensors, dialect.table(), config.num_layers))
    lowercase = tokenizer is None or tokenizer_writer.lowercases(tokenizer)
    args = {
        **megatron_args.write(config, padded_size),
        **labels.write_task(tensors, checkpoint.task),
        "tokenizer_type": next(name for name, lowers in megatron_args.LOWERCASE.items() if lowers == lowercase),
        "bert_binary_head": "binary_head" in model,
    }
    rank = folder / RELEASE / "mp_rank_00"
    rank.mkdir(parents=True)
    saved = {"args": Inert("argparse.Namespace", (), args), "checkpoint_version": 3.0, "iteration": 0, "model": model}
    torch.write(rank / FILE, saved)
    (folder / TRACKER).write_text(RELEASE)
    tokenizer_writer.write(checkpoint, folder, needs_wordpiece="Megatron's BERT")
    exporting.report_lost_pooling(checkpoint, "megatron")
    if "lm_head" in model and "binary_head" not in model and tensors["encoder/embeddings/types"][0].any():
        notice("without a next-sentence head, Megatron's pretraining script drops the token types that the model uses")
    if is_post_norm:
        notice(
            "the model is post-norm: run it in Megatron's legacy BERT with --apply-residual-connection-post-layernorm; "
            "megatron-core and Transformers' converter ignore that flag"
        )


def _nest(tensors: remap.Tensors) -> dict[str, Any]:
    model: dict[str, Any] = {}
    for name in sorted(tensors, key=_place):
        scope = next(scope for scope in _NESTED if name.startswith(f"{scope}."))
        branch = model
        for part in scope.split("."):
            branch = branch.setdefault(part, {})
        branch[name.removeprefix(f"{scope}.")] = tensors[name]
    return model


def _place(name: str) -> float:
    """Transformers' converter relies on Megatron's own order: layer by layer, and the final norm last."""
    layer = name.partition(".layers.")[2].partition(".")[0]
    return int(layer) if layer else math.inf


def _read(path: Path, ranks: Ranks, root: Path, request: Request) -> Checkpoint:
    args, names = ranks.args, ranks.tensors[0]
    if not isinstance(ranks.version, int | float) or ranks.version not in megatron.QKV_ORDERS:
        raise BertjaxError(f"its checkpoint_version is {ranks.version!r}, and bertjax knows the versions up to 3.0")
    has_types = any("tokentype_embeddings" in name or "pooler." in name for name in names)
    if not has_types and not any(name.startswith("lm_head.") for name in names):
        raise BertjaxError("this is not a BERT: like a GPT, it has no token types, pooler or masked-LM head")
    is_core = not any(name.startswith("language_model.") for name in names)
    stated = megatron_args.read(args, int(ranks.version), is_core)
    heads = request.architecture.num_heads or head_count(stated)
    tokenizer = _find_tokenizer(root, args, request)
    dialect = megatron.Dialect(
        ranks.layers,
        heads,
        int(ranks.version),
        len(ranks.tensors),
        _true_vocab_size(path, args, tokenizer),
        has_types=has_types,
        is_post_norm=(request.architecture.norm_position or stated["norm_position"]) == "post",
    )
    table, closed = dialect.table(), ("language_model.", "embedding.", "encoder.", "decoder.")
    weights = Weights.read(path, ranks.merged(table), table, stated.get("num_layers"), closed)
    if not args and request.architecture.activation is None:
        notice(
            f"{path} has no args; using {stated['activation']}, its release's default (architecture.activation sets it)"
        )
    return weights.checkpoint("megatron", stated, args, request, tokenizer)


def _find_tokenizer(root: Path, args: Mapping[str, Any], request: Request) -> Tokenizer | None:
    named = root / str(args.get("vocab_file")).rpartition("/")[2][-200:]
    lowercase = megatron_args.LOWERCASE.get(str(args.get("tokenizer_type")))
    is_only_one = tokenizer_files.find_file(root) is None and named.suffix == ".txt" and named.is_file()
    return request.find_tokenizer(named if is_only_one else root, lowercase, has_default=False)


def _true_vocab_size(path: Path, args: Mapping[str, Any], tokenizer: Tokenizer | None) -> int | None:
    if type(size := args.get(megatron_args.TRUE_VOCAB_SIZE)) is int and size > 0:
        return size
    if tokenizer is None:
        notice(f"{path} has no vocab.txt, so the rows that pad its vocabulary stay; tokenizer.source can name one")
        return None
    padded, multiple = args.get("padded_vocab_size"), args.get("make_vocab_size_divisible_by")
    ranks = megatron_args.parallel_sizes(args)[0]
    if type(padded) is type(multiple) is type(ranks) is int and padded - tokenizer.vocab_size >= multiple * ranks:
        notice(
            f"{path}: {tokenizer.vocab_size} tokens would not be padded to its {padded} rows; is this its vocabulary?"
        )
    return tokenizer.vocab_size
