"""The streams and events of the C ABI."""

import ctypes

import clusters
from tfwire import _library


def use_the_c_abi(card):
    """The calls that TensorFlow's own copies do not make."""
    library, seen, is_reached = _library.lib, [], ctypes.c_bool()
    first, second, event, memory = handles = [ctypes.c_void_p() for _ in range(4)]
    landed, size = ctypes.create_string_buffer(6), ctypes.c_size_t(6)
    look = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: seen.append(landed.raw))

    def call(name, *arguments):
        getattr(library, f"tfwire_ve_{name}")(*arguments)

    for name, handle in zip(["stream_new", "stream_new", "event_new"], handles, strict=False):
        call(name, ctypes.byref(handle))
    call("allocate", size, ctypes.byref(memory))
    card.switch("hold")
    call("stream_fill", first, memory, int.from_bytes(b"abcd", "little"), size)
    call("event_record", event, first)
    call("stream_wait_for", second, event)
    call("stream_read", second, landed, memory, size)
    call("stream_then", second, look, None)
    call("event_record", event, second)
    call("event_is_reached", event, ctypes.byref(is_reached))
    card.switch("hold", False)
    call("event_wait", event)
    call("deallocate", memory)

    wrong = [
        ("deallocate", memory),
        ("stream_read", first, None, memory, size),
        ("stream_then", first, type(look)(), None),
    ]
    errors = [
        clusters.error_of(call, *it)[1]
        for it in [*wrong, ("allocate", ctypes.c_size_t(1 << 40), ctypes.byref(memory))]
    ]
    for name, handle in zip(["stream", "stream", "event"], handles, strict=False):
        getattr(library, f"tfwire_ve_{name}_free")(handle)
    return is_reached.value, seen, errors


def test_events_and_callbacks_keep_their_order(worker):
    task, card = worker
    is_reached, seen, errors = task.call(use_the_c_abi, card)
    assert (is_reached, seen) == (False, [b"abcdab"])
    for error, cause in zip(
        errors, ["no allocation on the VE", "to is null", "callback is null", "no room"], strict=True
    ):
        assert cause in error
