"""How the model is computed on given hardware. None of it changes what is computed, beyond rounding."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

import jax

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice
from bertjax.core.model_config import ModelConfig
from bertjax.core.run_config import ComputeConfig
from bertjax.nn.dropout import MaskRule, keeps, mask_rule_for
from bertjax.nn.kernels import attention_gpu, attention_reference

Kernel = Literal["xla", "pallas", "interpret", "cudnn"]


@dataclass(frozen=True)
class Compute:
    """How a module computes.

    Args:
        dtype: Of activations and matmul inputs. Parameters, norms, softmax and losses are always float32.
        attention: The kernel. XLA cannot split "pallas", the TPU's, over devices, so use that within `make_step`.
        remat: Compute each layer again in the backward pass, in place of storing its activations.
        scan: Run the layers as one loop, with remat.

    Example:
        >>> bertjax.nn.Encoder(model.config, bertjax.nn.Compute.auto(model.config, length=128)).compute.attention
        'xla'
    """

    dtype: str = "float32"
    attention: Kernel = "xla"
    remat: bool = False
    scan: bool = False
    mask_rule: MaskRule = keeps

    @staticmethod
    def auto(config: ModelConfig, length: int) -> "Compute":
        """What bertjax would train with on the attached devices, for rows of this length."""
        return choose_compute(ComputeConfig(), config, length, jax.local_devices()[0])

    def precision(self) -> contextlib.AbstractContextManager[None]:
        """By default a TPU or GPU rounds float32 matmul inputs to fewer bits."""
        return jax.default_matmul_precision("highest") if self.dtype == "float32" else contextlib.nullcontext()

    @property
    def attend(self) -> Callable[..., jax.Array]:
        if self.attention == "cudnn":
            return attention_gpu.attend
        if self.attention == "xla":
            return functools.partial(attention_reference.attend, mask_rule=self.mask_rule)
        from bertjax.nn.kernels import attention_tpu  # Pallas is slow to import

        return functools.partial(
            attention_tpu.attend, mask_rule=self.mask_rule, interpret=self.attention == "interpret"
        )


@functools.cache
def choose_compute(settings: ComputeConfig, config: ModelConfig, length: int, device: jax.Device) -> Compute:
    """Settle the "auto" settings for rows of this length on this kind of device."""
    dtype = _native_dtype(device) if settings.dtype == "auto" else settings.dtype
    # A kernel is tried before it is chosen. The caller may be in the midst of a trace, which another thread is not.
    with ThreadPoolExecutor(1) as worker:
        attention = worker.submit(_choose_attention, settings, config, length, dtype, device).result()
    return Compute(dtype, attention, settings.remat, settings.scan, mask_rule_for(device))


def _choose_attention(
    settings: ComputeConfig, config: ModelConfig, length: int, dtype: str, device: jax.Device
) -> Kernel:
    on_tpu = device.platform == "tpu"
    if settings.attention == "auto" and device.platform == "gpu" and dtype == "bfloat16":
        if not (obstacle := _cudnn_obstacle(config, length, dtype, device)):
            return "cudnn"
        notice(f"using XLA's attention, which is slower than cuDNN's: {obstacle}")
    if settings.attention == "xla" or (settings.attention == "auto" and not on_tpu):
        return "xla"
    if obstacle := _kernel_obstacle(config, length, dtype, device):
        if settings.attention == "pallas":
            raise BertjaxError(f"compute.attention is 'pallas', but {obstacle}")
        notice(f"using XLA's attention, which is slower than the TPU kernel: {obstacle}")
        return "xla"
    return "pallas" if on_tpu else "interpret"


def _native_dtype(device: jax.Device) -> str:
    # NVIDIA cards before Ampere, such as Colab's T4, only emulate bfloat16.
    is_old_gpu = device.platform == "gpu" and str(getattr(device, "compute_capability", "")).startswith(("6.", "7."))
    return "float32" if device.platform == "cpu" or is_old_gpu else "bfloat16"


def _kernel_obstacle(config: ModelConfig, length: int, dtype: str, device: jax.Device) -> str | None:
    from bertjax.nn.kernels import attention_tpu  # Pallas is slow to import

    obstacle = attention_tpu.obstacle(length, config.hidden_size, config.num_heads)
    if obstacle or device.platform != "tpu":
        return obstacle

    try:  # only compiling it tells whether this libtpu, which may be older than JAX, can
        attention_tpu.trace_alone(device, 2, length, config.hidden_size, config.num_heads, 0.1, dtype).lower().compile()
    except Exception as error:  # lowering and the compiler each raise their own kinds
        return f"this libtpu cannot compile the kernel ({_first_line(error)})"
    return None


def _cudnn_obstacle(config: ModelConfig, length: int, dtype: str, device: jax.Device) -> str | None:
    try:
        agrees = attention_gpu.agrees_with_reference(device, length, config.hidden_size, config.num_heads, dtype)
    except Exception as error:  # JAX, XLA and cuDNN each raise their own kinds
        return _first_line(error)
    return None if agrees else "its results differ from the plain form's on this device"


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
