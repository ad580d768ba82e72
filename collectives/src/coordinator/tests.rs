use std::time::Duration;

use super::*;
use crate::Collective;

const SECOND: Duration = Duration::from_secs(1);
const SUM: Operation = Operation::AllReduce(Reduction::Sum);

/// A coordinator of three ranks, on a clock that the test moves.
struct Rig {
    coordinator: Coordinator,
    now: Instant,
}

impl Rig {
    fn new() -> Self {
        let (names, now) = (Names((0..3).map(|rank| format!("rank {rank}")).collect()), Instant::now());
        let patience = Patience { warning: 30 * SECOND, stall: 100 * SECOND, deadlock: 20 * SECOND };
        Self { coordinator: Coordinator::new(names, patience, now), now }
    }

    fn ask(&mut self, ranks: &[Rank], id: u64, collective: Collective) {
        let ask = || Report::Ask(CollectiveId(id), collective.call.clone());
        ranks.iter().for_each(|&rank| self.coordinator.hear(rank, ask(), self.now));
    }

    /// What one rank is told, in short. The verdicts for the others are dropped.
    fn told(&mut self, rank: Rank) -> Vec<String> {
        let verdicts = self.coordinator.verdicts().into_iter().filter(|it| it.0 == rank);
        let short = |(_, verdict)| match verdict {
            Verdict::Run(batch) => format!("run {:?}", batch.ids.iter().map(|id| id.0).collect::<Vec<_>>()),
            Verdict::Refuse(_, cause) | Verdict::End(cause) => Error::from(cause).message,
            Verdict::Warn(stall) => stall,
            Verdict::Joined { last, missed, .. } => format!("joined {last} {missed:?}"),
        };
        verdicts.map(short).collect()
    }

    fn wait(&mut self, seconds: u32) {
        self.now += seconds * SECOND;
        self.coordinator.check_stalls(self.now);
    }
}

fn sum(name: &str, len: usize) -> Collective {
    Collective::new(name, SUM).tensor(DType::U8, [len], Vec::new())
}

#[test]
fn small_tensors_gather_behind_a_running_fusion_and_large_ones_do_not_wait() {
    let mut rig = Rig::new();
    rig.ask(&[0, 1, 2], 0, sum("a", 4));
    assert_eq!(rig.told(1), ["run [0]"]);
    for (id, len) in [(1, 4), (2, LARGEST_FUSED + 1), (3, LARGEST_FUSED)] {
        rig.ask(&[2, 1, 0], id, sum("b", len));
    }
    assert_eq!(rig.told(1), ["run [2]"]);
    rig.coordinator.finished(0, rig.now);
    assert_eq!(rig.told(1), ["run [1, 3]"]);
}

#[test]
fn calls_of_one_name_are_matched_oldest_first() {
    let mut rig = Rig::new();
    rig.ask(&[1], 7, sum("a", 1 << 20));
    rig.ask(&[1], 8, sum("a", 2 << 20));
    rig.ask(&[0, 2], 0, sum("a", 1 << 20));
    assert_eq!(rig.told(1), ["run [7]"]);
}

#[test]
fn a_stall_names_the_missing_again_and_again_and_then_ends_the_group() {
    let mut rig = Rig::new();
    rig.ask(&[1], 0, sum("a", 4));
    let told = [29, 1, 29, 1, 40].map(|seconds| {
        rig.wait(seconds);
        rig.told(1).concat()
    });
    let stall = |seconds| format!("\"a\" has waited {seconds}.0 s for rank 0 and rank 2");
    assert_eq!(told, ["", &stall(30), "", &stall(60), &format!("{} (TFWIRE_STALL_TIMEOUT)", stall(100))]);
}

#[test]
fn ranks_that_all_wait_for_different_names_are_told_sooner_if_they_block() {
    for (is_blocking, limit) in [(true, 5), (false, 20)] {
        let mut rig = Rig::new();
        let call = |name| if is_blocking { sum(name, 4).blocking() } else { sum(name, 4) };
        rig.ask(&[0, 2], 0, call("a"));
        rig.wait(25);
        rig.ask(&[1], 0, call("b"));
        rig.wait(limit - 1);
        assert!(rig.told(1).is_empty());
        rig.wait(1);
        assert!(rig.told(1)[0].ends_with(r#": "a" on rank 0 and rank 2; "b" on rank 1"#));
        rig.ask(&[0, 1, 2], 1, call("a"));
        assert_eq!(rig.told(1), ["run [1]"]);
    }
}

#[test]
fn a_withdrawal_counts_only_before_the_match() {
    let mut rig = Rig::new();
    rig.ask(&[1], 0, sum("a", 4));
    rig.ask(&[0, 1, 2], 1, sum("b", 4));
    (0..2).for_each(|id| rig.coordinator.hear(1, Report::Withdraw(CollectiveId(id)), rig.now));
    assert_eq!(rig.told(1), ["the collective was cancelled", "run [1]"]);
    assert!(!rig.coordinator.is_waiting());
}

#[test]
fn a_join_frees_what_waits_for_the_rank_and_counts_what_it_misses() {
    let mut rig = Rig::new();
    rig.ask(&[0, 1], 0, sum("a", 4));
    rig.ask(&[2], 0, Collective::new("", Operation::Join));
    assert_eq!(rig.told(1), ["run [0]"]);
    rig.ask(&[0, 1], 1, Collective::new("", Operation::Join));
    assert_eq!(rig.told(2), ["joined 1 [0, 0, 1]"]);
}
