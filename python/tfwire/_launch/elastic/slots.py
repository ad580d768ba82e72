"""The slots of an elastic job: which are listed, and which may be filled now."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tfwire._launch.hosts import Host

Slot = tuple[str, int]
"""A host's key, and a number below its count of slots."""


@dataclass(frozen=True)
class Policy:
    hosts: Sequence[Host]
    """Empty if the script gives them."""
    script: Sequence[str] | None
    slots_per_host: int | None
    first_workers: int | None
    """How many to start with. None, here and for `max_workers`, is one for each slot."""
    min_workers: int
    max_workers: int | None
    reset_limit: int | None
    timeout_seconds: float
    cooldown_seconds: Sequence[float] | None
    """The shortest and the longest."""


class Slots:
    def __init__(self, cooldown_seconds: Sequence[float] | None) -> None:
        self.hosts: dict[str, Host] = {}
        self._cooldown_range = cooldown_seconds
        self._cooldowns: dict[Slot, float] = {}
        self._banned_until: dict[Slot, float] = {}

    def set_hosts(self, hosts: Sequence[Host]) -> None:
        """A slot that leaves the list loses its ban, since it may come back as another machine."""
        self.hosts = {host.name.lower(): host for host in hosts}
        for slot in [slot for slot in self._banned_until if not self.is_listed(slot)]:
            del self._banned_until[slot], self._cooldowns[slot]

    def is_listed(self, slot: Slot) -> bool:
        key, number = slot
        return key in self.hosts and number < self.hosts[key].slots

    def ban(self, slot: Slot, now: float) -> None:
        if not self.is_listed(slot):
            return
        shortest, longest = self._cooldown_range or (math.inf, math.inf)
        self._cooldowns[slot] = min(max(2 * self._cooldowns.get(slot, 0), shortest), longest)
        self._banned_until[slot] = now + self._cooldowns[slot]

    def usable(self, now: float) -> list[Slot]:
        """In the order in which they are filled."""
        listed = ((key, number) for key, host in self.hosts.items() for number in range(host.slots))
        return [slot for slot in listed if self._banned_until.get(slot, now) <= now]
