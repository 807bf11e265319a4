"""Finding the other hosts, joining them, and leaving without a hang when something fails."""

import os
import re
import sys
import time
import traceback
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import jax

from bertjax.base.errors import BertjaxError, about, first_line
from bertjax.base.files import read_text
from bertjax.base.notices import quiet_process, status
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
    if "TPU_ML_PLATFORM" not in environment:  # which importing JAX sets on a Cloud TPU VM
        return None
    workers = _workers_in_file() or environment.get("TPU_PROCESS_ADDRESSES") or environment.get("TPU_WORKER_HOSTNAMES")
    slices = environment.get("MEGASCALE_NUM_SLICES")
    if workers is not None:  # Colab and Kaggle too, where JAX's own count would wait for that server
        return "gketpu" if "," in workers or slices not in (None, "", "1") else None
    try:
        if "TPU_SKIP_MDS_QUERY" in environment or not _metadata("agent-worker-number"):
            return None
        if slices is None and (found := re.search(r"MEGASCALE_NUM_SLICES *:\W*(\d+)", _metadata("tpu-env"))):
            slices = found[1]
        return "gcetpu" if "," in _metadata("worker-network-endpoints") or int(slices or 1) > 1 else None
    except OSError as error:
        raise BertjaxError(
            f"this TPU's metadata server did not say how many hosts there are ({type(error).__name__}); "
            "set cluster.processes=1 for a single host, or give the whole [cluster] section"
        ) from None


def _workers_in_file() -> str | None:
    if not (path := os.environ.get("TPU_PROCESS_ADDRESSES_PATH")):
        return None
    with about("TPU_PROCESS_ADDRESSES_PATH"):
        if workers := read_text(Path(path)).strip():
            return workers
        raise BertjaxError(f"{path} lists no hosts")


def _metadata(key: str) -> str:
    """An attribute of this VM, from the server that JAX asks. Empty if it keeps refusing."""
    server = os.environ.get("GCE_METADATA_IP", "metadata.google.internal")
    url = f"http://{server}/computeMetadata/v1/instance/attributes/{key}"
    request = urllib.request.Request(url, headers={"Metadata-Flavor": "Google"})
    for _ in range(6):
        with suppress(urllib.error.HTTPError), urllib.request.urlopen(request, timeout=60) as response:
            return response.read().decode()
        time.sleep(0.5)
    return ""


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
        if method == "gketpu" and (workers := _workers_in_file()):
            os.environ["TPU_PROCESS_ADDRESSES"] = workers  # for a JAX that does not read the file
    else:
        return
    status(
        f"waiting up to {cluster.join_timeout} s for the other hosts ({address or method}); "
        "the same command must run on each, unless cluster.processes=1"
    )
    options |= {"initialization_timeout": cluster.join_timeout, "heartbeat_timeout_seconds": cluster.timeout}
    try:
        jax.distributed.initialize(**options)
    except RuntimeError as error:
        if "must be called before" not in str(error):
            raise
        raise BertjaxError(
            "JAX was used before the hosts had joined; call jax.distributed.initialize() first, "
            "or set cluster.processes=1 to train on this host alone"
        ) from None


@contextmanager
def joined(cluster: ClusterConfig) -> Iterator[None]:
    """Run the block on all hosts, with the first one speaking for them."""
    join(cluster)
    if jax.process_count() == 1:
        yield
        return
    try:
        with quiet_process(not hosts.is_leader()):
            yield
    except BaseException as error:
        if not hosts.all_have_failed():
            _leave_alone(error)
        raise


def _leave_alone(error: BaseException) -> NoReturn:
    """An ordinary exit would wait for the other hosts, while they wait for this one. JAX ends them once it is gone."""
    reason = first_line(error)
    if isinstance(error, jax.errors.JaxRuntimeError):
        reason = f"it has lost another host, or a device failed ({reason:.300}); run the same command again to resume"
    elif not isinstance(error, BertjaxError | KeyboardInterrupt | SystemExit):
        traceback.print_exception(error)
    print(f"error: host {jax.process_index()} stops the run: {reason}", file=sys.stderr, flush=True)
    os._exit(2 if isinstance(error, BertjaxError) else 1)
