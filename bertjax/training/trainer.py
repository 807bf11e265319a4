"""A run's config as a step."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from bertjax.core.batch import Array, Batch
from bertjax.core.run_config import TrainConfig
from bertjax.core.schema import Params, schema, unflatten
from bertjax.inference import fallback
from bertjax.nn.bert import Bert, init_flax_heads
from bertjax.nn.outputs import Outputs
from bertjax.training.lora import Lora
from bertjax.training.optimizer import make_optimizer, make_schedule, trainable_mask
from bertjax.training.step import Step, TrainState

_STEP = fallback.Subject(
    "the training step", "raise train.accumulation, set compute.remat=true or lower train.batch_size"
)


class Trainer:
    def __init__(
        self,
        bert: Bert,
        losses: Callable[[Outputs, Batch, Params], dict[str, Array]],
        train: TrainConfig,
        steps: int,
        mesh: Mesh,
        optimizer: optax.GradientTransformation | None = None,
        bert_at: Callable[[int], Bert] | None = None,
        lora: Lora | None = None,
        compare: Callable[[Array, Batch], dict[str, Array]] | None = None,
    ) -> None:
        """`bert_at` gives `bert` with the attention kernel for rows of any length.

        `compare` replaces `losses`, and gets the sentence embeddings of all microbatches at once.
        """
        self.bert, self.losses, self.train, self.lora = bert, losses, train, lora
        self._first_choice_at = bert_at or (lambda length: bert)
        self._fallbacks: dict[int, Bert] = {}
        self._compiled_shapes: set[Any] = set()
        layers = bert.config.distinct_layers
        schedule = None if optimizer else make_schedule(train, steps)
        optimizer = optimizer or make_optimizer(train, steps, layers)
        mask = trainable_mask(train, layers)
        trainable = (lambda params: lora.trainable(mask(params))) if lora else mask
        forward = self._embed if compare else self._loss
        self.step = Step(forward, optimizer, trainable, mesh, train, self._rounded, schedule, compare)
        self.mesh = self.step.mesh

    def bert_at(self, length: int) -> Bert:
        """The model with the attention kernel that rows of this length get."""
        return self._fallbacks.get(length) or self._first_choice_at(length)

    def compile_for(self, placed: Batch) -> None:
        """Make sure that the step compiles for batches of this shape, with the next kernel if it must.

        Every host must call it alike. It costs nothing for a shape that it has seen.
        """
        if (shapes := fallback.shapes_of(placed)) in self._compiled_shapes:
            return
        length = placed.token_ids.shape[1]
        state = self.abstract_state()

        def compile_with(bert: Bert) -> None:
            if bert.compute != self.bert_at(length).compute:
                self._fallbacks[length] = bert
                self._compiled_shapes.clear()
                self.step.forget()
            self.step.compiled_for(state).lower(state, placed).compile()

        subject = _STEP if self.train.overlap == "default" else _STEP._replace(if_refused="set train.overlap=default")
        fallback.settle(self.bert_at(length), length, compile_with, subject, self.mesh)
        self._compiled_shapes.add(shapes)

    def abstract_state(self) -> TrainState:
        config, heads = self.bert.config, self.bert.heads
        specs = schema(config, heads, self.bert.pooling)
        shapes = {name: jax.ShapeDtypeStruct(spec.shape, "float32") for name, spec in specs.items()}
        shapes |= jax.eval_shape(functools.partial(self.lora.fresh, 0)) if self.lora else {}
        own = jax.eval_shape(lambda: init_flax_heads(config, heads, 0))
        return self.step.abstract_state(unflatten(shapes | {f"heads/{name}": head for name, head in own.items()}))

    def _loss(self, params: Params, batch: Batch, key: Array) -> dict[str, Array]:
        return self.losses(self._outputs(params, batch, key), batch, params.get("heads", {}))

    def _embed(self, params: Params, batch: Batch, key: Array) -> Array:
        return self._outputs(params, batch, key).sentence_embedding

    def _outputs(self, params: Params, batch: Batch, key: Array) -> Any:
        seed = jax.random.key_data(key)[-1]  # which the step has already hashed
        bert = self.bert_at(batch.token_ids.shape[1])
        params = self.lora.with_paths(params) if self.lora else params
        return bert.apply({"params": params}, batch, seed, rngs={"dropout": key})

    def _rounded(self, params: Params) -> Params:
        """The encoder rounds its matrices to the compute dtype anyway, so they and their gradients travel in it."""
        dtype = self.bert.compute.dtype
        return params | {"encoder": jax.tree.map(lambda x: x.astype(dtype) if x.ndim > 1 else x, params["encoder"])}
