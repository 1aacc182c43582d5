"""Chooses the column that holds the classes, in a table of labels or in Parquet."""

import re
from collections.abc import Collection, Sequence

from imagenet18.errors import UsageError
from training.data import names

_USUAL = re.compile(r"(label|class|category|target)(s|es)?(name|id|index|idx)?|cls|classification")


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
