//! Deadlocks that span groups, which no one group's coordinator can see.
//!
//! Each rank tells rank 0 what it waits for, whenever that has changed. A rank is stuck if it waits in a
//! group for a member that waits only in others, and is stuck itself.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tfwire::api::sync::Mutex;
use tfwire::{Code, Error, Timer};

use crate::coordinator::{BLOCKED_DEADLOCK, has_passed};
use crate::member::Names;

use crate::protocol::Waits;
use crate::{Group, Rank};

const CHECKS: Duration = Duration::from_millis(500);

/// A rank's groups by their members. The group of all is under none.
pub(super) type Groups = Mutex<BTreeMap<Vec<Rank>, Arc<Group>>>;
/// What a rank waits for in each of them.
type Report = BTreeMap<Vec<Rank>, Waits>;

#[derive(Serialize, Deserialize)]
enum Message {
    Waiting(Report),
    /// Cancel these.
    Stuck(Report, Error),
}

pub(super) struct Watchdog {
    world: Weak<Group>,
    groups: Weak<Groups>,
    names: Names,
    timeout: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    timer: Option<Timer>,
    reported: Report,
    /// At rank 0: the ranks that wait, and since when their reports have stood.
    reports: BTreeMap<Rank, (Report, Instant)>,
}

impl Watchdog {
    /// It runs until it is dropped.
    pub(super) fn start(
        world: &Arc<Group>,
        groups: &Arc<Groups>,
        names: Names,
        timeout: Duration,
    ) -> Arc<Self> {
        let (groups, state) = (Arc::downgrade(groups), Mutex::default());
        let this = Arc::new(Self { world: Arc::downgrade(world), groups, names, timeout, state });
        let listener = Arc::downgrade(&this);
        world.on_user_message(move |from, message| {
            if let (Some(this), Ok(message)) = (listener.upgrade(), postcard::from_bytes(message)) {
                this.handle(from, message);
            }
        });
        if world.size() > 1 && !timeout.is_zero() {
            this.check();
        }
        this
    }

    fn check(self: &Arc<Self>) {
        let groups = self.groups();
        let waits = groups.iter().filter_map(|(members, group)| Some((members.clone(), group.waits()?)));
        let report: Report = waits.collect();
        if std::mem::replace(&mut self.state.lock().reported, report.clone()) != report {
            self.send(0, Message::Waiting(report));
        }

        let stuck = find_stuck(&self.state.lock().reports, self.timeout, Instant::now());
        if !stuck.is_empty() {
            let cause = self.describe(&stuck);
            self.state.lock().reports.retain(|rank, _| !stuck.contains_key(rank));
            stuck
                .into_iter()
                .for_each(|(rank, report)| self.send(rank, Message::Stuck(report, cause.clone())));
        }

        let this = Arc::downgrade(self);
        self.state.lock().timer = Timer::start(CHECKS, move || {
            if let Some(this) = this.upgrade() {
                this.check();
            }
        })
        .ok();
    }

    fn send(&self, to: Rank, message: Message) {
        match self.world.upgrade() {
            Some(world) if world.rank() == to => self.handle(to, message),
            Some(world) => {
                world.send_user_message(to, postcard::to_stdvec(&message).expect("it is plain data"))
            }
            None => {}
        }
    }

    fn handle(&self, from: Rank, message: Message) {
        match message {
            Message::Waiting(report) if report.is_empty() => _ = self.state.lock().reports.remove(&from),
            Message::Waiting(report) => _ = self.state.lock().reports.insert(from, (report, Instant::now())),
            Message::Stuck(report, cause) => {
                let groups = self.groups();
                for (members, waits) in report {
                    if let Some(group) = groups.get(&members) {
                        group.cancel_waits(&waits, &cause);
                    }
                }
            }
        }
    }

    fn groups(&self) -> BTreeMap<Vec<Rank>, Arc<Group>> {
        self.groups.upgrade().map(|groups| groups.lock().clone()).unwrap_or_default()
    }

    fn describe(&self, stuck: &BTreeMap<Rank, Report>) -> Error {
        let place = |(members, waits): (&Vec<Rank>, &Waits)| match members[..] {
            [] => format!("{} in the whole job", waits.names),
            _ => format!("{} in the process set {members:?}", waits.names),
        };
        let of_rank = |(&rank, report): (&Rank, &Report)| {
            (rank, report.iter().map(place).collect::<Vec<_>>().join(" and "))
        };
        Code::FailedPrecondition.because(format!(
            "the ranks wait for each other in different process sets (TFWIRE_DEADLOCK_TIMEOUT): {}",
            self.names.contrast(stuck.iter().map(of_rank))
        ))
    }
}

fn find_stuck(
    reports: &BTreeMap<Rank, (Report, Instant)>,
    timeout: Duration,
    now: Instant,
) -> BTreeMap<Rank, Report> {
    let is_overdue = |(report, since): &(Report, Instant)| {
        let is_blocked = report.values().any(|waits| waits.is_blocking);
        has_passed(if is_blocked { timeout.min(BLOCKED_DEADLOCK) } else { timeout }, now - *since)
    };
    let mut stuck: BTreeSet<Rank> =
        reports.iter().filter(|(_, it)| is_overdue(it)).map(|(&rank, _)| rank).collect();
    loop {
        let is_blocked_in = |members: &Vec<Rank>| {
            let is_member = |rank: &&Rank| members.is_empty() || members.contains(rank);
            stuck.iter().filter(is_member).any(|other| !reports[other].0.contains_key(members))
        };
        let stays = |rank: &&Rank| {
            let report = &reports[rank].0;
            report.keys().all(is_blocked_in)
                || report.iter().any(|(it, waits)| waits.is_blocking && is_blocked_in(it))
        };
        let remaining: BTreeSet<_> = stuck.iter().filter(stays).copied().collect();
        if remaining.len() == stuck.len() {
            return stuck.into_iter().map(|rank| (rank, reports[&rank].0.clone())).collect();
        }
        stuck = remaining;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::CollectiveId;

    /// The ranks that are stuck after `seconds`, if each waits in the group with these members.
    fn stuck(groups: &[Option<&[Rank]>], is_blocking: bool, seconds: u64) -> Vec<Rank> {
        let (start, waits) =
            (Instant::now(), Waits { names: "x".into(), is_blocking, newest: CollectiveId(0) });
        let report = |(rank, members): (Rank, &Option<&[Rank]>)| {
            Some((rank, (Report::from([((*members)?.to_vec(), waits.clone())]), start)))
        };
        let reports = groups.iter().enumerate().filter_map(report).collect();
        find_stuck(&reports, Duration::from_secs(60), start + Duration::from_secs(seconds))
            .into_keys()
            .collect()
    }

    #[test]
    fn a_cycle_is_found_with_those_that_wait_for_it_and_while_others_work() {
        let groups: [Option<&[Rank]>; 5] = [Some(&[0, 1]), Some(&[1, 2]), Some(&[0, 2]), Some(&[]), None];
        assert_eq!(stuck(&groups, true, 5), [0, 1, 2, 3]);
        assert!(stuck(&groups, true, 4).is_empty());
        assert!(stuck(&groups, false, 59).is_empty());
        assert_eq!(stuck(&groups, false, 60), [0, 1, 2, 3]);
    }

    #[test]
    fn a_chain_that_ends_at_a_working_rank_is_no_deadlock() {
        assert!(stuck(&[Some(&[]), Some(&[1, 2]), None], true, 1000).is_empty());
        assert!(stuck(&[Some(&[]), Some(&[])], true, 1000).is_empty(), "that is for the group's coordinator");
    }
}
