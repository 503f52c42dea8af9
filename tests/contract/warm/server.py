"""Imports the slow libraries once, and forks for each command line that python.py sends.

A fork runs its program at the top level, so it ends as Python does: with `sys.excepthook`, threads and `atexit`.
"""

import atexit
import fcntl
import gc
import importlib
import io
import marshal
import os
import pkgutil
import runpy
import select
import signal
import socket
import sys
import threading
from contextlib import suppress

LIBRARIES = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint", "torch.utils.tensorboard"]
LIBRARIES += ["torchmetrics"]
PACKAGES = ["actions", "cli", "core", "data", "job", "supervisor"]


def import_launcher():
    """Only for speed: what is left out here, a fork imports for itself."""
    import launcher

    for module in pkgutil.iter_modules(launcher.__path__, "launcher."):
        if module.ispkg and module.name.removeprefix("launcher.") in PACKAGES:
            for inner in pkgutil.walk_packages(importlib.import_module(module.name).__path__, f"{module.name}."):
                if not inner.name.endswith("__main__"):
                    importlib.import_module(inner.name)


def serve(listener):
    """Returns a request, in the fork that is to run it."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:  # it closes when the tests end
        client, _ = listener.accept()
        message, received, _, _ = socket.recv_fds(client, 2**20, 250)
        request = marshal.loads(message)
        for name in request[1].get("WARM_IMPORTS", "").split():
            importlib.import_module(name)
        gc.freeze()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            if (fork := os.fork()) == 0:
                client.close()
                return *request, received
            for descriptor in received:
                os.close(descriptor)
            watch(fork, client)
        client.close()
        for descriptor in received:
            os.close(descriptor)
    os._exit(0)


def watch(fork, client):
    """Tells the client how the fork has ended. If the client is killed, so is the fork."""

    def kill_with_the_client():
        with suppress(OSError):
            client.recv(1)
        with suppress(OSError):
            os.kill(fork, signal.SIGKILL)

    threading.Thread(target=kill_with_the_client, daemon=True).start()
    with suppress(OSError):
        client.send(b"%d" % fork)
    os.waitid(os.P_PID, fork, os.WEXITED | os.WNOWAIT)
    with suppress(OSError):
        os.killpg(fork, signal.SIGKILL)  # its loader workers, which its keeper cannot see
    with suppress(OSError):
        client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))
    os._exit(0)


def become(words, environment, folder, ignored, blocked, descriptors, received):
    os.setsid()
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD, max(descriptors) + 1) for each in received]
    for each in received:
        os.close(each)
    for each, descriptor in zip(moved, descriptors, strict=True):
        os.dup2(each, descriptor)
        os.close(each)
    sys.stdout, sys.stderr = (io.TextIOWrapper(io.FileIO(each, "w", False), write_through=True) for each in (1, 2))
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.executable = words[0]
    if code := environment.get("WARM_RELEASE"):
        sys.path.insert(0, code)
        for name in [name for name in sys.modules if name.partition(".")[0] in ("launcher", "jobs")]:
            del sys.modules[name]
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def run(words):
    while words[0] in ("-P", "-u", "-B"):
        sys.dont_write_bytecode |= words[0] == "-B"
        words = words[1:]
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    elif words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        exec(words[1], {"__name__": "__main__"})
    else:
        sys.argv = words
        sys.path.insert(0, os.path.dirname(os.path.abspath(words[0])))
        exec(compile(open(words[0]).read(), words[0], "exec"), main_of(words[0]))  # noqa: SIM115


def main_of(script):
    """Unlike runpy's, this module is still there when Python exits."""
    main = sys.modules["__main__"] = type(sys)("__main__")
    main.__file__ = os.path.abspath(script)
    return vars(main)


@atexit.register  # first, so that it runs last
def leave_early():
    """Freeing the libraries takes a fork longer than most programs do."""
    if EXIT_CODE is None:
        return
    if (main := sys.modules["__main__"]) is not SERVER:
        vars(main).clear()
    gc.collect()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(EXIT_CODE)


SERVER, EXIT_CODE = sys.modules["__main__"], None
gc.disable()
for library in LIBRARIES:
    importlib.import_module(library)
import_launcher()
gc.enable()
REQUEST = serve(socket.socket(fileno=int(sys.argv[1])))
become(*REQUEST)
try:
    run(REQUEST[0][1:])
    EXIT_CODE = 0
except SystemExit as leaving:
    EXIT_CODE = leaving.code if isinstance(leaving.code, int) else None
    raise
