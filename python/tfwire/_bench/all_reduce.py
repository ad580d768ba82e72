"""`tfwire bench --all-reduce`: what every rank of a job runs. Rank 0 gets the results."""

import itertools
import json
import socket
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field

import numpy as np

import tfwire
from tfwire import _formatting, _group
from tfwire._library import log

_WARM_UP, _LEAST_ROUNDS = 2, 3
_SECONDS_FOR_A_SIZE = 1.0
_SECONDS_FOR_LATENCY = 0.1
# A pair's transfer grows until it takes this long.
_SECONDS_FOR_BANDWIDTH, _LARGEST_TRANSFER = 0.04, 64 << 20
# In a larger job, one rank represents each host, and pairs with no rank in common are measured at once.
_MOST_RANKS_FOR_ALL_PAIRS = 16
# A pair is slow if it has less than this fraction of the fast pairs' bandwidth, or this many times their
# latency.
_LEAST_BANDWIDTH_SHARE, _MOST_LATENCY_FACTOR, _LATENCY_NOISE_SECONDS = 0.4, 3, 200e-6


@dataclass(frozen=True)
class AllReduce:
    bytes: int
    seconds: float
    """The median, over the slowest rank's times."""
    p99_seconds: float
    bytes_per_second: float
    bus_bytes_per_second: float
    """What each link of a ring carries, as NCCL's tests give it."""
    carried_by: list[str]


@dataclass
class Pair:
    ranks: list[int]
    hosts: list[str]
    transport: str
    latency_seconds: float
    """The time of an all-reduce of 4 bytes, which is one trip."""
    bytes_per_second: float
    """In the slower direction."""
    slow: list[str] = field(default_factory=list)
    """What it is slow in: "bandwidth", "latency" or both."""


@dataclass(frozen=True)
class Results:
    hosts: list[str]
    all_reduce: list[AllReduce]
    pairs: list[Pair]


def measure(sizes: Sequence[int], rounds: int) -> Results | None:
    group = tfwire.Group()
    hosts = _gather(group, socket.gethostname())
    all_reduces = []
    for number, size in enumerate(sizes, 1):
        if group.rank == 0:
            log(f"all-reduce of {_formatting.size(size)} on {group.size} ranks ({number} of {len(sizes)})")
        all_reduces.append(_all_reduce(group, size, rounds))
    pairs = _all_pairs(group, hosts)
    mark_slow(pairs)
    return Results(hosts, all_reduces, pairs) if group.rank == 0 else None


def mark_slow(pairs: Sequence[Pair]) -> None:
    """Compares pairs within a host with each other, and those between hosts with each other."""
    for is_local in (True, False):
        alike = [it for it in pairs if (it.hosts[0] == it.hosts[1]) == is_local]
        # Not the median: one slow host of three is in two pairs of three.
        quick = len(alike) // 4
        for it in alike:
            bandwidth = sorted((other.bytes_per_second for other in alike), reverse=True)[quick]
            latency = sorted(other.latency_seconds for other in alike)[quick]
            if it.bytes_per_second < _LEAST_BANDWIDTH_SHARE * bandwidth:
                it.slow.append("bandwidth")
            if it.latency_seconds > _MOST_LATENCY_FACTOR * latency + _LATENCY_NOISE_SECONDS:
                it.slow.append("latency")


def render(results: Results) -> str:
    by_size = [["all-reduce", "median", "99%", "bandwidth", "bus bandwidth", "transports"]]
    for it in results.all_reduce:
        times = [_time(it.seconds), _time(it.p99_seconds)]
        rates = [_rate(it.bytes_per_second), _rate(it.bus_bytes_per_second)]
        by_size.append([_formatting.size(it.bytes), *times, *rates, "+".join(it.carried_by)])
    if not results.pairs:
        return _formatting.table(by_size)

    by_pair = [["pair", "transport", "latency", "bandwidth", ""]]
    for pair in results.pairs:
        name = " and ".join(
            f"rank {rank} ({host})" for rank, host in zip(pair.ranks, pair.hosts, strict=True)
        )
        note = f"<- slow: {', '.join(pair.slow)}" if pair.slow else ""
        by_pair.append(
            [name, pair.transport, _time(pair.latency_seconds), _rate(pair.bytes_per_second), note]
        )
    lines = [_formatting.table(by_size), "", _formatting.table(by_pair)]
    slow = [set(pair.hosts) for pair in results.pairs if pair.slow]
    if len(slow) > 1 and len(common := set.intersection(*slow)) == 1:
        lines += ["", f"Every slow pair has a rank on {common.pop()}."]
    return "\n".join(lines)


def _all_reduce(group: tfwire.Group, size: int, rounds: int) -> AllReduce:
    ones = np.ones(-(-size // 4), "float32")
    total = np.empty_like(ones)
    before = _received()
    times = _times(group, lambda: group.all_reduce(ones, total), rounds, _SECONDS_FOR_A_SIZE)
    carriers = {
        transport for (transport, _), count in _received().items() if count > before.get((transport, _), 0)
    }
    if not (total == group.size).all():
        raise tfwire.Error(f"rank {group.rank} got a wrong sum at {size} bytes")
    median, p99 = statistics.median(times), sorted(times)[(99 * len(times) - 1) // 100]
    rate = ones.nbytes / median
    carried_by = sorted(set().union(*_gather(group, sorted(carriers))))
    return AllReduce(ones.nbytes, median, p99, rate, rate * 2 * (group.size - 1) / group.size, carried_by)


def _times(group: tfwire.Group, call: Callable[[], object], rounds: int, seconds: float) -> list[float]:
    """Fewer rounds are timed if they would take more than `seconds`."""

    def timed(count: int) -> list[float]:
        group.barrier()
        timestamps = [time.perf_counter()]
        for _ in range(count):
            call()
            timestamps.append(time.perf_counter())
        return list(group.all_reduce(np.diff(timestamps), op="max").tolist())

    possible_rounds = int(seconds / timed(_WARM_UP)[-1])
    return timed(min(rounds, max(possible_rounds, _LEAST_ROUNDS)))


def _all_pairs(group: tfwire.Group, hosts: list[str]) -> list[Pair]:
    phases = list(_phases(hosts))
    own = []
    for number, pairs in enumerate(phases, 1):
        if group.rank == 0:
            what = "ranks {} and {}".format(*pairs[0]) if len(pairs) == 1 else f"{len(pairs)} pairs"
            log(f"{what} ({number} of {len(phases)})")
        for ranks in pairs:
            if group.rank in ranks:
                measured = _pair(_group.subset(ranks), ranks, hosts)
                if group.rank == ranks[0]:
                    own.append(asdict(measured))
        group.barrier()
    return sorted((Pair(**it) for of_rank in _gather(group, own) for it in of_rank), key=lambda it: it.ranks)


def _phases(hosts: list[str]) -> Iterator[list[list[int]]]:
    """The pairs that are measured at the same time."""
    if len(hosts) <= _MOST_RANKS_FOR_ALL_PAIRS:
        yield from ([list(pair)] for pair in itertools.combinations(range(len(hosts)), 2))
        return
    firsts = sorted(hosts.index(host) for host in set(hosts))
    # Pairs whose indices have the same sum have no rank in common.
    for total in range(len(firsts)):
        places = [(it, (total - it) % len(firsts)) for it in range(len(firsts))]
        if pairs := [[firsts[a], firsts[b]] for a, b in places if a < b]:
            yield pairs
    seconds = {host: rank for rank, host in reversed(list(enumerate(hosts))) if rank not in firsts}
    if seconds:
        yield [[hosts.index(host), rank] for host, rank in sorted(seconds.items())]


def _pair(pair: tfwire.Group, ranks: list[int], hosts: list[str]) -> Pair:
    small = np.zeros(1, "float32")
    before, other = _received(), f"rank {ranks[1 - pair.rank]}"
    latency = statistics.median(
        _times(pair, lambda: pair.all_reduce(small, small), 200, _SECONDS_FOR_LATENCY)
    )
    bandwidth = min(_bandwidth(pair, root) for root in (0, 1))
    used = [key[0] for key, count in _received().items() if key[1] == other and count > before.get(key, 0)]
    return Pair(ranks, [hosts[rank] for rank in ranks], "+".join(used), latency, bandwidth)


def _bandwidth(pair: tfwire.Group, root: int) -> float:
    def send(data: np.ndarray) -> None:
        pair.broadcast(data, data, root)
        pair.barrier()  # The root is done as soon as the kernel has the bytes.

    size = 256 << 10
    while True:
        data = np.ones(size, "uint8")
        seconds = min(_times(pair, lambda: send(data), _LEAST_ROUNDS, 0))  # noqa: B023
        if seconds >= _SECONDS_FOR_BANDWIDTH or size >= _LARGEST_TRANSFER:
            return size / seconds
        size = min(_LARGEST_TRANSFER, size * max(2, int(1.5 * _SECONDS_FOR_BANDWIDTH / seconds)))


def _received() -> dict[tuple[str, str], int]:
    """The bytes so far, by transport and peer."""
    stats = tfwire.stats().items()
    return {(name, peer): it["bytes_received"] for name, of in stats for peer, it in of["peers"].items()}


def _gather(group: tfwire.Group, value: object) -> list:  # type: ignore[type-arg]
    lines = group.all_gather(np.frombuffer(json.dumps(value).encode() + b"\n", "uint8"))
    return [json.loads(line) for line in lines.tobytes().splitlines()]


def _time(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def _rate(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e6:,.1f} MB/s"
