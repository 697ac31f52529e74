"""Sends a request through Google's client. Nothing else in tpuexp talks to Vertex AI."""

import json
from typing import Any

from tpuexp.cloud.vertex_request import Request
from tpuexp.core.errors import UserError, first_line

_TIMEOUT_SECONDS = 120


def send(request: Request, endpoint: str) -> str:
    """Create the job, and return its resource name."""
    try:
        from google.api_core.exceptions import GoogleAPIError
        from google.auth.exceptions import GoogleAuthError
        from google.cloud import aiplatform_v1
    except ImportError as error:
        raise UserError(
            "Submitting to Vertex AI needs Google's client.",
            "In tpuexp's folder: pip install '.[vertex]'",
        ) from error
    from google.protobuf.json_format import ParseError

    try:
        job = getattr(aiplatform_v1, request.kind).from_json(json.dumps(request.body))
    except ParseError as error:
        reason = first_line(error).rpartition("field: ")[2]
        raise UserError(f"Google's client refuses the request: {reason}") from error
    field = "custom_job" if request.kind == "CustomJob" else "hyperparameter_tuning_job"
    try:
        create = getattr(_client(endpoint), f"create_{field}")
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
            "Before you submit again, look whether the job was created.",
        ) from error


def _client(endpoint: str) -> Any:
    from google.auth.credentials import AnonymousCredentials
    from google.cloud.aiplatform_v1.services.job_service import JobServiceClient, transports

    # Credentials never travel unencrypted, so a plain endpoint is an emulator's.
    credentials = AnonymousCredentials() if endpoint.startswith("http://") else None
    transport = transports.JobServiceRestTransport(host=endpoint, credentials=credentials)
    return JobServiceClient(transport=transport)
