"""Parses a table of labels: CSV as spreadsheets save it, or a Caffe list.

The delimiter and the column of files are those that name the most images.
"""

import csv
import io
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from imagenet18.errors import UsageError
from training.data import names
from training.packing import columns

_DELIMITERS = ",;\t| "
_TRIAL_ROWS = 1000
_LEAST_SHARE = 0.1  # of the images; a table that names fewer may do so by chance
_PANDAS_INDEX = "Unnamed: 0"  # its heading once it has been read back; at first it has none
_WORD = re.compile(r"[\w-]+")

_Line = tuple[int, list[str]]  # its number, and its cells
_Find = Callable[[str], list[str]]  # returns the images that a cell could mean


class Row(NamedTuple):
    line: int
    written: str  # the file, as the table has it
    images: list[str]  # those that it could mean
    label: str
    split: str | None


class ImageIndex:
    """Finds images by the ends of their paths, in any letter case, with or without an extension."""

    def __init__(self, paths: list[str]) -> None:
        self._by_ending: dict[str, list[str]] = {}
        self._by_number: dict[str, list[str]] = {}
        self._in_one_folder = len(set(map(posixpath.dirname, paths))) == 1
        for path in paths:
            for ending in _endings(posixpath.splitext(path)[0]):
                self._by_ending.setdefault(ending, []).append(path)
                if ending.startswith("0") and ending.isdecimal():
                    self._by_number.setdefault(ending.lstrip("0") or "0", []).append(path)

    def find_unpadded(self, written: str) -> list[str]:
        """Also finds 007.jpg by 7, since a spreadsheet drops a number's leading zeros."""
        return self.find(written) or self._by_number.get(written, [])

    def find(self, written: str) -> list[str]:
        path = posixpath.normpath(written.replace("\\", "/")).lstrip("/")
        if self._in_one_folder and re.match(r"([a-zA-Z]:)?[/\\]", written):
            path = posixpath.basename(path)  # from another computer, whose folders are not ours
        stem, extension = (
            posixpath.splitext(path) if names.has_image_extension(path) else (path, "")
        )
        for cut, ending in enumerate(_endings(stem)):
            found = [
                p for p in self._by_ending.get(ending, []) if p.lower().endswith(extension.lower())
            ]
            whole = [p for p in found if p.count("/") == ending.count("/")]
            # A path from another computer has more folders in front, but must hold all of ours.
            if found := whole if cut or (whole and "/" in ending) else found:
                return [p for p in found if p.endswith(path)] or found
        return []


def read_table(
    text: str, origin: str, index: ImageIndex, label_column: str | None, warnings: list[str]
) -> list[Row]:
    # Exact names come first, so that a column of small numbers is not taken for the files.
    place = _find_files(text, origin, index.find) or _find_files(text, origin, index.find_unpadded)
    if not place:
        raise UsageError(
            f"{origin} has no row with the name of an image and a class; it begins: "
            + repr(text.strip()[:80]),
            "give a table with a column of the dataset's files, and one of classes",
        )
    delimiter, files = place
    lines = list(_split(text, delimiter, origin))
    widths = {number: len(cells) for number, cells in lines}
    width = max(widths.values())
    for _, cells in lines:
        cells += [""] * (width - len(cells))
    header, headings, body = _find_header(lines, files, index.find_unpadded)
    if above := [str(n) for n, cells in lines if n < header and _is_header_or_row(cells, files)]:
        warnings.append(
            f"line {header} of {origin} is taken for its header, "
            f"and the lines above it are not read: {names.some(above)}"
        )
    if header and (wide := [number for number, cells in body if any(cells[widths[header] :])]):
        raise UsageError(
            f"{origin}, line {wide[0]}: it has more cells than the header",
            f"save it as CSV, with quotes around any class that has {delimiter!r} in it",
        )
    values = {
        column: [re.sub(r"^(-?\d+)\.0$", r"\1", cells[column]) for _, cells in body]  # pandas' 3.0
        for column in range(width)
        if column != files
    }
    if header and headings[0] in ("1", _PANDAS_INDEX) and _are_row_numbers(values.get(0, [])):
        del values[0]
    if (splits := columns.find_split_column(headings, values)) is not None:
        del values[splits]
    labels, used = columns.read_labels(headings, values, label_column, origin, warnings)
    warnings += [
        f"the column {headings[column]} of {origin} is ignored, as it names no train, val or test"
        for column in values
        if column not in used and columns.is_split_heading(headings[column])
    ]
    rows = []
    for (number, cells), label in zip(body, labels, strict=True):
        split = None if splits is None else columns.split_of(cells[splits], headings[splits])
        if splits is not None and not split:
            problem = f"{origin}, line {number}: {cells[splits]!r} is no split"
            raise UsageError(problem, f"write train, val or test under {headings[splits]}")
        if "\n" in label:
            problem = f"{origin}, line {number}: the class goes on to the next line"
            raise UsageError(problem, "look for a quote that is never closed")
        images = index.find_unpadded(cells[files])
        rows.append(Row(number, cells[files], images, names.class_name(label), split))
    return rows


def disagrees_with_folders(text: str, class_of: dict[str, str]) -> bool:
    """True if a table names these images, and no column of it groups them as `class_of` does."""
    lines = text.split("\n")
    stride = 1 + len(lines) // _TRIAL_ROWS
    sample = "\n".join(lines[::stride])
    words = set(_WORD.findall(sample.casefold()))
    # An index of a million images would take longer than all the rest.
    index = ImageIndex([path for path in class_of if _first_word(path) in words])
    if not (place := _find_files(sample, "", index.find)):
        return False
    delimiter, files = place
    rows = [cells for _, cells in _split(sample, delimiter, "") if len(cells) > max(1, files)]
    found = [(class_of[hit[0]], row) for row in rows if len(hit := index.find(row[files])) == 1]
    if len(found) * stride < _LEAST_SHARE * len(class_of):
        return False
    pairings = (
        {(name, row[column]) for name, row in found}
        for column in range(min(len(row) for _, row in found))
        if column != files
    )
    classes = len({name for name, _ in found})
    return not any(len(pairs) == len({cell for _, cell in pairs}) == classes for pairs in pairings)


def _first_word(path: str) -> str:
    word = _WORD.search(path.rpartition("/")[2].casefold())
    return word[0] if word else ""


def _endings(path: str) -> Iterator[str]:
    """Yields a/b/c, b/c and c."""
    rest = names.class_name(path).casefold()
    while rest:
        yield rest
        rest = rest.partition("/")[2]


def _split(text: str, delimiter: str, origin: str) -> Iterator[_Line]:
    """Yields the lines that are not blank."""
    if delimiter == " ":  # a file's name may have spaces too
        for number, line in enumerate(io.StringIO(text), 1):
            words = line.split()
            ends = (at for at, word in enumerate(words, 1) if names.has_image_extension(word))
            end = next(ends, 1)
            yield from [(number, [" ".join(words[:end]), *words[end:]])] if words else []
        return
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    number = 1  # where the row begins, since a quoted cell may go on
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        problem = f"{origin}, line {number}: {error}"
        raise UsageError(problem, "look for a quote that is never closed") from error


def _find_files(text: str, origin: str, find: _Find) -> tuple[str, int] | None:
    """Returns the delimiter and the column of files, or None if no cell names an image."""
    hits = Counter[tuple[str, int]]()
    spelled = Counter[tuple[str, int]]()  # a row's number or a class may match a file's stem too
    divided = Counter[str]()  # the right delimiter divides the header too
    first_rows = {
        delimiter: [cells for _, cells in islice(_split(text, delimiter, origin), _TRIAL_ROWS)]
        for delimiter in _DELIMITERS
    }
    for delimiter, rows in first_rows.items():
        seen = set()
        for cells in rows:
            divided[delimiter] += len(cells) > 1 and delimiter != " "
            for column, cell in enumerate(cells):
                if (column, cell) not in seen and len(cells) > 1 and find(cell):
                    seen.add((column, cell))
                    hits[delimiter, column] += 1
                    spelled[delimiter, column] += names.has_image_extension(cell)
    if not hits:
        return None
    for delimiter, rows in first_rows.items():
        if rows and _pandas_index_matches_by_chance(rows[0], delimiter, hits):
            del hits[delimiter, 0]
    ranked = sorted(hits, key=lambda place: (-spelled[place], -hits[place], -divided[place[0]]))
    (delimiter, column), *rest = ranked
    lines = first_rows[delimiter]
    for rival in rest:
        if rival[0] != delimiter:
            continue
        as_good = (spelled[rival], hits[rival]) == (spelled[ranked[0]], hits[ranked[0]])
        pairs = [(c[column], c[rival[1]]) for c in lines if len(c) > max(column, rival[1])]
        if as_good and any(find(one) != find(other) for one, other in pairs):
            raise UsageError(
                f"in {origin}, columns {column + 1} and {rival[1] + 1} could each name the images",
                "remove one of them",
            )
    return delimiter, column


def _are_row_numbers(cells: list[str]) -> bool:
    return any(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)


def _pandas_index_matches_by_chance(
    header: list[str], delimiter: str, hits: Counter[tuple[str, int]]
) -> bool:
    """True if the first column is pandas' unnamed index, and another names the images too."""
    rivals = (c for c in range(1, len(header)) if not columns.is_usual_heading(header[c]))
    named = any(2 * hits[delimiter, column] > hits[delimiter, 0] for column in rivals)
    return header[0] in ("", _PANDAS_INDEX) and len(header) > 2 and named


def _find_header(lines: list[_Line], files: int, find: _Find) -> tuple[int, list[str], list[_Line]]:
    """Returns the header's line or 0, the headings or else numbers, and the lines of data."""
    found = [at for at, (_, cells) in enumerate(lines) if find(cells[files])]
    values = {pair for at in found for pair in enumerate(lines[at][1]) if pair[1]}
    patterns = {_id_pattern(lines[at][1][files]) for at in found[:_TRIAL_ROWS]}

    def is_data(at: int) -> bool:
        cells = lines[at][1]
        if names.has_image_extension(cells[files]) or not values.isdisjoint(enumerate(cells)):
            return True
        # Headings seldom have digits, and a header seldom has a row above it.
        has_digits = _is_header_or_row(cells, files) and any(map(str.isdecimal, cells[files]))
        has_row_above = at > 0 and _is_header_or_row(lines[at - 1][1], files)
        return has_digits and (has_row_above or _id_pattern(cells[files]) in patterns)

    def is_comment(cells: list[str]) -> bool:
        file = cells[files]
        return cells[0].startswith("#") and not (names.has_image_extension(file) or find(file))

    first = found[0]
    while first and is_data(first - 1):  # rows whose files are missing
        first -= 1
    above = [(n, cells) for n, cells in lines[:first] if _has_file_and_more(cells, files)]
    number, header = above[-1] if above else (0, [""] * len(lines[0][1]))
    headings = [heading or str(column) for column, heading in enumerate(header, 1)]
    body = [line for line in lines[first:] if line[1] != header and not is_comment(line[1])]
    return 0 if header[0].startswith("#") else number, headings, body  # a comment has any width


def _has_file_and_more(cells: list[str], files: int) -> bool:
    """True if the file column and at least one other are filled. A title fills only one."""
    return bool(cells[files]) and sum(map(bool, cells)) > 1


def _is_header_or_row(cells: list[str], files: int) -> bool:
    return _has_file_and_more(cells, files) and not cells[0].startswith("#")


def _id_pattern(written: str) -> str:
    """Replaces each run of hex digits with 0, so that IMG_17 and IMG_204 compare equal."""
    return re.sub(r"[\da-f]+", "0", written.lower())


def read_solution(text: str, images: list[str], origin: str) -> dict[str, str]:
    """Reads each image's WordNet id from Kaggle's file for ImageNet, which also has boxes."""
    by_stem = {posixpath.splitext(image)[0].lower(): image for image in images}
    labels: dict[str, str] = {}
    for number, line in enumerate(text.lower().split("\n"), 1):
        words = re.findall(r"[\w.-]+", line)
        stems = (posixpath.splitext(word)[0] for word in words)
        image = next((by_stem[stem] for stem in stems if stem in by_stem), None)
        label = next((word for word in words if re.fullmatch(r"n\d{8}", word)), None)
        if image and label and labels.setdefault(image, label) != label:
            raise UsageError(
                f"{origin}, line {number}: {image} already has another label", "keep one"
            )
    if unlabelled := set(images) - labels.keys():
        raise UsageError(
            f"{origin} has no label for: {names.some(unlabelled)}",
            "use the whole file, with its ImageId and PredictionString columns",
        )
    return labels
