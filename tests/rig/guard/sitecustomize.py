"""Refuses every connection that leaves loopback, and writes it down so that the test fails.

Python loads this file at start-up in each process that has its folder on the path. Where
NO_LOCKS_UNDER names a folder, it also refuses to lock the files there, as Lustre may.

It also spares tests the slowest imports: see `take_a_short_cut`.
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


def destination_of(ssh):
    import subprocess

    words = [word for word in ssh[1:] if word != "-N"]
    settings = subprocess.run(["ssh", "-G", *words], capture_output=True, text=True).stdout
    return settings.partition("\nhostname ")[2].partition("\n")[0]


def refuse_strangers(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event == "subprocess.Popen" and arguments[0] == "ssh" and "-N" in arguments[1]:
        host = destination_of(arguments[1])  # a control master, which all sessions go through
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


def take_a_short_cut(module, arguments):
    """Has something quicker do the work of `python -m MODULE`, and then never returns."""
    if module == "torch.distributed.launch":
        if "--" in arguments and "REAL_LAUNCHER" not in os.environ:
            import light_launcher

            light_launcher.hand_over(arguments)
    elif "FORK_SERVERS" in os.environ and (kind := server_for(module, arguments)):
        import fork_client

        fork_client.hand_over(kind, module, arguments)


def server_for(module, arguments):
    if module in ("imagenet18", "imagenet18.runs.watchdog"):
        return None if os.access("imagenet18", os.F_OK) else "cli"  # not for a changed copy
    if "--rdzv_id=forked" in arguments:
        return "torch"
    # An agent watches and signals its ranks, so they must be the processes that they seem.
    is_watched = os.environ.get("TORCHELASTIC_RUN_ID", "forked") != "forked"
    if module.startswith(("training", "tests.support.")) and not is_watched:
        return "torch"
    return None


sys.addaudithook(refuse_strangers)
if NO_LOCKS_UNDER := os.environ.get("NO_LOCKS_UNDER"):
    sys.addaudithook(refuse_locks)
gc.set_threshold(50_000)  # these processes spend much of their short lives importing
atexit.register(gc.freeze)  # skips garbage collection at exit, which is slow after importing torch
words = sys.orig_argv[2:] if sys.orig_argv[1:2] == ["-u"] else sys.orig_argv[1:]
if len(words) > 1 and words[0] == "-m":
    take_a_short_cut(words[1], words[2:])
