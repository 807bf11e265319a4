"""A LoRA adapter as PEFT saves it: factors by the names of Transformers' modules, and other modules whole."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bertjax.architectures import Architecture, ErnieFamily, remap
from bertjax.architectures.registry import family_for
from bertjax.architectures.remap import WORDS, Rule, Tensors, Weights
from bertjax.base.errors import BertjaxError, some
from bertjax.base.files import write_json
from bertjax.base.notices import notice
from bertjax.core.adapter import Adapter, Factors, encoder_checksum, layers_checksum, merged
from bertjax.core.checkpoint import Checkpoint, TensorStatus
from bertjax.core.schema import POOLER, flatten, schema, unflatten
from bertjax.formats import adapter_base, hf, labels, peft_config, sentence_transformers, serving_file, tokenizer_files
from bertjax.formats.containers import safetensors
from bertjax.formats.importing import Overrides
from bertjax.formats.peft_config import CONFIG, AdapterConfig

WEIGHTS = {"adapter_model.safetensors": hf.BACKENDS[hf.SAFETENSORS], "adapter_model.bin": hf.BACKENDS[hf.TORCH]}
FILES = (CONFIG, *WEIGHTS)
_PREFIX = "base_model.model."
# Of the config keys that a run may have changed, those that leave its base computing the same.
_IMMATERIAL = ("dropout", ".init_std", ".max_positions")
_A, _B = ".lora_A.weight", ".lora_B.weight"


def read(path: Path, config: AdapterConfig, base: Checkpoint, base_name: str, overrides: Overrides) -> Checkpoint:
    """`base` with the adapter in the file `path` merged in."""
    source = {name: np.asarray(tensor) for name, tensor in WEIGHTS[path.name].read(path).items()}
    own = {_module_name(name): tensor for name, tensor in source.items() if ".original_module." not in name}
    if not own:
        raise BertjaxError(f"{path} has no tensors")
    family = _naming(family_for(base), own)
    prefix = f"{family.scope}." if any(name.startswith(f"{family.scope}.") for name in own) else ""
    head = config.head(labels.task_head(base.heads)) if prefix else None
    values, layers = hf.config_values(family, base), base.config.distinct_layers

    # Under Transformers' names, as they decide which of the base's heads the adapted class inherits.
    base_table = family.table(values, labels.task_head(base.heads), prefix)
    placed = {name for rule in remap.expand(base_table, layers) for name in rule.our_names}
    stored = remap.write({name: x for name, x in base.tensors.items() if name in placed}, base_table, layers)
    whole = {name: tensor for name, tensor in own.items() if not name.endswith((_A, _B))}
    table = family.table(values, head, prefix)
    tensors, statuses = remap.read(stored | whole, table, layers)
    used_as = {name: statuses[name].used_as for name in whole if name in statuses}

    factors: dict[str, Factors] = {}
    for module, rule in _dense_rules(table, layers).items():
        if module + _A in own and module + _B in own and rule.our_names[0] in tensors:
            factors |= _read_factors(module, rule, own, tensors, config)
            used_as |= dict.fromkeys((module + _A, module + _B), rule.our_names)
    if unplaced := [name for name in own if name not in used_as]:
        raise BertjaxError(f"the base model, {base_name}, has no place for the adapter's {some(unplaced)}")

    params = merged(unflatten(tensors), factors)
    params["heads"] = _heads(params.get("heads", {}), base, head, is_bare=not prefix)
    shared_name, location = adapter_base.names_of(base_name)
    adapter = Adapter(
        {name: one for name, one in factors.items() if name.startswith("encoder/")},
        shared_name,
        encoder_checksum(params),
        config.lora_dropout,
        config.revision,
        base_checksum=layers_checksum(base.params),
        model_type=ErnieFamily.model_type if isinstance(family, ErnieFamily) else base.model_type,
        location=location,
    )
    is_low_rank = not any(ours.startswith("encoder/") for name in whole for ours in used_as[name])
    checkpoint = base.with_tensors(
        flatten(params),
        config=dataclasses.replace(base.config, vocab_size=len(tensors[WORDS])),
        format="peft",
        statuses={name: _status(tensor, used_as.get(_module_name(name), ())) for name, tensor in source.items()},
        adapter=adapter if is_low_rank else None,
    )
    return _with_own_files(_with_task(checkpoint, base), path.parent, overrides)


def write(checkpoint: Checkpoint, folder: Path) -> None:
    """Every head is saved whole, as the base may lack it or have another."""
    adapter = adapter_of(checkpoint)
    family = ErnieFamily() if adapter.model_type == ErnieFamily.model_type else family_for(checkpoint).as_loaded()
    head, is_bare = labels.task_head(checkpoint.heads), sentence_transformers.is_embedder(checkpoint)
    prefix, layers = "" if is_bare else f"{family.scope}.", checkpoint.config.distinct_layers
    if head in family.absent_classes:
        notice(f"Transformers has no {family.class_name} with a {head} head, so only bertjax will read the adapter")
    table, tensors = family.table(hf.config_values(family, checkpoint), head, prefix), checkpoint.tensors

    fused = {
        module: _fused([adapter.factors.get(name.removesuffix("/kernel")) for name in rule.our_names])
        for module, rule in _dense_rules(table, layers).items()
        if any(name.removesuffix("/kernel") in adapter.factors for name in rule.our_names)
    }
    whole: Tensors = {}
    for rule in remap.expand(table, 0):
        if rule.ours.startswith("heads/") and rule.ours in tensors:
            names = [name for name in rule.theirs if name.endswith((".weight", ".bias"))]  # with its tied copies
            whole |= {name: rule.operation.write(tensors[rule.ours]) for name in names}
        elif rule.ours == WORDS and "masked_lm" in checkpoint.heads:
            whole |= dict.fromkeys(rule.theirs[1:], tensors[WORDS])  # PEFT's copy of the head is no longer tied
    # The outermost modules, since PEFT adds `classifier` by itself, and cannot save one module inside another.
    saved = sorted({prefix * name.startswith(prefix) + name.removeprefix(prefix).partition(".")[0] for name in whole})

    stored = whole | {module + _A: one.a.T for module, one in fused.items()}
    stored |= {module + _B: one.b.T for module, one in fused.items()}
    safetensors.write(folder / FILES[1], {_PREFIX + name: x for name, x in stored.items()}, {"format": "pt"})
    class_name = family.class_name + labels.class_suffix(checkpoint.heads, "ForPreTraining")
    write_json(folder / CONFIG, peft_config.describe(adapter, fused, saved, class_name, is_bare))
    tokenizer_files.write_tokenizer(checkpoint, folder, takes_types=family.has_token_types)
    hf.write_pooling(checkpoint, folder)


def adapter_of(checkpoint: Checkpoint) -> Adapter:
    if checkpoint.adapter is None:
        problem = "the model's encoder is not a base model's plus a LoRA adapter, so there is none to write"
        raise BertjaxError(f"{problem}; train it with lora.rank=8, or export it as hf")
    if changes := [key for key in checkpoint.adapter.overrides if not key.endswith(_IMMATERIAL)]:
        problem = f"an adapter cannot hold {some(changes, 9)}, so on its base it would be another model"
        raise BertjaxError(f"{problem}; export it as hf")
    return checkpoint.adapter


def _module_name(name: str) -> str:
    """Without PEFT's wrappers. Trained biases are saved with theirs."""
    return re.sub(r"\.(base_layer|modules_to_save)\.", ".", name.removeprefix(_PREFIX))


def _naming(family: Architecture, names: Collection[str]) -> Architecture:
    """Code from the Hub keeps the stored names, where Transformers may have its own."""
    if any(name.startswith(f"{ErnieFamily.scope}.") for name in names):  # which is read as BERT
        return ErnieFamily()
    layer = re.escape(family.layer).replace(r"\{layer\}", r"\d+")
    return family if any(re.search(layer, name) for name in names) else family.as_loaded()


def _dense_rules(table: remap.Table, layers: int) -> dict[str, Rule]:
    """By Transformers' name for the module."""
    rules = (rule for rule in remap.expand(table, layers) if rule.ours.endswith("/kernel"))
    return {rule.theirs[0].removesuffix(".weight"): rule for rule in rules}


def _read_factors(module: str, rule: Rule, own: Tensors, tensors: Tensors, config: AdapterConfig) -> dict[str, Factors]:
    """The parts of a fused matrix share `a`, and each has its columns of `b`."""
    (rank, scale), (inputs, outputs) = config.rank_and_scale(module), tensors[rule.our_names[0]].shape
    a, b, parts = own[module + _A], own[module + _B], len(rule.our_names)
    if (a.shape, b.shape) != (needed := ((rank, inputs), (parts * outputs, rank))):
        shapes = (
            f"the shapes {a.shape} and {b.shape}, where its rank and the base model need {needed[0]} and {needed[1]}"
        )
        raise BertjaxError(f"the factors of {module} have {shapes}")
    a, b = (x.astype(np.float32).T for x in (a, b))
    columns = zip(rule.our_names, np.split(b, parts, axis=1), strict=True)
    return {name.removesuffix("/kernel"): Factors(a, part, scale) for name, part in columns}


def _fused(parts: list[Factors | None]) -> Factors:
    """One pair of factors for matrices that lie side by side. Its rank grows only where their `a` differ."""
    given = [part for part in parts if part]
    distinct, scale = {part.a.tobytes(): part.a for part in given}, given[0].scale

    def block(key: bytes, part: Factors | None) -> np.ndarray:
        if part and part.a.tobytes() == key:
            return part.b * (part.scale / scale)
        return np.zeros((distinct[key].shape[1], given[0].b.shape[1]), np.float32)

    b = np.block([[block(key, part) for part in parts] for key in distinct])
    return Factors(np.hstack(list(distinct.values())), b, scale)


def _heads(found: Mapping[str, Any], base: Checkpoint, head: str | None, is_bare: bool) -> dict[str, Any]:
    """Those that the adapted class has, and an embedder's dense layers."""
    carried = {name: one for name, one in base.params.get("heads", {}).items() if name == "projection"}
    if is_bare:
        return carried | {name: one for name, one in found.items() if name == "pooler"}
    if head is None:
        return carried | dict(found)
    needed = (POOLER,) if head in ("classifier", "choice") else ()
    missing = [name for name in schema(base.config, needed) if name not in flatten({"heads": found})]
    if head not in found or any(name.startswith("heads/") for name in missing):
        lacks = "pooler, the layers before its classifier" if head in found else f"{head} head"
        problem = f"neither the adapter nor its base model has its {lacks}, which PEFT would fill with random weights"
        raise BertjaxError(f"{problem}; give the base that it was trained on, or train it with that in modules_to_save")
    return carried | {name: one for name, one in found.items() if name in (head, "pooler")}


def _status(tensor: np.ndarray, used_as: tuple[str, ...]) -> TensorStatus:
    return TensorStatus(tensor.shape, used_as, "" if used_as else "a tied copy, or the base's own")


def _with_task(checkpoint: Checkpoint, base: Checkpoint) -> Checkpoint:
    """An adapter has no labels. As in PEFT, the base's stand if there are as many."""
    own, theirs = (labels.read_task(one.tensors, {}) for one in (checkpoint, base))
    return checkpoint if own == theirs else dataclasses.replace(checkpoint, task=own)


def _with_own_files(checkpoint: Checkpoint, folder: Path, overrides: Overrides) -> Checkpoint:
    """A tokenizer, sentence-transformers' modules and an export's task replace the base's."""
    changes: dict[str, Any] = {"tokenizer": overrides.find_tokenizer(folder) or checkpoint.tokenizer}
    weights = Weights(checkpoint.tensors, dict(checkpoint.statuses))
    if (folder / sentence_transformers.MODULES).exists():
        modules = sentence_transformers.read(folder)
        weights = weights._replace(tensors={n: x for n, x in weights.tensors.items() if "heads/projection/" not in n})
        sentence_transformers.add_projection(weights, modules)
        if modules.lowercase and changes["tokenizer"] and overrides.tokenizer.lowercase is None:
            tokenizer_files.lowercase_first(changes["tokenizer"])
        changes |= {"pooling": modules.pooling, "max_length": modules.max_length}
    if serving := serving_file.read(folder, "peft"):
        changes |= {"task": serving.get("task"), "max_length": tokenizer_files.read_max_length(folder)}
    return checkpoint.with_tensors(weights.tensors, statuses=weights.statuses, **changes)
