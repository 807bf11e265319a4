"""The attached devices, and what to do when they are not the kind that was asked for."""

import importlib.util
import os

import jax

from bertjax.base.errors import BertjaxError, first_line
from bertjax.base.notices import notice_once
from bertjax.parallel.versions import version_problem

_EXTRAS = {"tpu": ("libtpu", "jax[tpu]"), "gpu": ("jax_plugins", "jax[cuda12]")}


def devices(kind: str = "auto") -> list[jax.Device]:
    """Return JAX's devices, and check their kind, since JAX falls back to the CPU without a word.

    Args:
        kind: "tpu", "gpu" or "cpu" to insist on that kind, or "auto" for whatever there is.

    Returns:
        The devices of all hosts.

    Examples:
        >>> bertjax.devices() == jax.devices()
        True
    """
    if kind not in ("auto", "cpu", *_EXTRAS):
        raise BertjaxError(f"the kind of device must be auto, tpu, gpu or cpu, not {kind!r}")
    try:
        attached = jax.devices()
    except RuntimeError as error:
        raise BertjaxError(f"JAX cannot start its devices ({first_line(error):.300}); {_remedy(kind)}") from None
    platform = attached[0].platform
    if kind not in ("auto", platform):
        raise BertjaxError(f"a {kind.upper()} was asked for, and JAX found a {platform.upper()}; {_remedy(kind)}")
    problem = version_problem() if platform == "tpu" else None
    if problem:
        notice_once(problem)
    return attached


def _remedy(kind: str) -> str:
    """Say what the user can do to get this kind of device."""
    if kind == "cpu":
        return "set JAX_PLATFORMS=cpu"
    steps = []
    platforms = os.environ.get("JAX_PLATFORMS")
    if platforms:
        steps.append(f"unset JAX_PLATFORMS, which is {platforms!r}")
    if kind in _EXTRAS:
        module, package = _EXTRAS[kind]
        steps.append(f"in Colab, pick a {kind.upper()} under Runtime > Change runtime type")
        if not importlib.util.find_spec(module):
            steps.append(f"run: pip install '{package}=={jax.__version__}'")
    steps.append("stop any other process that holds the accelerator, such as a notebook's kernel")
    return "; ".join(steps)
