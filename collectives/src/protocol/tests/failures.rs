//! Ranks that die, leave, or are stuck.

use tfwire::Code;

use super::super::simulator::TIMEOUTS;
use super::*;

#[test]
fn a_rank_that_dies_at_any_moment_is_named_at_once_and_no_result_is_wrong() {
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let size = random.usize(2..24);
        let mut simulator = Simulator::new(any_hosts(&mut random, size), erratic(seed));
        let (victim, lens) = (random.usize(..size), [1, 2000, 40_000]);
        let mut started = Vec::new();
        for (rank, len) in (0..size).flat_map(|rank| lens.map(|len| (rank, len))) {
            if random.u8(..60) > 0 {
                started.push((
                    rank,
                    len,
                    simulator.start(rank, of_ints(&len.to_string(), SUM, &vec![1; len])),
                ));
            }
        }
        simulator.run_for(Conditions::LATENCY * random.u32(..[60, 5000][seed as usize % 2]));
        simulator.kill(victim);
        // Without the coordinator, the next rank may wait in vain for the histories of ranks that are idle.
        simulator.run_for(if victim == 0 { Duration::from_secs(1) } else { Conditions::LATENCY * 1000 });
        simulator.assert_at_rest();
        for (rank, len, id) in started.into_iter().filter(|it| it.0 != victim) {
            match simulator.take(rank, id).unwrap() {
                Ok(outcome) => assert!(values::<i32>(&outcome) == vec![size as i32; len]),
                Err(error) => {
                    assert!(error.message.ends_with(&format!("failed: lost rank {victim}")), "{error}");
                    assert_eq!(simulator.ranks[rank].lost_ranks(), [victim], "seed {seed}");
                }
            }
        }
    }
}

#[test]
fn a_rank_that_exits_as_soon_as_it_has_its_result_spoils_nothing() {
    use Operation::*;
    let operations = [SUM, AllGather, Broadcast { root: Some(1) }, Barrier, Join];
    for (seed, operation) in (0..400).zip(operations.iter().cycle()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let (size, len) = (random.usize(2..24), [1, 30_000][random.usize(..2)]);
        let mut simulator = Simulator::new(any_hosts(&mut random, size), erratic(seed));
        let start = |rank| (rank, simulator.start(rank, of_ints("last", operation.clone(), &vec![1; len])));
        let mut running: Vec<_> = (0..size).map(start).collect();
        while !running.is_empty() {
            simulator.run_for(Conditions::LATENCY);
            running.retain(|&(rank, id)| {
                let Some(result) = simulator.take(rank, id) else { return true };
                assert!(result.is_ok(), "seed {seed}: {result:?}");
                simulator.kill(rank);
                false
            });
        }
    }
}

#[test]
fn a_collective_that_has_started_and_then_stalls_times_out_and_names_who_it_waits_for() {
    for stuck in [0, 2] {
        let mut simulator = Simulator::new(0..3, Conditions { bandwidth: 1e9, ..Conditions::IDEAL });
        let ids = [0, 1, 2].map(|rank| simulator.start(rank, of_ints("w", SUM, &vec![1; 1 << 23])));
        simulator.run_for(Duration::from_millis(10));
        simulator.frozen.insert(stuck);
        simulator.run_for(TIMEOUTS.stall);
        assert!(simulator.take(1, ids[1]).is_none());
        simulator.run();
        for rank in [1, 2 - stuck] {
            let error = simulator.take(rank, ids[rank]).unwrap().unwrap_err();
            assert_eq!(error.code, Code::DeadlineExceeded);
            assert!(
                error.message.contains("\"w\" has made no progress for 102.")
                    && error.message.contains("waits for rank"),
                "{error}"
            );
        }
    }
}

#[test]
fn a_cancel_needs_only_one_rank_that_has_not_started() {
    let mut simulator = Simulator::new(0..4, Conditions::IDEAL);
    simulator.frozen.insert(3);
    let id = simulator.start(1, of_ints("w", SUM, &[1]));
    simulator.with(1, |rank| rank.cancel(id, crate::coordinator::cancelled()));
    simulator.run_for(Conditions::LATENCY * 6);
    assert_eq!(simulator.take(1, id).unwrap().unwrap_err().code, Code::Cancelled);
}
