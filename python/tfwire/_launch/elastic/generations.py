"""The record of an elastic job's generations. A generation is the set of members between two changes.

Only the launcher has a record, so after a network partition the two sides of a job cannot both go on.

A task and the launcher exchange lines of JSON, which the task's agent relays:

    task                                                launcher
    {"hello": {"member": M}}                            {"generation": G}, once there is one
    {"propose": {"generation": G, "voters": [M, ...]}}  {"generation": G}, to all if it is a new one

A member M is a string that only the tasks understand. It holds a token, so it is never printed. G is
{"number": 0, "members": [M, ...], "step": 0}. The voters are the old members that have agreed on G, with
those that leave on purpose.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

# A minority waits this long, so that a rank that is cut off does not evict the healthy ones.
HOLD_SECONDS = 5


@dataclass(frozen=True)
class Generation:
    number: int
    members: Sequence[str]
    step: int

    def line(self) -> str:
        return json.dumps({"generation": asdict(self)})


@dataclass(frozen=True)
class Proposal:
    generation: Generation
    voters: frozenset[str]


def parse(line: str) -> str | Proposal:
    """The member of a hello, or a proposal. Raises ValueError."""
    try:
        message = json.loads(line)
    except RecursionError:
        raise ValueError from None
    match message:
        case {"hello": {"member": str(member)}}:
            return member
        case {
            "propose": {
                "generation": {"number": int(number), "members": members, "step": int(step)},
                "voters": voters,
            }
        } if _are_members(members) and _are_members(voters):
            return Proposal(Generation(number, members, step), frozenset(voters))
    raise ValueError


class Record:
    """Chooses among the proposals for the next generation. It uses no sockets and no clock."""

    def __init__(self) -> None:
        self.latest: Generation | None = None
        self._running: set[str] = set()
        # By proposer, in the order of arrival, each with the time from which it needs no majority.
        self._proposals: dict[str, tuple[Proposal, float]] = {}

    def add(self, member: str) -> None:
        self._running.add(member)

    def remove(self, member: str) -> None:
        self._running.discard(member)
        self._proposals.pop(member, None)

    def begin(self, members: Sequence[str]) -> Generation:
        self.latest = Generation(0, members, 0)
        return self.latest

    def propose(self, proposer: str, proposal: Proposal, now: float) -> bool:
        """Returns whether `decide` will consider it.

        A repeated proposal keeps its position and its deadline.
        """
        latest = self.latest
        if not latest or proposal.generation.number != latest.number + 1 or proposer not in latest.members:
            return False
        _, due = self._proposals.get(proposer, (None, now + HOLD_SECONDS))
        self._proposals[proposer] = proposal, due
        return True

    def decide(self, now: float) -> Proposal | None:
        """Records a proposal, if one may be recorded now."""
        if not self.latest or not self._proposals:
            return None
        running = self._running.intersection(self.latest.members)
        waiting = self._proposals.values()
        chosen = [it for it, _ in waiting if 2 * len(it.voters & running) >= len(running)]
        chosen += [it for it, due in waiting if due <= now]
        if not chosen:
            return None
        self.latest = chosen[0].generation
        self._proposals.clear()
        return chosen[0]


def _are_members(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(it, str) for it in value)
