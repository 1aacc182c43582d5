import tracemalloc
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from imagenet18.store import lines
from imagenet18.store.folder import FolderStore

CONTENT = st.text("ab\n", max_size=40).map(str.encode)


@given(st.lists(CONTENT, max_size=6))
def test_a_growing_file_gives_each_line_once(tmp_path_factory, pieces):
    store, reader, seen = FolderStore(tmp_path_factory.mktemp("s")), lines.LineReader("log"), []
    with patch.object(lines, "_BLOCK", 7):
        for count in range(len(pieces) + 1):
            store.write("log", b"".join(pieces[:count]))
            seen += reader.new_lines(store)
    assert seen + reader.rest() == b"".join(pieces).splitlines()


@given(CONTENT, st.integers(0, 12))
def test_the_last_lines_are_found_from_the_end(tmp_path_factory, content, count):
    store = FolderStore(tmp_path_factory.mktemp("s"))
    store.write("log", content)
    with patch.object(lines, "_BACKWARD_BLOCK", 5):
        offset = lines.offset_of_last(store, "log", count)
    assert content[offset:].splitlines() == (content.splitlines()[-count:] if count else [])


@given(CONTENT)
def test_lines_are_read_backwards(tmp_path_factory, content):
    store = FolderStore(tmp_path_factory.mktemp("s"))
    store.write("log", content)
    with patch.object(lines, "_BACKWARD_BLOCK", 2), patch.object(lines, "_BLOCK", 4):
        assert list(lines.lines_backwards(store, "log")) == content.split()[::-1]


@given(st.text("ab\r\n", max_size=40).map(str.encode), st.integers(1, 7))
def test_a_carriage_return_overwrites_wherever_blocks_end(tmp_path_factory, content, block):
    store, reader = FolderStore(tmp_path_factory.mktemp("s")), lines.LineReader("log")
    store.write("log", content + b"\n")
    with patch.object(lines, "_BLOCK", block):
        seen = list(reader.new_lines(store))
    assert seen == [line.rstrip(b"\r").split(b"\r")[-1] for line in content.split(b"\n")]


def test_a_long_progress_bar_is_never_held_whole(tmp_path):
    store = FolderStore(tmp_path)
    store.write("log", b"first\nsecond\n" + (b"\r" + b"x" * 99) * 400_000 + b"\rthe last bar")
    tracemalloc.start()
    try:
        reader = lines.LineReader("log", lines.offset_of_last(store, "log", 2))
        assert [*reader.new_lines(store), *reader.rest()] == [b"second", b"the last bar"]
        assert tracemalloc.get_traced_memory()[1] < 10_000_000  # of 40 MB
    finally:
        tracemalloc.stop()
