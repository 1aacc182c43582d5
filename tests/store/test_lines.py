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
