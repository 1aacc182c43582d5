"""One HTML file about one or more runs. It has no script and needs no network."""

import json
import shlex
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from html import escape

from imagenet18.formats.events import Event
from imagenet18.formats.record import Record
from imagenet18.plan.options import Options
from imagenet18.recipe.settings import Settings, parse_flags, to_flags
from imagenet18.views.charts import COLOURS, Series, line_chart
from imagenet18.views.history import of_kind
from imagenet18.views.text import clean, duration, percent

_MOST_CLASSES = 20
_STYLE = """
:root { color-scheme: light dark; --ink: #1c2128; --soft: #59636e; --rule: #d8dee4; --paper: #fff;
  --c0: #0969da; --c1: #d1490b; --c2: #1a7f37; --c3: #8250df; --c4: #bf3989; --c5: #7d6a00 }
@media (prefers-color-scheme: dark) { :root { --ink: #e6edf3; --soft: #9aa4af; --rule: #30363d;
  --paper: #0d1117; --c0: #58a6ff; --c1: #f0883e; --c2: #56d364; --c3: #bc8cff; --c4: #f778ba;
  --c5: #e3b341 } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 1000px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2.5rem; border-bottom: 1px solid var(--rule) }
table { border-collapse: collapse } th { color: var(--soft); font-weight: 500; white-space: nowrap }
td, th { text-align: left; vertical-align: top; padding: .2rem 1.2rem .2rem 0 }
pre { white-space: pre-wrap; border: 1px solid var(--rule); border-radius: 6px; padding: .7rem }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(360px, 100%), 1fr));
  gap: 1.5rem; margin-top: 1.5rem } figure { margin: 0 } figcaption { font-weight: 600 }
svg text { fill: var(--soft); font-size: 12px } .grid { stroke: var(--rule) }
.line { fill: none; stroke: var(--c); stroke-width: 2; stroke-linejoin: round;
  stroke-linecap: round }
.dashed { stroke-dasharray: 4 4 } .bar { display: flex; height: 1.2rem; gap: 1px; margin: .4rem 0 }
.bar span, .key { background: var(--c) }
.key { display: inline-block; width: .7em; height: .7em; border-radius: 50%; margin-right: .4em }
""" + "".join(f".c{n} {{ --c: var(--c{n}) }}" for n in range(COLOURS))


@dataclass(frozen=True)
class Subject:
    record: Record
    story: list[Event]
    command: str  # node 0's

    @property
    def best(self) -> Event:
        return max(of_kind(self.story, "epoch"), key=lambda e: (e["top5"], e["top1"]), default={})


def report(subjects: list[Subject]) -> str:
    title = _text(", ".join(subject.record.run for subject in subjects))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>"
        f'{_overview(subjects)}<div class="charts">{_charts(subjects)}</div>'
        f"{''.join(map(_details, subjects))}</html>\n"
    )


def _overview(subjects: list[Subject]) -> str:
    rows, now = [], time.time()
    for colour, subject in enumerate(subjects):
        record, best, usd = subject.record, subject.best, subject.record.usd(now)
        cells = [
            record.state,
            f"{record.machines} x {record.gpus_per_machine}",
            percent(best.get("top1")),
            percent(best.get("top5")),
            duration(record.seconds(now)),
            "-" if usd is None else f"${usd:,.2f}",
        ]
        rows.append([_key(colour, record.run), *map(_text, cells)])
    return _table(["Run", "State", "Fleet", "Best top-1", "Best top-5", "Time", "Cost"], rows)


def _charts(subjects: list[Subject]) -> str:
    def lines(
        kind: str, x: Callable[[Subject, Event], float | None], key: str, dashed: bool = False
    ) -> list[Series]:
        found = []
        for colour, subject in enumerate(subjects):
            points = [(x(subject, event), event[key]) for event in of_kind(subject.story, kind)]
            whole = [(a, b) for a, b in points if a is not None and b is not None]
            found.append(Series(f"{clean(subject.record.run)}: {key}", colour, whole, dashed))
        return found

    def accuracy(x: Callable[[Subject, Event], float | None]) -> list[Series]:
        return lines("epoch", x, "top5") + lines("epoch", x, "top1", dashed=True)

    def epochs(_: Subject, event: Event) -> float:
        return float(event["epoch"] + event["step"] / event["steps"])

    sizes = [
        Series(
            clean(subject.record.run),
            colour,
            [
                (e["epoch"] + end, e["size"])
                for e in of_kind(subject.story, "epoch", "unvalidated")
                for end in (0, 1)
            ],
        )
        for colour, subject in enumerate(subjects)
    ]
    scores = "Top-5 (solid) and top-1 (dashed), %"
    return "".join(
        [
            line_chart(scores, "minutes of training", accuracy(lambda _, e: e["hours"] * 60)),
            line_chart(scores, "dollars", accuracy(lambda s, e: s.record.usd(e["time"]))),
            line_chart("Training loss", "epoch", lines("step", epochs, "loss")),
            line_chart("Learning rate", "epoch", lines("step", epochs, "lr")),
            line_chart("Image size, px", "epoch", sizes),
            line_chart("Images a second", "epoch", lines("step", epochs, "images_per_second")),
        ]
    )


def _details(subject: Subject) -> str:
    record, starts = subject.record, of_kind(subject.story, "start")
    sections = [f"<h2>{_text(record.run)}</h2><h3>Where the time went</h3>{_time_split(subject)}"]
    sections.append(
        "<h3>Restarts</h3>" + (_attempts(record) if record.attempt > 1 else "<p>None.</p>")
    )
    if protocol := subject.best.get("validation"):
        shape = f"rectangles, in groups of {protocol['batch']}" if protocol["rect"] else "squares"
        flip = ", each with its mirror image" * protocol["flip"]
        sections.append(
            f"<h3>Validation protocol</h3><p>The best epoch, {subject.best['epoch']}, was scored "
            f"on {subject.best['val_images']:,} images: short side {protocol['short_side']} px, "
            f"central {protocol['size']} px {shape}{flip}. "
            "Scores under other protocols are not comparable.</p>"
        )
    sections.append(f"<h3>To repeat it</h3><pre>{_text(_launch_command(record))}</pre>")
    if starts:
        sections.append(
            _table([], [[_text(key), _text(value)] for key, value in _setting(starts[-1]).items()])
        )
    sections.append(
        f"<details><summary>Node 0's command</summary><pre>{_text(subject.command)}</pre></details>"
    )
    return "".join(sections)


def _time_split(subject: Subject) -> str:
    epochs = of_kind(subject.story, "epoch", "unvalidated")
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


def _attempts(record: Record) -> str:
    rows = [
        [
            number,
            time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(a.started)),
            a.machines,
            a.state or "live",
            a.error or "",
        ]
        for number, a in enumerate(record.attempts, 1)
    ]
    return _table(
        ["Attempt", "Began", "Machines", "End", "Cause"], [map(_text, row) for row in rows]
    )


def _setting(start: Event) -> dict[str, str]:
    names = start.get("class_names", [])
    more = ", ..." * (len(names) > _MOST_CLASSES)
    return {
        "Model": "{arch} in {precision}, gradient compression {compress}".format_map(start),
        "Hardware": "{world} x {device}, on {machines} machines".format_map(start),
        "Data": "{data}: {train_images:,} + {val_images:,} images".format_map(start),
        "Classes": f"{start['classes']:,}: {', '.join(names[:_MOST_CLASSES])}{more}",
        "Seed": str(start["settings"]["seed"]),
        "Versions": ", ".join(f"{name} {version}" for name, version in start["versions"].items()),
    }


def _launch_command(record: Record) -> str:
    """With the schedule written out, so that it needs no file."""
    argv, defaults = ["imagenet18", "launch"], asdict(Options())
    options = asdict(Options.of(record.options)) | {"machines": record.machines}
    for key, value in options.items():
        flag = key.replace("_", "-")
        if value == defaults[key] or key in ("schedule", "trainer_flags"):
            continue
        if isinstance(value, bool):
            argv.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            argv += [
                w
                for each in (value if isinstance(value, tuple) else [value])
                for w in (f"--{flag}", str(each))
            ]
    flags = parse_flags(record.trainer_flags)[0]
    own = {
        key: value
        for key, value in flags.items()
        if key not in ("name", "schedule", "spare", "auto_resume")
    }
    settings = replace(Settings(**own), phases=json.dumps(record.schedule))
    return shlex.join([*argv, "--", *to_flags(settings)])


def _table(headings: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><tr>{head}</tr>{body}</table>"


def _key(colour: int, label: str) -> str:
    return f'<span class="key c{colour % COLOURS}"></span>{_text(label)}'


def _text(value: object) -> str:
    return escape(clean(value))
