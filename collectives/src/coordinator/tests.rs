use std::time::Duration;

use super::*;
use crate::{Collective, DType, Reduction};

const SECOND: Duration = Duration::from_secs(1);
const SUM: Operation = Operation::AllReduce(Reduction::Sum);

/// A coordinator of three ranks in its first view, on a clock that the test moves.
struct Rig {
    coordinator: Coordinator,
    now: Instant,
    end: Option<Error>,
}

impl Rig {
    fn new() -> Self {
        let (names, now) = (Names((0..3).map(|rank| format!("rank {rank}")).collect()), Instant::now());
        let timeouts = Timeouts { warning: 30 * SECOND, stall: 100 * SECOND, deadlock: 20 * SECOND };
        Self { coordinator: Coordinator::new(names, timeouts, now), now, end: None }
    }

    fn request(&mut self, rank: Rank, request: Request) {
        self.coordinator.handle(rank, 0, vec![request], self.now);
    }

    fn add_signature(&mut self, ranks: &[Rank], id: u64, collective: Collective) {
        ranks.iter().for_each(|&rank| {
            self.request(rank, Request::Match(CollectiveId(id), collective.signature.clone()))
        });
    }

    /// What one rank is told, in short. The responses for the others are dropped.
    fn told(&mut self, rank: Rank) -> Vec<String> {
        let responses = self.coordinator.take_responses().remove(&rank).unwrap_or_default();
        let short = |response| match response {
            Response::Run { id, .. } => format!("run [{}]", id.0),
            Response::Refuse(_, cause) => cause.message,
            Response::Warn(stall) => stall,
            Response::Joined { last, missed, .. } => format!("joined {last} {missed:?}"),
            other => format!("{other:?}"),
        };
        responses.into_iter().map(short).chain(self.end.take().map(|cause| cause.message)).collect()
    }

    fn wait(&mut self, seconds: u32) {
        self.now += seconds * SECOND;
        self.end = self.coordinator.check_stalls(self.now, false).err();
    }
}

fn sum(name: &str, len: usize) -> Collective {
    Collective::new(name, SUM).tensor(DType::U8, [len], Vec::new())
}

#[test]
fn the_view_turns_direct_once_all_have_drained_and_nothing_waits() {
    let mut rig = Rig::new();
    rig.add_signature(&[1], 0, sum("a", 4));
    (0..3).for_each(|rank| rig.request(rank, Request::Drained));
    assert!(rig.told(1).is_empty());
    rig.add_signature(&[0, 2], 0, sum("a", 4));
    assert_eq!(rig.told(1), ["run [0]", "View"]);
    rig.add_signature(&[0, 1, 2], 1, sum("too late", 4));
    assert!(rig.told(1).is_empty());
}

#[test]
fn calls_of_one_name_are_matched_oldest_first() {
    let mut rig = Rig::new();
    rig.add_signature(&[1], 7, sum("a", 1 << 20));
    rig.add_signature(&[1], 8, sum("a", 2 << 20));
    rig.add_signature(&[0, 2], 0, sum("a", 1 << 20));
    assert_eq!(rig.told(1), ["run [7]"]);
}

#[test]
fn a_stall_names_the_missing_again_and_again_and_then_ends_the_group() {
    let mut rig = Rig::new();
    rig.add_signature(&[1], 0, sum("a", 4));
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
        let signature = |name| if is_blocking { sum(name, 4).blocking() } else { sum(name, 4) };
        rig.add_signature(&[0, 2], 0, signature("a"));
        rig.wait(25);
        rig.add_signature(&[1], 0, signature("b"));
        rig.wait(limit - 1);
        assert!(rig.told(1).is_empty());
        rig.wait(1);
        assert!(rig.told(1)[0].ends_with(r#": "a" on rank 0 and rank 2; "b" on rank 1"#));
        rig.add_signature(&[0, 1, 2], 1, signature("a"));
        assert_eq!(rig.told(1), ["run [1]"]);
    }
}

#[test]
fn a_withdrawal_counts_only_before_the_match() {
    let mut rig = Rig::new();
    rig.add_signature(&[1], 0, sum("a", 4));
    rig.add_signature(&[0, 1, 2], 1, sum("b", 4));
    (0..2).for_each(|id| rig.request(1, Request::Withdraw(CollectiveId(id))));
    assert_eq!(rig.told(1), ["run [1]", "the collective was cancelled"]);
    assert!(!rig.coordinator.is_waiting());
}

#[test]
fn a_join_frees_what_waits_for_the_rank_and_counts_what_it_misses() {
    let mut rig = Rig::new();
    rig.add_signature(&[0, 1], 0, sum("a", 4));
    rig.add_signature(&[2], 0, Collective::new("", Operation::Join));
    assert_eq!(rig.told(1), ["run [0]"]);
    rig.add_signature(&[0, 1], 1, Collective::new("", Operation::Join));
    assert_eq!(rig.told(2), ["joined 1 [0, 0, 1]"]);
}

#[test]
fn a_join_stalls_only_once_the_others_fall_silent() {
    let mut rig = Rig::new();
    rig.add_signature(&[2], 0, Collective::new("", Operation::Join));
    for id in 0..10 {
        rig.wait(20);
        rig.add_signature(&[0, 1], id, sum("a", 1 << 20));
        assert!(rig.told(2).is_empty());
    }
    rig.wait(30);
    assert_eq!(rig.told(2), ["join has waited 30.0 s for rank 0 and rank 1"]);
}
