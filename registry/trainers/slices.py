"""Finds the hosts of the TPU slice that this machine belongs to, where libtpu itself looks."""

import os
import urllib.request
from functools import cache
from pathlib import Path

from tpuexp import HostGroup

from . import attached

MACHINE_MODEL = Path("/sys/class/dmi/id/product_name")
_PORT = 8482


def own_slice() -> HostGroup | None:
    """Return None on a slice of one machine, or if this one is told to use only its own chips."""
    if not attached.tpu_chips() or os.environ.get("TPU_PROCESS_BOUNDS") == "1,1,1":
        return None
    # Kubernetes and Vertex AI set variables. A plain TPU VM has only its metadata.
    if listed := os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES"):
        addresses = [host.partition(":")[0] for host in listed.split(",")]
        own = os.environ.get("TPU_WORKER_ID", "")
    else:
        endpoints = _metadata("worker-network-endpoints")
        addresses = [endpoint.rpartition(":")[2] for endpoint in endpoints.split(",")]
        own = _metadata("agent-worker-number")
    if len(addresses) < 2 or not own.isdecimal():
        return None
    return HostGroup(f"{addresses[0].strip()}:{_PORT}", len(addresses), int(own))


@cache
def _metadata(attribute: str) -> str:
    is_googles = MACHINE_MODEL.is_file() and "Google" in MACHINE_MODEL.read_text()
    if not is_googles or "TPU_SKIP_MDS_QUERY" in os.environ:
        return ""
    server = os.environ.get("GCE_METADATA_IP", "metadata.google.internal")
    request = urllib.request.Request(
        f"http://{server}/computeMetadata/v1/instance/attributes/{attribute}",
        headers={"Metadata-Flavor": "Google"},
    )
    without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with without_proxies.open(request, timeout=10) as answer:
            return str(answer.read().decode().strip())
    except OSError:  # if it is a slice all the same, opening the devices says so
        return ""
