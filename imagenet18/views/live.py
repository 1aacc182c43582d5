"""Shows a run as it happens: a board in a terminal, and plain lines anywhere else."""

import json
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache
from itertools import pairwise
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from imagenet18.formats.event_types import Event, Start, Step, Validated
from imagenet18.formats.events import describe_sharpness
from imagenet18.formats.record import RunRecord
from imagenet18.formats.states import State
from imagenet18.recipe.catalog import record_top5
from imagenet18.recipe.epochs import apply_config
from imagenet18.recipe.estimate import epoch_of_the_target, seconds_left
from imagenet18.recipe.flags import parse_flags
from imagenet18.recipe.parser import parse_schedule
from imagenet18.recipe.schedule import Epoch, phase_starts
from imagenet18.recipe.settings import TrainConfig
from imagenet18.remote import ssh
from imagenet18.runs.observe import Update
from imagenet18.text import clean, console, duration, metric_name, metrics, percent

_PLAIN_STEP_SECONDS = 30

_SPARKS = "▁▂▃▄▅▆▇█"
_WAITING = 0.25  # the share of a step above which a wait counts as the bottleneck
_LABEL_WIDTH, _FIGURES_WIDTH = 6, 44
# A shape as well as a colour, for NO_COLOR. Anything else is a node on its way up.
_NODE_MARKS = {
    "running": ("●", "green"),
    "succeeded": ("✓", "green"),
    "saving": ("↑", "blue"),
    "stopped": ("■", "yellow"),
    "slow": ("▼", "yellow"),
    "unreachable": ("?", "yellow"),
    "failed": ("✗", "red"),
    "lost": ("✗", "red"),
}

_Row = tuple[str, float | str, str]  # a label; a bar's share, or a curve; and the figures


class Board:
    """Draws the live view from a run's record and events. It reads and prints nothing itself."""

    def __init__(self, record: RunRecord) -> None:
        self.record = record
        self.state = record.state
        self.node_states = record.node_states
        self._start: Start | None = None
        self._step: Step | None = None
        self._losses: list[float] = []
        self._scores: dict[int, Validated] = {}
        self._slow_nodes: set[int] = set()

    def add(self, event: Event) -> None:
        if event["kind"] == "step":
            self._step = event
            self._losses += [] if event["loss"] is None else [event["loss"]]
        elif event["kind"] == "epoch":
            self._scores[event["epoch"]] = event
        elif event["kind"] == "start":
            self._start = event
            self._slow_nodes.clear()
        elif event["kind"] == "warning" and "slow_node" in event:
            self._slow_nodes.add(event["slow_node"])

    def line(self, event: Event) -> str | None:
        """Returns the line that an event prints above the board, if any."""
        match event["kind"]:
            case "start":
                verb = "Evaluating" if event["settings"]["evaluate"] else "Training"
                line = verb + " {arch} in {precision} on {world} x {device}".format_map(event)
                steps = event["position"]["steps"]
                return f"{line}, from step {steps:,}" if steps else line
            case "warning" | "note":
                return f"{event['kind'].capitalize()}: {event['message']}"
            case "phase":
                line = "Phase: {size} px, global batch {global_batch:,}".format_map(event)
                return f"{line}, head only" if event.get("frozen") else line
            case "epoch" | "unvalidated":
                record = self._record_at(event["epoch"])
                values, speed = dict[str, Any](event), event["images_per_second"]
                scores = (f"{metric_name(k)} {percent(values.get(k)):>7}" for k in self._metrics())
                return (
                    f"  epoch {event['epoch']:<3} {'  '.join(scores)}"
                    + (f" {speed:>7,.0f} img/s" if speed else "")
                    + f" {duration(event['hours'] * 3600):>10}"
                    + (f"  2018: {record}%" if record else "")
                )
            case "sharpness":
                return describe_sharpness(event)
            case "end":
                return f"Training ended: {event['reason']}"
        return None

    def step_line(self) -> str | None:
        """Returns the last step as a line, for output that is not a terminal."""
        if not (step := self._step):
            return None
        return f"    epoch {step['epoch']}, step {step['step']}/{step['steps']}: {self._pace(step)}"

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = max(8, min(options.max_width, 140) - _LABEL_WIDTH - _FIGURES_WIDTH - 3)
        yield Text("")
        headline = f"  {self._headline()}"
        name = Text(clean(self.record.run), "bold")
        name.truncate(max(8, options.max_width - len(headline)), overflow="ellipsis")
        yield Text.assemble(name, headline, no_wrap=True)
        rows = Table.grid(padding=(0, 1))
        rows.add_column(width=_LABEL_WIDTH, style="dim")
        rows.add_column(width=width)
        rows.add_column(no_wrap=True, max_width=_FIGURES_WIDTH + 1)
        for label, figure, words in [*self._place(width), *self._accuracy(width), *self._money()]:
            if isinstance(figure, str):
                rows.add_row(label, Text(figure, "cyan"), Text(words))
            else:
                rows.add_row(label, ProgressBar(1, figure, width), Text(words))
        yield rows
        yield from self._nodes(options.max_width)

    def _headline(self) -> str:
        left = self._seconds_left()
        spent = f"{self.state}, {duration(self.record.seconds(time.time()))}"
        return spent + (f", about {duration(left)} left" if left is not None else "")

    def _place(self, width: int) -> Iterator[_Row]:
        step = self._step
        epochs = self._epochs()
        if not (step and epochs):
            return
        now = epochs[step["epoch"]]
        part = step["step"] / step["steps"]
        starts = [epoch.number for epoch in phase_starts(epochs)] + [len(epochs)]
        phase = starts.index(now.data.start)
        within = (now.number + part - starts[phase]) / (starts[phase + 1] - starts[phase])
        shape = f"{now.data.size} px, global batch {now.global_batch:,}"
        yield "Phase", within, f"{phase + 1} of {len(starts) - 1}: {shape}"
        done = math.floor(10 * (now.number + part)) / 10
        yield "Epochs", (now.number + part) / len(epochs), f"{done:g} of {len(epochs)} done"
        yield "Step", part, f"{step['step']}/{step['steps']}, {self._pace(step)}"
        loss = "not finite" if step["loss"] is None else f"{step['loss']:.3f}"
        yield "Loss", _sparkline(self._losses, width), loss

    def _accuracy(self, width: int) -> Iterator[_Row]:
        if not self._scores:
            return
        scores: list[Any] = [self._scores[epoch] for epoch in sorted(self._scores)]
        record = self._record_at(scores[-1]["epoch"])
        for key in self._metrics():
            against = f"; the 2018 record had {record}%" if record and key == "top5" else ""
            curve = _sparkline([each[key] for each in scores], width, (0, 100))
            yield metric_name(key).capitalize(), curve, f"last {percent(scores[-1][key])}{against}"

    def _metrics(self) -> tuple[str, str]:
        return metrics(bool(self._start and self._start["full_imagenet"]))

    def _money(self) -> Iterator[_Row]:
        attempt = self.record.attempts[-1]
        usd = self.record.usd(time.time())
        if usd is None or not (attempt.deadline and attempt.hourly_usd):
            return
        cap = self.record.options.get("max_cost") or self.record.usd(attempt.deadline) or 1
        words = f"${usd:,.2f} of at most ${cap:,.2f}, ${attempt.hourly_usd:,.2f}/h"
        yield "Spent", usd / cap, words

    def _nodes(self, width: int) -> RenderResult:
        states = [
            "slow" if rank in self._slow_nodes and state == State.RUNNING else state
            for rank, state in enumerate(self.node_states)
        ]
        marks = Text.assemble(("Nodes  ", "dim"))
        for rank, state in enumerate(states):
            if rank and rank % 8 == 0:
                marks.append(" ")
            marks.append(*_NODE_MARKS.get(state, ("○", "blue")))
        groups: list[str] = []
        for state, count in Counter(states).most_common():
            ranks = ", ".join(str(rank) for rank, each in enumerate(states) if each == state)
            which = f" ({ranks})" if groups and count <= 4 else ""
            groups.append(f"{count} {clean(state)}{which}")
        words = ", ".join(groups)
        if len(states) <= 16 and len(marks) + 2 + len(words) <= width:
            yield marks.append(f"  {words}")
        else:
            yield from (marks, Padding.indent(Text(words), _LABEL_WIDTH + 1))

    def _pace(self, step: Step) -> str:
        waits = {"data": step["data_seconds"], "network": step["network_seconds"]}
        longest = max(waits, key=waits.__getitem__)
        limit = longest if waits[longest] > _WAITING * step["seconds"] else "compute"
        return f"{step['images_per_second']:,.0f} img/s, {limit}-bound"

    def _seconds_left(self) -> float | None:
        """Estimates the time left with the estimate's model, scaled to the present pace."""
        start = self._start
        step = self._step
        epochs = self._epochs()
        if not (start and step and step["seconds"] and epochs) or self.state != State.RUNNING:
            return None
        last = (
            epoch_of_the_target(epochs) if start["target_top5"] and self._is_as_in_2018() else None
        )
        if last is None or last < step["epoch"]:
            last = len(epochs) - 1
        return seconds_left(
            epochs[step["epoch"] : last + 1],
            done=step["step"] / step["steps"],
            pace=step["seconds"] * step["steps"],
            images=start["train_images"],
            machines=self.record.machines,
            on_gpu=start["device"] != "CPU",
            graphed=bool(start["settings"].get("cuda_graphs")),
        )

    def _epochs(self) -> tuple[Epoch, ...]:
        record = self.record
        if not record.schedule:
            return ()
        world = record.machines * record.gpus_per_machine
        images = self._start["train_images"] if self._start else None
        extensions = self._start.get("extensions", 0) if self._start else 0
        flags = tuple(record.trainer_flags)
        return _resolved(json.dumps(record.schedule), flags, world, images, extensions)

    def _record_at(self, epoch: int) -> float | None:
        return record_top5(self.record.schedule_name, epoch) if self._is_as_in_2018() else None

    def _is_as_in_2018(self) -> bool:
        start = self._start
        if not (start and start["full_imagenet"]):
            return False
        return start["arch"] == "resnet50" and not any(
            map(start["settings"].get, ("epochs", "lr", "batch_size", "pretrained"))
        )


class Screen:
    def __init__(self, record: Callable[[], RunRecord], warned: Iterable[str] = ()) -> None:
        """`record` gives the run's record as it is at that moment.

        `warned` are the plan's warnings, which the trainer may repeat.
        """
        self._warned = {f"Warning: {warning}" for warning in warned}
        self._record = record
        self._out = console(stderr=True)
        self._board = Board(record())
        self._shown: set[int] = set()
        self._last_line = time.monotonic()

    @contextmanager
    def showing(self) -> Iterator[None]:
        live = Live(console=self._out, get_renderable=self._draw, transient=True)
        with live if self._out.is_terminal else nullcontext():
            yield

    def log(self, text: str) -> None:
        with suppress(OSError, SystemExit):  # a closed terminal must not stop a rollback
            self._out.print(clean(text), soft_wrap=True)
        self._last_line = time.monotonic()

    def watch(self, updates: Iterable[Update]) -> None:
        self._board = board = Board(self._record())
        count, attempt = 0, self._record().attempt
        for seen, events, output in updates:
            record = self._record()
            if attempt != record.attempt:
                for ended, new in pairwise(record.attempts[attempt - 1 :]):
                    if new.restart:  # the controller announces its own
                        limit = record.options["max_restarts"]
                        self.log(f"{ended.error}\nRestart {new.restart} of {limit}")
                count, attempt = 0, record.attempt
            board.state, board.node_states = seen.state, seen.node_states
            if seen.state == State.QUEUED:
                self._log_once(attempt, f"Queued: {seen.error}")
            for event in events:
                board.add(event)
                self._log_once(event["time"], board.line(event))
            for number, text in enumerate(output, count):
                self._log_once(number, text)
            count += len(output)
            overdue = time.monotonic() - self._last_line > _PLAIN_STEP_SECONDS
            if overdue and events and not self._out.is_terminal and (line := board.step_line()):
                self.log(line)

    def _log_once(self, position: float, line: str | None) -> None:
        """Prints a line unless it was printed before: a restart reads its files from the start."""
        key = hash((position, line))
        if line and line not in self._warned and key not in self._shown:
            self._shown.add(key)
            self.log(line)

    def _draw(self) -> Board | str:
        with ssh.screen:  # waits while ssh asks something, or the board would erase it
            board = self._board
        board.record = record = self._record()
        if record.state != State.RUNNING:  # there are no agents to ask yet, or any more
            board.state = record.state
            board.node_states = record.node_states
        return board if record.attempts else ""


@lru_cache(maxsize=4)
def _resolved(
    schedule: str, flags: tuple[str, ...], world: int, images: int | None, extensions: int
) -> tuple[Epoch, ...]:
    config = TrainConfig(**parse_flags(flags)[0])
    parsed = parse_schedule(schedule, "the run's schedule")
    return apply_config(parsed, config, world, images, extensions)[1]


def _sparkline(values: Sequence[float], width: int, span: tuple[float, float] | None = None) -> str:
    count = min(width, len(values))
    groups = [
        values[n * len(values) // count : (n + 1) * len(values) // count] for n in range(count)
    ]
    means = [sum(group) / len(group) for group in groups]
    low, high = span or (min(means, default=0), max(means, default=0))
    return "".join(_SPARKS[min(7, int(8 * (mean - low) / (high - low or 1)))] for mean in means)
