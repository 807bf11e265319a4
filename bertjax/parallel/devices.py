"""The attached devices, and what to do when they are not the kind that was asked for."""

import importlib.util
import os

import jax

from bertjax.base.errors import BertjaxError, first_line
from bertjax.base.notices import notice_once
from bertjax.parallel.versions import version_problem

_EXTRAS = {"tpu": ("libtpu", "jax[tpu]"), "gpu": ("jax_plugins", "jax[cuda12]")}


def devices(kind: str = "auto") -> list[jax.Device]:
    """JAX's devices, checked to be of the kind wanted, since JAX falls back to the CPU without a word.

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
        found = jax.devices()
    except RuntimeError as error:
        raise BertjaxError(f"JAX cannot start its devices ({first_line(error):.300}); {_remedy(kind)}") from None
    if kind not in ("auto", found[0].platform):
        raise BertjaxError(
            f"a {kind.upper()} was asked for, and JAX found a {found[0].platform.upper()}; {_remedy(kind)}"
        )
    if found[0].platform == "tpu" and (problem := version_problem()):
        notice_once(problem)
    return found


def _remedy(kind: str) -> str:
    if kind == "cpu":
        return "set JAX_PLATFORMS=cpu"
    steps = [f"unset JAX_PLATFORMS, which is {chosen!r}"] if (chosen := os.environ.get("JAX_PLATFORMS")) else []
    if kind in _EXTRAS:
        module, package = _EXTRAS[kind]
        steps += [f"in Colab, pick a {kind.upper()} under Runtime > Change runtime type"]
        steps += [] if importlib.util.find_spec(module) else [f"run: pip install '{package}=={jax.__version__}'"]
    return "; ".join([*steps, "stop any other process that holds the accelerator, such as a notebook's kernel"])
