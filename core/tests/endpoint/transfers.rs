use std::thread;
use std::time::Duration;

use tfwire::{Code, Error, Fetch, MAX_KEY, MAX_META};
use tfwire_conformance::{Memory, pattern};

use crate::harness::*;
use crate::paths::{on_every_path, scaled};

on_every_path!(
    every_size_arrives_whole,
    a_tensor_lands_in_borrowed_memory,
    ten_thousand_requests_are_answered_in_reverse,
    many_threads_fetch_in_both_directions,
    cancelled_transfers_leave_the_link_usable,
    tensors_are_right_in_memory_that_was_mapped_anew,
);

fn every_size_arrives_whole(transport: &str, variables: Variables<'_>) {
    let (remote, client) = (Remote::new(variables), Node::new(variables));
    let peer = client.endpoint.connect(&remote.ticket);
    let sizes: Vec<usize> = (0..=scaled(1 << 24).ilog2())
        .flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1])
        .collect();
    sizes.iter().for_each(|&len| check(&peer, len).unwrap());

    let stats = &client.runtime.stats()[transport];
    assert_eq!(
        (peer.transport(), stats.bytes_received),
        (Some(transport), sizes.iter().sum::<usize>() as u64)
    );
    let reads = ["shm", "verbs"].contains(&transport) && !variables.contains(&("TFWIRE_SHM_READS", "0"));
    let copied = if transport == "verbs" { 1 << 20 } else { client.runtime.settings().inline };
    let large = sizes.iter().filter(|&&len| reads && len > copied);
    assert_eq!(stats.bytes_read, large.sum::<usize>() as u64);
}

fn a_tensor_lands_in_borrowed_memory(transport: &str, variables: Variables<'_>) {
    let (server, client) = (Node::new(variables), Node::new(variables));
    let peer = client.connect(&server);
    for len in [0, 100, 5_000_001] {
        let memory = Memory::zeroed(len);
        // SAFETY: the memory outlives the wait.
        let fetch = unsafe { Fetch::new(len.to_string()).into_memory(memory.segment()) };
        assert!(start(&peer, fetch).wait().unwrap().data.is_empty());
        assert!(memory.bytes() == pattern(len as u64, len));
    }
    assert_eq!(client.carriers(), [transport]);
    assert_eq!(server.runtime.stats()[transport].bytes_sent, 5_000_101);
}

fn ten_thousand_requests_are_answered_in_reverse(transport: &str, variables: Variables<'_>) {
    let (server, client) = (Node::new(variables), Node::new(variables));
    let peer = client.connect(&server);
    let tensor = |index: usize| pattern(index as u64, if index.is_multiple_of(100) { 100_000 } else { 40 });
    let mut fetches: Vec<_> =
        (0..10_000).map(|index| start(&peer, Fetch::new(format!("t{index}")))).collect();
    let mut requests: Vec<_> = fetches.iter().map(|_| server.next_parked()).collect();
    // Each is answered only after the one before has arrived, so no parked request may be in the way.
    while let (Some(request), Some(fetch)) = (requests.pop(), fetches.pop()) {
        assert_eq!(request.key(), &format!("t{}", fetches.len()));
        request.reply("", tensor(fetches.len()));
        assert!(*fetch.wait().unwrap().data == tensor(fetches.len()));
    }
    assert_eq!(client.runtime.stats()[transport].tensors_received, 10_000);
}

fn many_threads_fetch_in_both_directions(transport: &str, variables: Variables<'_>) {
    let (server, client) = (Node::new(variables), Node::new(variables));
    let forwards = client.connect(&server);
    start(&forwards, Fetch::new("hello"));
    let backwards = server.next_parked().peer().clone();
    thread::scope(|scope| {
        for (seed, peer) in (0..16).zip([&forwards, &backwards].into_iter().cycle()) {
            let mut random = fastrand::Rng::with_seed(seed);
            scope.spawn(move || {
                (0..100)
                    .for_each(|_| check(peer, random.usize(..scaled(3 << 20)) >> random.u32(..20)).unwrap())
            });
        }
    });
    assert_eq!([client.carriers(), server.carriers()], [[transport]; 2]);
}

fn cancelled_transfers_leave_the_link_usable(transport: &str, variables: Variables<'_>) {
    let (server, client) = (Node::new(variables), Node::new(variables));
    let (peer, tensor) = (client.connect(&server), tfwire::Bytes::from(pattern(1, scaled(24 << 20))));
    for round in 0..30 {
        let fetch = start(&peer, Fetch::new("large"));
        server.next_parked().reply("", tensor.clone());
        thread::sleep(Duration::from_micros(round * 100));
        peer.cancel(fetch.0);
        match fetch.wait() {
            Ok(fetched) => assert!(*fetched.data == tensor),
            Err(error) => assert_eq!(error.code, Code::Cancelled),
        }
        check(&peer, 1 << 20).unwrap();
    }
    eventually("the sender lets go", || tensor.is_unique());
    eventually("the quarantine ends", || client.runtime.pool().stats().tensors == 0);
    assert_eq!(client.carriers(), [transport]);
}

/// A library that caches registrations by address must see the pool unmap, on both sides.
fn tensors_are_right_in_memory_that_was_mapped_anew(transport: &str, variables: Variables<'_>) {
    let (server, client) = (Node::new(variables), Node::new(variables));
    let peer = client.connect(&server);
    for (seed, len) in (1..).zip([300_000, 300_000, 300_000, 2 << 20, 2 << 20, 2 << 20]) {
        let fetch = start(&peer, Fetch::new("next"));
        let mut tensor = server.runtime.pool().take(len).unwrap();
        tensor.copy_from_slice(&pattern(seed, len));
        server.next_parked().reply("", tfwire::Bytes::from_owner(tensor));
        assert!(*fetch.wait().unwrap().data == pattern(seed, len), "tensor {seed} differs");
        for pool in [server.runtime.pool(), client.runtime.pool()] {
            eventually("the tensor is freed", || pool.stats().tensors == 0);
            pool.trim(Duration::ZERO);
        }
    }
    assert_eq!(client.carriers(), [transport]);
}

#[test]
fn a_refusal_keeps_its_code_and_details_and_names_peer_and_tensor() {
    let (server, client) = (Node::new(&[]), Node::new(&[]));
    let fetch = start(&client.connect(&server), Fetch::new("w"));
    server.next_parked().fail(Error { details: "why".into(), ..Code::OutOfRange.because("no more") });
    let expected = Code::OutOfRange.because(r#"cannot fetch "w" from node over shm: no more"#);
    assert_eq!(fetch.wait().unwrap_err(), Error { details: "why".into(), ..expected });
}

#[test]
fn limits_and_dropped_requests_are_errors() {
    let (server, client) = (Node::new(&[]), Node::new(&[]));
    let peer = client.connect(&server);
    assert_eq!(
        peer.fetch(Fetch::new(vec![b'k'; MAX_KEY + 1]), drop).unwrap_err().code,
        Code::InvalidArgument
    );

    let fetches = [(); 3].map(|()| start(&peer, Fetch::new(vec![b'k'; MAX_KEY])));
    server.next_parked().reply(vec![0; MAX_META + 1], "");
    server
        .next_parked()
        .fail(Error { details: vec![0; 1 << 20].into(), ..Code::NoRoute.because("x".repeat(1 << 20)) });
    drop(server.next_parked());
    let codes = fetches.map(|fetch| fetch.wait().unwrap_err().code);
    assert_eq!(codes, [Code::InvalidArgument, Code::Unknown, Code::Aborted]);
}

#[test]
fn a_sleeping_endpoint_keeps_a_timeout() {
    let (server, client) = (Node::new(&[]), Node::new(&[]));
    let fetch = start(&client.connect(&server), Fetch::new("never").timeout(Duration::from_millis(100)));
    assert_eq!(fetch.wait().unwrap_err().code, Code::DeadlineExceeded);
}

#[test]
fn the_pool_stays_under_its_cap_and_shrinks_when_idle() {
    let (server, client) =
        (Node::new(&[]), Node::new(&[("TFWIRE_POOL_CAP", "8MiB"), ("TFWIRE_POOL_IDLE", "1s")]));
    let (peer, pool) = (client.connect(&server), client.runtime.pool());
    let kept: Vec<_> = (0..20).map(|_| start(&peer, Fetch::new("1048576")).wait().unwrap()).collect();
    assert_eq!(pool.stats().tensors, 20 << 20);
    drop(kept);
    let stats = pool.stats();
    assert!(stats.idle > 0 && stats.idle + stats.staging <= 8 << 20, "{stats:?}");
    eventually("the pool empties", || pool.stats().idle == 0);
}
