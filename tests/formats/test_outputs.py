import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagenet18.errors import Error
from imagenet18.formats.outputs import Entry, decode_manifest, encode_manifest, local_names, merge

ENTRIES = st.builds(Entry, st.just(1), st.just(1), st.integers(1, 3))
MANIFESTS = st.dictionaries(st.integers(0, 3), st.dictionaries(st.sampled_from("abc"), ENTRIES))


@given(MANIFESTS)
def test_every_newest_file_gets_a_name_of_its_own_and_goes_back_to_its_node(manifests):
    names = local_names(manifests)
    assert len(set(names.values())) == len(names)
    for node, manifest in manifests.items():
        for path, entry in manifest.items():
            newest = max(other[path].attempt for other in manifests.values() if path in other)
            assert ((node, path) in names) == (entry.attempt == newest)
            assert (merge(manifests, prefer=node)[path] == node) == (entry.attempt == newest)
            assert f"results/{path}" in names.values()


@pytest.mark.parametrize("path", ["../run.json", "/etc/passwd", "a/../../b"])
def test_a_node_cannot_name_a_file_outside_its_folder(path):
    with pytest.raises(Error, match="outside"):
        decode_manifest(encode_manifest({path: Entry(1, 1, 1)}))
