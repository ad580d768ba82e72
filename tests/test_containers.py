"""docs/containers.md, with buildah and Podman as `docker`. It needs root, and no image registry."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import time

import pytest
import yaml

from manual import CACHE, ROOT, blocks, refusal, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
STORE = CACHE / "containers"
DEMO, MPI_DEMO = blocks("containers.md", "Running")
COMPOSE_UP, COMPOSE_RDMA = blocks("containers.md", "Compose")
TRAINED = re.compile(r"accuracy on unseen digits: (8[5-9]|9\d)\.\d%")
# A store of our own, which is kept, since its layers take minutes to make.
STORAGE_CONF = f'[storage]\ndriver = "overlay"\ngraphroot = "{STORE}/storage"\nrunroot = "{STORE}/run"\n'
# Podman's own limits may be above those that it is allowed, and crun fails on mixed cgroups.
CONTAINERS_CONF = """
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
netns = "none"
log_driver = "k8s-file"
[engine]
runtime = "runc"
events_logger = "file"
"""
DOCKER = f"""#!/bin/sh
command=$1 && shift
case $command in
build) TMPDIR={STORE}/tmp exec buildah bud --layers --isolation chroot --pull-never \\
    --build-arg BASE=localhost/base --build-arg RUST=localhost/rust \\
    -v "$(rustc --print sysroot):/rust:ro" "$@";;
compose) exec docker-compose "$@";;
*) exec podman "$command" "$@";;
esac
"""


@pytest.fixture(scope="module", autouse=True)
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    (STORE / "tmp").mkdir(parents=True, exist_ok=True)
    files = {"CONTAINERS_STORAGE_CONF": STORAGE_CONF, "CONTAINERS_CONF": CONTAINERS_CONF}
    with pytest.MonkeyPatch.context() as patch:
        for name, text in files.items():
            (folder / name).write_text(text)
            patch.setenv(name, str(folder / name))
        (folder / "docker").write_text(DOCKER)
        (folder / "docker").chmod(0o755)
        patch.setenv("PATH", f"{folder}:{os.environ['PATH']}:/usr/sbin")
        (build,) = blocks("containers.md", "Building")
        run(f"tests/rigs/base-images.sh\n{build}", ROOT)
        yield
        run("podman ps -aq | xargs -rn1 podman rm --force --depend --ignore --time 0")
        run("podman image prune --force")


@pytest.mark.parametrize(
    ("target", "loaded"),
    [("plain", {"zmq"}), ("rdma", {"zmq", "verbs", "gdr", "ucx"}), ("mpi", {"zmq", "mpi"})],
)
def test_an_image_has_its_transports_and_neither_root_nor_a_compiler(target, loaded):
    assert run(f"docker run --rm tfwire:{target} sh -c 'id -u; ! command -v cc c++ cargo'") == "1000\n"
    info = json.loads(run(f"docker run --rm tfwire:{target} tfwire info --json 2> /dev/null"))
    assert "/_native/shims/" in info["tensorflow"]["shim"]
    plugins = {name: it["reason"] or "" for name, it in info["transports"].items() if it["plugin"]}
    found = {name for name, reason in plugins.items() if "cannot open shared object" not in reason}
    # Debian's Open MPI brings the libraries of verbs and UCX along.
    assert found >= loaded if target == "mpi" else found == loaded


@pytest.mark.parametrize(
    ("script", "transport"),
    [(DEMO, "shm"), (MPI_DEMO, "mpi"), (MPI_DEMO.replace(":mpi", ":rdma").replace(" mpi", " ucx"), "ucx")],
    ids=["plain", "mpi", "rdma"],
)
def test_the_demo_trains_in_each_image(script, transport):
    printed = run(f"{script.strip()} --steps 10")
    assert f"{transport} (" in printed and "the same weights" in printed


@contextlib.contextmanager
def background(command, **options):
    with subprocess.Popen(shlex.split(command), stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def test_compose_trains_on_two_workers_over_shared_memory(tmp_path):
    socket_path = tmp_path / "podman.sock"
    # All that differs from the page: the pair gets no way out of its network namespace.
    (tmp_path / "closed.yaml").write_text("services: {worker0: {network_mode: none}}")
    script = COMPOSE_UP.replace(" up", f" -f {tmp_path}/closed.yaml up")
    with background(f"podman system service --time 0 unix://{socket_path}") as service:
        while not socket_path.exists() and service.poll() is None:
            time.sleep(0.1)
        printed = run(script, ROOT, DOCKER_HOST=f"unix://{socket_path}", DOCKER_CONFIG=tmp_path)
    assert TRAINED.search(printed) and "over shm" in printed, printed
    assert printed.count("exited with code 0") == 2, printed


def test_compose_gives_both_workers_what_rdma_needs():
    assert "set it to any random text" in refusal(COMPOSE_RDMA, ROOT)
    services = yaml.safe_load(run(COMPOSE_RDMA, ROOT, TFWIRE_SECRET="secret"))["services"]
    assert len(services) == 2
    for it in services.values():
        assert (it["image"], it["network_mode"], it["ulimits"]) == ("tfwire:rdma", "host", {"memlock": -1})
        assert it["devices"][0]["source"] == "/dev/infiniband"
        assert {"TF_CONFIG", "TFWIRE_SECRET", "TFWIRE_TRANSPORTS"} <= set(it["environment"])


@pytest.fixture
def pods():
    """Two network namespaces that reach each other and nothing else, and their addresses."""
    addresses = {f"tfwire-{os.getpid()}-{index}": f"192.0.2.{index + 1}" for index in range(2)}
    first, second = addresses
    with contextlib.ExitStack() as stack:
        for name in addresses:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip link add eth0 netns {first} type veth peer eth0 netns {second}")
        for name, address in addresses.items():
            run(f"ip -n {name} address add {address}/24 dev eth0")
            run(f"ip -n {name} link set eth0 up; ip -n {name} link set lo up")
        yield addresses


def test_the_pods_of_the_tfjob_are_valid_and_train(pods, tmp_path):
    job = yaml.safe_load((ROOT / "docker/tfjob.yaml").read_text())
    workers = job["spec"]["tfReplicaSpecs"]["Worker"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": job["metadata"]} | workers["template"]
    (tmp_path / "pod.yaml").write_text(yaml.safe_dump(pod))
    assert "passed for resource pod" in run(
        f"{sys.executable} -m kubernetes_validate --strict pod.yaml", tmp_path
    )

    (container,) = pod["spec"]["containers"]
    port = next(it["containerPort"] for it in container["ports"] if it["name"] == "tfjob-port")
    hosts = [f"tfwire-worker-{index}.default.svc" for index in range(workers["replicas"])]
    options = [f"--add-host={host}:{address}" for host, address in zip(hosts, pods.values(), strict=True)]
    options += [f"--env={it['name']}={it.get('value', 'secret')}" for it in container["env"]]
    commands = []
    for index, name in enumerate(pods):
        task = {"type": "worker", "index": index}
        config = {
            "cluster": {"worker": [f"{it}:{port}" for it in hosts]},
            "task": task,
            "environment": "cloud",
        }
        own = [f"--network=ns:/run/netns/{name}", f"--env=TF_CONFIG={json.dumps(config)}"]
        commands.append(
            shlex.join(["docker", "run", "--rm", *options, *own, container["image"], *container["command"]])
        )
    printed = run(f"{commands[1]} & {commands[0]}; wait $!")
    assert TRAINED.search(printed) and "over tcp" in printed, printed
