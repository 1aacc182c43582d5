"""Reads whole lines from a file that is still growing."""

from collections.abc import Iterator

from imagenet18.store.base import Store

_BLOCK = 1 << 20
_BACKWARD_BLOCK = 1 << 16


class LineReader:
    """Yields each line once, even if reads fail or the file moves to another store."""

    def __init__(self, name: str, offset: int = 0) -> None:
        self.name = name
        self._offset = offset
        self._partial = b""

    def new_lines(self, store: Store) -> Iterator[bytes]:
        while block := store.read(self.name, self._offset, _BLOCK):
            self._offset += len(block)
            *lines, self._partial = (self._partial + block).split(b"\n")
            yield from lines
            if len(block) < _BLOCK:
                break

    def rest(self) -> list[bytes]:
        """Returns the last line of a finished file, if no newline ended it."""
        partial = self._partial
        self._partial = b""
        return [partial] if partial else []


def lines_backwards(store: Store, name: str) -> Iterator[tuple[int, bytes]]:
    """Yields each line with its offset, last first, reading only as far as it is consumed."""
    size = end = store.sizes().get(name, 0)
    carried = b""
    while end:
        start = max(0, end - _BACKWARD_BLOCK)
        block = store.read(name, start, end - start) + carried
        offset = start + len(block)
        lines = block.split(b"\n")
        carried = lines.pop(0) if start else b""
        for line in reversed(lines):
            offset -= len(line)
            if offset < size:  # after the final newline there is no line
                yield offset, line
            offset -= 1
        end = start


def offset_of_last(store: Store, name: str, lines: int) -> int:
    if lines == 0:
        return store.sizes().get(name, 0)
    for count, (offset, _) in enumerate(lines_backwards(store, name), 1):
        if count == lines:
            return offset
    return 0
