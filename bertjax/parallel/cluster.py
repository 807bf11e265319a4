"""Finding the other hosts, joining them, and leaving without a hang when something fails."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import jax
from jax._src import xla_bridge
from jax._src.clusters.cloud_tpu_cluster import GceTpuCluster, GkeTpuCluster

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import quiet, status
from bertjax.core.run_config import ClusterConfig
from bertjax.parallel import hosts

_LOOPBACK = ("127.", "localhost:", "[::1]:")


def detect() -> str | None:
    """JAX's name for the cluster, if this process is one of several. Only a Cloud TPU VM asks its metadata server."""
    environment = os.environ
    if "SLURM_STEP_NODELIST" in environment:  # which `srun` sets, and a batch script lacks
        return "slurm" if environment.get("SLURM_NTASKS", "1") != "1" else None
    if "tpu" not in (jax.config.jax_platforms or "tpu"):  # type: ignore[attr-defined]
        return None
    if GkeTpuCluster.is_env_present():  # Colab and Kaggle too, where JAX's own count would wait for that server
        workers = environment.get("TPU_PROCESS_ADDRESSES") or environment.get("TPU_WORKER_HOSTNAMES", "")
        return "gketpu" if "," in workers or environment.get("MEGASCALE_NUM_SLICES", "") not in ("", "1") else None
    try:
        return "gcetpu" if GceTpuCluster.is_env_present() and GceTpuCluster.get_process_count() > 1 else None
    except OSError as error:
        raise BertjaxError(
            f"this TPU's metadata server did not say how many hosts there are ({type(error).__name__}); "
            "set cluster.processes=1 for a single host, or give the whole [cluster] section"
        ) from None


def join(cluster: ClusterConfig) -> None:
    """Start JAX's distributed runtime, unless there is one host or the caller has started it."""
    cluster.check()
    hosts.meeting_timeout = cluster.join_timeout
    if jax.distributed.is_initialized() or cluster.processes == 1:
        return
    options: dict[str, Any]
    if address := cluster.coordinator:
        options = {"coordinator_address": address, "num_processes": cluster.processes, "process_id": cluster.process_id}
        options |= {"cluster_detection_method": "deactivate"}
        options |= {"coordinator_bind_address": address} if address.startswith(_LOOPBACK) else {}
    elif method := detect():
        options = {"cluster_detection_method": method}
    else:
        return
    if xla_bridge.backends_are_initialized():
        raise BertjaxError(
            "JAX was used before the hosts had joined; call jax.distributed.initialize() first, "
            "or set cluster.processes=1 to train on this host alone"
        )
    status(
        f"waiting up to {cluster.join_timeout} s for the other hosts ({address or method}); "
        "the same command must run on each, unless cluster.processes=1"
    )
    jax.distributed.initialize(
        **options, initialization_timeout=cluster.join_timeout, heartbeat_timeout_seconds=cluster.timeout
    )


@contextmanager
def joined(cluster: ClusterConfig) -> Iterator[None]:
    """Run the block on all hosts, with the first one speaking for them."""
    join(cluster)
    if jax.process_count() == 1:
        yield
        return
    try:
        with quiet(not hosts.is_leader()):
            yield
    except BaseException as error:
        if not hosts.all_have_failed():
            _leave_alone(error)
        raise


def _leave_alone(error: BaseException) -> NoReturn:
    """An ordinary exit would wait for the other hosts, while they wait for this one. JAX ends them once it is gone."""
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    if isinstance(error, jax.errors.JaxRuntimeError):
        reason = f"it has lost another host, or a device failed ({reason:.300}); run the same command again to resume"
    elif not isinstance(error, BertjaxError | KeyboardInterrupt | SystemExit):
        traceback.print_exception(error)
    print(f"error: host {jax.process_index()} stops the run: {reason}", file=sys.stderr, flush=True)
    os._exit(2 if isinstance(error, BertjaxError) else 1)
