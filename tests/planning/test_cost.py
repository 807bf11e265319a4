"""The counting rules."""

import lzma

import pytest

from bertjax import BertjaxError
from bertjax.planning import cost, hlo
from bertjax.planning.chips import CHIPS, Chip, parse_slice
from bertjax.planning.estimate import summarize
from tests.support.helpers import ROOT

# One byte a cycle from HBM, and one over a ring's two links.
CHIP = Chip("toy", flops=1, clock=1, cores=1, hbm_bytes=1, hbm_bandwidth=1, link_bandwidth=0.5)
PROGRAM = """HloModule toy

%gathering (p: bf16[2,8]) -> bf16[8,8] {
  %p = bf16[2,8]{1,0} parameter(0)
  ROOT %all-gather.1 = bf16[8,8]{1,0:T(8,128)(2,1)} all-gather(%p), replica_groups={{0,1,2,3},{4,5,6,7}}
}

%body (p: f32[4]) -> f32[4] {
  %p = f32[4]{0} parameter(0)
  ROOT %fusion.1 = f32[4]{0} fusion(%p), calls=%f, backend_config={"window_config":{"estimated_cycles":"100"}}
}

%f (p: f32[4]) -> f32[4] {
  ROOT %p = f32[4]{0} parameter(0)
}

%condition (p: s32[]) -> pred[] {
  %p = s32[]{:T(128)} parameter(0)
  %limit = s32[]{:T(128)} constant(12)
  ROOT %lt = pred[] compare(%p, %limit), direction=LT
}

ENTRY %main (x: f32[4]) -> f32[4] {
  %x = f32[4]{0} parameter(0)
  %while.1 = f32[4]{0} while(%x), condition=%condition, body=%body
  %sort.1 = (f32[4]{0}, /*index=1*/pred[4]{0}) sort(%x), dimensions={0}
  %copy-start.1 = (f32[4]{0:S(1)}, f32[4]{0}, u32[]) copy-start(%x)
  %slow_kernel.1 = f32[4]{0} custom-call(%x), custom_call_target="tpu_custom_call"
  %fast_kernel.1 = f32[4]{0} custom-call(%x), custom_call_target="tpu_custom_call"
  %async-collective-start = bf16[8,8]{1,0} fusion(%x), kind=kCustom, calls=%gathering
  %async-collective-done = bf16[8,8]{1,0} fusion(%x), kind=kCustom, calls=%gathering
  %reduce-scatter.1 = f32[1]{0} reduce-scatter(%x), replica_groups={{0,1,2,3}}, to_apply=%f
  ROOT %psum.1 = f32[4]{0} all-reduce(%x), replica_groups=[4,2]<=[8], to_apply=%f
}
"""


def test_each_kind_of_operation_is_charged_by_its_rule():
    charges = cost.charges(hlo.parse(PROGRAM), CHIP, {"slow_kernel": 500, "fast_kernel": 1})
    assert [(one.instruction.name, one.basis, one.cycles) for one in charges if one.cycles] == [
        ("fusion.1", "compiler", 12 * 100),
        ("sort.1", "bytes moved", 16 + 16 + 4),
        ("slow_kernel.1", "kernel schedule", 500),
        ("fast_kernel.1", "kernel schedule", 16 + 16),
        ("all-gather.1", "collective", 128 * 3 / 4),
        ("reduce-scatter.1", "collective", 16 * 3 / 4),
        ("psum.1", "collective", 2 * 16 / 2),
    ]
    assert ("copy-start.1", "not charged") in [(one.instruction.name, one.basis) for one in charges]


def test_the_breakdown_gives_each_part_its_cycles_and_leaves_out_collectives():
    named = PROGRAM.replace("calls=%f,", 'calls=%f, metadata={op_name="jit(step)/encoder/layer_0/mlp/input/dot"},')
    named = named.replace("dimensions={0}", 'dimensions={0}, metadata={op_name="jit(step)/optimizer/sort"}')
    figures = summarize(cost.charges(hlo.parse(named), CHIP, {"slow_kernel": 500, "fast_kernel": 1}), 884, clock=1000)
    assert figures["breakdown"] == {"MLP": 1200, "optimizer": 36, "casts, copies and other": 532}
    assert [figures[key] for key in ("cycles", "mfu", "collective_ms", "step_ms")] == [1768, 0.5, 124, 1892]


def test_what_cannot_be_counted_is_an_error_and_never_free():
    with pytest.raises(BertjaxError, match="slow_kernel"):
        cost.charges(hlo.parse(PROGRAM), CHIP, {})
    with pytest.raises(BertjaxError, match="number of trips"):
        cost.charges(hlo.parse(PROGRAM.replace("constant(12)", "parameter(1)")), CHIP, {})


@pytest.mark.parametrize(
    ("name", "shape"),
    [("v5e-8", (2, 4)), ("v5litepod-256", (16, 16)), ("v6e-1", (1, 1)), ("v4-128", (4, 4, 4)), ("v5p-8", (2, 2, 1))],
)
def test_slices_by_their_cloud_names(name, shape):
    assert parse_slice(name).shape == shape


@pytest.mark.parametrize("name", ["v3-8", "v5e", "v5e-3", "v4-4", "v4-0", "v5p-200"])
def test_slices_that_do_not_exist(name):
    with pytest.raises(BertjaxError, match=name):
        parse_slice(name)


def test_the_flax_baseline_counts_to_its_own_figure():
    """Transformers 4's Flax BERT-base step at length 128, compiled for v5e-4 by jax 0.12.1, without metadata."""
    text = lzma.decompress((ROOT / "tests/planning/flax_baseline_128.hlo.xz").read_bytes()).decode()
    charges = cost.charges(hlo.parse(text), CHIPS["v5e"], {})
    assert 95.3e6 <= sum(one.cycles for one in charges if one.basis != "collective") <= 1.03 * 95.3e6
