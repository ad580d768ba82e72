use std::panic::catch_unwind;

use super::simulator::{Fault, Id, PEER_TIMEOUT, Simulator, Time};
use super::{Config, Role, WaitReason};

const FOR_EVER: Time = 1_000_000;

fn job(ranks: usize, has_arbiter: bool, faults: &[(Time, Fault)]) -> Simulator {
    let mut job = Simulator::new(1, ranks, Config { task: 0, tasks: ranks, min_ranks: 1, has_arbiter });
    faults.iter().for_each(|&(at, fault)| job.inject(at, fault));
    job
}

/// The members of the group that takes steps half a minute later, if there is one.
fn trainers(job: &mut Simulator) -> Option<Vec<Id>> {
    let start = job.now + 30_000;
    let goes_on = job.run(start + 5000, |job| job.last_step_at > start);
    let (_, latest) = job.living().max_by_key(|(_, process)| process.step)?;
    goes_on.then(|| latest.protocol.generation().members.clone())
}

#[test]
fn the_survivors_of_any_rank_go_on_in_their_order() {
    for victim in 0..4 {
        let mut job = job(4, false, &[(1000, Fault::Kill(victim))]);
        assert_eq!(trainers(&mut job), Some((0..4).filter(|&id| id != victim).collect()));
    }
}

#[test]
fn a_recovery_takes_a_few_messages_for_each_rank() {
    let mut job = job(512, false, &[(1000, Fault::Kill(0))]);
    assert!(job.run(3000, |job| job.last_step_at > 1000));
    assert!(job.messages < 12 * 512, "{}", job.messages);
}

#[test]
fn of_two_halves_only_that_of_the_first_rank_goes_on() {
    let mut job = job(4, false, &[(1000, Fault::Partition(0b0101, FOR_EVER))]);
    assert_eq!(trainers(&mut job), Some(vec![0, 2]));
    assert_eq!(job.processes[1].protocol.wait_reason(), WaitReason::NoQuorum(vec![0, 2]));
}

#[test]
fn a_frozen_rank_learns_that_it_has_been_removed() {
    let mut job = job(3, false, &[(1000, Fault::Freeze(0, 10 * PEER_TIMEOUT))]);
    assert_eq!(trainers(&mut job), Some(vec![1, 2]));
    assert_eq!(job.processes[0].protocol.role(), Role::Removed);
}

#[test]
fn a_minority_goes_on_with_an_arbiter_or_once_every_task_is_back() {
    let kills = [(1000, Fault::Kill(0)), (1000, Fault::Kill(1))];
    assert_eq!(trainers(&mut job(3, true, &kills)), Some(vec![2]));

    let mut job = job(3, false, &kills);
    job.inject(2000, Fault::Restart);
    assert_eq!(trainers(&mut job), None);
    job.inject(job.now, Fault::Restart);
    assert_eq!(trainers(&mut job), Some(vec![2, 3, 4]));
}

#[test]
fn one_of_two_ranks_that_cannot_reach_each_other_is_removed() {
    for has_arbiter in [false, true] {
        let members = trainers(&mut job(3, has_arbiter, &[(1000, Fault::Cut(1, 2, FOR_EVER))])).unwrap();
        assert!(members.contains(&0) && !(members.contains(&1) && members.contains(&2)), "{members:?}");
    }
}

#[test]
fn below_the_minimum_a_rank_may_still_leave_and_the_others_wait_for_a_newcomer() {
    let mut job = Simulator::new(1, 3, Config { task: 0, tasks: 3, min_ranks: 3, has_arbiter: false });
    job.inject(1000, Fault::Preempt(0));
    assert_eq!(trainers(&mut job), None);
    assert_eq!(job.processes[0].protocol.role(), Role::Removed);
    assert_eq!(job.processes[2].protocol.wait_reason(), WaitReason::TooFew(2));
    job.inject(job.now, Fault::Restart);
    assert_eq!(trainers(&mut job), Some(vec![1, 2, 3]));
}

/// Whether the rules let the living processes go on, once nothing fails any more.
fn may_go_on(job: &Simulator) -> bool {
    let members = job.living().filter(|(_, process)| process.protocol.role() == Role::Member);
    let known = members.map(|(_, process)| process.protocol.generation()).chain(&job.recorded);
    let Some(latest) = known.max_by_key(|generation| generation.number) else { return false };
    let alive: Vec<Id> = latest.members.iter().copied().filter(|&id| job.processes[id].is_alive).collect();
    let is_majority =
        2 * alive.len() + usize::from(alive.first() == latest.members.first()) > latest.members.len();
    // A member of an older generation may know nobody who lives. It holds its task until its timeout.
    let newcomers = job.living().filter(|(_, process)| process.protocol.role() == Role::Newcomer).count();
    alive.len() >= job.config.min_ranks
        && alive.iter().any(|&id| job.processes[id].step.is_some())
        && (job.config.has_arbiter || is_majority || alive.len() + newcomers == job.config.tasks)
}

/// Says whether the job has gone on. The simulator itself checks that no two groups do.
fn random_schedule(seed: u64) -> bool {
    let mut random = fastrand::Rng::with_seed(seed);
    let ranks = random.usize(2..=7);
    let config =
        Config { task: 0, tasks: ranks, min_ranks: random.usize(1..=2), has_arbiter: random.u8(..4) == 0 };
    let mut job = Simulator::new(seed, ranks, config);
    // Long delays stretch a recovery, so that the next fault falls into it.
    job.latency = [1, 30, 300][random.usize(..3)];
    let (mut at, mut calm) = (0, 0);
    for _ in 0..random.usize(1..=10) {
        let longest_gap = [50, 1000, 2 * PEER_TIMEOUT][random.usize(..3)];
        at += random.u64(..longest_gap);
        let (id, time) = (random.usize(..64), random.u64(..4 * PEER_TIMEOUT));
        let fault = match random.u8(..10) {
            0 | 1 => Fault::Kill(id),
            2 => Fault::Freeze(id, time),
            3 | 4 => Fault::Partition(random.u64(..), time),
            5 => Fault::Cut(id, random.usize(..64), time),
            6 => Fault::Preempt(id),
            _ => Fault::Restart,
        };
        job.inject(at, fault);
        calm = calm.max(at + time);
    }
    let goes_on = job.run(calm + 40_000, |job| job.last_step_at > calm + 2 * PEER_TIMEOUT);
    assert!(goes_on || !may_go_on(&job), "the job hangs:\n{}", job.describe());
    goes_on
}

fn random_schedules(count: u64) {
    let run =
        |seed| catch_unwind(|| random_schedule(seed)).unwrap_or_else(|_| panic!("with the seed {seed}"));
    let gone_on = (0..count).filter(|&seed| run(seed)).count();
    println!("{gone_on} of {count} jobs have gone on, and the others had too few ranks left");
    assert!(gone_on as u64 > count / 2);
}

#[test]
fn at_most_one_group_goes_on_and_none_hangs() {
    random_schedules(2000);
}

#[test]
#[ignore = "it takes a quarter of a minute; make test-full runs it"]
fn at_most_one_group_goes_on_and_none_hangs_in_100_000_schedules() {
    random_schedules(100_000);
}
