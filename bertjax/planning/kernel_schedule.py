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
from typing import Any

from bertjax.base.errors import BertjaxError
from bertjax.nn.kernels import check
from bertjax.nn.kernels.catalog import TITLES, Call, Name
from bertjax.parallel import versions
from bertjax.planning import offline
from bertjax.planning.chips import Chip, Slice, parse_slice

# As the compiled program names each kernel's passes, in the order in which they run.
PASSES = {
    "short": ("attention_forward", "attention_backward"),
    "blocks": ("blocks_forward", "blocks_backward"),
    "splash": ("splash_mha_fwd", "splash_mha_dkv", "splash_mha_dq"),
}
_WAY_OUT = f"plan with compute.attention=xla, or {versions.remedy()}"


def attention_cycles(chip: Chip, kernel: Name, call: Call, rows: int) -> dict[str, float]:
    """One call of each pass: its bundles times its grid steps, and no less than its matmuls at peak."""
    with tempfile.TemporaryDirectory() as dump:
        flags = f"{os.environ.get('LIBTPU_INIT_ARGS', '')} --xla_jf_dump_to={dump} --xla_jf_dump_llo_text=true"
        search_path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
        changes = {"LIBTPU_INIT_ARGS": flags, "PYTHONPATH": search_path, "JAX_ENABLE_COMPILATION_CACHE": "false"}
        command = [sys.executable, "-m", __name__, f"{chip.name}-8", json.dumps([kernel, rows, *call])]
        child = subprocess.run(
            command, env={**os.environ, **offline.ENVIRONMENT, **changes}, capture_output=True, text=True
        )
        if child.returncode:
            reason = child.stderr.strip()[-200:] if child.returncode > 0 else "the compiler crashed"
            raise BertjaxError(f"cannot count {TITLES[kernel]}, which does not compile alone ({reason}); {_WAY_OUT}")
        cycles = {}
        for name, (steps, flops, share) in zip(PASSES[kernel], json.loads(child.stdout.splitlines()[-1]), strict=False):
            bundles = share * _bundles(Path(dump), name) * math.ceil(steps / chip.cores)
            cycles[name] = max(bundles, steps * flops / chip.flops_per_cycle)
        return cycles


def _bundles(dump: Path, kernel: str) -> int:
    for path in sorted(dump.glob(f"*{kernel}*schedule-analysis_final*")):
        if total := re.search(r"total scheduled bundles:\s*(\d+)", path.read_text()):
            return int(total[1])
    raise BertjaxError(f"cannot count the kernel {kernel}, as this libtpu wrote no schedule for it; {_WAY_OUT}")


def _compile(tpu: Slice, kernel: Name, rows: int, *call: Any) -> list[tuple[int, int, float]]:
    """`grid_work`, and the share of each pass's code that one step runs, judged by its matmuls."""
    traced = check.trace(kernel, Call(*call), offline.devices_of(tpu)[0], rows)
    traced.lower().compile()
    in_code = [_all_flops(call.params["jaxpr"]) for call in equations(traced.jaxpr, "pallas_call")]
    return [
        (steps, flops, flops / whole) for (steps, flops), whole in zip(grid_work(traced.jaxpr), in_code, strict=True)
    ]


def grid_work(jaxpr: Any) -> list[tuple[int, int]]:
    """Each pass's grid steps and matmul FLOP a step. No inner loop has a second trip, so nothing else multiplies."""
    return [
        (math.prod(call.params["grid_mapping"].grid), _step_flops(call.params["jaxpr"]))
        for call in equations(jaxpr, "pallas_call")
    ]


def equations(jaxpr: Any, primitive: str) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        if equation.primitive.name == primitive:
            yield equation
        for inner in (*equation.params.values(), *equation.params.get("branches", ())):
            if hasattr(inner, "eqns"):
                yield from equations(inner, primitive)


def _step_flops(kernel: Any) -> int:
    """Branches with matmuls exclude each other: they are the forms of a visit with masks and without."""
    branches = [branch for one in kernel.eqns for branch in one.params.get("branches", ())]
    by_branch = list(map(_all_flops, branches))
    return _all_flops(kernel) - sum(by_branch) + max(by_branch, default=0)


def _all_flops(jaxpr: Any) -> int:
    return sum(map(_flops, equations(jaxpr, "dot_general")))


def _flops(dot: Any) -> int:
    return 2 * dot.outvars[0].aval.size * dot.invars[0].aval.shape[-1]


if __name__ == "__main__":
    print(json.dumps(_compile(parse_slice(sys.argv[1]), *json.loads(sys.argv[2]))))
