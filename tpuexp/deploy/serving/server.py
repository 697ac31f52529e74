"""Binds the port at once, listens after the warm-up, and shuts down gracefully on a signal."""

import ipaddress
import socket
from collections.abc import Callable

import uvicorn

from tpuexp.core.errors import UserError
from tpuexp.core.events import Task, notify
from tpuexp.deploy.serving.app import ServerSettings, create_app
from tpuexp.deploy.serving.service import InferenceService

_DRAINING_SECONDS = 25  # Kubernetes kills after 30
_CONNECTIONS = 4096
_IDLE_SECONDS = 75  # longer than a load balancer keeps a connection


def serve(
    load: Callable[[], InferenceService], host: str, port: int, settings: ServerSettings
) -> None:
    """Serve until a signal comes, finish the open requests, and then raise the signal again."""
    with _bind(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not (settings.token or ipaddress.ip_address(address).is_loopback):
            notify("Anyone who can reach this port can use the model; see --token.", warning=True)
        service = load()
        with Task("Warming up"):
            app = create_app(service, settings)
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
            raise _listen_error(host, port, error) from error
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        notify(f"Ready: POST {url}/v1/models/{settings.name}:predict\nAPI docs: {url}/docs")
        uvicorn.Server(config).run([listener])


def _bind(host: str, port: int) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, ValueError) as error:
        raise UserError(f"--host {host} is not an address of this machine.") from error
    family, kind, protocol, _, address = addresses[0]
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise _listen_error(host, port, error) from error
    return listener


def _listen_error(host: str, port: int, error: OSError) -> UserError:
    return UserError(
        f"Cannot listen on {host}, port {port}: {error.strerror}.",
        "Choose another --port or --host; --port 0 picks a free port.",
    )
