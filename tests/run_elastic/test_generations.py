"""The launcher's record of generations, without processes."""

import pytest

from tfwire._launch.elastic import generations
from tfwire._launch.elastic.generations import Generation, Proposal, Record


def proposal(number, members, voters=None):
    return Proposal(Generation(number, list(members), 0), frozenset(voters or members))


def record_of(members):
    record = Record()
    for member in members:
        record.add(member)
    record.begin(list(members))
    return record


def test_of_two_halves_only_the_first_goes_on():
    record = record_of("abcd")
    assert not record.propose("e", proposal(1, "abcde"), 0) and not record.propose("a", proposal(2, "ab"), 0)
    assert record.propose("c", proposal(1, "cd"), 0) and record.decide(0) == proposal(1, "cd")
    assert not record.propose("a", proposal(1, "ab"), 0) and not record.propose("a", proposal(2, "ab"), 0)
    assert record.decide(99) is None and record.latest.members == ["c", "d"]


def test_a_minority_waits_for_the_majority_or_for_its_end():
    for event, time_, winner in [("majority", 4, "bcd"), ("exits", 4, "a"), ("nothing", 5, "a")]:
        record = record_of("abcd")
        for now in (0, 3):
            assert record.propose("a", proposal(1, "a"), now) and record.decide(now) is None
        if event == "majority":
            record.propose("b", proposal(1, "bcd"), 4)
        for member in "bc" * (event == "exits"):
            record.remove(member)
        assert record.decide(time_) == proposal(1, winner)

    record = record_of("abcd")
    record.propose("a", proposal(1, "a"), 0)
    record.remove("a")
    assert record.decide(99) is None


@pytest.mark.parametrize(
    "line",
    ["", "[]", '{"hello": {"member": 1}}', '{"propose": {}}', "[" * 100_000,
     '{"propose": {"generation": {"number": 1, "members": "ab", "step": 0}, "voters": []}}'],
    ids=range(6),
)  # fmt: skip
def test_a_malformed_message_is_refused(line):
    with pytest.raises(ValueError):
        generations.parse(line)
