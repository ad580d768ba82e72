//! Who is blamed for a wait, and what a report says. No two ranks' clocks agree here.

use super::super::simulator::TIMEOUTS;
use super::*;

#[test]
fn every_rank_learns_who_started_last_and_when_even_of_a_rank_that_it_never_hears_from() {
    use Operation::*;
    let operations = [SUM, AllGather, Broadcast { root: Some(0) }, Barrier, ReduceScatter(Reduction::Sum)];
    for (seed, operation) in (0..200).zip(operations.iter().cycle()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let size = random.usize(2..40);
        let mut simulator = Simulator::new(any_hosts(&mut random, size), erratic(seed));
        let (late, len) = (random.usize(..size), [1, 30_000][random.usize(..2)]);
        // After the longer one the coordinator has taken over.
        let delay = Duration::from_millis([20, 400][random.usize(..2)]);
        let collective = || of_ints("w", operation.clone(), &vec![1; len]);
        for rank in (0..size).filter(|&rank| rank != late) {
            simulator.start(rank, collective());
        }
        simulator.run_for(delay);
        simulator.start(late, collective());
        simulator.run();

        for (rank, protocol) in simulator.ranks.iter().enumerate() {
            let timing = protocol.monitor.last_timing.unwrap();
            let waited = Duration::from_micros(timing.all_started - timing.start);
            let expected = if rank == late { Duration::ZERO } else { delay };
            assert_eq!(timing.last_rank, late, "seed {seed}, rank {rank}");
            assert!(waited.abs_diff(expected) <= Conditions::LATENCY * 60, "seed {seed}: {waited:?}");
        }
    }
}

/// Four ranks that have done "a" together. All but rank 2 then start "b".
fn without_rank_2() -> Simulator {
    let mut simulator = Simulator::new(0..4, Conditions::IDEAL);
    simulator.on_all(|_| of_ints("a", SUM, &[1]));
    for rank in [0, 1, 3] {
        simulator.start(rank, of_ints("b", SUM, &[1, 2]));
    }
    simulator
}

#[test]
fn a_stall_is_reported_once_and_so_is_the_failure_that_ends_it() {
    let mut simulator = without_rank_2();
    simulator.run_for(TIMEOUTS.warning * 3);
    let expected = r#"the group has stalled. The last collectives of each rank:
  rank 0, rank 1 and rank 3:
    #0 "a", allreduce (sum) of int32[1]: done
    #1 "b", allreduce (sum) of int32[2]: unfinished
  rank 2:
    #0 "a", allreduce (sum) of int32[1]: done
They first differ at #1: "b", allreduce (sum) of int32[2] on rank 0, rank 1 and rank 3; nothing yet on rank 2."#;
    assert_eq!(std::mem::take(&mut simulator.reports), [(0, expected.to_owned())]);
    simulator.run();
    let [(0, report)] = &simulator.reports[..] else { panic!("{:?}", simulator.reports) };
    assert!(
        report.starts_with("the group has failed (") && report.ends_with("nothing yet on rank 2."),
        "{report}"
    );
}

#[test]
fn a_deadlock_is_reported_with_what_each_rank_has_in_that_place() {
    let mut simulator = without_rank_2();
    simulator.start(2, of_ints("c", SUM, &[1]));
    simulator.run();
    let [(0, report)] = &simulator.reports[..] else { panic!("{:?}", simulator.reports) };
    assert!(report.ends_with(r#"and rank 3; "c", allreduce (sum) of int32[1] on rank 2."#), "{report}");
}

#[test]
fn the_first_living_rank_reports_a_loss() {
    for (victim, reporter) in [(3, 0), (0, 1)] {
        let mut simulator = without_rank_2();
        simulator.run_for(Conditions::LATENCY * 10);
        simulator.kill(victim);
        simulator.run();
        let [(rank, report)] = &simulator.reports[..] else { panic!("{:?}", simulator.reports) };
        assert!(*rank == reporter && report.contains(&format!("  rank {victim}:\n    (lost)")), "{report}");
        assert!(report.contains(&format!("  rank {reporter} and rank {}:\n", [1, 3][reporter])), "{report}");
    }
}

#[test]
fn a_rank_that_leaves_early_is_reported_only_once_it_is_missed() {
    for leaver in [0, 2] {
        let mut simulator = Simulator::new(0..3, Conditions::IDEAL);
        simulator.on_all(|_| of_ints("a", SUM, &[1]));
        simulator.with(leaver, |rank| rank.leave(tfwire::Code::Unavailable.because("it has left")));
        simulator.run();
        assert_eq!(simulator.reports, []);
        for rank in (0..3).rev().filter(|&rank| rank != leaver) {
            simulator.start(rank, of_ints("b", SUM, &[1]));
            assert_eq!(simulator.ranks[rank].lost_ranks(), [leaver]);
        }
        simulator.run();
        let [(_, report)] = &simulator.reports[..] else { panic!("{:?}", simulator.reports) };
        assert!(report.contains("They first differ at #1: "), "{report}");
    }
}

#[test]
fn a_reporter_that_hears_of_its_own_loss_stops_gathering_and_fails_its_collectives() {
    let lost = || tfwire::Code::Unavailable.because("it is silent");
    let mut simulator = Simulator::new(0..4, Conditions::IDEAL);
    simulator.on_all(|_| of_ints("a", SUM, &[1]));
    simulator.frozen.extend(1..4);
    let id = simulator.start(0, of_ints("b", SUM, &[1]));
    // As when it wakes after the others have given up on it.
    simulator.with(0, |rank| {
        rank.lost(1, lost());
        rank.abort(lost());
    });
    let ending =
        crate::network::control::Control::Ending { cause: lost(), running: Vec::new(), lost: vec![0] };
    simulator.with(0, |rank| rank.control(2, ending));
    simulator.run_for(TIMEOUTS.warning);
    assert!(simulator.take(0, id).is_some_and(|result| result.is_err()) && !simulator.ranks[0].is_busy());
}
