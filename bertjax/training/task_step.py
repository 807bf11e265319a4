"""A run's step: its task's objective under its optimizer, compiled with an attention kernel for each length of row."""

import functools
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from bertjax.base.errors import BertjaxError
from bertjax.core.batch import Array, Batch
from bertjax.core.model_config import ModelConfig, Pooling
from bertjax.core.run_config import RunConfig
from bertjax.core.schema import Params, schema, unflatten
from bertjax.inference import fallback
from bertjax.nn.bert import Bert, bert_for, init_flax_heads
from bertjax.nn.network import Network
from bertjax.parallel.mesh import first_device
from bertjax.tasks.base import Task, defines
from bertjax.training.lora import Lora
from bertjax.training.optimizer import make_optimizer, make_schedule, trainable_mask
from bertjax.training.step import Step, TrainState

_SUBJECT = fallback.Subject(
    "the training step", "raise train.accumulation, set compute.remat=true or lower train.batch_size"
)


class TaskStep(Step):
    def __init__(
        self,
        task: Task,
        architecture: ModelConfig,
        run: RunConfig,
        mesh: Mesh,
        *,
        steps: int,
        length: int,
        pooling: Pooling = Pooling(),
        lora: Lora | None = None,
        optimizer: optax.GradientTransformation | None = None,
        most_sequences: int | None = None,
    ) -> None:
        """Build the step of a run that takes `steps` steps, and whose first batch has rows of this `length`.

        A loss over all microbatches skips empty slots if it knows the `most_sequences` that a batch can have.
        """
        self.task = task
        self.architecture = architecture
        self.pooling = pooling
        self.lora = lora
        self._compute = run.compute
        self._first_length = length
        self._fallbacks: dict[int, Bert] = {}
        self._compiled_shapes: set[Any] = set()

        layers = architecture.distinct_layers
        self._unfrozen = trainable_mask(run.train, layers)
        schedule = None
        if optimizer is None:
            optimizer = make_optimizer(run.train, steps, layers)
            schedule = make_schedule(run.train, steps)

        loss_fn: Any = self._objective
        compare = None
        if run.train.accumulation > 1 and defines(task, "compare"):
            _check_losses_come_from_compare(task)
            loss_fn = self._encode
            compare = functools.partial(task.compare, most=most_sequences)
        super().__init__(loss_fn, optimizer, self._mask, mesh, run.train, self._rounded, schedule, compare)

    @functools.cached_property
    def bert(self) -> Bert:
        """The model with the first choice of kernel for the first batch."""
        return self._first_choice(self._first_length)

    def bert_at(self, length: int) -> Bert:
        """Return the model with the attention kernel that rows of this length get."""
        return self._fallbacks.get(length) or self._first_choice(length)

    def compile_for(self, placed: Batch) -> None:
        """Make sure that the step compiles for batches of this shape, with the next kernel if it must.

        Every host must call it alike. It costs nothing for a shape that it has seen.
        """
        shapes = fallback.shapes_of(placed)
        if shapes in self._compiled_shapes:
            return
        length = placed.token_ids.shape[1]
        state = self.state_shapes()

        def compile_with(bert: Bert) -> None:
            if bert.compute != self.bert_at(length).compute:
                self._fallbacks[length] = bert
                self._compiled_shapes.clear()
                self.forget()
            self.compiled_for(state).lower(state, placed).compile()

        subject = _SUBJECT
        if self.config.overlap != "default":
            subject = subject._replace(if_refused="set train.overlap=default")
        fallback.settle(self.bert_at(length), length, compile_with, subject, self.mesh)
        self._compiled_shapes.add(shapes)

    def state_shapes(self) -> TrainState:
        """Return the state's shapes and shardings, without making any weights."""
        heads = self.task.heads
        specs = schema(self.architecture, heads, self.pooling)
        shapes = {name: jax.ShapeDtypeStruct(spec.shape, "float32") for name, spec in specs.items()}
        if self.lora:
            shapes |= jax.eval_shape(functools.partial(self.lora.fresh, 0))
        flax_heads = jax.eval_shape(lambda: init_flax_heads(self.architecture, heads, 0))
        params = unflatten(shapes | {f"heads/{name}": head for name, head in flax_heads.items()})
        if for_training := jax.eval_shape(lambda: self.task.training_params(self.architecture, 0)):
            params["training"] = for_training
        return self.abstract_state(params)

    def _first_choice(self, length: int) -> Bert:
        device = first_device(self.mesh)
        return bert_for(device, length, self._compute, self.architecture, self.task.heads, self.pooling)

    def _objective(self, params: Params, batch: Batch, key: Array) -> dict[str, Array]:
        return self.task.objective(self._network_for(batch), self._with_adapter(params), batch, key)

    def _encode(self, params: Params, batch: Batch, key: Array) -> Array:
        outputs = self._network_for(batch).apply(self._with_adapter(params), batch, dropout_key=key)
        return self.task.encode(outputs, batch)

    def _network_for(self, batch: Batch) -> Network:
        return Network(self.bert_at(batch.token_ids.shape[1]))

    def _with_adapter(self, params: Params) -> Params:
        return self.lora.with_paths(params) if self.lora else params

    def _mask(self, params: Params) -> Params:
        mask = self._unfrozen(params)
        return self.lora.trainable(mask) if self.lora else mask

    def _rounded(self, params: Params) -> Params:
        """The encoder rounds its matrices to the compute dtype anyway, so they and their gradients travel in it."""
        dtype = self.bert.compute.dtype
        return params | {"encoder": jax.tree.map(lambda x: x.astype(dtype) if x.ndim > 1 else x, params["encoder"])}


def _check_losses_come_from_compare(task: Task) -> None:
    """With microbatches the step calls `encode` and `compare` alone, and would ignore any other loss."""
    for method in "losses", "objective":
        if defines(task, method):
            problem = f"{type(task).__name__} defines both compare and {method}, and microbatches would skip {method}"
            raise BertjaxError(f"{problem}; move that loss into compare, or set train.accumulation=1")
