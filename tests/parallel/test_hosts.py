"""Detection and meshes, in made-up environments. tests/cluster has the real processes."""

import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest
from jax._src.clusters import ClusterEnv, cloud_tpu_cluster

from bertjax import BertjaxError
from bertjax.core.run_config import ClusterConfig
from bertjax.parallel import cluster
from bertjax.parallel.mesh import arrange
from tests.support.metadata_server import metadata_server

SLURM = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "node[03-04]", "SLURM_PROCID": "1", "SLURM_LOCALID": "0"}
TPU_VM = {"agent-worker-number": "1", "tpu-env": "ACCELERATOR_TYPE: 'v5litepod-16'"}


@pytest.fixture
def joining(monkeypatch):
    """Gives what JAX's runtime would start with, or None; and whether a metadata server was asked."""

    def join(environment, on_tpu=False, attributes=None):
        started = []

        def initialize(cluster_detection_method, **_):
            found = ClusterEnv.auto_detect_unset_distributed_params(None, None, None, None, cluster_detection_method, 1)
            started.append((found[0].partition(":")[0], *found[1:3]))

        for name in [name for name in os.environ if name.startswith(("TPU_", "SLURM_", "MEGASCALE_"))]:
            monkeypatch.delenv(name)
        with metadata_server(attributes or {}) as server, monkeypatch.context() as patch:
            for name, value in (environment | {"GCE_METADATA_IP": server.address, "no_proxy": "127.0.0.1"}).items():
                patch.setenv(name, value)
            patch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", on_tpu)
            if on_tpu:
                patch.setenv("TPU_ML_PLATFORM", "JAX")
            runtime = SimpleNamespace(initialize=initialize, is_initialized=lambda: False)
            patch.setattr(
                cluster, "jax", SimpleNamespace(config=SimpleNamespace(jax_platforms=""), distributed=runtime)
            )
            cluster.join(ClusterConfig())
        return next(iter(started), None), bool(server.asked)

    jax.devices()  # while the TPU variables are still set
    return join


def test_a_single_machine_waits_for_nothing(joining):
    assert joining({}) == (None, False)
    assert joining(SLURM | {"SLURM_NTASKS": "1"}) == (None, False)
    assert joining({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4"}) == (None, False)  # a batch script, outside srun
    assert joining({"TPU_WORKER_HOSTNAMES": "localhost"}, on_tpu=True) == (None, False)
    assert joining({"TPU_SKIP_MDS_QUERY": "1"}, on_tpu=True) == (None, False)
    assert joining({}, True, TPU_VM | {"worker-network-endpoints": "a:b:127.0.0.1"}) == (None, True)


def test_slurm_and_cloud_tpu_are_detected(joining):
    assert joining(SLURM | {"SLURM_NTASKS": "2"})[0] == ("node03", 2, 1)
    pod = TPU_VM | {"worker-network-endpoints": "a:b:127.0.0.1,c:d:127.0.0.2"}
    assert joining({}, True, pod)[0] == ("127.0.0.1", 2, 1)
    workers = {"TPU_WORKER_HOSTNAMES": "127.0.0.3,127.0.0.4", "TPU_WORKER_ID": "1"}
    assert joining(workers, True, TPU_VM)[0] == ("127.0.0.3", 2, 1)
    slices = {"MEGASCALE_NUM_SLICES": "2", "MEGASCALE_SLICE_ID": "1", "MEGASCALE_COORDINATOR_ADDRESS": "127.0.0.1"}
    assert joining(slices, True, pod)[0] == ("127.0.0.1", 4, 3)
    described = "\n".join(f"{name}: '{value}'" for name, value in slices.items())
    one_host_each = {"agent-worker-number": "0", "worker-network-endpoints": "a:b:127.0.0.2", "tpu-env": described}
    assert joining({}, True, one_host_each)[0] == ("127.0.0.1", 2, 1)


def test_a_file_of_addresses_comes_before_the_variables(joining, tmp_path, monkeypatch):
    monkeypatch.setenv("TPU_PROCESS_ADDRESSES", "")  # so that what joining sets is undone
    path = tmp_path / "addresses"
    given = {"TPU_PROCESS_ADDRESSES_PATH": str(path), "TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "1"}
    with pytest.raises(BertjaxError, match="TPU_PROCESS_ADDRESSES_PATH: cannot read"):
        joining(given, True, TPU_VM)
    path.write_text(" \n")
    with pytest.raises(BertjaxError, match="lists no hosts"):
        joining(given, True, TPU_VM)
    path.write_text(" 127.0.0.5:8476,127.0.0.6:8476\n")
    assert joining(given, True, TPU_VM)[0] == ("127.0.0.5", 2, 1)


@pytest.mark.parametrize("is_tpu_vm", [False, True])
def test_importing_jax_marks_a_tpu_vm_in_the_environment(is_tpu_vm):
    environment = {name: value for name, value in os.environ.items() if name != "TPU_ML_PLATFORM"}
    environment |= {"JAX_FORCE_TPU_INIT": "1"} if is_tpu_vm else {}
    script = "import jax, os; print('TPU_ML_PLATFORM' in os.environ, jax._src.cloud_tpu_init.running_in_cloud_tpu_vm)"
    marked, known = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()
    assert marked == known and (marked == "True" or not is_tpu_vm)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (("127.0.0.1:1", 2, None), "must be set together"),
        (("127.0.0.1", 2, 0), "HOST:PORT"),
        (("127.0.0.1:1", 2, 2), "must be below 2"),
        (("127.0.0.1:1", 2, 1), "JAX was used before"),
    ],
)
def test_a_cluster_that_cannot_start_is_refused(keys, message):
    jax.devices()
    with pytest.raises(BertjaxError, match=message):
        cluster.join(ClusterConfig(*keys))


def test_shards_stay_within_a_slice():
    devices = [SimpleNamespace(id=at, slice_index=at % 3, platform="cpu", device_kind="cpu") for at in range(12)]
    grid = arrange(devices, None)
    assert [[device.slice_index for device in row] for row in grid] == [[0] * 4, [1] * 4, [2] * 4]
    with pytest.raises(BertjaxError, match="4 devices of a slice"):
        arrange(devices, 6)
