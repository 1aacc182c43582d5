"""Chooses the columns that hold the classes and the splits, in a table or in Parquet."""

import re
from collections.abc import Collection, Sequence

from imagenet18.errors import UsageError
from training.data import names
from training.data.classes import DECORATED, parse_split_name

_USUAL = re.compile(r"(label|class|category|target)(s|es)?(name|id|index|idx)?|cls|classification")
_SPLIT_HEADINGS = ("split", "set", "subset", "dataset", "datasets", "partition", "usage", "phase")
# The splits that true and false mean, under each of these headings.
_FLAGS = {
    "isvalid": ("validation", "train"),
    "isval": ("validation", "train"),
    "istrain": ("train", "test"),
    "istraining": ("train", "test"),
    "istest": ("test", "train"),
}
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}

Values = dict[int, list[str]]  # each column's cells


def fold(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading.casefold())


def is_usual_heading(heading: str) -> bool:
    return bool(_USUAL.fullmatch(fold(heading)))


def choose_label_column(
    candidates: Sequence[str], likely: Collection[str], wanted: str | None, origin: str
) -> str:
    """Returns the `wanted` column, or else the only one of `likely` that could be meant."""
    if wanted:
        if not (found := [name for name in candidates if fold(name) == fold(wanted)]):
            fix = f"give --label-column one of: {names.some(candidates, 12)}"
            raise UsageError(f"{origin} has no column of classes named {wanted!r}", fix)
        chosen = found
    else:
        usual = [name for name in candidates if is_usual_heading(name)]
        chosen = usual or [name for name in candidates if name in likely] or list(candidates)
    if not chosen:
        raise UsageError(f"{origin} has no column of classes", "add one, headed `label`")
    if len(chosen) > 1:
        raise UsageError(
            f"in {origin}, any of these columns could hold the classes: {names.some(chosen, 12)}",
            "name one with --label-column",
        )
    return chosen[0]


def is_split_heading(heading: str) -> bool:
    return fold(heading) in (*_SPLIT_HEADINGS, *_FLAGS)


def split_of(value: str, heading: str) -> str | None:
    if meanings := _FLAGS.get(fold(heading)):
        truth = _TRUTHS.get(value.lower())
        return None if truth is None else meanings[not truth]
    name = parse_split_name(value)
    return name.split if name else None


def find_split_column(headings: list[str], values: Values) -> int | None:
    """Returns the column of splits: by its heading, or else because it holds only their names."""
    for column, cells in values.items():
        heading = headings[column]
        if is_split_heading(heading) and any(split_of(cell, heading) for cell in set(cells)):
            return column
    for column, cells in values.items():
        distinct = set(cells)
        only_splits = all(
            name and name.rank < DECORATED for name in map(parse_split_name, distinct)
        )
        may_be_labels = len(values) == 1 or is_usual_heading(headings[column])
        if only_splits and len(distinct) > 1 and not may_be_labels:
            return column
    return None


def read_labels(
    headings: list[str], values: Values, wanted: str | None, origin: str, warnings: list[str]
) -> tuple[list[str], list[int]]:
    """Returns each row's class, and the columns that it came from."""
    empty = [headings[c] for c in values if not any(values[c]) and headings[c] != str(c + 1)]
    values = {
        c: cells for c, cells in values.items() if any(cells) or is_usual_heading(headings[c])
    }
    if wanted and wanted.isdecimal() and wanted not in headings and int(wanted) - 1 in values:
        return values[int(wanted) - 1], [int(wanted) - 1]

    def holds_ids(column: int) -> bool:
        cells = values[column]
        numbered = all(map(str.isdecimal, cells)) or fold(headings[column]).endswith("id")
        return numbered and len(set(cells)) == len(cells)

    likely = [column for column in values if not holds_ids(column)]
    usual = [headings[column] for column in values if is_usual_heading(headings[column])]
    # Two columns may be a label and its opposite. Among more, a class may be named `target`.
    enough = len(likely) > (2 if usual else 1)
    if not wanted and enough and (hot := _one_hot([values[column] for column in likely])):
        if usual:
            warnings.append(
                f"the columns of {origin} are read as one-hot, with {usual[0]} as one class. "
                "If it holds the classes, name it with --label-column"
            )
        return [headings[likely[at]] for at in hot], likely
    candidates = [headings[column] for column in values]
    chosen = choose_label_column(candidates, [headings[c] for c in likely], wanted, origin)
    column = next(column for column in values if headings[column] == chosen)
    if not any(values[column]):
        raise UsageError(f"in {origin}, the column {chosen} is empty", "give a table with labels")
    if empty and not (wanted or usual):
        warnings.append(
            f"the classes are taken from the column {chosen} of {origin}, "
            f"as these are empty: {names.some(empty)}"
        )
    return values[column], [column]


def _one_hot(columns: list[list[str]]) -> list[int] | None:
    """Returns the place of each row's 1, if every row has one and is otherwise 0."""
    hot, expected = [], [*["0"] * (len(columns) - 1), "1"]
    for row in zip(*columns, strict=True):
        if sorted(row) != expected:
            return None
        hot.append(row.index("1"))
    return hot
