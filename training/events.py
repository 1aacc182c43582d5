"""Writes events.jsonl, and prints each event in the original trainer's log format."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from imagenet18.errors import UsageError
from imagenet18.formats import events


class EventWriter:
    """Rank 0 gets a `folder` to write in. The first rank of each node `prints`."""

    def __init__(self, folder: Path | None, prints: bool) -> None:
        self._folder = folder
        self._prints = prints
        if folder:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                self._finish_torn_line(folder / events.FILE)
            except (PermissionError, NotADirectoryError, FileExistsError) as error:
                raise UsageError(f"cannot write in {folder}: {error.strerror}") from error

    def record(self, kind: str, **values: Any) -> None:
        text = _TEXTS[kind](values).format_map(values)
        if self._prints and text:
            print(text, flush=True)
        if self._folder:
            _append(self._folder / events.FILE, events.encode_event(kind, **values))
            if text and kind != "step":
                _append(self._folder / events.TEXT_FILE, f"{text}\n".encode(errors="replace"))

    @staticmethod
    def _finish_torn_line(path: Path) -> None:
        with path.open("a+b") as file:
            if file.tell():
                file.seek(-1, 2)
                if file.read(1) != b"\n":
                    file.write(b"\n")


def _append(path: Path, content: bytes) -> None:
    with path.open("ab") as file:
        file.write(content)


def _time_split(event: dict[str, Any]) -> str:
    if math.isnan(event["images_per_second"]):  # it was resumed after its last step, or only scores
        return "Epoch {epoch}: no steps in this attempt"
    return (
        "Epoch {epoch}: {images_per_second:,.0f} img/s; data {data_seconds:.1f} s, "
        "compute {compute_seconds:.1f} s, network {network_seconds:.1f} s"
    )


_TEXTS: dict[str, Callable[[dict[str, Any]], str]] = {
    "start": lambda event: (
        "Training {arch} in {precision} on {world} x {device}: {classes} classes, "
        "{train_images:,} images, {epochs} epochs\n"
        + ("Resuming after step {position[steps]}\n" if event["position"]["steps"] else "")
        + "~~epoch\thours\ttop1\ttop5\n"
    ),
    "note": lambda _: "{message}",
    "warning": lambda _: "Warning: {message}",
    "phase": lambda event: (
        (
            "Batch size changed: {batch}"
            if event["keep_dl"]
            else "Dataset changed.\nImage size: {size}\nBatch size: {batch}"
        )
        + ("\nTraining only the head" if event["frozen"] else "")
    ),
    "classes": lambda _: "",
    "step": lambda _: (
        "Epoch: [{epoch}][{step}/{steps}]\tTime {seconds:.3f}\tLoss {loss:.4f}\tAcc@1 {top1:.3f}\t"
        "Acc@5 {top5:.3f}\tData {data_seconds:.3f}\tNet {network_seconds:.3f}\tLR {lr:.4g}\t"
        "{images_per_second:,.0f} img/s"
    ),
    "unvalidated": _time_split,
    "epoch": lambda event: (
        _time_split(event) + ", validation {validation_seconds:.1f} s on {val_images:,} images\n"
        "~~{epoch}\t{hours:.5f}\t\t{top1:.3f}\t\t{top5:.3f}\n"
    ),
    "sharpness": events.describe_sharpness,
    "graph": lambda event: (
        "CUDA graph at {size} px: {graph_seconds:.4f} s a pass, against {eager_seconds:.4f} s eager"
        if event["graph_seconds"]
        else "No CUDA graph at {size} px"
    ),
    "speed": lambda _: (
        "{size} px, batch {batch}: {images_per_second:,.0f} img/s; plain loop, "
        "{plain_images_per_second:,.0f}"
    ),
    "allreduce": lambda _: "{rings} rings, {compress}, {bytes:,} bytes: {seconds:.4f} s",
    "link": lambda _: "node {sender} to node {receiver}: {gbit:.2f} Gbit/s",
    "end": lambda _: "Training ended: {reason}",
}
