"""Reads whole lines from a file that is still growing."""

from collections.abc import Iterator

from imagenet18.store.base import Store

_BLOCK = 1 << 20
_BACKWARD_BLOCK = 1 << 16


class LineReader:
    """Yields each line once, even if reads fail or the file moves to another store.

    It keeps what follows a line's last carriage return, as a terminal does with a progress bar.
    """

    def __init__(self, name: str, offset: int = 0) -> None:
        self.name = name
        self._offset = offset
        self._partial = bytearray()
        self._is_returned = False  # whether any more text overwrites the partial line

    def new_lines(self, store: Store) -> Iterator[bytes]:
        while block := store.read(self.name, self._offset, _BLOCK):
            self._offset += len(block)
            *endings, unfinished = block.split(b"\n")
            lines = []
            for ending in endings:
                self._add(ending)
                lines.append(self._take())
            self._add(unfinished)
            yield from lines
            if len(block) < _BLOCK:
                break

    def rest(self) -> list[bytes]:
        """Returns the last line of a finished file, if no newline ended it."""
        return [self._take()] if self._partial else []

    def _add(self, piece: bytes) -> None:
        _, has_return, text = piece.rstrip(b"\r").rpartition(b"\r")
        if text and (has_return or self._is_returned):
            self._partial.clear()
        self._partial += text
        if piece:
            self._is_returned = piece.endswith(b"\r")

    def _take(self) -> bytes:
        line = bytes(self._partial)
        self._partial.clear()
        return line


def lines_backwards(store: Store, name: str) -> Iterator[bytes]:
    """Yields each line that is not empty, last first, reading only as far as it is consumed."""
    pieces: list[bytes] = []  # of the line that began in an earlier block, last first
    for _, block in _blocks_backwards(store, name):
        first, *others = block.split(b"\n")
        if others:
            others[-1] += b"".join(reversed(pieces))
            pieces.clear()
        yield from filter(None, reversed(others))
        pieces.append(first)
    if any(pieces):
        yield b"".join(reversed(pieces))


def offset_of_last(store: Store, name: str, lines: int) -> int:
    """Returns where the last so many lines begin."""
    if lines == 0:
        return store.sizes().get(name, 0)
    for number, (start, block) in enumerate(_blocks_backwards(store, name)):
        if number == 0:
            block = block.removesuffix(b"\n")  # after the final newline there is no line
        earlier = block.rsplit(b"\n", min(lines, len(block)))
        if len(earlier) > lines:
            return start + len(earlier[0]) + 1
        lines -= len(earlier) - 1
    return 0


def _blocks_backwards(store: Store, name: str) -> Iterator[tuple[int, bytes]]:
    """Yields each block with its offset. They grow, so that a long search takes few requests."""
    end, size = store.sizes().get(name, 0), _BACKWARD_BLOCK
    while end:
        start = max(0, end - size)
        yield start, store.read(name, start, end - start)
        end, size = start, min(2 * size, _BLOCK)
