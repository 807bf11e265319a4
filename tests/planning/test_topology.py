"""Which groups of chips make a ring."""

from types import SimpleNamespace

import numpy as np
import pytest

from bertjax.parallel.mesh import arrange
from bertjax.planning import cost, hlo
from bertjax.planning.chips import parse_slice
from bertjax.planning.cost import links_for

KINDS = {"v4": "TPU v4", "v5e": "TPU v5 lite", "v5p": "TPU v5p", "v6e": "TPU v6 lite"}


def coordinates_of(tpu):
    return [(*place, 0)[:3] for place in np.ndindex(tpu.shape)]


@pytest.mark.parametrize(
    ("name", "box", "links"),
    [
        ("v5e-4", (2, 2), 2),
        ("v5e-8", (2, 4), 2),
        ("v5e-8", (1, 4), 1),
        ("v5e-64", (1, 8), 1),
        ("v5e-128", (8, 1), 1),
        ("v5e-128", (1, 16), 2),
        ("v6e-256", (1, 8), 1),
        ("v6e-256", (16, 1), 2),
        ("v4-32", (1, 1, 4), 1),
        ("v4-128", (1, 1, 4), 2),
        ("v5p-128", (1, 1, 2), 1),
    ],
)
def test_a_line_is_a_ring_only_where_its_ends_are_joined(name, box, links):
    tpu = parse_slice(name)
    group = np.ravel_multi_index(np.indices(box).reshape(len(box), -1), tpu.shape)
    assert links_for(tpu.chip, coordinates_of(tpu), group) == links


@pytest.mark.parametrize(("name", "links"), [("v5e-4", 2), ("v5e-8", 2), ("v5e-64", 1), ("v4-128", 2)])
def test_the_shards_of_the_default_mesh(name, links):
    tpu = parse_slice(name)
    chip = {"platform": "tpu", "device_kind": KINDS[tpu.chip.name], "core_on_chip": 0, "process_index": 0}
    devices = [SimpleNamespace(id=n, coords=place, **chip) for n, place in enumerate(coordinates_of(tpu))]
    mesh = arrange(devices, None)
    assert links_for(tpu.chip, [device.coords for device in mesh.flat], range(mesh.shape[1])) == links


@pytest.mark.parametrize(
    ("groups", "peers", "links"),
    [("{{0,1,2,3},{4,5,6,7}}", 4, 1), ("[2,4]<=[8]", 4, 1), ("[2,4]<=[2,2,2]T(1,0,2)", 4, 2), ("{}", 8, 2)],
)
def test_a_collective_is_charged_for_the_links_of_its_group(groups, peers, links):
    tpu = parse_slice("v5e-8")
    text = f"""ENTRY %main (x: f32[4]) -> f32[4] {{
      %x = f32[1000]{{0}} parameter(0)
      ROOT %psum = f32[1000]{{0}} all-reduce(%x), replica_groups={groups}
    }}"""
    seconds = cost.charges(hlo.parse(text), tpu.chip, {}, coordinates_of(tpu))[-1].cycles / tpu.chip.clock
    assert seconds == pytest.approx(2 * 4000 * (peers - 1) / peers / (links * 45e9))
