"""The tests of frozen peers depend on `freeze`."""

import subprocess
import sys
import time

from freezing import freeze, thaw

# The main thread gets the signal. It shares one core with a thread that always goes first.
SLOW_TO_STOP = """
import os, sys, threading, time

def write():
    file, end = os.open(sys.argv[1], os.O_WRONLY), time.monotonic() + 60
    while time.monotonic() < end:
        os.write(file, b".")

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
threading.Thread(target=write).start()
os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
print(flush=True)
"""


def test_no_thread_runs_between_a_freeze_and_a_thaw(tmp_path):
    output = tmp_path / "output"
    output.touch()
    with subprocess.Popen([sys.executable, "-c", SLOW_TO_STOP, output], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            for _ in range(3):
                freeze(process.pid)
                size = output.stat().st_size
                time.sleep(0.05)
                assert output.stat().st_size == size
                thaw(process.pid)
                while output.stat().st_size == size:
                    time.sleep(0.01)
        finally:
            process.kill()
