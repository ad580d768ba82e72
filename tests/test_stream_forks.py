"""Forked loaders, each of which opens a Publisher while its parent's threads are streaming."""

import collections
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import tfwire

BLOCK = np.zeros(70_000, "uint8")
AT_ONCE = 4


def load(url, number, inherited):
    """Runs in the child. An alarm ends one that hangs."""
    signal.alarm(60)
    inherited.clear()
    with tfwire.Publisher(url, timeout=60) as publisher:
        publisher.send([np.int64(number), BLOCK])
    assert sum(it["tensors_sent"] > 0 for it in tfwire.stats().values()) == 1


def fork_loaders(count):
    """Prints how the children ended, how many different ones were heard from, and by what transports."""
    reader = tfwire.Subscriber("wire://localhost:0", producers=10**6)
    (url,), heard, latest = reader.urls, set(), collections.deque(maxlen=2)

    def feed():
        publisher = tfwire.Publisher(url)
        while True:
            publisher.send([np.int64(-1), BLOCK])

    def drain():
        for element in reader:
            latest.append(element)
            heard.add(int(element[0]))

    for work in (feed, feed, feed, drain):
        threading.Thread(target=work, daemon=True).start()
    statuses = collections.Counter()
    for number in range(count + AT_ONCE):
        if number >= AT_ONCE:
            statuses[os.wait()[1]] += 1
        if number < count and os.fork() == 0:
            try:
                load(url, number, latest)
                os._exit(0)
            finally:
                sys.excepthook(*sys.exc_info())
                os._exit(1)
    for _ in range(600):
        if len(heard - {-1}) < statuses[0]:
            threading.Event().wait(0.1)
    carriers = [name for name, it in tfwire.stats().items() if it["bytes_received"]]
    print(dict(statuses), len(heard - {-1}), carriers, flush=True)
    os._exit(0)


@pytest.mark.parametrize(
    ("count", "transport"),
    [
        (150, "shm"),
        *(pytest.param(*it, marks=pytest.mark.slow) for it in [(5000, "shm"), (500, "tcp"), (500, "zmq")]),
    ],
)
@pytest.mark.timeout(1800)
def test_no_child_of_a_busy_process_hangs(count, transport):
    # With the log on, its lock is among those that a child may inherit.
    variables = os.environ | {"TFWIRE_TRANSPORTS": f"{transport},verbs", "TFWIRE_LOG": "debug"}
    command = [sys.executable, __file__, str(count)]
    ended = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert ended.stdout == f"{{0: {count}}} {count} ['{transport}']\n", ended.stderr[-3000:]


if __name__ == "__main__":
    fork_loaders(int(sys.argv[1]))
