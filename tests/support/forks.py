"""Starts tpuexp's processes as forks of one that has loaded TensorFlow, which saves 10 s each.

A fork is a real child process, with its own pipes, signals, plugins and devices. It cannot show
what is imported, what loading and unloading print, or how the backend is chosen: leave those to an
interpreter.
A command with `trainer=jax` must be given the variables in `ON_JAX`.
"""

import atexit
import contextlib
import ctypes
import gc
import inspect
import os
import pickle
import runpy
import socket
import subprocess
import sys
import threading
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

_PR_SET_CHILD_SUBREAPER = 36
_PRELOADED = (
    *("optuna", "plotly.graph_objects", "sklearn.datasets", "sklearn.metrics", "tpuexp.registry"),
    *("tpuexp.cli.train", "tpuexp.report.page.render", "tpuexp.search.sweep"),
    *("tpuexp.training.run", "commands"),
)
ON_JAX = {
    "KERAS_BACKEND": "jax",
    "JAX_PLATFORMS": "cpu",
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
}
_READ_ON_LOADING = ("PYTHONPATH", "KERAS_BACKEND", "KERAS_HOME", "TF_CPP_MIN_LOG_LEVEL")
_SPAWNER = "tpuexp.core.processes"
_COMMANDS = ("tpuexp", "tpuexp.scripting.background")
_MOST_BYTES = 1 << 17
_execute_child = subprocess.Popen._execute_child


@contextlib.contextmanager
def forking():
    """Within it, `python -P -m tpuexp...` and what `spawn` starts are forked."""
    if sys.platform != "linux" or find_spec("libtpu"):  # which is not known to survive a fork
        yield
        return
    with mock.patch.object(subprocess.Popen, "_execute_child", _starter(_server)):
        yield


class _Server:
    def __init__(self, connection):
        self._connection, self._lock = connection, threading.Lock()
        # A fork's first parent ends at once, and this makes it our own child.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)

    def fork(self, request, streams):
        with self._lock:
            socket.send_fds(self._connection, [pickle.dumps(request)], streams)
            return int(self._connection.recv(32))


def _connected_pair():
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


@cache
def _server(settings):
    """One for each set of values of the variables that loading reads. It ends with this process."""
    environment = {n: value for n, value in os.environ.items() if n not in _READ_ON_LOADING}
    environment |= dict(settings) | {"NO_GCE_CHECK": "true"}  # Google's clients read it on import
    ours, theirs = _connected_pair()
    with theirs:
        server = _Server(ours)
        server.process = subprocess.Popen(
            [sys.executable, __file__],
            stdin=theirs,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=environment,
        )
    return server


def _starter(server_for):
    def execute_child(process, *arguments):
        given = inspect.signature(_execute_child).bind(process, *arguments).arguments
        command = list(map(str, given["args"])) if isinstance(given["args"], list) else []
        environment = dict(given["env"] or os.environ)
        starts = (f"{sys.executable} -P -m tpuexp", f"{sys.executable} -P -c from {_SPAWNER} ")
        is_ours = " ".join(command).startswith(starts)
        if not is_ours or given["preexec_fn"] or given["pass_fds"]:
            return _execute_child(process, *arguments)
        settings = tuple((n, environment[n]) for n in _READ_ON_LOADING if n in environment)
        ends = given["p2cread"], given["c2pwrite"], given["errwrite"]
        streams = [inherited if end == -1 else end for inherited, end in enumerate(ends)]
        folder = os.path.abspath(given["cwd"] or ".")  # noqa: PTH100
        request = command[2:], environment, folder, given["start_new_session"]
        process.pid, process._child_created = server_for(settings).fork(request, streams), True
        pipes = "p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"
        return process._close_pipe_fds(*(given[name] for name in pipes))

    return execute_child


def _serve(connection):
    """Returns only in a fork, with what it is to run."""
    group = os.getpgid(0)
    os.setpgid(0, 0)  # tests signal and count the members of the group, and it is not one
    while True:
        message, streams, *_ = socket.recv_fds(connection, _MOST_BYTES, 3)
        if not message:
            os._exit(0)
        named, name = os.pipe()
        if first_parent := os.fork():
            os.waitpid(first_parent, 0)
            connection.send(os.read(named, 32))
            for descriptor in (*streams, named, name):
                os.close(descriptor)
            continue
        os.setpgid(0, group)
        first_parent = os.getpid()
        if fork := os.fork():
            os.write(name, str(fork).encode())
            os._exit(0)
        while os.getppid() == first_parent:  # a worker asks to die with its parent
            os.sched_yield()
        connection.close()
        for descriptor in (named, name):
            os.close(descriptor)
        return pickle.loads(message), streams


def _become(request, streams):
    (flag, target, *arguments), environment, folder, is_session = request
    module = target if flag == "-m" else arguments[0]
    if is_session:
        os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    if module in _COMMANDS:  # a sweep's workers must be in its session, and be its children
        ours, theirs = _connected_pair()
        if not os.fork():
            ours.close()
            for descriptor in streams:
                os.close(descriptor)
            return _become(*_serve(theirs))
        theirs.close()
        server = _Server(ours)
        subprocess.Popen._execute_child = _starter(lambda settings: server)
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", 1, closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    from tpuexp.core import context, timing

    context.current_context().timer = timing.Timer()
    sys.argv[1:] = arguments
    if flag == "-c":
        return exec(target, {})
    return runpy.run_module(module, run_name="__main__", alter_sys=True)


def _main():
    connection = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    is_on_jax = os.environ.get("KERAS_BACKEND") == "jax"
    import_module("tpuexp.training.runtime").load_tensorflow(ON_JAX if is_on_jax else {})
    for name in _PRELOADED:
        import_module(name)
    del sys.path[0]  # as with -P
    gc.freeze()
    try:
        _become(*_serve(connection))
    except SystemExit as ending:
        if not isinstance(ending.code, int | None):
            raise
        _exit(ending.code or 0)
    _exit(0)


def _exit(code):
    """As Python does, but without taking TensorFlow's modules apart, which takes half a second."""
    threading._shutdown()
    atexit._run_exitfuncs()
    with contextlib.suppress(OSError, ValueError):  # Python then reports it in its own way
        sys.stdout.flush()
        sys.stderr.flush()
        ctypes.CDLL(None).fflush(None)
        os._exit(code)
    sys.exit(code)


if __name__ == "__main__":
    _main()
