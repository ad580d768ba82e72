//! Memory stays under its cap, and all that is taken is given back.

use std::thread;
use std::time::Duration;

use tfwire::{Fetch, Options};
use tfwire_conformance::Census;

use crate::harness::*;
use crate::paths::{on_every_path, scaled};

on_every_path!(
    sixty_four_senders_and_a_slow_receiver_stay_under_the_cap,
    a_thousand_peers_that_vanish_leave_nothing_behind,
    a_hundred_lives_of_an_endpoint_leave_nothing_behind,
);

fn sixty_four_senders_and_a_slow_receiver_stay_under_the_cap(transport: &str, variables: Variables<'_>) {
    // Alone, since together they need most of the usual thousand descriptors.
    alone(|| {
        const CAP: usize = 16 << 20;
        let receiver = Node::new(&[variables, &[("TFWIRE_POOL_CAP", &CAP.to_string())]].concat());
        let (theirs, len) = (runtime(variables), scaled(1 << 20));
        let open = |_| Node::open(theirs.clone(), Options::new("sender", "127.0.0.1")).unwrap();
        let senders: Vec<_> = (0..scaled(64)).map(open).collect();
        let peers: Vec<_> = senders.iter().map(|sender| receiver.connect(sender)).collect();
        let (taken, samples) = std::sync::mpsc::channel();
        for peer in peers.iter().cycle().take(3 * peers.len()) {
            let (pool, taken) = (receiver.runtime.pool().clone(), taken.clone());
            let slowly = move |result: tfwire::Result<_>| {
                thread::sleep(Duration::from_millis(3));
                taken.send(result.map(|_| pool.stats())).unwrap();
            };
            peer.fetch(Fetch::new(len.to_string()), slowly).unwrap();
        }
        for _ in 0..3 * peers.len() {
            let pool = samples.recv_timeout(TIMEOUT).unwrap().unwrap();
            assert!(pool.idle + pool.staging <= CAP, "{pool:?}");
        }
        assert_eq!(receiver.runtime.stats()[transport].bytes_received, (3 * peers.len() * len) as u64);
    });
}

fn a_thousand_peers_that_vanish_leave_nothing_behind(transport: &str, variables: Variables<'_>) {
    // The emulated guest makes UCX's workers so slowly that 25 at once would pass the connect timeout.
    let at_once = scaled(25).max(5);
    let crowd = || {
        Remote::obeying(variables, |node, ticket| {
            let peers: Vec<_> =
                (0..at_once).map(|_| node.endpoint.connect(&ticket.parse().unwrap())).collect();
            for peer in peers {
                start(&peer, Fetch::new("100000"));
                start(&peer, Fetch::new("never"));
            }
        })
    };
    alone(|| {
        drop(crowd());
        let server = Node::new(variables);
        let come_and_vanish = || {
            let remote = crowd();
            remote.tell(server.endpoint.ticket());
            let requests: Vec<_> = (0..at_once).map(|_| server.next_parked()).collect();
            drop(remote);
            assert!(requests.iter().all(|request| request.peer().transport() == Some(transport)));
        };
        let at_rest = || {
            eventually("the links have gone", || server.runtime.pool().stats().staging == 0);
            server.runtime.pool().trim(Duration::ZERO);
        };
        come_and_vanish();
        at_rest();
        let before = Census::at_rest();
        (0..scaled(1000) / at_once).for_each(|_| come_and_vanish());
        at_rest();
        before.assert_restored();
    });
}

fn a_hundred_lives_of_an_endpoint_leave_nothing_behind(transport: &str, variables: Variables<'_>) {
    alone(|| {
        let live = || {
            let (server, client) = (Node::new(variables), Node::new(variables));
            let peer = client.connect(&server);
            start(&peer, Fetch::new("never"));
            check(&peer, 1 << 20).unwrap();
            assert_eq!((client.carriers(), server.drop_parked()), (vec![transport.to_owned()], 1));
        };
        (0..2).for_each(|_| live());
        let before = Census::at_rest();
        (0..scaled(100)).for_each(|_| live());
        before.assert_restored();
    });
}
