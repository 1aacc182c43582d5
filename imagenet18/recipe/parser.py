"""Parses a schedule. Whatever the original trainer would have ignored is refused here."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from imagenet18 import documents
from imagenet18.documents import (
    Reader,
    Table,
    Value,
    boolean,
    integer,
    number,
    one_of,
    one_or_pair,
    read_table,
    text,
)
from imagenet18.errors import UsageError
from imagenet18.recipe.schedule import MIN_BATCH, DataPhase, LrPhase, Schedule
from imagenet18.recipe.settings import MAX_BATCH, MAX_EPOCHS, SCHEDULE_READERS

_PHASE_READERS: dict[str, Reader[Any]] = {
    "ep": one_or_pair(integer(0, MAX_EPOCHS)),
    "sz": integer(8, 2048),
    "val_sz": integer(8, 2048),
    "bs": integer(1, MAX_BATCH),
    "trndir": text,
    "valdir": text,
    "min_scale": number(0, 1, above=True),
    "rect_val": boolean,
    "keep_dl": boolean,
    "lr": one_or_pair(number(0, 100)),
    "momentum": one_or_pair(number(0, 0.9999, above=True)),
    "epoch_step": boolean,
    "shape": one_of("linear", "cosine"),
}
_LR_KEYS = ("epoch_step", "momentum", "shape")
# The keys that describe a loader, each with its name in a DataPhase.
_LOADER_KEYS = {"sz": "size", "val_sz": "val_size"} | {
    key: key for key in ("trndir", "valdir", "min_scale", "rect_val")
}


@dataclass(frozen=True)
class _Entry:
    """One item of `phases`, with its values read but not yet checked against each other."""

    place: str
    keys: dict[str, Any]

    @property
    def span(self) -> tuple[int, int]:
        ep = self.keys["ep"]
        return ep if isinstance(ep, tuple) else (ep, ep)

    def error(self, problem: str, fix: str) -> UsageError:
        return UsageError(f"{self.place}: {problem}", fix)


def parse_schedule(source: str, origin: str) -> Schedule:
    """`origin` names the schedule in errors: a path, a built-in name or a flag."""
    top = _top_level(documents.parse(source, origin), origin)
    entries = [_entry(item, index, origin) for index, item in enumerate(top["phases"], 1)]
    lr_entries = [entry for entry in entries if "lr" in entry.keys]
    data_entries = [entry for entry in entries if "bs" in entry.keys]
    if not any(entry.span[0] == 0 for entry in data_entries):
        raise UsageError(
            f"{origin}: no data at epoch 0", "add a phase like {ep: 0, sz: 128, bs: 64}"
        )
    if not any(entry.span[0] == 0 for entry in lr_entries):
        raise UsageError(
            f"{origin}: no learning rate at epoch 0", "add a phase like {ep: [0, 5], lr: 0.1}"
        )

    epochs = max(entry.span[1] for entry in lr_entries)
    lr_phases = _lr_phases(lr_entries, epochs)
    trainer = top.pop("trainer", None)
    return Schedule(
        name=origin,
        data=_data_phases(data_entries, epochs),
        lr_phases=lr_phases,
        epochs=epochs,
        machines=top.get("machines"),
        gpus_per_machine=top.get("gpus_per_machine", 8),
        target_top5=top.get("target_top5"),
        trainer=read_table(trainer, SCHEDULE_READERS, f"{origin}, trainer") if trainer else {},
        written=top | {"phases": [entry.keys for entry in entries]},
        warnings=tuple(
            f"{entry.place}: as in the original, epoch_step holds the learning rate for whole "
            "epochs even when it is false. Remove the key for a smooth ramp."
            for entry in lr_entries
            if entry.keys.get("epoch_step") is False
        ),
    )


def _top_level(parsed: Value, origin: str) -> dict[str, Any]:
    def phases(value: Value) -> list[Value]:
        if not isinstance(value, list):
            raise ValueError("a list, with '- ' before each phase")
        return value

    def section(value: Value) -> Table:
        if not isinstance(value, Table):
            raise ValueError("keys and values, such as {arch: resnet50}")
        return value

    readers: dict[str, Reader[Any]] = {
        "machines": integer(1, 4096),
        "gpus_per_machine": integer(1, 64),
        "target_top5": number(0, 100, above=True),
        "trainer": section,
        "phases": phases,
    }
    if isinstance(parsed, Table) and (misplaced := sorted(parsed.keys() & SCHEDULE_READERS.keys())):
        raise UsageError(f"{origin}: unknown key {misplaced[0]!r}", "move it under 'trainer:'")
    top = read_table(parsed, readers, origin) if isinstance(parsed, Table) else {"phases": parsed}
    if not isinstance(top.get("phases"), list) or not top["phases"]:
        raise UsageError(f"{origin} has no phases", "give a list of them, under 'phases:' or bare")
    if "gpus_per_machine" in top and "machines" not in top:
        raise UsageError(
            f"{origin}: gpus_per_machine means nothing without machines",
            "give both, for the fleet that bs and lr were tuned for, or neither",
        )
    return top


def _entry(item: Value, index: int, origin: str) -> _Entry:
    if not isinstance(item, Table):
        raise UsageError(f"{origin}, phase {index}: not a phase", "write it as {ep: 0, ...}")
    place = f"{origin}, phase {index} (line {item.line})"
    entry = _Entry(place, read_table(item, _PHASE_READERS, place))
    keys = entry.keys
    if "ep" not in keys:
        raise entry.error("it has no ep", "give the epoch where it starts, counted from 0")
    if isinstance(keys["ep"], tuple) and entry.span[0] >= entry.span[1]:
        raise entry.error(f"ep {list(entry.span)} holds no epoch", "end it after it starts")
    if "bs" not in keys and (idle := [key for key in (*_LOADER_KEYS, "keep_dl") if key in keys]):
        raise entry.error(f"{idle[0]} can never fire without bs", "add bs to make a data phase")
    if "lr" not in keys and (idle := [key for key in _LR_KEYS if key in keys]):
        raise entry.error(
            f"{idle[0]} can never fire without lr", "move it to a learning-rate phase"
        )
    if "bs" not in keys and "lr" not in keys:
        raise entry.error("it can never fire", "add bs and sz for data, or lr for a learning rate")
    return entry


def _lr_phases(entries: list[_Entry], epochs: int) -> tuple[LrPhase, ...]:
    for entry, later in pairwise(entries):
        if later.span[0] <= entry.span[0]:
            raise entry.error(
                f"it can never fire: the next lr overrides it from epoch {later.span[0]} on",
                "list the learning rates in the order of their epochs, one to an epoch",
            )
    phases = []
    successors = [entry.span[0] for entry in entries[1:]] + [epochs]
    for entry, successor in zip(entries, successors, strict=True):
        (start, end) = entry.span
        lr = entry.keys["lr"]
        momentum = entry.keys.get("momentum")
        ramps = isinstance(lr, tuple) or isinstance(momentum, tuple)
        first, last = _ends(lr)
        if ramps and start == end:
            raise entry.error("a ramp needs an end", f"write ep as [{start}, END]")
        if start == epochs:
            raise entry.error(
                f"it can never fire: the schedule ends as epoch {epochs} begins",
                f"give the last learning rate an end, as in ep: [{start}, {start + 1}]",
            )
        if ramps and end < successor:
            raise entry.error(
                f"the ramp ends at epoch {end}, which leaves a gap until epoch {successor}",
                f"end it at {successor}, or hold it with {{ep: {end}, lr: {last:g}}}",
            )
        shape = entry.keys.get("shape", "linear")
        if shape == "cosine" and not ramps:
            raise entry.error(
                "a constant learning rate has no shape", f"write lr as [{first:g}, LAST]"
            )
        stepped = "epoch_step" in entry.keys
        phases.append(
            LrPhase(start, end, first, last, stepped, momentum and _ends(momentum), shape)
        )
    return tuple(phases)


def _ends(value: float | tuple[float, float]) -> tuple[float, float]:
    return value if isinstance(value, tuple) else (value, value)


def _data_phases(entries: list[_Entry], epochs: int) -> tuple[DataPhase, ...]:
    phases: list[DataPhase] = []
    for entry in sorted(entries, key=lambda entry: entry.span[0]):
        start, end = entry.span
        if start != end:
            raise entry.error(
                "data with a range of epochs can never fire",
                f"give the data a phase of its own, with ep: {start}",
            )
        if start >= epochs:
            raise entry.error(
                f"it can never fire: the learning rates end the schedule after epoch {epochs - 1}",
                "start it earlier, or make the last learning rate longer",
            )
        if phases and phases[-1].start == start:
            raise entry.error(
                f"it can never fire: epoch {start} already has a data phase", "keep one of them"
            )
        phase = _kept_loader(entry, phases) if entry.keys.get("keep_dl") else _new_loader(entry)
        if phase.size <= 32 and phase.batch < MIN_BATCH:
            raise entry.error("batch norm cannot train on one image this small", "raise bs")
        phases.append(phase)
    return tuple(phases)


def _new_loader(entry: _Entry) -> DataPhase:
    """Builds a data phase. It inherits nothing: a key that is left out has its default."""
    keys = entry.keys
    if "sz" not in keys:
        raise entry.error(
            "it has bs but no sz", "add sz, or keep_dl: true to change only the batch"
        )
    given = {name: keys[key] for key, name in _LOADER_KEYS.items() if key in keys}
    given.setdefault("valdir", keys.get("trndir", ""))
    val_batch = max(keys["bs"], {128: 512, 224: 256}.get(keys.get("val_sz", keys["sz"]), 128))
    return DataPhase(start=keys["ep"], batch=keys["bs"], val_batch=val_batch, **given)


def _kept_loader(entry: _Entry, earlier: list[DataPhase]) -> DataPhase:
    if not earlier:
        raise entry.error("keep_dl has no earlier loader to keep", "remove keep_dl and give sz")
    for key, name in _LOADER_KEYS.items():
        kept = getattr(earlier[-1], name)
        if entry.keys.get(key, kept) != kept:
            raise entry.error(
                f"keep_dl would ignore {key}: {entry.keys[key]!r} and stay at {kept!r}",
                f"remove keep_dl to change {key}, or remove {key}",
            )
    return replace(earlier[-1], start=entry.keys["ep"], batch=entry.keys["bs"], keep_dl=True)
