"""Mosaic's layout passes, run on Pallas kernels with no TPU and no libtpu.

The plain CPU wheels of jaxlib up to 0.8.1 hold the front half of Mosaic, the compiler of TPU kernels. It refuses a
kernel that it cannot lay out in vector registers, and otherwise gives the operations on those registers. It does not
allocate VMEM or SMEM, and it makes no final code.
"""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Any
from unittest import mock

import jax
from jax.experimental.mosaic.dialects import tpu
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager
from packaging.version import Version

from bertjax.nn.dropout import mask_rule_for
from bertjax.nn.kernels import check
from bertjax.nn.kernels.catalog import Call, Name

HAS_PASSES = Version(metadata.version("jaxlib")) <= Version("0.8.1")
NO_PASSES = "Mosaic's passes are in jaxlib 0.8.1 and older; install jax==0.7.2 in an environment of its own"
DEVICE_KINDS = {4: "TPU v4", 5: "TPU v5 lite", 6: "TPU v6 lite"}


class Refused(Exception):
    """Mosaic cannot compile the kernel."""


def trace(name: Name, call: Call, generation: int, rows: int) -> Any:
    """A kernel's passes as that generation of chips gets them, traced for the CPU that stands in for one."""
    rule = mask_rule_for(mock.Mock(device_kind=DEVICE_KINDS[generation]))
    with mock.patch.object(check, "mask_rule_for", return_value=rule):
        return check.trace(name, call, jax.devices()[0], rows)


def kernels_in(traced: Any) -> list[bytes]:
    """The Mosaic module of each Pallas call in the program, serialized just as libtpu would get it."""
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    configs = re.findall(r'@tpu_custom_call.*?backend_config = "(.*?)", ', text)
    return [kernel_of(config.replace("\\22", '"')) for config in configs]


def kernel_of(backend_config: str) -> bytes:
    return base64.b64decode(json.loads(backend_config)["custom_call_config"]["body"])


@contextmanager
def parsed(kernel: bytes) -> Iterator[ir.Module]:
    """The kernel as it was serialized. Any jaxlib can do this much."""
    with mlir.make_ir_context() as context:
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True
        yield ir.Module.parse(kernel)


@contextmanager
def in_registers(kernel: bytes, generation: int) -> Iterator[ir.Module]:
    """The kernel, once each of its vector operations works on single registers of that generation of chips."""
    with parsed(kernel) as module:
        try:
            PassManager.parse("builtin.module(mosaic-serde{serialize=false})").run(module.operation)
            module.operation.verify()
            PassManager.parse(_pipeline(generation)).run(module.operation)
        except ir.MLIRError as error:
            raise Refused("; ".join(diagnostic.message for diagnostic in error.error_diagnostics)) from None
        yield module


def _pipeline(generation: int) -> str:
    """In the order of jax 0.5.3, which ran these passes itself."""
    chip = f"hardware-generation={generation}"
    matrix_unit = 128 if generation < 6 else 256
    sizes = f"mxu-contracting-size={matrix_unit} mxu-noncontracting-size={matrix_unit} max-sublanes-in-scratch=72"
    tidy = "canonicalize,cse"
    passes = [
        f"func.func(tpu-infer-memref-layout{{{chip}}})",
        tidy,
        f"func.func(tpu-canonicalize-mosaic{{{chip}}})",
        tidy,
        f"func.func(tpu-infer-vector-layout{{{chip}}})",
        f"func.func(tpu-relayout-insertion{{{chip}}})",
        f"func.func(tpu-apply-vector-layout{{{chip} {sizes}}})",
        tidy,
    ]
    return f"builtin.module({','.join(passes)})"
