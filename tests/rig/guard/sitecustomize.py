"""Refuses every connection that leaves loopback, and writes it down so that the test fails.

Python loads this file at start-up in each process that has its folder on the path. Where
NO_LOCKS_UNDER names a folder, it also refuses to lock the files there, as Lustre may.
"""

import atexit
import errno
import gc
import ipaddress
import os
import socket
import sys


def is_local(host):
    try:
        address = ipaddress.ip_address(host.decode() if isinstance(host, bytes) else host)
    except ValueError:
        return host in (None, "", "localhost", socket.gethostname())
    return address.is_loopback or address.is_unspecified


def refuse_strangers(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if not is_local(host) and (log := os.environ.get("NETWORK_GUARD_LOG")):
        with open(log, "a") as file:  # noqa: PTH123 (pathlib would slow every start-up)
            file.write(f"{host} from {sys.argv}\n")
        raise ConnectionRefusedError(f"tests may not connect to {host}")


def refuse_locks(event, arguments):
    if event in ("fcntl.flock", "fcntl.lockf"):
        path = os.path.realpath(f"/proc/self/fd/{arguments[0]}")
        if path.startswith(os.path.realpath(NO_LOCKS_UNDER) + os.sep):
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


sys.addaudithook(refuse_strangers)
if NO_LOCKS_UNDER := os.environ.get("NO_LOCKS_UNDER"):
    sys.addaudithook(refuse_locks)
gc.set_threshold(50_000)  # these processes spend much of their short lives importing
atexit.register(gc.freeze)  # skips garbage collection at exit, which is slow after importing torch
