"""The attention kernels' cost, from the compiler's own schedule.

The compiler gives no estimate for a Pallas kernel, but it can dump the instruction bundles that it scheduled, and a
core issues one a cycle. The dump is switched on when libtpu loads and is huge for a whole step, so a child process
compiles the kernels alone.
"""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from bertjax.base.errors import BertjaxError
from bertjax.planning import offline
from bertjax.planning.chips import Chip, Slice, parse_slice

_KERNELS = ("attention_forward", "attention_backward")


class AttentionShape(NamedTuple):
    rows: int
    length: int
    hidden: int
    heads: int
    rate: float
    dtype: str


def attention_cycles(chip: Chip, shape: AttentionShape) -> dict[str, float]:
    """One call of each kernel: its bundles times its grid steps, and no less than its matmuls at peak."""
    with tempfile.TemporaryDirectory() as dump:
        flags = f"{os.environ.get('LIBTPU_INIT_ARGS', '')} --xla_jf_dump_to={dump} --xla_jf_dump_llo_text=true"
        search_path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
        changes = {"LIBTPU_INIT_ARGS": flags, "PYTHONPATH": search_path, "JAX_ENABLE_COMPILATION_CACHE": "false"}
        command = [sys.executable, "-m", __name__, f"{chip.name}-8", json.dumps(shape)]
        child = subprocess.run(
            command, env={**os.environ, **offline.ENVIRONMENT, **changes}, capture_output=True, text=True
        )
        if child.returncode:
            raise BertjaxError(f"cannot compile the attention kernel alone: {child.stderr.strip()[-200:]}")
        return {
            name: max(_bundles(Path(dump), name) * math.ceil(steps / chip.cores), steps * flops / chip.flops_per_cycle)
            for name, (steps, flops) in zip(_KERNELS, json.loads(child.stdout.splitlines()[-1]), strict=True)
        }


def _bundles(dump: Path, kernel: str) -> int:
    for path in sorted(dump.glob(f"*{kernel}*schedule-analysis_final*")):
        if total := re.search(r"total scheduled bundles:\s*(\d+)", path.read_text()):
            return int(total[1])
    raise BertjaxError(f"this libtpu wrote no schedule for {kernel}; upgrade it, or plan with compute.attention=xla")


def _compile(tpu: Slice, shape: AttentionShape) -> list[tuple[int, int]]:
    """Each kernel's grid steps and matmul FLOP a step. The kernels have no inner loop, so nothing else multiplies."""
    from bertjax.nn.kernels.attention_tpu import trace_alone

    traced = trace_alone(offline.devices_of(tpu)[0], *shape)
    traced.lower().compile()
    return [
        (math.prod(call.params["grid_mapping"].grid), sum(map(_flops, equations(call.params["jaxpr"], "dot_general"))))
        for call in equations(traced.jaxpr, "pallas_call")
    ]


def equations(jaxpr: Any, primitive: str) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        if equation.primitive.name == primitive:
            yield equation
        for inner in equation.params.values():
            if hasattr(inner, "eqns"):
                yield from equations(inner, primitive)


def _flops(dot: Any) -> int:
    return 2 * dot.outvars[0].aval.size * dot.invars[0].aval.shape[-1]


if __name__ == "__main__":
    print(json.dumps(_compile(parse_slice(sys.argv[1]), AttentionShape(*json.loads(sys.argv[2])))))
