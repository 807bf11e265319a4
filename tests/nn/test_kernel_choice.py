"""Which kernel serves a call, and the comparison that it must pass first."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bertjax import BertjaxError, ModelConfig
from bertjax.core.run_config import ComputeConfig
from bertjax.nn.compute import Compute, choose_compute, kernel_for, kernels_for, kernels_in_use
from bertjax.nn.kernels import attention_gpu, attention_reference, catalog, check
from bertjax.nn.kernels.catalog import Call

CPU = jax.devices()[0]
BASE = Call(512, 768, 12, "bfloat16")


@pytest.fixture
def tpu():
    return mock.Mock(platform="tpu", device_kind="TPU v5 lite")


@pytest.fixture
def checks(monkeypatch):
    """Stands in for the comparison: it notes each one, and fails the kernels in `broken`."""
    checks = mock.Mock(made=[], broken=set())

    def problem(name, call, device):
        checks.made.append((name, call.length, call.window, call.training))
        return "it is broken" if name in checks.broken else None

    monkeypatch.setattr(check, "problem", problem)
    return checks


@pytest.mark.parametrize(
    ("setting", "call", "kernel"),
    [
        ("auto", {"rate": 0.1}, "short"),
        ("auto", {"length": 100}, "short"),
        ("auto", {"window": 64}, "short"),
        ("auto", {"relative": "bias", "rate": 0.1}, "short"),
        ("auto", {"relative": "disentangled", "length": 64}, "short"),
        ("auto", {"heads": 8}, "splash"),
        ("auto", {"length": 2048}, "blocks"),
        ("auto", {"length": 1024, "rate": 0.1}, "blocks"),
        ("auto", {"length": 640, "window": 64, "rate": 0.1}, "blocks"),
        ("auto", {"length": 8192}, "blocks"),
        ("auto", {"length": 8192, "window": 64}, "blocks"),
        ("auto", {"length": 8192, "training": False}, "blocks"),
        ("auto", {"heads": 8, "rate": 0.1}, "xla"),
        ("pallas", {"length": 1024}, "blocks"),
        ("splash", {}, "splash"),
    ],
)
def test_the_kernel_follows_from_the_call(tpu, checks, capsys, setting, call, kernel):
    compute = choose_compute(ComputeConfig(attention=setting), ModelConfig(), 512, tpu)
    assert kernel_for(compute, BASE._replace(**call)) == kernel
    assert ("head size 96" in capsys.readouterr().err) == (kernel == "xla")


def test_each_shape_is_checked_once_before_it_is_served(tpu, checks, monkeypatch):
    monkeypatch.setattr(catalog, "bind", lambda *_, **__: lambda query, *_, seed: query)
    config = ModelConfig(local_window=64, global_every=3)
    compute = choose_compute(ComputeConfig(), config, 1024, tpu, training=False)
    assert checks.made == [("blocks", 1024, None, False), ("blocks", 1024, 64, False)]
    for length in 1024, 256, 256:
        x = jax.ShapeDtypeStruct((1, length, 768), jnp.bfloat16)
        jax.eval_shape(functools.partial(compute.attend, heads=12, rate=0.1), x, x, x, np.ones((1, length), int))
    assert checks.made[2:] == [("short", 256, None, False)]


def test_a_kernel_that_fails_gives_way_to_the_next_and_then_to_xla(tpu, checks, capsys):
    checks.broken = {"short", "blocks"}
    compute = choose_compute(ComputeConfig(), ModelConfig().with_dropout(0.0), 512, tpu)
    assert kernel_for(compute, BASE) == "splash"
    assert capsys.readouterr().err.count("in place of the TPU kernel for short rows: it is broken") == 1
    assert choose_compute(ComputeConfig(), ModelConfig(), 512, tpu).attention == "xla"
    assert "using XLA's attention" in capsys.readouterr().err
    with pytest.raises(BertjaxError, match=r"is 'pallas', but .* it is broken"):
        choose_compute(ComputeConfig(attention="pallas"), ModelConfig(), 512, tpu)


def test_ruling_out_the_kernel_in_use_goes_through_all_that_serve(tpu, checks):
    config = ModelConfig().with_dropout(0.0)
    compute = choose_compute(ComputeConfig(), config, 512, tpu)
    assert kernels_for(compute, config, 1024) == ["blocks", "splash", "xla"]
    assert kernels_for(compute, ModelConfig(), 512) == ["short", "blocks", "xla"]
    for kernel in "short", "blocks", "splash", "xla":
        assert kernels_in_use(compute, config, 512) == kernels_for(compute, config, 512)[:1] == [kernel]
        compute = compute.without(kernel)


def test_ruling_out_a_kernel_that_was_asked_for_is_an_error(tpu, checks):
    config = ModelConfig().with_dropout(0.0)
    compute = choose_compute(ComputeConfig(attention="splash"), config, 512, tpu)
    assert kernels_for(compute, config, 512) == ["splash"]
    with pytest.raises(BertjaxError, match=r"is 'splash', but .* ruled out"):
        kernels_in_use(compute.without("splash"), config, 512)


def test_relative_positions_need_xla_past_the_short_kernels_rows(tpu, checks, capsys):
    config = ModelConfig(relative_attention="bias")
    assert kernels_in_use(choose_compute(ComputeConfig(), config, 512, tpu), config, 512) == ["short"]
    assert not capsys.readouterr().err
    assert choose_compute(ComputeConfig(), config, 640, tpu).attention == "xla"
    assert "relative positions" in capsys.readouterr().err
    with pytest.raises(BertjaxError, match="relative positions"):
        choose_compute(ComputeConfig(attention="splash"), config, 128, tpu)


def test_asking_for_a_kernel_where_it_cannot_run_is_an_error():
    with pytest.raises(BertjaxError, match="head size 96"):
        choose_compute(ComputeConfig(attention="pallas"), ModelConfig(num_heads=8), 128, CPU)
    with pytest.raises(BertjaxError, match="no dropout"):
        kernel_for(choose_compute(ComputeConfig(attention="splash"), ModelConfig(), 128, CPU), BASE._replace(rate=0.1))


def test_the_block_that_is_set_reaches_the_kernel():
    compute = choose_compute(ComputeConfig(attention="splash", attention_block=512), ModelConfig(), 1024, CPU)
    x = jax.ShapeDtypeStruct((1, 1024, 64), jnp.float32)
    program = jax.make_jaxpr(functools.partial(compute.attend, heads=1))(x, x, x, np.ones((1, 1024), int))
    assert "f32[512,512]" in str(program)


def test_a_cpu_gets_float32_and_plain_attention():
    assert choose_compute(ComputeConfig(), ModelConfig(), 128, CPU) == Compute("float32", "xla")


@pytest.mark.parametrize(("capability", "dtype"), [("9.0", "bfloat16"), ("7.5", "float32")])
@pytest.mark.parametrize("works", [True, False])
def test_a_gpu_without_cudnn_falls_back(capability, dtype, works, checks, capsys):
    checks.broken = set() if works else {"cudnn"}
    gpu = mock.Mock(platform="gpu", device_kind="NVIDIA", compute_capability=capability)
    compute = choose_compute(ComputeConfig(), ModelConfig(), 128, gpu)
    assert (compute.dtype, compute.attention) == (dtype, "cudnn" if capability == "9.0" and works else "xla")
    assert {kernel_for(compute, call) for call in (BASE._replace(rate=0.1), BASE._replace(window=64))} == {"xla"}
    assert ("slower than cuDNN's" in capsys.readouterr().err) == (dtype == "bfloat16" and not works)


def test_the_gpu_form_masks_as_the_reference_does(monkeypatch):
    """cuDNN needs a GPU, so this checks everything around it with JAX's other implementation of the same call."""
    call = Call(24, 32, 2, "bfloat16", window=5)
    assert "it fails on this device" in check.problem.__wrapped__("cudnn", call, CPU)
    monkeypatch.setattr(attention_gpu, "IMPLEMENTATION", "xla")
    found = []  # from within a trace, where the comparison's own results would be tracers
    jax.jit(lambda: found.append(check.problem.__wrapped__("cudnn", call, CPU)))()
    assert found == [None]


def wrong_key_gradient(query, key, value, ids, seed):
    key = 1.1 * key - jax.lax.stop_gradient(0.1 * key)
    return attention_reference.attend(query, key, value, ids, heads=2)


def one_nan(query, key, value, ids, seed):
    return attention_reference.attend(query, key, value, ids, heads=2).at[1, 3, 0].set(jnp.nan)


@pytest.mark.parametrize(
    ("kernel", "training", "fault"),
    [(wrong_key_gradient, True, "key gradient"), (wrong_key_gradient, False, None), (one_nan, False, "output")],
)
def test_the_comparison_names_the_wrong_result(monkeypatch, kernel, training, fault):
    monkeypatch.setattr(catalog, "bind", lambda *_, **__: kernel)
    found = check.problem.__wrapped__("short", Call(16, 8, 2, "float32", training=training), CPU)
    assert found is None if fault is None else found.startswith(f"its {fault} differs")


def test_a_tpu_that_is_not_attached_only_compiles(tpu):
    with mock.patch.object(check, "trace") as trace:
        assert check.problem("splash", BASE, tpu) is None
        trace().lower().compile.side_effect = RuntimeError("Unsupported version\nof Mosaic")
        assert check.problem("blocks", BASE, tpu) == "this libtpu cannot compile it (Unsupported version)"


@pytest.mark.slow
def test_every_kernel_passes_its_check_when_interpreted():
    assert check.check_kernels(CPU) == {"short": None, "splash": None, "blocks": None}
    assert check.problem("splash", Call(200, 32, 1, "bfloat16"), CPU) is None
