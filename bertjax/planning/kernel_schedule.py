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
_REMEDY = f"plan with compute.attention=xla, or {versions.remedy()}"


class _PassWork(NamedTuple):
    """The work of one pass of a kernel."""

    grid_steps: int
    step_flops: int
    code_share: float
    """One grid step runs this share of the pass's code, judged by its matmuls."""


def attention_cycles(chip: Chip, kernel: Name, call: Call, rows: int) -> dict[str, float]:
    """Return the cycles of each pass: its bundles times its grid steps, and no less than its matmuls at peak."""
    with tempfile.TemporaryDirectory() as dump:
        passes = _compile_in_child(chip, kernel, call, rows, dump)
        cycles = {}
        for name, work in zip(PASSES[kernel], passes, strict=False):
            scheduled = work.code_share * _bundles(Path(dump), name) * math.ceil(work.grid_steps / chip.cores)
            at_peak = work.grid_steps * work.step_flops / chip.flops_per_cycle
            cycles[name] = max(scheduled, at_peak)
        return cycles


def grid_work(jaxpr: Any) -> list[tuple[int, int]]:
    """Return each pass's grid steps and matmul FLOP a step. No inner loop has a second trip to multiply them."""
    return [
        (math.prod(call.params["grid_mapping"].grid), _step_flops(call.params["jaxpr"]))
        for call in equations(jaxpr, "pallas_call")
    ]


def equations(jaxpr: Any, primitive: str) -> Iterator[Any]:
    """Yield the equations of this primitive, at any depth."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == primitive:
            yield equation
        for inner in (*equation.params.values(), *equation.params.get("branches", ())):
            if hasattr(inner, "eqns"):
                yield from equations(inner, primitive)


def _compile_in_child(chip: Chip, kernel: Name, call: Call, rows: int, dump: str) -> list[_PassWork]:
    """Run `_compile` in a process whose compiler writes its schedules to the folder `dump`."""
    flags = f"{os.environ.get('LIBTPU_INIT_ARGS', '')} --xla_jf_dump_to={dump} --xla_jf_dump_llo_text=true"
    import_paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    environment = {
        **os.environ,
        **offline.ENVIRONMENT,
        "LIBTPU_INIT_ARGS": flags,
        "PYTHONPATH": os.pathsep.join(filter(None, import_paths)),
        "JAX_ENABLE_COMPILATION_CACHE": "false",
    }
    command = [sys.executable, "-m", __name__, f"{chip.name}-8", json.dumps([kernel, rows, *call])]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    if child.returncode:
        reason = child.stderr.strip()[-200:] if child.returncode > 0 else "the compiler crashed"
        raise BertjaxError(f"cannot count {TITLES[kernel]}, which does not compile alone ({reason}); {_REMEDY}")
    last_line = child.stdout.splitlines()[-1]
    return [_PassWork(*fields) for fields in json.loads(last_line)]


def _compile(tpu: Slice, kernel: Name, rows: int, *call_fields: Any) -> list[_PassWork]:
    """Compile the kernel alone, and return the work of each of its passes."""
    traced = check.trace(kernel, Call(*call_fields), offline.devices_of(tpu)[0], rows)
    traced.lower().compile()
    pallas_calls = equations(traced.jaxpr, "pallas_call")
    passes = []
    for pallas_call, (grid_steps, step_flops) in zip(pallas_calls, grid_work(traced.jaxpr), strict=True):
        flops_in_code = _all_flops(pallas_call.params["jaxpr"])
        passes.append(_PassWork(grid_steps, step_flops, step_flops / flops_in_code))
    return passes


def _bundles(dump: Path, pass_name: str) -> int:
    """Return how many instruction bundles the compiler scheduled for a pass."""
    for path in sorted(dump.glob(f"*{pass_name}*schedule-analysis_final*")):
        total = re.search(r"total scheduled bundles:\s*(\d+)", path.read_text())
        if total:
            return int(total[1])
    raise BertjaxError(f"cannot count the kernel {pass_name}, as this libtpu wrote no schedule for it; {_REMEDY}")


def _step_flops(kernel: Any) -> int:
    """Return the matmul FLOP of one grid step.

    Branches with matmuls exclude each other: they are the forms of a visit with masks and without.
    """
    branches = [branch for equation in kernel.eqns for branch in equation.params.get("branches", ())]
    branch_flops = [_all_flops(branch) for branch in branches]
    return _all_flops(kernel) - sum(branch_flops) + max(branch_flops, default=0)


def _all_flops(jaxpr: Any) -> int:
    return sum(map(_dot_flops, equations(jaxpr, "dot_general")))


def _dot_flops(dot: Any) -> int:
    return 2 * dot.outvars[0].aval.size * dot.invars[0].aval.shape[-1]


if __name__ == "__main__":
    print(json.dumps(_compile(parse_slice(sys.argv[1]), *json.loads(sys.argv[2]))))
