"""What comes out of the model. `core/batch.py` names the axes."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax

from bertjax.core.batch import Array

_BY_NAME_ONLY = ("hidden_states", "attentions", "head_outputs")


class Deferred:
    """A result that is computed when it is first read."""

    def __init__(self, compute: Callable[[], Array]) -> None:
        self._compute, self._value = compute, None

    def read(self) -> Array:
        value = self._compute() if self._value is None else self._value
        if not isinstance(value, jax.core.Tracer):  # which must not outlive its trace
            self._value = value
        return value


class _Fields(NamedTuple):
    last_hidden_state: Array
    pooler_output: Array = None
    logits: Array = None
    nsp_logits: Array = None
    start_logits: Array = None
    end_logits: Array = None
    sentence_embedding: Array = None


@jax.tree_util.register_pytree_with_keys_class
class Outputs(_Fields):
    """The model's results, each None when the model lacks its head or it was not asked for.

    It is a pytree, and a named tuple of its first seven attributes. A padded batch's results have no `slots` axis.

    Attributes:
        last_hidden_state: [rows, length, hidden]
        pooler_output: [rows, slots, hidden]
        logits: From the first head that the model has: a classifier's [rows, slots, classes], a choice head's
            [rows, slots, 1], a tagger's [rows, length, classes], or the masked-LM head's [rows, masked, vocab].
        nsp_logits: [rows, slots, 2]; class 0 is a true continuation and class 1 a random one.
        start_logits: [rows, length], as is `end_logits`.
        sentence_embedding: [rows, slots, width], pooled as the checkpoint says: what `embed` gives.
        hidden_states: The embeddings and then each layer's output, each [rows, length, hidden].
        attentions: Each layer's weights, [rows, heads, length, length].
        head_outputs: By the head's name, for a model with a `FlaxHead` or with several heads that give logits.

    Examples:
        >>> outputs = model([[2, 9, 3]], output_hidden_states=True)
        >>> outputs.logits.shape, len(outputs.hidden_states), outputs.start_logits
        ((1, 3, 37), 3, None)
    """

    hidden_states: tuple[Array, ...] | None = None
    attentions: tuple[Array, ...] | None = None
    head_outputs: dict[str, Any] | None = None

    def __new__(cls, *fields: Any, **named: Any) -> Self:
        beside = {name: named.pop(name) for name in _BY_NAME_ONLY if name in named}
        outputs = super().__new__(cls, *fields, **named)
        vars(outputs).update(beside)
        return outputs

    @property
    def logits(self) -> Array:
        return self[2]

    def __getitem__(self, at: Any) -> Any:
        value = super().__getitem__(at)
        return tuple(map(_read, value)) if isinstance(at, slice) else _read(value)

    def __iter__(self) -> Iterator[Array]:
        return map(_read, super().__iter__())

    def _replace(self, **changes: Any) -> Self:  # type: ignore[misc]
        return type(self)(**dict(zip(self._fields, super().__iter__(), strict=True)) | vars(self) | changes)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these attributes changed."""
        return self._replace(**changes)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in self._fields + _BY_NAME_ONLY], None

    @classmethod
    def tree_unflatten(cls, _: None, values: Any) -> Self:
        return cls(**dict(zip(cls._fields + _BY_NAME_ONLY, values, strict=True)))


def _read(value: Any) -> Any:
    return value.read() if isinstance(value, Deferred) else value
