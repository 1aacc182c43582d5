from imagenet18.cli.options import WHERE, RunName, with_options
from imagenet18.plan.options import Options
from imagenet18.runs import fetch as fetching
from imagenet18.runs.observe import observe
from imagenet18.runs.registry import find_run
from imagenet18.text import say, warn


@with_options(WHERE)
def fetch(where: Options, run: RunName = None) -> None:
    """Bring a run's checkpoints and logs to this computer, and print their folder.

    \b
    Example: imagenet18 fetch imagenet-16
    """
    found = find_run(run, where)
    if not observe(found).final:
        warn(f"{found.name} is still live, so this is what it has so far.")
    fetching.fetch(found, again=True)
    say(str(found.folder))
