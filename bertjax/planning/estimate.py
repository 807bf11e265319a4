"""Compile a task_step's step for a slice, and turn the program into figures."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from bertjax.base.errors import BertjaxError
from bertjax.base.files import staged
from bertjax.base.notices import notice
from bertjax.core.batch import Batch
from bertjax.nn.compute import kernel_for, layer_calls
from bertjax.parallel import versions
from bertjax.parallel.mesh import BY_ROWS, on
from bertjax.planning import cost, hlo, workload
from bertjax.planning.chips import Slice
from bertjax.planning.kernel_schedule import PASSES, attention_cycles
from bertjax.training.task_step import TaskStep

# By the module path that JAX records for each operation; the first match wins. XLA names a fusion after its main
# operation, so a matmul's share includes the activations, dropout and norm statistics fused into it.
_PARTS = {
    "attention kernel": r"(attention|blocks)_(forward|backward)|splash_mha",
    "attention projections": r"attention/(query|key|value|output)",
    "other attention work": r"/attention/",
    "MLP": r"/mlp/",
    "norms, residuals and dropout": r"/Layer/|_norm/",
    "embeddings": r"/encoder/",
    "heads and loss": r"jvp\(",
    "optimizer": r"/optimizer/",
    "casts, copies and other": r"",
}
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def estimate(task_step: TaskStep, batch: Batch, tpu: Slice, hlo_file: Path | None = None) -> dict[str, Any]:
    """Every figure is per chip and step. Those about speed are None when the compiler refuses the step for its size."""
    figures: dict[str, Any] = {"tpu": tpu.name, "chips": tpu.chips, "estimate": True}
    figures |= {"workload": workload.describe(task_step, batch), "hbm_capacity_bytes": tpu.chip.hbm_bytes}
    rows = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on(task_step.mesh, BY_ROWS)), batch)
    state = task_step.state_shapes()
    try:
        compiled = task_step.compiled_for(state).lower(state, rows).compile()
    except jax.errors.JaxRuntimeError as error:
        unknown = dict.fromkeys(("cycles", "step_ms", "mfu", "collective_ms"))
        return figures | unknown | {"fits": False, "hbm_bytes": _refused_bytes(error)}
    text, memory = compiled.as_text(), compiled.memory_analysis()
    if hlo_file:
        with staged(hlo_file) as draft:
            draft.write_text(text)
    hbm = memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
    coordinates = [device.coords for device in task_step.mesh.devices.flat]
    charges = cost.charges(hlo.parse(text), tpu.chip, _kernel_cycles(task_step, batch, tpu), coordinates)
    at_peak = workload.useful_flops(task_step, batch) / tpu.chips / tpu.chip.flops_per_cycle
    return figures | {"fits": hbm <= tpu.chip.hbm_bytes, "hbm_bytes": hbm} | summarize(charges, at_peak, tpu.chip.clock)


def summarize(charges: Sequence[cost.Charge], at_peak: float, clock: float) -> dict[str, Any]:
    parts, by_bytes, free = Counter[str](), Counter[str](), Counter[str]()
    collectives = 0.0
    for one, basis, runs, cycles in charges:
        path = one.find(r'op_name="([^"]*)"') or ""
        if basis == "collective":
            collectives += cycles
        elif basis == "not charged":
            free[one.opcode] += runs
        else:
            parts[next(part for part, pattern in _PARTS.items() if re.search(pattern, path))] += round(cycles)
            if basis == "bytes moved":
                kind = path.rpartition("/")[2] if one.opcode == "fusion" and path else one.opcode
                by_bytes[f"{kind} {re.sub(r'{.*?}', '', one.shape)}"] += round(cycles)
    total = parts.total()
    return {
        "cycles": total,
        "mfu": at_peak / total,
        "collective_ms": 1000 * collectives / clock,
        "step_ms": 1000 * (total + collectives) / clock,
        "mfu_with_collectives": at_peak / (total + collectives),
        "breakdown": dict(parts.most_common()),
        "charged_by_bytes": {name: cycles for name, cycles in by_bytes.most_common() if cycles >= total / 10_000},
        "not_charged": dict(free.most_common()),
    }


def _kernel_cycles(task_step: TaskStep, batch: Batch, tpu: Slice) -> dict[str, float]:
    """Local and global layers may call a pass of one name, which is then charged its mean over those layers."""
    rows, length = batch.token_ids.shape
    config, compute = task_step.bert.config, task_step.bert_at(length).compute
    rows //= tpu.chips * task_step.config.accumulation
    by_layer = defaultdict[str, list[float]](list)
    for call, layers in Counter(layer_calls(compute, config, length)).items():
        if (kernel := kernel_for(compute, call)) != "xla":
            for name, cycles in attention_cycles(tpu.chip, kernel, call, rows).items():
                by_layer[name] += [cycles] * layers
    if by_layer.keys() - set(PASSES["short"]):
        notice("attention is charged for every block of its grid, also those that it skips between packed sequences")
    return {name: statistics.fmean(cycles) for name, cycles in by_layer.items()}


def _refused_bytes(error: Exception) -> int | None:
    """How much HBM the compiler wanted, if it says. Any other failure is raised."""
    message = str(error)
    if "RESOURCE_EXHAUSTED" not in message or "hbm" not in message.lower():
        reason = message.strip().partition("\n")[0]
        remedy = f"try another compute.attention, such as xla, or {versions.remedy()}"
        raise BertjaxError(f"libtpu cannot compile this step: {reason:.300}; {remedy}") from error
    if used := re.search(r"(?:Used |temporaries \()([\d.]+)([KMGT])", message):
        return round(float(used[1]) * _UNITS[used[2]])
    return int(size[1]) if (size := re.search(r"size=(\d+)", message)) else None
