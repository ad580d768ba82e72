"""The ports that `tfwire run` and the tests pick for their tasks."""

import socket

from tfwire import _tasks


def test_a_tasks_port_goes_to_nobody_else_while_it_starts():
    ports = {int(it.split(":")[1]) for it in _tasks.local_cluster(worker=100)["worker"]}
    assert len(ports) == 100
    for _ in range(5000):
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert other.getsockname()[1] not in ports
    for port in ports:
        socket.create_server(("127.0.0.1", port)).close()
