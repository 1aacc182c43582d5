"""Writes one HTML page about one or more runs. It has no script and needs no network."""

import json
import shlex
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from html import escape
from pathlib import Path
from typing import Any

from imagenet18.declarations import flag
from imagenet18.formats.attempts import OVERLAPPED, TimedStage
from imagenet18.formats.event_types import ByClass, Event, Start, Step, Validated, select
from imagenet18.formats.files import known_fields
from imagenet18.formats.job import INITIAL_WEIGHTS
from imagenet18.formats.record import RunRecord
from imagenet18.formats.states import State
from imagenet18.plan.fleet import short_hash
from imagenet18.providers import load_options
from imagenet18.recipe.flags import parse_flags, to_flags
from imagenet18.recipe.settings import TrainConfig
from imagenet18.text import clean, duration, metric_name, metrics, percent, plural
from imagenet18.views.charts import COLOURS, Series, bar_chart, line_chart
from imagenet18.views.history import epoch_ends, unfinished_epoch

MARK = "default-src 'none'; style-src 'unsafe-inline'"  # its security policy, which tells our pages
_MOST_CLASSES, _MOST_CONFUSIONS, _MOST_ATTEMPTS = 20, 10, 8
_SET_BY_THE_LAUNCHER = ("name", "schedule", "spare", "auto_resume")

# These say where a run is, or the launcher chooses them, and they change no result.
_INCIDENTAL = ("name", "logdir", "spare", "auto_resume", "schedule", "phases")


@dataclass(frozen=True)
class Subject:
    record: RunRecord
    events: list[Event]
    command: str  # node 0's

    @property
    def start(self) -> Mapping[str, Any]:
        """The last attempt's `start` event, if it has one."""
        return next(reversed(select(self.events, Start)), {})

    @property
    def best(self) -> Validated | None:
        """The epoch of best.pt."""
        epochs, by_class = select(self.events, Validated), select(self.events, ByClass)
        chosen = [e for e in epochs if by_class and e["epoch"] == by_class[-1]["epoch"]]
        return max(chosen or epochs, key=lambda e: (e["top5"], e["top1"]), default=None)


_Axis = Callable[[Subject, Any], float | None]


def report(subjects: list[Subject]) -> str:
    title = _text(", ".join(subject.record.run for subject in subjects))
    style = Path(__file__).with_suffix(".css").read_text()
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{MARK}">'
        f"<title>{title}</title><style>{style}</style><h1>{title}</h1>"
        f"{_differences(subjects)}{_overview(subjects)}"
        f'<div class="charts">{_charts(subjects)}</div>'
        f"{''.join(map(_details, subjects))}</html>\n"
    )


def _differences(subjects: list[Subject]) -> str:
    if len(subjects) == 1:
        return ""
    found = differences([(subject.record, subject.start) for subject in subjects])
    rows = [map(_text, [label, *values]) for label, values in found.items()]
    headings = ["", *(_key(n, subject.record.run) for n, subject in enumerate(subjects))]
    table = _table(headings, rows) if rows else "<p>Nothing, in their data, fleet or settings.</p>"
    return f"<h2>What differs</h2>{table}"


def _overview(subjects: list[Subject]) -> str:
    rows, now, keys = [], time.time(), _metrics(subjects)
    costs = [subject.record.usd(now) for subject in subjects]
    for colour, (subject, usd) in enumerate(zip(subjects, costs, strict=True)):
        record = subject.record
        last = next(reversed(select(subject.events, Validated)), None)
        epochs: list[Any] = [subject.best, last]
        cells = [
            record.state if record.provider or record.state != State.LOST else "unfinished",
            *(percent(epoch and epoch[key]) for epoch in epochs for key in keys),
            duration(record.seconds(now)),
        ]
        if any(costs):
            cells.append("-" if usd is None else f"${usd:,.2f}")
        rows.append([_key(colour, record.run), *map(_text, cells)])
    scores = [f"{which} {metric_name(key)}" for which in ("Best", "Last") for key in keys]
    cost = ["Cost"] if any(costs) else []
    table = _table(["Run", "State", *scores, "Time", *cost], rows)
    legend = "Best is the epoch in best.pt, which eval, predict and export use."
    return f"<h2>Results</h2>{table}<p>{legend}</p>"


def _metrics(subjects: list[Subject]) -> tuple[str, str]:
    return metrics(all(subject.start.get("full_imagenet") for subject in subjects))


def _charts(subjects: list[Subject]) -> str:
    def lines(kind: Any, x: _Axis, key: str, dashed: bool = False) -> list[Series]:
        found = []
        for colour, subject in enumerate(subjects):
            points = [(x(subject, event), event[key]) for event in select(subject.events, kind)]
            whole = [(a, b) for a, b in points if a is not None and b is not None]
            found.append(Series(f"{clean(subject.record.run)}: {key}", colour, whole, dashed))
        return found

    def accuracy(x: _Axis) -> list[Series]:
        return lines(Validated, x, first) + lines(Validated, x, second, dashed=True)

    def epochs_done(_: Subject, event: Validated) -> float:
        return event["epoch"] + 1

    def epochs(_: Subject, event: Step) -> float:
        return event["epoch"] + event["step"] / event["steps"]

    def sizes(colour: int, subject: Subject) -> Series:
        ended = epoch_ends(subject.events)
        stairs = [(event["epoch"] + end, event["size"]) for event in ended for end in (0, 1)]
        return Series(clean(subject.record.run), colour, stairs)

    first, second = _metrics(subjects)
    scores = f"{metric_name(first)} (solid) and {metric_name(second)} (dashed), %"
    by_time = accuracy(lambda _, event: event["hours"] * 60)
    by_cost = accuracy(lambda subject, event: subject.record.usd(event["time"]))
    charts = [
        line_chart(f"By epoch: {scores}", "epochs", accuracy(epochs_done)),
        line_chart("Validation loss", "epochs", lines(Validated, epochs_done, "loss")),
        line_chart(f"By time: {scores}", "minutes of training", by_time),
        line_chart(f"By cost: {scores}", "dollars", by_cost),
        line_chart("Training loss", "epochs", lines(Step, epochs, "loss")),
        line_chart("Learning rate", "epochs", lines(Step, epochs, "lr")),
        line_chart("Image size, px", "epochs", [sizes(*each) for each in enumerate(subjects)]),
        line_chart("Images a second", "epochs", lines(Step, epochs, "images_per_second")),
    ]
    return "".join(charts)


def _details(subject: Subject) -> str:
    record = subject.record
    starts = select(subject.events, Start)
    setting = _setting(record, starts[-1]) if starts else {}
    command = _launch_command(record) if record.provider else _trainer_command(starts[0])
    node = (
        f"<details><summary>Node 0's command</summary><pre>{_text(subject.command)}</pre></details>"
    )
    return (
        f"<h2>{_text(record.run)}</h2>"
        f"{_by_class(select(subject.events, ByClass))}"
        f"<h3>Where the time went</h3>{_time_split(subject)}{_stages(record)}"
        f"<h3>Attempts</h3>{_attempts(record)}{_extensions(subject)}"
        f"{_protocol(subject.best)}"
        f"<h3>To repeat it</h3><pre>{_text(command)}</pre>"
        f"{_table([], [map(_text, row) for row in setting.items()])}"
        f"{node if record.provider else ''}"
    )


def _by_class(events: list[ByClass]) -> str:
    """Draws the best epoch's accuracy in each class, the worst first, and its confusions."""
    if not events:
        return ""
    classes = sorted(events[-1]["per_class"], key=lambda each: each["top1_hits"] / each["images"])
    confusions = events[-1]["confusions"]
    scores = [
        (clean(c["class"]), c["top1_hits"] / c["images"], f"{c['top1_hits']:,} of {c['images']:,}")
        for c in classes[:_MOST_CLASSES]
    ]
    mistakes = [
        (
            clean(f"{c['class']} as {c['predicted']}"),
            c["images"] / confusions[0]["images"],
            f"{c['images']:,}",
        )
        for c in confusions[:_MOST_CONFUSIONS]
    ]
    which = f"the {_MOST_CLASSES} worst classes" if len(classes) > _MOST_CLASSES else "each class"
    charts = bar_chart(f"Top-1 in {which}", scores, 0) + bar_chart(
        "The commonest confusions", mistakes, 1
    )
    return f'<div class="charts">{charts}</div>'


def _protocol(best: Validated | None) -> str:
    if not best:
        return ""
    protocol = best["validation"]
    shape = f"rectangles, in groups of {protocol['batch']}" if protocol["rect"] else "squares"
    flip = ", each with its mirror image" if protocol["flip"] else ""
    return (
        f"<h3>Validation protocol</h3><p>The best epoch, {best['epoch']}, was scored "
        f"on {best['val_images']:,} images: short side {protocol['short_side']} px, "
        f"central {protocol['size']} px {shape}{flip}. "
        "Scores under other protocols are not comparable.</p>"
    )


def _time_split(subject: Subject) -> str:
    epochs: list[Any] = [*epoch_ends(subject.events), *unfinished_epoch(subject.events)]
    parts = {
        name: sum(event.get(f"{name}_seconds") or 0 for event in epochs)
        for name in ("compute", "data", "network", "validation", "checkpoint")
    }
    total = max(subject.record.seconds(time.time()), sum(parts.values()), 1e-9)
    parts["start-up, restarts and the rest"] = total - sum(parts.values())
    bar = "".join(
        f'<span class="c{n}" style="flex: {s:.3f}"></span>' for n, s in enumerate(parts.values())
    )
    keys = [
        _key(n, f"{name} {duration(s)} ({s / total:.0%})")
        for n, (name, s) in enumerate(parts.items())
    ]
    return f'<div class="bar">{bar}</div><p>{" &nbsp; ".join(keys)}</p>'


def _stages(record: RunRecord) -> str:
    """Lists each attempt's stages, as the slowest node timed them."""
    attempts = list(enumerate(record.attempts, 1))[-_MOST_ATTEMPTS:]
    rows = [
        [
            f"{stage}, beside set-up" if stage in OVERLAPPED else stage,
            *(duration(a.stages[stage]) if stage in a.stages else "-" for _, a in attempts),
        ]
        for stage in TimedStage
        if any(stage in attempt.stages for _, attempt in attempts)
    ]
    return _table(["Stage", *(f"Attempt {n}" for n, _ in attempts)], rows) if rows else ""


def _attempts(record: RunRecord) -> str:
    if record.attempt == 1 and not record.error:
        return "<p>One, with no restart.</p>"
    rows = []
    for number, attempt in enumerate(record.attempts, 1):
        began = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(attempt.started))
        cells = [number, began, attempt.machines, attempt.state or "live", attempt.error or ""]
        rows.append(map(_text, cells))
    return _table(["Attempt", "Began", "Machines", "End", "Cause"], rows)


def _extensions(subject: Subject) -> str:
    if not (count := subject.start.get("extensions")):
        return ""
    return (
        f"<p>It missed its target, and went back to decay again, in {plural(count, 'extension')}. "
        "This report numbers the epochs in the order that they were trained.</p>"
    )


def _setting(record: RunRecord, start: Mapping[str, Any]) -> dict[str, str]:
    names = start.get("class_names", [])
    more = ", ..." if len(names) > _MOST_CLASSES else ""
    return {
        "Model": "{arch} in {precision}, gradient compression {compress}".format_map(start),
        "Hardware": "{world} x {device}, on ".format_map(start)
        + plural(start["machines"], "machine"),
        "Data": data_name(record, start)
        + ": {train_images:,} + {val_images:,} images".format_map(start),
        "Classes": f"{start['classes']:,}: {', '.join(names[:_MOST_CLASSES])}{more}",
        "Seed": str(start["settings"]["seed"]),
        "Versions": ", ".join(f"{name} {version}" for name, version in start["versions"].items()),
    }


def _launch_command(record: RunRecord) -> str:
    """Returns a command that repeats the run. The schedule is written out, so it needs no file."""
    stored = load_options(record.options)
    # With no data, a config file would choose it.
    options = stored.changed(machines=record.machines, data=stored.data or record.data or None)
    argv = ["imagenet18", "launch", "--provider", record.provider]
    argv += options.changed(schedule=None).as_flags()
    if stored.script:
        return shlex.join([*argv, "--", *stored.trainer_flags])
    flags, _ = parse_flags(record.trainer_flags)
    said = [
        key
        for key in ("epochs", "lr", "batch_size", "target_top1", "target_top5")
        if flags.get(key) == getattr(options, key)
    ]
    given, _ = parse_flags(stored.trainer_flags)  # the nodes knew the weights by another name
    flags |= {
        key: given[key] for key in ("pretrained", "resume") if flags.get(key) == INITIAL_WEIGHTS
    }
    own = {key: value for key, value in flags.items() if key not in (*_SET_BY_THE_LAUNCHER, *said)}
    settings = replace(TrainConfig(**own), phases=json.dumps(record.schedule))
    return shlex.join([*argv, "--", *to_flags(settings)])


def _trainer_command(start: Mapping[str, Any]) -> str:
    stored = known_fields(TrainConfig, start["settings"])
    settings: dict[str, Any] = {
        key: tuple(v) if isinstance(v, list) else v for key, v in stored.items()
    }
    each = start["world"] // start["machines"]
    argv = [
        "torchrun",
        f"--nnodes={start['machines']}",
        f"--nproc_per_node={each}",
        "-m",
        "training",
    ]
    return shlex.join([*argv, start["data"], *to_flags(TrainConfig(**settings))])


def _table(headings: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="scroll"><table><tr>{head}</tr>{body}</table></div>'


def _key(colour: int, label: str) -> str:
    return f'<span class="key c{colour % COLOURS}"></span>{_text(label)}'


def _text(value: object) -> str:
    return escape(clean(value))


def differences(runs: list[tuple[RunRecord, Mapping[str, Any]]]) -> dict[str, list[str]]:
    """Takes each run's record and last `start` event, and returns its values that differ."""
    described = [_describe(*run) for run in runs]
    labels = dict.fromkeys(label for each in described for label in each)
    rows = {label: [each.get(label) for each in described] for label in labels}
    if len(set(rows["Schedule"])) > 1:
        del rows["Phases"]
    return {
        label: [value or "-" for value in values]
        for label, values in rows.items()
        if len(set(values)) > 1
    }


def data_name(record: RunRecord, start: Mapping[str, Any]) -> str:
    """Returns the data as the user named it. The nodes may know it only by a cache's path."""
    return str(record.options.get("data") or start.get("data") or record.data)


def _describe(record: RunRecord, start: Mapping[str, Any]) -> dict[str, str | None]:
    settings = start.get("settings") or parse_flags(record.trainer_flags)[0]
    settings = asdict(TrainConfig()) | settings
    for key in ("pretrained", "resume"):
        if settings[key] == INITIAL_WEIGHTS:
            # The nodes knew the weights by another name.
            settings[key] = parse_flags(_user_flags(record))[0].get(key, INITIAL_WEIGHTS)
    script = record.options.get("script")
    phases = record.schedule.get("phases") or settings["phases"]
    return {
        "Data": data_name(record, start),
        "Images": "{train_images:,} + {val_images:,}".format_map(start) if start else None,
        "Provider": record.provider,
        "Hardware": start.get("device"),
        "Machines": str(record.machines),
        "Processes a machine": str(record.gpus_per_machine),
        "Script": script and " ".join([script, *_user_flags(record)]),
        "Code": record.code and record.code[:12],
        "Schedule": record.schedule_name or settings["schedule"],
        "Phases": f"version {short_hash(json.dumps(phases, sort_keys=True))[:6]}",
        **{flag(key): _shown(v) for key, v in settings.items() if key not in _INCIDENTAL},
        **start.get("versions", {}),
    }


def _user_flags(record: RunRecord) -> list[str]:
    return list(record.options.get("trainer_flags") or [])


def _shown(value: Any) -> str | None:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return None if value is None else str(value)
