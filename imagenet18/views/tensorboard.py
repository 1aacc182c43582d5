"""Writes a run's events for TensorBoard, by images seen. It keeps the original's tags too."""

import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from imagenet18.formats.event_types import read_events
from imagenet18.formats.files import replacing
from imagenet18.views.history import without_repeats

FOLDER = "tensorboard"
_FILE = "events.out.tfevents.imagenet18"
_TAGS = {
    "start": {"first": "time", "sizes/world": "world"},
    "phase": {"sizes/batch": "batch", "sizes/image": "size"},
    "step": {
        "losses/xent": "loss",
        "losses/train_1": "top1",
        "losses/train_5": "top5",
        "sizes/lr": "lr",
        "sizes/momentum": "momentum",
        "sizes/loss_scale": "loss_scale",
        "net/recv_gbit": "received_gbit",
        "net/transmit_gbit": "sent_gbit",
        "memory/allocated_gb": "allocated_gb",
        "memory/max_allocated_gb": "max_allocated_gb",
        "memory/cached_gb": "cached_gb",
        "memory/max_cached_gb": "max_cached_gb",
    },
    "epoch": {
        "validation/top1": "top1",
        "validation/top5": "top5",
        "validation/loss": "loss",
        "losses/test_1": "top1",
        "losses/test_5": "top5",
        "times/eval_sec": "validation_seconds",
        "epoch": "epoch",
    },
}


def write_tensorboard(run_folder: Path) -> Path:
    """Appends what is new, since TensorBoard keeps its place in a file that it has open."""
    from tensorboard.compat.proto.event_pb2 import Event as Entry
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    content = io.BytesIO()
    writer = RecordWriter(content)
    shape: Mapping[str, Any] = {}
    writer.write(Entry(file_version="brain.Event:2").SerializeToString())
    events: Sequence[Mapping[str, Any]] = without_repeats(read_events(run_folder))
    for event in events:
        shape = event if event["kind"] == "phase" else shape
        values = [
            Summary.Value(tag=tag, simple_value=v)
            for tag, v in _scalars(event, shape)
            if v is not None
        ]
        if values:
            step = event.get("images_seen") or event.get("position", {}).get("images_seen", 0)
            entry = Entry(wall_time=event["time"], step=step, summary=Summary(value=values))
            writer.write(entry.SerializeToString())

    path = run_folder / FOLDER / _FILE
    if path.exists() and content.getvalue().startswith(old := path.read_bytes()):
        with path.open("ab") as file:
            file.write(content.getvalue()[len(old) :])
    else:
        with replacing(path) as tmp:
            tmp.write_bytes(content.getvalue())
    return path.parent


def _scalars(
    event: Mapping[str, Any], shape: Mapping[str, Any]
) -> Iterator[tuple[str, float | None]]:
    yield from ((tag, event.get(key)) for tag, key in _TAGS.get(event["kind"], {}).items())
    if event["kind"] == "step" and shape:
        each_gpu = event["images_per_second"] / shape["world"]
        yield "times/step", 1000 * event["seconds"]
        yield "times/data", 1000 * event["data_seconds"]
        yield "times/network", 1000 * event["network_seconds"]
        yield "times/1gpu_images_per_sec", each_gpu
        yield "times/8gpu_images_per_sec", 8 * each_gpu
        yield "sizes/batch_total", shape["global_batch"]
