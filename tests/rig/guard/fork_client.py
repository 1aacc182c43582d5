"""Has a fork server run `python -m MODULE`, which spares the imports. See rig/fork_server.py."""

import marshal
import os
import signal
import socket
import sys
import zlib

VARIABLE = "FORK_SERVERS"  # the folder of their sockets
NAMESPACES = ("ipc", "uts", "net", "pid", "mnt")
# What Python and the preloaded modules read when they start, so a fork could not follow a change.
_READ_AT_START = (
    *("PYTHON", "GLIBC_", "LD_PRELOAD", "LC_", "LANG", "NO_LOCKS_"),
    *("OMP_", "TORCH_LOGS", "TORCH_COMPILE", "TORCHDYNAMO_", "TRITON_"),
)
_RELAYED = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def socket_path(kind, env):
    """Names a server by how it was started, so that a process that differs from it finds none."""
    settings = sorted(pair for pair in env.items() if pair[0].startswith(_READ_AT_START))
    user = os.stat("/proc/self/ns/user").st_ino  # noqa: PTH116 (pathlib would slow every start-up)
    start = repr((sys.executable, settings, os.sched_getaffinity(0), user))
    return f"{env[VARIABLE]}/{kind}-{zlib.crc32(start.encode())}"


class Fork:
    """A running module. It is killed if this object's process ends first."""

    def __init__(self, kind, module, arguments, folder, env, streams):
        """Raises OSError if no server suits."""
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        places = [os.open(f"/proc/self/ns/{name}", os.O_RDONLY) for name in NAMESPACES]
        try:
            self.socket.connect(socket_path(kind, env))
            request = marshal.dumps((module, arguments, str(folder), dict(env)))
            socket.send_fds(self.socket, [request], [*streams, *places])
        except OSError:
            self.socket.close()
            raise
        finally:
            for place in places:
                os.close(place)
        self.pid = int(self.socket.recv(20))  # outside any PID namespace

    def send_signal(self, number):
        self.socket.send(bytes([number]))

    def wait(self):
        """Returns the exit status, which is negative after a signal."""
        with self.socket:
            return int(self.socket.recv(20))


def hand_over(kind, module, arguments):
    """Stands in for the fork, and ends as it does. Returns if this process must do the work."""
    if any(map(os.isatty, range(3))):  # a fork would not have it as its controlling terminal
        return
    try:
        for stream in range(3):
            os.fstat(stream)  # it may be closed
        fork = Fork(kind, module, arguments, os.getcwd(), os.environ, range(3))  # noqa: PTH109
    except OSError:
        return
    for number in _RELAYED:
        signal.signal(number, lambda number, _: fork.send_signal(number))
    status = fork.wait()
    if status < 0:
        for number in _RELAYED:
            signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)
