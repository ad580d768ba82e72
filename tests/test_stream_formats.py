"""Subscriber and Publisher against tensorcom, pyzmq and msgpack-numpy."""

import pickle
import socket
import uuid

import numpy as np
import pytest
import tensorcom
import tensorcom.tenbin

import peers
from peers import TIMEOUT, Socket, assert_same, carried_by, elsewhere, free_address
from tfwire import Error, Publisher, Subscriber
from tfwire.compat.zmq_ops import dump_arrays

RANDOM = np.random.default_rng(0)
BATCH = [RANDOM.random((8, 100, 100, 3)).astype("float16"), np.arange(8, dtype="int32")]
ODD = [
    np.arange(3, dtype="uint8"),
    RANDOM.random((5000, 2)),
    np.empty((0, 3), "float32"),
    np.array(7, "int16"),
]
EXOTIC = [np.arange(6, dtype=">f4").reshape(2, 3), np.array([1 + 2j], ">c8"), np.array([True, False])]
SCHEMES = [("zpush", "zpull"), ("zrpush", "zrpull"), ("zpub", "zsub"), ("zrpub", "zrsub")]


@pytest.fixture(params=["", "+ipc"])
def place(request, tmp_path):
    return f"+ipc://{tmp_path}/socket" if request.param else f"://{free_address()}"


@pytest.fixture
def pipe():
    """A subscriber, and pyzmq in another process to push to it."""
    with (
        Subscriber("tcp://127.0.0.1:0", timeout=TIMEOUT) as reader,
        elsewhere(Socket, "PUSH", *reader.urls) as sender,
    ):
        yield sender, reader


@pytest.mark.parametrize(("sending", "reading"), SCHEMES)
def test_tensorcom_is_read_on_each_scheme(sending, reading, place):
    with (
        elsewhere(tensorcom.Connection, sending + place) as sender,
        carried_by("zmtp"),
        Subscriber(reading + place) as reader,
    ):
        sender.run(peers.repeat, BATCH) if "pub" in sending else sender.send(BATCH)
        assert_same(reader.recv(TIMEOUT), BATCH)


@pytest.mark.parametrize(("sending", "reading"), SCHEMES)
def test_tensorcom_reads_a_publisher_on_each_scheme(sending, reading, place):
    with (
        elsewhere(tensorcom.Connection, reading + place) as reader,
        elsewhere(Publisher, sending + place) as sender,
    ):
        sender.run(peers.repeat, BATCH) if "pub" in sending else sender.send(BATCH)
        assert_same(reader.recv(), BATCH)


@pytest.mark.parametrize(("format", "multipart"), [("tenbin", True), ("tenbin_single", False)])
def test_both_framings_carry_infos_as_keys(format, multipart):
    address, named = free_address(), {"img": BATCH[0], "label": BATCH[1]}
    with (
        Subscriber(f"zpull://{address}", format="tenbin") as reader,
        elsewhere(
            tensorcom.Connection, f"zpush://{address}", multipart=multipart, infos=list(named)
        ) as sender,
    ):
        sender.send(BATCH)
        assert_same(reader.recv(TIMEOUT), named)
    with elsewhere(
        tensorcom.Connection, f"zpull://{address}", multipart=multipart, infos=list(named)
    ) as reader:
        with Publisher(f"zpush://{address}", format=format, timeout=TIMEOUT) as sender:
            sender.send(named)
        assert_same(reader.recv(), BATCH)


def test_braces_and_lists_gather_several_senders():
    name = f"@tfwire-{uuid.uuid4().hex}"
    with Subscriber([f"ipc://{name}{{0..1}}", f"zpull+ipc://{name}x"], timeout=TIMEOUT) as reader:
        assert reader.urls == [f"ipc://{name}0", f"ipc://{name}1", f"zpull+ipc://{name}x"]
        for number, suffix in enumerate("01x"):
            with elsewhere(Socket, "PUSH", f"ipc://{name}{suffix}") as sender:
                sender.send(peers.numpy_frames([number]))
                assert reader.recv() == [number]


def test_formats_are_recognised_message_by_message(pipe):
    sender, reader = pipe
    for frames, arrays in [
        ([bytes(tensorcom.tenbin.encode_buffer(ODD))], ODD),
        (peers.nvzmq_frames(ODD), ODD),
        (peers.nvzmq_frames(BATCH + EXOTIC, in_parts=True), BATCH + EXOTIC),
        (peers.nvzmq_frames(ODD, use_bin_type=False), ODD),
        ([dump_arrays(ODD + EXOTIC)], ODD + EXOTIC),
        (peers.numpy_frames(ODD + EXOTIC), ODD + EXOTIC),
        (peers.numpy_frames(BATCH, use_bin_type=False), BATCH),
        (peers.json_frames(ODD + EXOTIC), ODD + EXOTIC),
        ([b"a topic", *peers.json_frames(BATCH[:1])], BATCH[:1]),
    ]:
        sender.send(frames)
        assert_same(reader.recv(), arrays)


def test_msgpack_carries_dicts_strings_and_pythons_own_values(pipe):
    sender, reader = pipe
    plain = {"int": -70000, "float": 0.5, "bool": True, "rows": [[1, 2], [3, 4]], "big": 2**63}
    plain |= {"scalar": np.float32(2), "complex": 1e-7 - 2e20j, "imaginary": -3j}
    texts = {"str": "é", "bytes": [b"a\0", b""], "S": np.array([b"ab", b"c"]), "U": np.array([["é"], ["ab"]])}
    sender.send(peers.numpy_frames([plain | {"absent": None}, texts]))
    numbers, strings = reader.recv()
    assert_same(numbers, {key: np.asarray(value) for key, value in plain.items()})
    assert {key: it.tolist() for key, it in strings.items()} == {
        "str": "é".encode(),
        "bytes": [b"a\0", b""],
        "S": [b"ab", b"c"],
        "U": [["é".encode()], [b"ab"]],
    }


@pytest.mark.parametrize(
    ("format", "read"),
    [
        ("nvzmq", peers.from_nvzmq_frames),
        ("msgpack-numpy", peers.from_numpy_frames),
        ("json", peers.from_json_frames),
    ],
)
def test_a_publisher_writes_each_format_for_its_own_reader(format, read):
    endpoint = f"tcp://{free_address()}"
    with (
        elsewhere(Socket, "PULL", endpoint, bind=True) as reader,
        Publisher(endpoint, format=format) as sender,
    ):
        for arrays in ([*ODD, *EXOTIC, BATCH[0].T], BATCH[:1]):
            sender.send(arrays)
            assert_same(read(reader.recv()), arrays)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickle_is_never_loaded_and_the_stream_goes_on(pipe, tmp_path):
    sender, reader = pipe
    trap = Trap(tmp_path / "loaded")
    for frames in [pickle.dumps([trap])], peers.numpy_frames([np.array([trap])]):
        sender.send(frames)
        with pytest.raises(ValueError, match=rf"^{reader.urls[0]}: .*pickle.*TENSORPACK_SERIALIZE=msgpack"):
            reader.recv()
    sender.send(peers.numpy_frames(BATCH))
    assert_same(reader.recv(), BATCH)
    assert not trap.path.exists()


def test_a_subscriber_takes_only_its_topic():
    address = free_address()
    with (
        elsewhere(Socket, "PUB", f"tcp://{address}", bind=True) as sender,
        Subscriber(f"zsub://{address}#train") as reader,
    ):
        sender.run(peers.repeat, [b"test", *peers.numpy_frames([0])])
        with pytest.raises(TimeoutError):
            reader.recv(0.3)
    with elsewhere(Publisher, f"zpub://{address}#train") as sender:
        sender.run(peers.repeat, BATCH)
        with elsewhere(Socket, "SUB", f"tcp://{address}", subscribe=b"tr") as reader:
            assert reader.recv()[0] == b"train"
        with Subscriber(f"zsub://{address}#train") as reader, Subscriber(f"zsub://{address}#test") as other:
            assert_same(reader.recv(TIMEOUT), BATCH)
            with pytest.raises(TimeoutError, match="1 producer is connected"):
                other.recv(0.3)


def test_a_broadcast_drops_rather_than_waits():
    with (
        Publisher("zpub://127.0.0.1:0", buffer_bytes=1 << 20) as sender,
        Subscriber(sender.urls[0].replace("zpub", "zsub"), buffer_bytes=1 << 20) as stalled,
    ):
        numbers = []
        for number in range(300):
            sender.send([np.int32(number), BATCH[0]], timeout=0)
        with pytest.raises(TimeoutError):
            while True:
                numbers.append(int(stalled.recv(0.5)[0]))
    assert numbers == sorted(set(numbers)) and len(numbers) < 200


def test_heartbeats_are_answered():
    with Subscriber("tcp://127.0.0.1:0", timeout=TIMEOUT) as reader:
        beating = {"heartbeat_ivl": 20, "heartbeat_timeout": 500, "reconnect_ivl": -1}
        with elsewhere(Socket, "PUSH", *reader.urls, **beating) as sender:
            with pytest.raises(TimeoutError, match="1 producer is connected"):
                reader.recv(1.5)
            sender.send(peers.numpy_frames([1]))
            assert reader.recv() == [1]


def test_either_side_may_come_first_and_come_again():
    address = free_address()
    with Subscriber(f"zrpull://{address}", timeout=TIMEOUT) as reader:
        for _ in range(2):
            with elsewhere(tensorcom.Connection, f"zrpush://{address}") as sender:
                sender.send(BATCH)
                assert_same(reader.recv(), BATCH)


def test_an_ipc_file_is_taken_only_from_the_dead(tmp_path):
    path = tmp_path / "socket"
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    with Subscriber(f"ipc://{path}"), pytest.raises(Error, match="Address already in use"):
        Subscriber(f"ipc://{path}")
    assert not path.exists()
    path.write_text("precious")
    with pytest.raises(Error, match="cannot listen"):
        Subscriber(f"ipc://{path}")
    assert path.read_text() == "precious"


@pytest.mark.parametrize(
    ("format", "element", "message"),
    [
        ("tenbin", [np.array([True])], "component 0: the format cannot carry bool"),
        ("tenbin", {"a_long_key": BATCH[1]}, "1 to 8 ASCII characters"),
        ("json", [[BATCH[1]]], "nested lists"),
        ("zmq-ops", {"x": BATCH[1]}, "dicts or strings"),
        ("nvzmq", ["text"], "strings"),
    ],
)
def test_what_a_format_cannot_carry_is_refused(format, element, message):
    with Publisher("zpub://127.0.0.1:0", format=format) as sender, pytest.raises(ValueError, match=message):
        sender.send(element)
