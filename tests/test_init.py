"""Finding the other ranks under launchers that are not tfwire's, and hearing of those that fail meanwhile."""

import http.server
import os
import subprocess
import sys
import threading
import time

import pytest

import tfwire
from tfwire import _tasks


def place():
    try:
        group = tfwire.Group()
    except tfwire.Error as error:
        return str(error)
    return group.rank, int(group.all_reduce(1))


def places(*environments):
    with _tasks.launch([it | {"TFWIRE_INIT_TIMEOUT": "60"} for it in environments]) as tasks:
        for task in tasks:
            task.start(place)
        return _tasks.results(tasks)


def free_port():
    return _tasks.local_cluster(worker=1)["worker"][0].rpartition(":")[2]


def test_with_the_variables_of_a_pytorch_job():
    job = {"WORLD_SIZE": "3", "MASTER_ADDR": "localhost", "MASTER_PORT": free_port()}
    assert places(*(job | {"RANK": str(rank)} for rank in range(3))) == [(0, 3), (1, 3), (2, 3)]


class Store(http.server.BaseHTTPRequestHandler):
    """Stands in for horovodrun's, since Horovod does not build against this TensorFlow."""

    def do_PUT(self):
        _, scope, key = self.path.split("/")
        self.server.values[scope, key] = self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(200, b"")

    def do_GET(self):
        _, scope, key = self.path.split("/")
        value = self.server.values.get((scope, key))
        self.answer(404 if value is None else 200, value or b"")

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def test_with_the_variables_and_the_store_of_horovodrun():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Store) as store:
        store.values = {}
        threading.Thread(target=store.serve_forever, daemon=True).start()
        job = {"HOROVOD_SIZE": "2", "HOROVOD_LOCAL_SIZE": "1", "HOROVOD_GLOO_RENDEZVOUS_ADDR": "127.0.0.1"}
        job["HOROVOD_GLOO_RENDEZVOUS_PORT"] = str(store.server_port)
        assert places(*(job | {"HOROVOD_RANK": str(rank)} for rank in range(2))) == [(0, 2), (1, 2)]
        store.shutdown()
    assert list(store.values.values()) == [b"127.0.0.1"]


def test_an_unknown_launcher_is_refused_unless_the_process_is_to_be_alone():
    refused, alone = places({"PMIX_RANK": "0"}, {"PMIX_RANK": "1", "TFWIRE_LAUNCHER": "None"})
    assert "PMIX_RANK=0 shows a launcher that tfwire cannot use" in refused and alone == (0, 1)


def test_mpi_that_a_lone_process_has_started_is_no_launcher():
    program = """
import ctypes, tfwire
ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL).MPI_Init(None, None)
print(tfwire.Group().size)
ctypes.CDLL("libmpi.so.40").MPI_Finalize()
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"1\n"


def configs(size):
    spec = _tasks.local_cluster(worker=size)
    return [_tasks.tf_config(spec, "worker", rank, "grpc+wire") for rank in range(size)]


@pytest.mark.parametrize("odd", [0, 2])
def test_a_bad_setting_at_one_rank_is_named_at_all(odd):
    environments = configs(3)
    environments[odd]["TFWIRE_POOL_CAP"] = "lots"
    for rank, error in enumerate(places(*environments)):
        assert error.startswith(
            f"rank {odd} has failed during init: " * (rank != odd) + "TFWIRE_POOL_CAP=lots"
        )


def test_a_rank_that_dies_while_it_waits_is_named_to_those_that_have_come_and_those_that_come_later():
    with _tasks.launch(configs(3)) as (first, doomed, late):
        first.start(place)
        doomed.start(place)
        while "waiting for rank 2\n" not in first.output():
            time.sleep(0.05)
        os.kill(doomed.pid, 9)
        time.sleep(4)
        assert late.call(place).startswith("lost rank 1 during init: ")
        assert first.result().startswith("lost rank 1 during init: ")
