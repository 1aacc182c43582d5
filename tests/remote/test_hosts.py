import pytest

from imagenet18.errors import UsageError
from imagenet18.remote.hosts import Host, read_hosts


def test_a_host_file_as_people_write_it(tmp_path):
    (tmp_path / "hosts").write_bytes(
        b"\xef\xbb\xbf# A\r\n\r\n gpu-1 slots=8\r\nme@gpu-2:2222\tslots = 4 # new\r\n[::1]:23\r\n"
    )
    assert read_hosts(str(tmp_path / "hosts")) == [
        Host("gpu-1", slots=8),
        Host("gpu-2", "me", 2222, 4),
        Host("::1", port=23),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\nb\nme@A:22", "line 3: A is already on line 1"),
        ("a b", "unexpected 'b'"),
        ("-oProxyCommand=x", "not a host"),
        ("a:99999", "not a host"),
        ("a slots=0", "slots=0"),
        ("# none", "lists 0 hosts"),
    ],
)
def test_a_bad_host_file(tmp_path, text, expected):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(UsageError, match=expected):
        read_hosts(str(tmp_path / "hosts"))
