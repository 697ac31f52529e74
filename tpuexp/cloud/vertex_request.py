"""Builds the request that creates a Vertex AI job, and sends it through Google's client."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tpuexp.cloud.submission import Submission
from tpuexp.cloud.vertex_machines import server_spec
from tpuexp.cloud.vertex_study import tuning_fields
from tpuexp.core.errors import UserError, first_line
from tpuexp.core.extras import install_command
from tpuexp.data import cache
from tpuexp.typing import JsonObject

_MOUNTED_BUCKETS = Path("/gcs")
_TIMEOUT_SECONDS = 120


@dataclass(frozen=True, kw_only=True)
class VertexOptions:
    project: str
    region: str
    image: str
    bucket: str | None
    machine: JsonObject
    workers: int
    servers: int
    spot: bool
    service_account: str | None
    in_image: Sequence[Path]


@dataclass(frozen=True)
class VertexRequest:
    parent: str
    kind: Literal["CustomJob", "HyperparameterTuningJob"]
    body: JsonObject
    out: str

    def to_json(self) -> JsonObject:
        return {"parent": self.parent, self.kind[0].lower() + self.kind[1:]: self.body}


def build_request(job: Submission, options: VertexOptions, *, is_tuning: bool) -> VertexRequest:
    """Build a tuning job, or a custom job that runs tpuexp's own command."""
    job.check_cluster(options.workers, options.servers)
    _check_paths(job, options.in_image)
    name = job.dated_name()
    out = _output_url(job, options.bucket, name)
    parent = f"projects/{options.project}/locations/{options.region}"
    if not is_tuning:
        spec = _job_spec(options, job.arguments({"out": out}, with_search=bool(job.plans)), out)
        return VertexRequest(parent, "CustomJob", {"displayName": name, "jobSpec": spec}, out)
    fields, plan = tuning_fields(job.plans), job.plans[0]
    # No out: Vertex gives each trial a folder of its own, in AIP_MODEL_DIR.
    changes = {"problem.metric": fields["studySpec"]["metrics"][0]["metricId"]}
    arguments = job.arguments(changes | {"seed": plan.seeds[0]}, with_search=False)
    spec = _job_spec(options, arguments, out)
    if seconds := plan.search.trial_timeout:
        spec["scheduling"]["timeout"] = f"{max(round(seconds), 1)}s"
    body = {"displayName": name, **fields, "trialJobSpec": spec}
    return VertexRequest(parent, "HyperparameterTuningJob", body, out)


def _check_paths(job: Submission, in_image: Sequence[Path]) -> None:
    for key, path in job.local_paths():
        if not any(map(Path(path).is_relative_to, (_MOUNTED_BUCKETS, *in_image))):
            raise UserError(
                f"{key} is {path}, on this machine, where the job cannot read it.",
                "Copy it to a bucket and give its gs:// URL.",
                "If the image has it at that path, say so with --in-image FOLDER.",
            )


def _output_url(job: Submission, bucket: str | None, name: str) -> str:
    if job.out and not job.out.startswith("gs://"):
        raise UserError(f"out={job.out} would be lost with the job's machine. Give a gs:// URL.")
    if job.out:
        return job.out.rstrip("/")
    if not bucket or "://" in bucket.removeprefix("gs://"):
        raise UserError("The results need a place: give --bucket gs://BUCKET, or out=gs://...")
    return f"gs://{bucket.removeprefix('gs://').strip('/')}/{name}"


def _job_spec(options: VertexOptions, arguments: list[str], out: str) -> JsonObject:
    container: JsonObject = {"imageUri": options.image, "command": ["tpuexp"], "args": arguments}
    if (shared := os.environ.get(cache.VARIABLE, "")).startswith("gs://"):
        container["env"] = [{"name": cache.VARIABLE, "value": shared}]
    # The pools' order gives their roles: the chief, the other workers, the parameter servers.
    sizes = [(1, options.machine), (options.workers - 1, options.machine)]
    sizes.append((options.servers, server_spec(options.machine)))
    pools = [
        {"machineSpec": machine, "replicaCount": count, "containerSpec": container}
        for count, machine in sizes
        if count
    ]
    spec: JsonObject = {
        "workerPoolSpecs": pools,
        "baseOutputDirectory": {"outputUriPrefix": out},
        "scheduling": {"restartJobOnWorkerRestart": len(pools) > 1},
    }
    if options.spot:
        spec["scheduling"]["strategy"] = "SPOT"
    if options.service_account:
        spec["serviceAccount"] = options.service_account
    return spec


def send(request: VertexRequest, endpoint: str) -> str:
    """Create the job, and return its resource name."""
    try:
        from google.api_core.exceptions import GoogleAPIError
        from google.auth.credentials import AnonymousCredentials
        from google.auth.exceptions import GoogleAuthError
        from google.cloud import aiplatform_v1
        from google.cloud.aiplatform_v1.services.job_service import JobServiceClient, transports
        from google.protobuf.json_format import ParseError
    except ImportError as error:
        raise UserError(
            "Submitting to Vertex AI needs Google's client.",
            f"To install it: {install_command('vertex')}",
        ) from error
    try:
        job = getattr(aiplatform_v1, request.kind).from_json(json.dumps(request.body))
    except ParseError as error:
        reason = first_line(error).rpartition("field: ")[2]
        raise UserError(f"Google's client refuses the request: {reason}") from error
    field = "custom_job" if request.kind == "CustomJob" else "hyperparameter_tuning_job"
    # Credentials never travel unencrypted, so a plain endpoint is an emulator's.
    credentials = AnonymousCredentials() if endpoint.startswith("http://") else None
    try:
        transport = transports.JobServiceRestTransport(host=endpoint, credentials=credentials)
        create = getattr(JobServiceClient(transport=transport), f"create_{field}")
        return str(create({"parent": request.parent, field: job}, timeout=_TIMEOUT_SECONDS).name)
    except GoogleAuthError as error:
        raise UserError(
            f"Cannot sign in to Google Cloud: {first_line(error, 150)}",
            "Run: gcloud auth application-default login",
        ) from error
    except GoogleAPIError as error:
        raise UserError(f"Vertex AI refused the job: {first_line(error, 600)}") from error
    except OSError as error:
        raise UserError(
            f"No answer from {endpoint}: {first_line(error)}",
            "Before you submit again, check whether the job was created.",
        ) from error
