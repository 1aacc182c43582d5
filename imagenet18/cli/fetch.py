from imagenet18.cli.options import with_run
from imagenet18.runs import fetch as fetching
from imagenet18.runs.observe import observe
from imagenet18.runs.run import Run
from imagenet18.text import say, warn


@with_run
def fetch(run: Run) -> None:
    """Bring a run's checkpoints and logs to this computer, and print their folder.

    \b
    Example: imagenet18 fetch imagenet-16
    """
    if not observe(run).final:
        warn(f"{run.name} is still live, so this is what it has so far.")
    fetching.fetch(run, again=True)
    say(str(run.folder))
