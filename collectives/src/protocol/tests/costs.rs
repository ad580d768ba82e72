//! Trips and bytes, which are exact here.

use tfwire::Bytes;

use super::*;

/// The trips of an all-reduce of `len` bytes, which is checked. None of it goes through the coordinator.
fn trips_of_a_sum(simulator: &mut Simulator, len: usize) -> u128 {
    let size = simulator.ranks.len();
    let inputs =
        [0, 1].map(|odd| Bytes::from(cast_slice(&Vec::from_iter(odd..odd + len as i32 / 4)).to_vec()));
    let expected: Vec<_> = (0..len as i32 / 4).map(|it| it * size as i32 + size as i32 / 2).collect();
    simulator.take_traffic();
    let (outcomes, time) = simulator
        .on_all(|rank| Collective::new("w", SUM).tensor(DType::I32, [len / 4], inputs[rank % 2].clone()));
    assert!(outcomes.iter().all(|outcome| *outcome.data == *cast_slice::<_, u8>(&expected)));
    time.as_nanos() / Conditions::LATENCY.as_nanos()
}

fn assert_no_controls(simulator: &Simulator) {
    assert!(simulator.take_traffic().iter().all(|traffic| traffic.controls == 0));
}

#[test]
fn among_512_hosts_an_all_reduce_takes_logarithmic_trips() {
    let mut simulator = Simulator::new(0..512, Conditions::IDEAL);
    assert_eq!([4, 4 << 10, 1 << 20].map(|len| trips_of_a_sum(&mut simulator, len)), [9, 18, 18]);
    assert_no_controls(&simulator);
    assert!(
        simulator.ranks[1..].iter().all(|rank| crate::network::Network::contacts(&rank.network).len() <= 18)
    );
}

#[test]
fn in_any_topology_small_and_middle_sizes_take_logarithmic_trips() {
    for size in [2usize, 3, 4, 7, 16, 17, 31, 64, 100, 512] {
        for on_a_host in [1, 8] {
            let mut simulator = Simulator::new((0..size).map(|rank| rank / on_a_host), Conditions::IDEAL);
            let steps = if size <= 16 { 1 } else { u128::from(size.next_power_of_two().ilog2()) };
            let trips = [4, 4 << 10, 16 << 10].map(|len| trips_of_a_sum(&mut simulator, len));
            assert!(trips[0] <= steps.max(4 * u128::from(size > 4)), "{size}, {on_a_host}: {trips:?}");
            assert!(
                trips.iter().all(|&it| it <= 2 * u128::from(size.next_power_of_two().ilog2())),
                "{size}: {trips:?}"
            );
            assert_no_controls(&simulator);
        }
    }
}

#[test]
fn two_ranks_take_one_trip_at_any_size() {
    let mut simulator = Simulator::new(0..2, Conditions::IDEAL);
    assert_eq!([4, 64 << 10, 1 << 20, 32 << 20].map(|len| trips_of_a_sum(&mut simulator, len)), [1; 4]);
}

#[test]
fn a_large_all_reduce_sends_the_least_bytes_and_fills_a_long_link() {
    const LEN: usize = 24 << 20;
    for (size, on_a_host) in [(2, 1), (4, 1), (8, 4)] {
        for latency in [Duration::from_micros(50), Duration::from_millis(5)] {
            let conditions = Conditions { latency, bandwidth: 1.25e9, seed: None };
            let mut simulator = Simulator::new((0..size).map(|rank| rank / on_a_host), conditions);
            let time = Conditions::LATENCY * trips_of_a_sum(&mut simulator, LEN) as u32;
            let (traffic, hosts) = (simulator.take_traffic(), size / on_a_host);
            let least = |parties: usize| 2.0 * LEN as f64 * (parties - 1) as f64 / parties as f64;
            assert!(traffic.iter().all(|it| it.bytes as f64 <= 1.001 * least(size)));
            let of_a_host: usize = traffic[..on_a_host].iter().map(|it| it.remote_bytes).sum();
            assert!(of_a_host as f64 <= 1.001 * least(hosts));
            let hops = 2 * (hosts - 1) + if on_a_host > 1 { 2 } else { 0 };
            let ideal = least(hosts) / conditions.bandwidth + latency.as_secs_f64() * hops as f64;
            assert!(
                time.as_secs_f64() < 1.1 * ideal,
                "{size}, {on_a_host}, {latency:?}: {time:?} against {ideal}"
            );
        }
    }
}

#[test]
fn a_broadcast_goes_down_a_tree_and_counts_travel_with_their_data() {
    let trips = |size: usize, collective: &dyn Fn(Rank) -> Collective| {
        let mut simulator = Simulator::new(0..size, Conditions::IDEAL);
        simulator.take_traffic();
        let time = simulator.on_all(collective).1;
        assert_no_controls(&simulator);
        time.as_nanos() / Conditions::LATENCY.as_nanos()
    };
    for len in [1, 1 << 16] {
        assert!(trips(512, &|_| of_ints("w", Operation::Broadcast { root: Some(7) }, &vec![1; len])) <= 18);
    }
    assert_eq!(trips(512, &|rank| of_ints("w", Operation::AllGather, &vec![1; rank % 3])), 18);
    assert_eq!(trips(4, &|rank| of_ints("w", Operation::AllGather, &vec![1; rank])), 1);
    let uneven = |rank: Rank| Operation::AllToAll { splits: Some(vec![rank as i64; 4]) };
    assert_eq!(trips(4, &|rank| of_ints("w", uneven(rank), &vec![1; 4 * rank])), 1);
}

#[test]
fn names_that_never_come_back_start_at_once_and_take_no_memory() {
    let mut simulator = Simulator::new(0..2, Conditions::IDEAL);
    simulator.take_traffic();
    for step in 0..30_000 {
        assert_eq!(
            values::<i32>(&simulator.on_all(|_| of_ints(&format!("loss {step}"), SUM, &[step])).0[1]),
            [2 * step]
        );
    }
    assert!(simulator.ranks[0].occurrences.len() < 9000 && simulator.take_traffic()[1].controls < 20);
}
