"""The covers for nvda-zmq-op and zmq_ops, in a graph and eagerly."""

import contextlib
import uuid

import msgpack
import numpy as np
import pytest
import tensorflow as tf

import peers
from peers import Socket, assert_same, carried_by, elsewhere, free_address
from tfwire import Publisher
from tfwire.compat.nvzmq_ops import ZmqOp
from tfwire.compat.zmq_ops import ZMQPullSocket, dump_arrays

ARRAYS = [np.arange(16, dtype="uint8").reshape(4, 4), np.array([44], "int32")]
TYPES = [tf.uint8, tf.int32]


@pytest.fixture(params=["graph", "eager"])
def evaluate(request):
    """Gives the values of the tensors that a function makes."""
    with contextlib.ExitStack() as stack:
        if request.param == "eager":
            yield lambda make: tf.nest.map_structure(lambda tensor: tensor.numpy(), make())
        else:
            stack.enter_context(tf.Graph().as_default())
            session = stack.enter_context(tf.compat.v1.Session())
            yield lambda make: session.run(make())


def test_zmq_op_pulls_a_message_for_each_evaluation(evaluate):
    address = free_address()
    op = ZmqOp(address=f"zpull://{address}", zmq_hwm=100, zmq_buff=1 << 20)
    assert op.address == f"zpull://{address}"
    with carried_by("zmtp"), elsewhere(Socket, "PUSH", f"tcp://{address}") as sender:
        sender.send(peers.nvzmq_frames(ARRAYS, in_parts=True))
        for number in range(4):
            sender.send(peers.nvzmq_frames([np.float32(number)]))
        assert_same(evaluate(lambda: op.pull(TYPES)), ARRAYS)
        assert sorted(evaluate(lambda: [op.pull(types=[tf.float32]) for _ in range(4)])) == [
            [0],
            [1],
            [2],
            [3],
        ]


def test_zmq_op_raises_what_the_original_does(evaluate):
    with pytest.raises(tf.errors.InvalidArgumentError, match="localhost:8089"):
        evaluate(lambda: ZmqOp("localhost:8089").pull(TYPES))
    address = free_address()
    op = ZmqOp(f"zpull://{address}")
    for types, error in [([], ValueError), (tf.int32, TypeError), ([tf.bool], TypeError)]:
        with pytest.raises(error):
            op.pull(types)
    with elsewhere(Socket, "PUSH", f"tcp://{address}") as sender:
        for frames, error in [
            ([msgpack.packb([["garbage data"]])], tf.errors.DataLossError),
            ([b"\xc1"], tf.errors.DataLossError),
            (
                [msgpack.packb([{"_shape": [], "_dtype": "float7", "_data": b""}])],
                tf.errors.InvalidArgumentError,
            ),
            (peers.nvzmq_frames(ARRAYS[::-1]), tf.errors.InvalidArgumentError),
            (peers.nvzmq_frames(ARRAYS[:1]), tf.errors.InvalidArgumentError),
        ]:
            sender.send(frames)
            with pytest.raises(error):
                evaluate(lambda: op.pull(TYPES))


def test_zmq_op_is_made_inside_a_mapped_function():
    address = free_address()
    dataset = (
        tf.data.Dataset.from_tensors(0).repeat().map(lambda _: ZmqOp(f"zrpull://{address}").pull([tf.int64]))
    )
    assert dataset.element_spec == (tf.TensorSpec(None, tf.int64),)
    with elsewhere(Publisher, f"zrpush://{address}", format="nvzmq") as sender:
        for number in range(20):
            sender.send([number])
        assert list(dataset.take(20).as_numpy_iterator()) == [(number,) for number in range(20)]


@pytest.mark.parametrize("bind", [True, False])
def test_a_pull_socket_takes_dumped_arrays(evaluate, bind):
    end_point = f"ipc://@tfwire-{uuid.uuid4().hex}"
    socket = ZMQPullSocket(end_point, [*TYPES, tf.float32, tf.int32, tf.bool], hwm=1, bind=bind, name="input")
    assert socket.name == "input"
    with elsewhere(Socket, "PUSH", end_point, bind=not bind) as sender:
        messages = [[dump_arrays(it)] for it in ([*ARRAYS, 0.5, 3, np.array([True])], ARRAYS, ARRAYS[:1] * 5)]
        sender.run(peers.send_each, messages)
        assert_same(evaluate(socket.pull), [*ARRAYS, np.float32(0.5), np.int32(3), np.array([True])])
        for message in ("has 2 component", "component 1: it is uint8"):
            with pytest.raises(tf.errors.InvalidArgumentError, match=message):
                evaluate(socket.pull)


def test_a_pull_can_be_cancelled():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        first, second = (ZMQPullSocket("tcp://127.0.0.1:0", TYPES) for _ in range(2))
        assert first.name != second.name and first.pull()[0].shape == tf.TensorShape(None)
        with pytest.raises(tf.errors.DeadlineExceededError):
            session.run(first.pull(), options=tf.compat.v1.RunOptions(timeout_in_ms=200))


def test_dump_arrays_writes_the_originals_bytes():
    expected = "01000000 05000000 02000000 02000000 03000000 0c00000000000000 000001000200030004000500"
    assert dump_arrays((np.arange(6, dtype="int16").reshape(2, 3),)) == bytes.fromhex(expected)
    with pytest.raises(AssertionError):
        dump_arrays(ARRAYS[0])
    with pytest.raises(AssertionError):
        ZMQPullSocket("tcp://127.0.0.1:0", TYPES, bind=1)
