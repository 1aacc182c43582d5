"""The command line in a process of its own, forked from a warm one, where waits take no time."""

import multiprocessing
import os
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.warm"])


class Clock:
    """In place of the `time` module."""

    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += 8 * seconds  # fewer polls fill a long wait


class Command:
    def __init__(self, process, log):
        self._process, self.pid, self.log = process, process.pid, log

    def wait(self):
        self._process.join(120)
        print(self.log.read_text())
        assert self._process.exitcode is not None, "the command hangs"
        assert "This is a bug" not in self.log.read_text()
        return self._process.exitcode


def hurried(cli, *arguments):
    log = cli.folder / "output.txt"
    process = _CONTEXT.Process(
        target=_main, args=(cli.folder, cli.env, list(map(str, arguments)), log)
    )
    process.start()
    return Command(process, log)


def run_hurried(cli, *arguments):
    """Returns the exit status and the output."""
    (cli.folder / "output.txt").unlink(missing_ok=True)
    command = hurried(cli, *arguments)
    return command.wait(), command.log.read_text()


def _main(folder, env, arguments, log):
    import botocore.endpoint

    from imagenet18 import polling
    from imagenet18.cli.app import main
    from imagenet18.providers.aws import boot
    from imagenet18.runs import watchdog

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    polling.time, botocore.endpoint.time = Clock(), Clock()
    watchdog.__name__ = "tests.support.hurried_watchdog"  # the module that it starts
    boot._SILENCE_SECONDS = 20  # most tests end on machines that never boot
    sys.argv = ["imagenet18", *arguments]
    main()
