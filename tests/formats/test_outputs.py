import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagenet18.errors import Error
from imagenet18.formats.outputs import (
    UNASKED_BYTES,
    WORKING,
    Entry,
    Stamp,
    decode_manifest,
    encode_manifest,
    home_folders,
    merge,
    plain,
    waiting,
)

FILE = Stamp(1, 1)
ATTEMPTS = st.lists(st.integers(1, 3), min_size=2, max_size=2)
ENTRIES = ATTEMPTS.map(lambda pair: Entry(FILE, max(pair), min(pair)))
PATHS = st.sampled_from(["a", "b", "a/b", "a/b/c", "b/a", f"{WORKING}a", f"{WORKING}b/c", "../a"])
MANIFESTS = st.dictionaries(st.integers(0, 3), st.dictionaries(PATHS, ENTRIES))


@given(MANIFESTS)
def test_every_newest_file_comes_home_under_a_name_of_its_own(manifests):
    folders = home_folders(manifests)
    names = [f"{folder}/{plain(path)}" for (_, path), folder in folders.items()]
    assert len(set(names)) == len(names)
    for node, manifest in manifests.items():
        merged = merge(manifests, prefer=node)
        assert not [path for path in merged for other in merged if path.startswith(f"{other}/")]
        for path, entry in manifest.items():
            newest = max(other[path].attempt for other in manifests.values() if path in other)
            assert (node, path) in folders or entry.attempt < newest
    assert all(decode_manifest(encode_manifest(each)) == each for each in manifests.values())


def test_a_name_that_two_nodes_wrote_stays_each_nodes_own():
    manifests = {0: {"state": Entry(FILE, 2, 1)}, 1: {"state": Entry(FILE, 1, 1)}}
    assert [merge(manifests, prefer=node) for node in (0, 1)] == [{"state": 0}, {"state": 1}]
    assert home_folders(manifests) == {(0, "state"): "results", (1, "state"): "results-node-1"}


def test_a_copy_that_a_node_rewrote_replaces_the_original():
    manifests = {0: {"state": Entry(FILE, 1, 1)}, 1: {"state": Entry(FILE, 2, 2)}}
    assert merge(manifests, prefer=0) == {"state": 1}
    assert home_folders(manifests) == {(1, "state"): "results"}


@pytest.mark.parametrize("path", ["../../run.json", "../code/../run.json", "/etc/passwd", "a/../b"])
def test_a_node_cannot_name_a_file_outside_its_folder(path):
    for manifest in ({path: Entry(FILE, 1, 1)}, {"link": Entry(Stamp(0, 0, path), 1, 1)}):
        with pytest.raises(Error, match="outside"):
            decode_manifest(encode_manifest(manifest))


def test_a_result_beats_a_working_file_of_its_name_and_both_are_kept():
    manifests = {0: {f"{WORKING}m": Entry(FILE, 1, 1)}, 1: {"m": Entry(FILE, 1, 1)}}
    assert home_folders(manifests) == {(0, f"{WORKING}m"): "working-node-0", (1, "m"): "results"}


def test_only_the_working_folders_newest_files_that_fit_come_unasked():
    def entry(share, time):
        return Entry(Stamp(int(share * UNASKED_BYTES), time), 1, 1)

    working = {"tar": entry(3, 9), "model": entry(0.6, 5), "old": entry(0.6, 2), "log": entry(0, 1)}
    manifest = {WORKING + path: each for path, each in working.items()} | {"big": entry(9, 1)}
    assert waiting({0: manifest}) == {(0, f"{WORKING}tar"), (0, f"{WORKING}old")}
