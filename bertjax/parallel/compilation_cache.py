"""JAX's persistent compilation cache, so that a second run starts at once."""

import os
from pathlib import Path

import jax


def enable() -> None:
    """Use a folder in the user's cache, unless they have chosen one or there is nowhere to write."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "bertjax", "xla")
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
