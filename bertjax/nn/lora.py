"""LoRA's low-rank path (Hu et al. 2021), added from outside, so that no layer knows of it."""

import contextlib
from collections.abc import Callable
from typing import Any

import flax.struct
from flax import linen as nn
from jaxtyping import Array, Float

from bertjax.nn.dropout import Seed, derive, dropout

_FIRST_STREAM = 16  # The layer's own dropout counts from 0.


@flax.struct.dataclass
class LowRank:
    """A low-rank path, which stands as `lora` beside a dense layer's kernel.

    Their sum is never formed, so the kernel needs no gradient.
    """

    a: Any
    b: Any
    scale: float = flax.struct.field(pytree_node=False)
    dropout: float = flax.struct.field(pytree_node=False)
    stream: int = flax.struct.field(pytree_node=False)
    """Picks the dropout mask. Paths that share `a` share a mask, and XLA computes their first product once."""

    def __call__(self, x: Float[Array, "*each inputs"], seed: Seed | None) -> Float[Array, "*each outputs"]:
        x = dropout(x, self.dropout, derive(seed, _FIRST_STREAM + self.stream))
        return self.scale * (x @ self.a.astype(x.dtype)) @ self.b.astype(x.dtype)


def low_rank_paths(seed: Seed | None) -> contextlib.AbstractContextManager[None]:
    """Within this context, a module that has a `LowRank` among its parameters adds that to its output."""

    def add_path(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        y = call(*args, **kwargs)
        path = context.module.get_variable("params", "lora") if context.method_name == "__call__" else None
        if path is None:
            return y
        return y + path(args[0].astype(y.dtype), seed)

    return nn.intercept_methods(add_path)
