"""A real Ray cluster in a network namespace of its own, which has only loopback."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from commands import COMMAND, start, wait_until

# Given 127.0.0.1, Ray looks for a better address by a socket to a public one.
ADDRESS = "127.0.0.2:6379"
_MAY_ROUTE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # at 0, no process looks for its address
# `ray start` needs it at 1 to join a cluster; the processes that it starts do not.
_RAY = f"import os, ray.scripts.scripts as ray; os.environ['{_MAY_ROUTE}'] = '0'; ray.main()"

_HOLD_NAMESPACE = """
import fcntl, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
print("up", flush=True)
sys.stdin.read()
"""
_QUICK_TO_MISS_A_NODE = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}


class Nodes:
    def __init__(self, folder, enter):
        self.folder, self._enter, self._nodes = folder, enter, {}
        self._cleanups = contextlib.ExitStack()
        # Without this file the head asks the clouds' metadata servers, even with statistics off.
        (folder / "ray_bootstrap_config.yaml").write_text("max_workers: 1\n")
        self._environment = {
            "HOME": str(folder),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_TMPDIR": str(folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            _MAY_ROUTE: "0",
        }

    def add(self, name):
        """The first is the head. Jobs find their node's name in $NODE."""
        role = [f"--address={ADDRESS}"]
        if not self._nodes:
            role = ["--head", "--include-dashboard=false", "--disable-usage-stats"]
            role.append(f"--system-config={json.dumps(_QUICK_TO_MISS_A_NODE)}")
        sizes = ["--num-cpus=1", "--num-gpus=0", '--resources={"TPU": 0}']
        sizes.append("--object-store-memory=80000000")
        command = [sys.executable, "-c", _RAY, "start", "--block", *role, *sizes]
        own = {"NODE": name, "PYTHONUNBUFFERED": "1", _MAY_ROUTE: "1" if self._nodes else "0"}
        address = f"--node-ip-address=127.0.0.{2 + len(self._nodes)}"
        log = self.folder / f"{name}.txt"
        with log.open("w") as file:
            node = self._nodes[name] = subprocess.Popen(
                [*self._enter, *command, address],
                stdout=file,
                stderr=file,
                cwd=self.folder,
                env=os.environ | self._environment | own,
                start_new_session=True,
            )
        wait_until(lambda: "runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()

    def lose(self, name):
        """Kill all that runs on a node, as a power cut does."""
        node = self._nodes.pop(name)
        for pid in _family(node.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        node.wait()

    def close(self):
        self._cleanups.close()
        for name in reversed(list(self._nodes)):
            self.lose(name)

    def tpuexp(self, *arguments):
        launcher = ("hydra/launcher=ray", f"hydra.launcher.ray.init.address={ADDRESS}")
        command, environment = [*self._enter, *COMMAND], os.environ | self._environment
        process = start(*arguments, *launcher, command=command, env=environment)
        self._cleanups.callback(process.kill)
        watchdog = threading.Timer(240, process.kill)  # tests wait for lines of its output
        self._cleanups.callback(watchdog.cancel)
        watchdog.start()
        return process


@contextlib.contextmanager
def isolated_nodes():
    is_root = os.geteuid() == 0
    command = ["unshare", "-n" if is_root else "-rn", sys.executable, "-c", _HOLD_NAMESPACE]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder,
        tempfile.TemporaryDirectory() as folder,  # short, since it holds sockets
    ):
        if not holder.stdout.readline():
            pytest.skip("this machine gives no network namespace to keep Ray in")
        user = [] if is_root else ["-U", "--preserve-credentials"]
        enter = ["nsenter", "-t", str(holder.pid), "-n", *user]
        with contextlib.closing(Nodes(Path(folder), enter)) as nodes:
            yield nodes


def _family(root):
    listing = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid="], text=True)
    parents = dict(map(int, line.split()) for line in listing.splitlines())
    family = [root]
    for member in family:
        family.extend(pid for pid, parent in parents.items() if parent == member)
    return family
