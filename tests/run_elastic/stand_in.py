"""A stand-in for a worker, which only speaks the launcher's protocol, and the means to steer it."""

import re
import sys
import time

from elastic_jobs import start, write
from test_run import is_running

SCRIPT = ["--host-discovery-script", "hosts.sh"]
# It prints each generation, leaves on SIGTERM, and runs the statements that a test puts in a file for it.
TASK = """
import json, os, select, signal, socket, sys, time
number = int(os.environ["TFWIRE_ELASTIC_TASK"])
latest, is_leaving = None, False

def send(**message):
    link.sendall(json.dumps(message).encode() + b"\\n")

def propose(members, voters=None):
    names = lambda numbers: [f"token-{n}" for n in numbers]
    generation = {"number": latest["number"] + 1, "members": names(members), "step": 7}
    send(propose={"generation": generation, "voters": names(members if voters is None else voters)})

def leave(*_):
    global is_leaving
    if latest is None or number not in members:
        sys.exit(143)
    is_leaving = True

signal.signal(signal.SIGTERM, leave)
link = socket.socket(socket.AF_UNIX)
link.connect("\\0" + os.environ["TFWIRE_ELASTIC_SOCKET"])
send(hello={"member": f"token-{number}"})
(address,) = json.loads(os.environ["TF_CONFIG"])["cluster"]["worker"].values()
print("pid", os.getpid(), "on", socket.gethostname(), "at", address)
unread = b""
while True:
    if select.select([link], [], [], 0.02)[0]:
        *lines, unread = (unread + link.recv(1 << 16)).split(b"\\n")
        for line in lines:
            latest = json.loads(line)["generation"]
            members = [int(it[6:]) for it in latest["members"]]
            print("sees", latest["number"], members)
    if is_leaving:
        if number not in members:
            sys.exit(143)
        propose([it for it in members if it != number], members)
    if os.path.exists(f"order{number}"):
        order = open(f"order{number}").read()
        os.remove(f"order{number}")
        exec(order)
"""


def launch(folder, *options):
    return start(folder, *options, sys.executable, "-S", "task.py")


def send_statement(job, statement, *workers):
    for worker in workers:
        write(job.folder / f"order{worker}", statement)


def sees(job, number, members, *others):
    for worker in [*members, *others]:
        job.expect(re.escape(f"[worker {worker}] sees {number} {members}"))


def pid(job, worker):
    return int(job.expect(rf"\[worker {worker}\] pid (\d+)")[1])


def ends_soon(process):
    deadline = time.monotonic() + 10
    while is_running(process) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not is_running(process)
