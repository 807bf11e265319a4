"""TPU generations and the slices that they are rented in."""

import itertools
import math
import re
from typing import NamedTuple

from bertjax.base.errors import BertjaxError, some


class Chip(NamedTuple):
    """The published figures of one TPU generation."""

    name: str
    flops: float
    """It is the peak in FLOP a second, in bfloat16."""
    clock: float
    cores: int
    hbm_bytes: int
    hbm_bandwidth: float
    link_bandwidth: float
    """It is in bytes a second, one way along one link to a neighbour."""

    @property
    def flops_per_cycle(self) -> float:
        return self.flops / self.clock

    @property
    def bytes_per_cycle(self) -> float:
        return self.hbm_bandwidth / self.clock


CHIPS = {
    "v4": Chip("v4", 275e12, 1.05e9, 2, 32 * 2**30, 1200e9, 45e9),
    "v5e": Chip("v5e", 197e12, 1.5e9, 1, 16 * 2**30, 819e9, 45e9),
    "v5p": Chip("v5p", 459e12, 1.75e9, 2, 95 * 2**30, 2765e9, 90e9),
    "v6e": Chip("v6e", 918e12, 1.75e9, 1, 32 * 2**30, 1638e9, 90e9),
}
_BY_DEVICE_KIND = {"TPU v4": "v4", "TPU v5 lite": "v5e", "TPU v5": "v5p", "TPU v5p": "v5p", "TPU v6 lite": "v6e"}
_GPU_FLOPS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12, "L4": 121e12}
_FLAT_SLICES = {1: (1, 1), 4: (2, 2), 8: (2, 4), 16: (4, 4), 32: (4, 8), 64: (8, 8), 128: (8, 16), 256: (16, 16)}
_SMALL_CUBES = {4: (2, 2, 1), 8: (2, 2, 2), 16: (2, 2, 4), 32: (2, 4, 4)}
_LARGEST_POD = {"v4": 4096, "v5p": 6144}


class Slice(NamedTuple):
    """Chips of one generation, linked in a grid of this shape."""

    chip: Chip
    shape: tuple[int, ...]

    @property
    def chips(self) -> int:
        return math.prod(self.shape)

    @property
    def name(self) -> str:
        return f"{self.chip.name}-{self.chips * self.chip.cores}"


def parse_slice(name: str) -> Slice:
    """Return the slice of this Cloud name. The number counts cores: a v4 or v5p chip has two."""
    match = re.fullmatch(r"(\w+)-(\d+)", name.lower().replace("v5litepod", "v5e"))
    if not match or match[1] not in CHIPS:
        raise BertjaxError(f"{name!r} is not a TPU slice; write one of {some(CHIPS)} and a size, as in v5e-8")
    chip = CHIPS[match[1]]
    cores = int(match[2])
    if chip.cores == 1:
        if cores not in _FLAT_SLICES:
            raise BertjaxError(f"there is no {name}; {chip.name} comes in sizes {some(_FLAT_SLICES, 8)}")
        return Slice(chip, _FLAT_SLICES[cores])

    chips = cores // 2
    most_chips = _LARGEST_POD[chip.name]
    if cores % 2 == 0 and chips in _SMALL_CUBES:
        return Slice(chip, _SMALL_CUBES[chips])
    if cores % 128 or not 0 < chips <= most_chips:
        raise BertjaxError(
            f"there is no {name}; {chip.name} comes in 8, 16, 32, 64 and multiples of 128 up to {2 * most_chips}"
        )
    return Slice(chip, _nearest_to_a_cube(chips))


def chip_of(device_kind: str) -> Chip | None:
    """Return the TPU generation that JAX calls by this name, if it is one."""
    return CHIPS.get(_BY_DEVICE_KIND.get(device_kind, ""))


def peak_flops(device_kind: str) -> float | None:
    """Return a device's dense bfloat16 peak, where it is known."""
    chip = chip_of(device_kind)
    if chip:
        return chip.flops
    for model, flops in _GPU_FLOPS.items():
        if re.search(rf"\b{model}\b", device_kind):
            return flops
    return None


def _nearest_to_a_cube(chips: int) -> tuple[int, int, int]:
    """Return the most compact box of so many chips whose sides are multiples of four."""
    sides = itertools.combinations_with_replacement(range(4, 33, 4), 2)
    boxes = [(x, y, chips // (x * y)) for x, y in sides if chips % (4 * x * y) == 0]
    return min(boxes, key=sum)
