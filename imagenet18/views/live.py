"""A run's progress as it happens: bars in a terminal, and plain lines anywhere else."""

from collections.abc import Iterable

from rich.progress import BarColumn, Progress, TextColumn

from imagenet18.formats.events import Event
from imagenet18.runs.observe import Observation
from imagenet18.views.text import clean, console, duration, percent


def show_live(updates: Iterable[tuple[Observation, list[Event]]], epochs: int) -> None:
    out = console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(24), TextColumn("{task.fields[figures]}")
    with Progress(*columns, console=out, transient=True, disable=not out.is_terminal) as bars:
        run_bar = bars.add_task("starting", total=None, figures="")
        for _, events in updates:
            for event in events:
                if line := describe(event):
                    out.print(clean(line), soft_wrap=True)
                if event["kind"] == "step":
                    bars.update(
                        run_bar,
                        description="epoch {epoch}, step {step}/{steps}".format_map(event),
                        total=epochs,
                        completed=event["epoch"] + event["step"] / event["steps"],
                        figures=f"{event['images_per_second']:,.0f} img/s",
                    )


def describe(event: Event) -> str | None:
    """The line that an event leaves on the screen, if it leaves one."""
    match event["kind"]:
        case "start":
            return "Training {arch} in {precision} on {world} x {device}".format_map(event)
        case "warning":
            return f"Warning: {event['message']}"
        case "phase":
            return f"Phase: {event['size']} px, global batch {event['global_batch']:,}"
        case "epoch":
            return (
                f"  epoch {event['epoch']:<3} top-1 {percent(event['top1']):>7}  "
                f"top-5 {percent(event['top5']):>7}  {event['images_per_second'] or 0:>8,.0f} img/s"
                f"  {duration(event['hours'] * 3600):>7}"
            )
        case "end":
            return f"Training ended: {event['reason']}"
    return None
