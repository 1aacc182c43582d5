"""Prints predictions as they come, so that none is kept: as a table or as CSV."""

import csv
import sys
from collections.abc import Iterable
from typing import Any

from rich.cells import cell_len

from imagenet18.text import clean, percent, say

Prediction = dict[str, Any]  # `path`, and `top`: each a `class`, its `probability`, and any `name`
_WIDEST_CLASS = 32


def print_as_table(predictions: Iterable[Prediction], classes: list[dict[str, str]]) -> None:
    width = min(_WIDEST_CLASS, max(len("class"), *(cell_len(_label(each)) for each in classes)))

    def line(label: str, probability: str, path: str) -> None:
        padding = " " * (width - cell_len(label))
        say(f"{label}{padding}  {probability:>11}  {path}".rstrip().replace("\n", " "))

    line("class", "probability", "image")
    for prediction in predictions:
        for rank, guess in enumerate(prediction["top"]):
            line(
                _label(guess),
                percent(100 * guess["probability"]),
                "" if rank else prediction["path"],
            )


def print_as_csv(
    predictions: Iterable[Prediction], classes: list[dict[str, str]], top: int
) -> None:
    """Prints a row for each image. The columns of later guesses end in _2, _3 and so on."""
    keys, writer = [*classes[0], "probability"], csv.writer(sys.stdout, lineterminator="\n")
    endings = ["", *(f"_{rank}" for rank in range(2, min(top, len(classes)) + 1))]
    writer.writerow(["path", *(key + ending for ending in endings for key in keys)])
    for prediction in predictions:
        cells = [prediction["path"], *(guess[key] for guess in prediction["top"] for key in keys)]
        writer.writerow(f"{c:.6f}" if isinstance(c, float) else as_text(c) for c in cells)


def as_text(cell: str) -> str:
    """Puts an apostrophe before what a spreadsheet would run as a formula."""
    cell = clean(cell)
    return (
        f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell[:1] == "\t" else cell
    )


def _label(guess: dict[str, Any]) -> str:
    return clean(f"{guess['class']} {guess['name']}" if "name" in guess else guess["class"])
