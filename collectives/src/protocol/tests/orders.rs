//! Random programs: any order of calls, with cancels, mismatches, long pauses and a join.

use std::collections::BTreeMap;

use tfwire::Code;

use super::*;
use crate::CollectiveId;
use crate::coordinator::cancelled;

const NAMES: usize = 4;
/// The ranks disagree about every other collective of this name, and cancel none.
const DISPUTED: usize = 0;

/// One rank's program, and what has come of it.
#[derive(Default)]
struct Script {
    /// The names that it has yet to start.
    to_start: Vec<usize>,
    running: Vec<(CollectiveId, usize)>,
    disputes: usize,
    /// For each name, in the order of the calls: the ids that all ranks have put in, or else the error.
    results: BTreeMap<usize, BTreeMap<CollectiveId, Result<Vec<i32>, String>>>,
}

impl Script {
    /// Each rank puts its call's id in its own place, so the sum says which calls were matched.
    fn start_next(&mut self, simulator: &mut Simulator, rank: Rank) {
        let Some(name) = self.to_start.pop() else { return };
        self.disputes += usize::from(name == DISPUTED);
        let is_odd = name == DISPUTED && self.disputes.is_multiple_of(2) && rank == 1;
        let mut ids = vec![0; simulator.ranks.len() + [0, 0, 3000, 70_000][name] + usize::from(is_odd)];
        ids[rank] = simulator.ranks[rank].next_id().0 as i32 + 1;
        self.running.push((simulator.start(rank, of_ints(&name.to_string(), SUM, &ids)), name));
    }

    fn collect(&mut self, simulator: &Simulator, rank: Rank) {
        for (id, name) in std::mem::take(&mut self.running) {
            let result = match simulator.take(rank, id) {
                Some(Ok(outcome)) => Ok(values::<i32>(&outcome)[..simulator.ranks.len()].to_vec()),
                Some(Err(error)) if error.code == Code::Cancelled => {
                    self.to_start.push(name);
                    continue;
                }
                Some(Err(error)) => Err(error.message),
                None => {
                    self.running.push((id, name));
                    continue;
                }
            };
            assert!(
                result.as_ref().map_or(name == DISPUTED, |ids| ids[rank] == id.0 as i32 + 1),
                "{result:?}"
            );
            self.results.entry(name).or_default().insert(id, result);
        }
    }
}

#[test]
fn calls_are_matched_by_name_and_oldest_first_whatever_happens_between_them() {
    for seed in 0..400 {
        let mut random = fastrand::Rng::with_seed(seed);
        let size = random.usize(2..7);
        let mut simulator = Simulator::new(any_hosts(&mut random, size), erratic(seed));
        let program: Vec<_> = (0..random.usize(1..20)).map(|_| random.usize(..NAMES)).collect();
        let mut scripts: Vec<_> =
            (0..size).map(|_| Script { to_start: program.clone(), ..Script::default() }).collect();
        scripts.iter_mut().for_each(|script| random.shuffle(&mut script.to_start));

        while scripts.iter().any(|script| !script.to_start.is_empty() || !script.running.is_empty()) {
            let rank = random.usize(..size);
            let script = &mut scripts[rank];
            match (random.u8(..100), random.choice(&script.running)) {
                (..50, _) => script.start_next(&mut simulator, rank),
                (..55, Some(&(id, name))) if name != DISPUTED => {
                    simulator.with(rank, |it| it.cancel(id, cancelled()))
                }
                (99, _) => simulator.run_for(Duration::from_millis(300)),
                _ => simulator.run_for(Conditions::LATENCY * random.u32(..8)),
            }
            script.collect(&simulator, rank);
            assert!(simulator.now() < Duration::from_secs(60), "seed {seed} hangs");
        }
        simulator.run();
        simulator.assert_at_rest();
        for name in program {
            let of = |script: &Script| script.results[&name].values().cloned().collect::<Vec<_>>();
            assert!(scripts.iter().all(|script| of(script) == of(&scripts[0])), "seed {seed}");
            let refused = of(&scripts[0]).into_iter().filter_map(Result::err);
            assert!(refused.clone().all(|message| message.contains("the ranks disagree about \"0\"")));
            assert_eq!(
                refused.count(),
                if name == DISPUTED { scripts[0].disputes / 2 } else { 0 },
                "seed {seed}"
            );
        }
        assert!(simulator.ranks.iter().all(|rank| super::super::is_direct(rank.view)));
    }
}

#[test]
fn a_rank_that_has_joined_takes_part_in_all_that_it_started_before_and_in_nothing_else() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let size = random.usize(2..7);
        let mut simulator = Simulator::new(any_hosts(&mut random, size), erratic(seed));
        let steps: Vec<_> = (0..size).map(|_| random.usize(..6)).collect();
        let mut started = vec![Vec::new(); size];
        while let Some(rank) =
            random.choice(Vec::from_iter((0..size).filter(|&it| started[it].len() <= steps[it])))
        {
            let is_last = started[rank].len() == steps[rank];
            let collective =
                if is_last { Collective::new("", Operation::Join) } else { of_ints("w", SUM, &[1 << rank]) };
            started[rank].push(simulator.start(rank, collective));
            simulator.run_for(Conditions::LATENCY * random.u32(..10));
        }
        simulator.run();
        simulator.assert_at_rest();
        let missed: Vec<_> = steps.iter().map(|own| steps.iter().max().unwrap() - own).collect();
        for (rank, ids) in started.iter().enumerate() {
            let outcomes: Vec<_> = ids.iter().map(|&id| simulator.take(rank, id).unwrap().unwrap()).collect();
            for (step, outcome) in outcomes[..steps[rank]].iter().enumerate() {
                let present: i32 =
                    (0..size).filter(|&other| steps[other] > step).map(|other| 1 << other).sum();
                assert_eq!(values::<i32>(outcome), [present], "seed {seed}");
            }
            assert_eq!(outcomes[steps[rank]].counts, missed, "seed {seed}");
        }
        assert_eq!(values::<i32>(&simulator.on_all(|_| of_ints("w", SUM, &[1])).0[0]), [size as i32]);
    }
}
