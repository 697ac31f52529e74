"""A pod of TensorFlow's servers that this machine would drive, as the environment names it."""

import os
from dataclasses import dataclass

from . import attached

_LOOKUP_PACKAGES = ("google-api-python-client", "oauth2client")


@dataclass(frozen=True)
class Pod:
    name: str
    """The pod's name, or else its servers' grpc:// addresses, which need no lookup."""
    zone: str | None
    project: str | None

    @classmethod
    def from_environment(cls) -> "Pod | None":
        zone, project = (os.environ.get(n) or None for n in ("TPU_ZONE", "GOOGLE_CLOUD_PROJECT"))
        return cls(name, zone, project) if (name := attached.pod_name()) else None

    def missing(self) -> list[str]:
        """Return what this machine lacks to be the pod's client."""
        needs = {"the package tensorflow-tpu": attached.is_installed("tensorflow-tpu")}
        if not self.name.startswith("grpc://"):
            needs |= {f"the package {n}": attached.is_installed(n) for n in _LOOKUP_PACKAGES}
            needs["TPU_ZONE, the pod's zone"] = bool(self.zone)
            needs["GOOGLE_CLOUD_PROJECT, its project"] = bool(self.project)
        # With file://, the user says that the folder is mounted on all of the pod's machines.
        is_shared = os.environ.get("TPUEXP_CACHE", "").startswith(("gs://", "file://"))
        needs["TPUEXP_CACHE=gs://BUCKET/cache, where its machines read the shards"] = is_shared
        return [need for need, is_met in needs.items() if not is_met]
