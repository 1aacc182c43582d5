"""The command line in a process of its own, forked from a warm one, where waits take no time."""

import os

from tests.rig.guard.fork_client import Fork


class Clock:
    """In place of the `time` module."""

    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += 8 * seconds  # fewer polls fill a long wait


class Command:
    def __init__(self, fork, log):
        self._fork, self.pid, self.log = fork, fork.pid, log

    def wait(self):
        self._fork.socket.settimeout(120)
        try:
            status = self._fork.wait()
        finally:
            print(self.log.read_text())
        assert "This is a bug" not in self.log.read_text()
        return status


def hurried(cli, *arguments):
    """Starts a command. Its `pid` is the command's own, so a signal takes effect at once."""
    log, env = cli.folder / "output.txt", cli.env | {"HURRIED": "1"}
    with log.open("ab") as output, open(os.devnull, "rb") as nothing:  # noqa: PTH123
        streams = [nothing.fileno(), output.fileno(), output.fileno()]
        fork = Fork("cli", "imagenet18", list(map(str, arguments)), cli.folder, env, streams)
    return Command(fork, log)


def run_hurried(cli, *arguments):
    """Returns the exit status and the output."""
    (cli.folder / "output.txt").unlink(missing_ok=True)
    command = hurried(cli, *arguments)
    return command.wait(), command.log.read_text()


def take_no_time():
    """The fork server calls this in a hurried command, and in the watchdog that it starts."""
    import botocore.endpoint

    from imagenet18 import polling
    from imagenet18.providers.aws import boot

    polling.time, botocore.endpoint.time = Clock(), Clock()
    boot._SILENCE_SECONDS = 20  # most tests end on machines that never boot
