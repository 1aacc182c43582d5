"""Imports once what many processes would each import, and forks a copy of itself for each of them.

    python -m tests.rig.fork_server cli|torch

A Python that is started as usual hands its work over in guard/sitecustomize.py. The fork gets its
arguments, folder, variables, streams and namespaces. The server ends with its own input.
"""

import atexit
import ctypes
import gc
import importlib
import marshal
import os
import pkgutil
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.rig.guard.fork_client import NAMESPACES, VARIABLE, socket_path

ROOT = Path(__file__).parents[2]


@contextmanager
def serving():
    """Runs the servers, for all that this process starts. Each imports when it is first asked."""
    with ExitStack() as stack:
        os.environ[VARIABLE] = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        # A fork cannot use a GPU that its parent has looked at.
        for kind in ["cli"] if shutil.which("nvidia-smi") else PRELOADS:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            argv = [sys.executable, "-m", __name__, kind]
            server = subprocess.Popen(argv, cwd=ROOT, start_new_session=True, **pipes)
            stack.callback(server.communicate, b"\n")  # a line, since a fork may hold the pipe open
            assert server.stdout.readline() == b"listening\n"
        yield


def load_cli():
    """Imports the commands, and reads AWS's models of its services."""
    import boto3
    import botocore.loaders
    import botocore.session
    from pydantic import TypeAdapter

    from imagenet18 import providers
    from imagenet18.cli.app import COMMANDS, build_app

    for module in pkgutil.walk_packages(providers.__path__, f"{providers.__name__}."):
        importlib.import_module(module.name)
    for name in ("imagenet18.remote.paramiko_client", "imagenet18.views.live"):
        importlib.import_module(name)
    build_app(set(COMMANDS))
    TypeAdapter(int)  # typer loads pydantic when it reads its first option
    loader = botocore.loaders.create_loader()
    botocore.session.create_loader = lambda *_: loader
    for service in ("ec2", "s3", "iam", "sts", "ssm", "service-quotas", "pricing"):
        boto3.Session("key", "secret").client(service, "us-east-1")


def load_torch():
    """Imports none of our code, so that a fork may run any copy of it."""
    for name in ("torch", "torchvision", "torch._dynamo", "simplejpeg"):
        importlib.import_module(name)


PRELOADS = {"cli": load_cli, "torch": load_torch}


def next_fork(kind):
    """Serves. It returns only in a fork, with that fork's request and its streams."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(socket_path(kind, os.environ))
    listener.listen()
    print("listening", flush=True)
    is_loaded = False
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        if not is_loaded:
            PRELOADS[kind]()
            gc.freeze()  # or each fork's collector would touch, and so copy, every page
            is_loaded = True
        client = listener.accept()[0]
        if os.fork() == 0:
            listener.close()
            return fork_for(client)
        client.close()
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def fork_for(client):
    """Returns in a new process. This one stays to pass signals in and the exit status out."""
    request, descriptors, *_ = socket.recv_fds(client, 1 << 18, 3 + len(NAMESPACES))
    streams, places = descriptors[:3], descriptors[3:]
    for name, place in zip(NAMESPACES, places, strict=True):
        if not os.path.samestat(os.fstat(place), Path("/proc/self/ns", name).stat()):
            assert ctypes.CDLL(None).setns(place, 0) == 0
        os.close(place)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    pid = os.fork()
    if pid == 0:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        client.close()
        return marshal.loads(request), streams
    for descriptor in (1, *streams):
        os.close(descriptor)

    def report_any_end(*_):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            with suppress(OSError):
                client.send(str(os.waitstatus_to_exitcode(status)).encode())
            os._exit(0)

    signal.signal(signal.SIGCHLD, report_any_end)
    with suppress(OSError):
        client.send(str(pid).encode())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        while True:
            if select.select([client], [], [], 0.5)[0]:  # a handler may be late for a blocking call
                number = client.recv(1)
                if not number:
                    break
                os.kill(pid, ord(number))
    os.kill(pid, signal.SIGKILL)  # the client has gone
    os._exit(0)


def become(module, arguments, folder, env, streams):
    """Makes this process as one would be that had just been started."""
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.argv, sys.path[0], tempfile.tempdir = [module, *arguments], folder, None
    importlib.invalidate_caches()
    if "HURRIED" in env:
        importlib.import_module("tests.support.hurried").take_no_time()


def main(kind):
    status = 1

    @atexit.register  # first, so it runs last: taking all those modules apart would be slow
    def end():
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(status)

    request, streams = next_fork(kind)
    become(*request, streams)
    try:
        runpy.run_module(request[0], run_name="__main__", alter_sys=True)
        status = 0
    except SystemExit as ending:
        status = 1 if isinstance(ending.code, str) else ending.code or 0
        raise


if __name__ == "__main__":
    main(sys.argv[1])
