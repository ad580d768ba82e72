"""`-H` and host files."""

import pytest

import tfwire
from tfwire._launch import hosts
from tfwire._launch.hosts import Host


def read(tmp_path, contents):
    (tmp_path / "hosts").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return hosts.from_file(tmp_path / "hosts")


@pytest.mark.parametrize(
    "contents",
    [
        "a slots=2\nb slots=1",
        "\ufeff# the cluster\r\n\r\n  a:2  # new\r\n\tb\r\n",
        "a\rb\ra\r",
        "a\u00a0Slots = 02 max-slots=8\nb : 1\n",
        "a:2 slots=2\nb # café".encode("latin-1"),
    ],
)
def test_a_file_is_read_as_people_write_it(tmp_path, contents):
    assert read(tmp_path, contents) == [Host("a", 2), Host("b", 1)]


def test_a_list_has_users_and_addresses():
    assert hosts.from_list(" me@a.example:2, 10.0.0.1 ,[fd00::1:2]:3,::1,") == [
        Host("a.example", 2, "me"),
        Host("10.0.0.1", 1),
        Host("fd00::1:2", 3),
        Host("::1", 1),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("A slots=2", "A is listed again"),
        ("a", "a is listed again"),
        ("b 2", "expected HOST, HOST:SLOTS or"),
        ("b slot=2", "expected HOST"),
        ("b,c", "expected HOST"),
        ("-oProxyCommand=true", "expected HOST"),
        ("-x@b", "is not a user's name"),
        ("4", "expected HOST"),
        ("b:2 slots=3", "two numbers of slots"),
        ("b slots=2 slots=3", "gives slots twice"),
        ("b max_slots=2", "but no slots"),
        ("b:0", "above zero"),
        ("b:", "above zero"),
        ("b slots=1.5", "above zero"),
        ("b:2222", "give it with -p"),
        ("fd00::1:2", "write [fd00::1]:2 or [fd00::1:2]"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_line(tmp_path, line, message):
    with pytest.raises(tfwire.Error) as caught:
        read(tmp_path, f"a:1\r\n\r\n{line}\r\n")
    assert "hosts, line 3: " in str(caught.value) and message in str(caught.value)


@pytest.mark.parametrize(
    ("contents", "message"), [("# none\n", "names no host"), ("a".encode("utf-16"), "not UTF-8")]
)
def test_a_file_without_hosts_is_refused(tmp_path, contents, message):
    with pytest.raises(tfwire.Error, match=message):
        read(tmp_path, contents)


def test_each_host_is_filled_before_the_next():
    three = hosts.from_list("a:2,b:2,c:2")
    assert (hosts.fill(three, 3), hosts.fill(three, None)) == ([Host("a", 2), Host("b", 1)], three)
    with pytest.raises(tfwire.Error, match="only 6 slots"):
        hosts.fill(three, 7)
