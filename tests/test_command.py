"""The `tfwire` command."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TFWIRE = Path(sys.executable).with_name("tfwire")


def tfwire(*arguments, **variables):
    return subprocess.run([TFWIRE, *arguments], env=os.environ | variables, capture_output=True, text=True)


def test_info_gives_each_transport_and_setting():
    printed = tfwire("info", TFWIRE_CHUNK="1MiB", TFWIRE_DISABLED="1").stdout
    assert re.search(r"shm +usable\n +tcp +usable\n", printed)
    assert re.search(r"mpi +not usable: this process is not a rank of an MPI job", printed)
    assert re.search(r"\nDevices\n +cuda +(not )?usable", printed)
    assert "TFWIRE_CHUNK=1MiB   (set; the default is 2MiB)" in printed and "  RDMA_DEVICE=" in printed
    assert "TFWIRE_DISABLED is set, but is not a setting of tfwire. Did you mean TFWIRE_DISABLE?" in printed


def test_run_points_out_a_misspelt_setting():
    done = tfwire("run", "-n", "1", "-x", "TFWIRE_CHUNCK=1MiB", "true", TFWIRE_TRANSPORT="tcp")
    assert done.returncode == 0
    assert re.findall(r"Did you mean (\w+)", done.stderr) == ["TFWIRE_CHUNK", "TFWIRE_TRANSPORTS"]


def test_the_manual_lists_every_setting():
    manual = "".join(page.read_text() for page in (Path(__file__).parents[1] / "docs").rglob("*.md"))
    settings = json.loads(tfwire("info", "--json").stdout)["settings"]
    assert len(settings) > 20 and [name for name in settings if f"`{name}`" not in manual] == []


def test_demo_trains_to_the_same_weights_on_shared_memory():
    run = tfwire("demo", "--steps", "40")
    assert run.returncode == 0, run.stderr
    row = re.search(
        r"^grpc\+wire +[\d.]+ ms +[\d.]+x +([\d.]+)% +shm \([\d.]+ MiB\)$", run.stdout, re.MULTILINE
    )
    assert float(row[1]) > 75 and "the same weights" in run.stdout


@pytest.mark.slow
def test_bench_sweeps_sizes_and_transports_beside_grpc():
    run = tfwire(
        "bench",
        "--transports",
        "grpc+SHM, tcp",
        "--sizes",
        "1.5 MB,4",
        "--count",
        "2",
        "--rounds",
        "2",
        "--json",
    )
    assert run.returncode == 0, run.stderr
    carriers = {"grpc": "grpc", "grpc, malloc tuned": "grpc", "grpc+shm": "shm", "grpc+tcp": "tcp"}
    found = json.loads(run.stdout)
    assert [(it["protocol"], it["bytes"], it["count"], it["carried_by"]) for it in found] == [
        (protocol, size, 2, [carrier]) for protocol, carrier in carriers.items() for size in (4, 3 << 19)
    ]

    from tfwire._bench import pulls

    header, _, large = pulls.table([pulls.Measurement(**it) for it in found]).splitlines()
    assert re.split(r"  +", header) == ["step", *carriers]
    assert re.fullmatch(r"2 x 1.5 MiB +[\d.]+ ms( +[\d.]+ ms +[\d.]+x){3}", large)


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["bench", "--sizes", "big"], {}, "'big' is not a size"),
        (["bench", "--rounds", "0"], {}, "'0' is not a whole number above zero"),
        (["bench", "--transports", "pigeon"], {}, "no transport is named 'pigeon'"),
        (["bench", "--transports", "cuda"], {}, "no transport is named 'cuda'"),
        (["demo", "--transport", "shm"], {"TFWIRE_SHM_READS": "2"}, "shm cannot be used: TFWIRE_SHM_READS=2"),
        (["info"], {"TFWIRE_PORT": "http"}, "TFWIRE_PORT=http: expected a port"),
    ],
)
def test_bad_input_is_named_without_a_traceback(arguments, variables, message):
    run = tfwire(*arguments, **variables)
    assert run.returncode != 0 and message in run.stderr and "Traceback" not in run.stderr


@pytest.mark.parametrize(
    "launcher", [[], ["run", "-n", "3", str(TFWIRE)]], ids=["itself", "under tfwire run"]
)
def test_bench_measures_all_reduces_and_each_pair(launcher):
    ranks = [] if launcher else ["-n", "3"]
    run = tfwire(*launcher, "bench", *ranks, "--transports", "tcp", "--sizes", "1MiB", "--rounds", "3")
    assert run.returncode == 0 and "all-reduce of 1 MiB on 3 ranks (1 of 1)" in run.stderr, run.stderr
    assert re.search(r"1 MiB( +[\d.]+ .s){2}( +[\d,.]+ MB/s){2} +tcp\n", run.stdout)
    pairs = re.findall(r"rank (\d) \S+ and rank (\d) \S+ +tcp +[\d.]+ .s +[\d,.]+ MB/s", run.stdout)
    assert pairs == [("0", "1"), ("0", "2"), ("1", "2")]


def test_a_large_jobs_bench_measures_each_pair_of_hosts_once_with_no_rank_in_two_places():
    from tfwire._bench import all_reduce

    turns = list(all_reduce._phases([f"host{rank // 4}" for rank in range(28)]))
    assert all(len({rank for pair in turn for rank in pair}) == 2 * len(turn) for turn in turns)
    between = [[4 * a, 4 * b] for a in range(7) for b in range(a + 1, 7)]
    assert sorted(pair for turn in turns for pair in turn) == sorted(
        between + [[4 * a, 4 * a + 1] for a in range(7)]
    )
