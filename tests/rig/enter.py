"""Runs a command in the namespaces of another process: `enter.py PID COMMAND...`.

Unlike nsenter, it keeps the working folder, and passes signals on to the command.
"""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG = 1
RELAYED = {
    getattr(signal, f"SIG{name}") for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "CHLD")
}


def main(pid, *command):
    libc, folder = ctypes.CDLL(None, use_errno=True), os.getcwd()  # noqa: PTH109 (a slow import)
    kinds = ("ipc", "uts", "net", "pid", "mnt")
    for namespace in [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in kinds]:
        if libc.setns(namespace, 0):
            sys.exit(f"cannot enter the namespaces of {pid}: {os.strerror(ctypes.get_errno())}")
    os.chdir(folder)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED)
    if not (child := os.fork()):  # only a new process is in the new PID namespace
        libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.execvp(command[0], command)
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if (number := signal.sigwait(RELAYED)) != signal.SIGCHLD:
            os.kill(child, number)
    if (status := os.waitstatus_to_exitcode(ended[1])) < 0:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
