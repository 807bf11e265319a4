"""Enforce the jaxtyping annotations. Call `enforce` before bertjax's modules are imported."""

from pathlib import Path

import beartype
import jaxtyping

PACKAGE = Path(__file__).parents[2] / "bertjax"


def check(function):
    """A module's arguments are left to bertjax, whose own errors for them are tested."""
    return function if function.__name__ == "__init__" else beartype.beartype(function)


def enforce():
    annotated = [path for path in PACKAGE.rglob("*.py") if "from jaxtyping import" in path.read_text()]
    modules = [".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in annotated]
    jaxtyping.install_import_hook([*modules, "bertjax.nn.encoder"], f"{__name__}.check")
