"""Enforce the jaxtyping annotations. Call `enforce` before bertjax's modules are imported."""

from pathlib import Path
from typing import get_args

import beartype
import jaxtyping

PACKAGE = Path(__file__).parents[2] / "bertjax"


def check(function):
    """Other annotations are mypy's to check."""
    function.__annotations__ = {name: hint for name, hint in function.__annotations__.items() if has_shape(hint)}
    return beartype.beartype(function) if function.__annotations__ else function


def has_shape(hint):
    return (isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray)) or any(map(has_shape, get_args(hint)))


def enforce():
    annotated = [path for path in PACKAGE.rglob("*.py") if "from jaxtyping import" in path.read_text()]
    modules = [".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in annotated]
    jaxtyping.install_import_hook([*modules, "bertjax.nn.encoder"], f"{__name__}.check")
