"""Takes the port at once, listens when the model is warm, and drains on a signal."""

import ipaddress
import socket
from collections.abc import Callable

import uvicorn

from tpuexp.core.errors import UserError
from tpuexp.core.events import Task, notify
from tpuexp.deploy.serving.app import Settings, application
from tpuexp.deploy.serving.service import InferenceService

_DRAINING_SECONDS = 25  # Kubernetes kills after 30
_CONNECTIONS = 4096
_IDLE_SECONDS = 75  # longer than a load balancer keeps a connection


def serve(load: Callable[[], InferenceService], host: str, port: int, settings: Settings) -> None:
    """A signal is raised again once the requests under way are answered."""
    with _bound(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not (settings.token or ipaddress.ip_address(address).is_loopback):
            notify(
                "Anyone who can reach this machine can use the model; see --token.", warning=True
            )
        answerer = load()
        with Task("Warming up"):
            app = application(answerer, settings)
        config = uvicorn.Config(
            app,
            log_level="error",
            access_log=False,
            lifespan="off",
            ws="none",
            limit_concurrency=_CONNECTIONS,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_DRAINING_SECONDS,
        )
        try:
            listener.listen(config.backlog)
        except OSError as error:
            raise _unusable(host, port, error) from error
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        notify(f"Ready: POST {url}/v1/models/{settings.name}:predict\nThe routes: {url}/docs")
        uvicorn.Server(config).run([listener])


def _bound(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)[
            0
        ]
    except (OSError, ValueError) as error:
        raise UserError(f"--host {host} is no address of this machine.") from error
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise _unusable(host, port, error) from error
    return listener


def _unusable(host: str, port: int, error: OSError) -> UserError:
    return UserError(
        f"Cannot listen on {host}, port {port}: {error.strerror}.",
        "Choose another --port or --host; --port 0 takes a free one.",
    )
