use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Instant;

use tfwire::{Body, Code, Endpoint, Incoming, Options, Runtime};
use tfwire_conformance::pattern;

use crate::harness::*;
use crate::paths::{on_every_path, scaled};

on_every_path!(messages_of_every_size_go_both_ways, a_wanted_message_passes_those_that_are_kept);

struct Station {
    runtime: Runtime,
    endpoint: Endpoint,
    inbox: Receiver<Incoming>,
}

impl Station {
    fn new(variables: Variables<'_>) -> Self {
        let (runtime, (sender, inbox)) = (runtime(variables), mpsc::channel());
        let keep = move |message| drop(sender.send(message));
        let endpoint = Endpoint::open_with_messages(&runtime, Options::new("node", "127.0.0.1"), drop, keep);
        Self { runtime, endpoint: endpoint.unwrap(), inbox }
    }

    fn next(&self) -> Incoming {
        self.inbox.recv_timeout(TIMEOUT).expect("a message arrives")
    }
}

fn contents(body: Body) -> Vec<u8> {
    let (sender, receiver) = mpsc::channel();
    match body {
        Body::Data(data) => return data.to_vec(),
        Body::Offer(offer) => offer.receive(move |buffer| sender.send(buffer).unwrap()).unwrap(),
    }
    receiver.recv_timeout(TIMEOUT).unwrap().unwrap().to_vec()
}

fn messages_of_every_size_go_both_ways(transport: &str, variables: Variables<'_>) {
    let (dialer, listener) = (Station::new(variables), Station::new(variables));
    let peer = dialer.endpoint.connect(listener.endpoint.ticket());
    let (sender, sent) = mpsc::channel();
    let sizes: Vec<usize> =
        (0..=scaled(1 << 23).ilog2()).flat_map(|it| [(1 << it) - 1, (1 << it) + 1]).collect();
    for &len in &sizes {
        let (tag, sender) = ([1, 2, 3, len as u64, 5], sender.clone());
        peer.send(tag, pattern(7, len), move || sender.send(()).unwrap()).unwrap();
        let there = listener.next();
        there.peer.send(there.tag, contents(there.body), || {}).unwrap();
        let back = dialer.next();
        assert!(
            back.tag == tag && back.peer == peer && contents(back.body) == pattern(7, len),
            "{len} bytes differ"
        );
        sent.recv_timeout(TIMEOUT).unwrap();
    }
    assert_eq!(dialer.runtime.stats()[transport].bytes_received, sizes.iter().sum::<usize>() as u64);
}

fn a_wanted_message_passes_those_that_are_kept(transport: &str, variables: Variables<'_>) {
    let variables = [variables, &[("TFWIRE_WINDOW", "256KiB")]].concat();
    let (dialer, listener) = (Station::new(&variables), Station::new(&variables));
    let peer = dialer.endpoint.connect(listener.endpoint.ticket());
    (0..1000).for_each(|number| peer.send([number; 5], pattern(number, 20_000), || {}).unwrap());
    let mut kept: Vec<_> = (0..1000).map(|_| listener.next()).collect();
    assert!(listener.runtime.stats()[transport].bytes_received <= 256 << 10);
    kept.sort_by_key(|message| message.tag);
    assert!(contents(kept.pop().unwrap().body) == pattern(999, 20_000));
}

#[test]
fn the_end_of_a_connection_comes_after_its_messages_and_releases_offers() {
    let (dialer, listener) = (Station::new(&[]), Station::new(&[]));
    let peer = dialer.endpoint.connect(listener.endpoint.ticket());
    peer.send([0; 5], "hello", || {}).unwrap();
    let ((sender, events), back) = (mpsc::channel(), listener.next().peer);
    let closed = sender.clone();
    back.on_close(move |peer| closed.send(peer.failure().map(|it| it.code)).unwrap()).unwrap();
    back.send([1; 5], vec![0; 4 << 20], move || sender.send(None).unwrap()).unwrap();
    let _never_accepted = dialer.next();

    let (sender, sent) = mpsc::channel();
    peer.send([2; 5], "goodbye", move || sender.send(()).unwrap()).unwrap();
    sent.recv_timeout(TIMEOUT).unwrap();
    dialer.endpoint.close();
    assert_eq!(events.recv_timeout(TIMEOUT), Ok(Some(Code::Unavailable)));
    assert_eq!(contents(listener.inbox.try_recv().unwrap().body), b"goodbye");
    assert_eq!(events.recv_timeout(TIMEOUT), Ok(None));
    assert_eq!(back.on_close(|_| panic!("too late")).unwrap_err().code, Code::Unavailable);
    assert_eq!(peer.send([3; 5], "", || panic!("it never started")).unwrap_err().code, Code::Aborted);
}

#[test]
fn a_driver_runs_the_callbacks_and_the_endpoint_goes_on_after_it() {
    let (server, client) = (Node::new(&[]), Node::new(&[]));
    let peer = client.connect(&server);
    for round in 0..200 {
        // It is refused while the engine's thread is in a turn, which is long on a busy machine.
        let deadline = Instant::now() + TIMEOUT;
        let mut driver = loop {
            if let Some(driver) = client.endpoint.drive() {
                break driver;
            }
            assert!(Instant::now() < deadline, "the engine's thread never lets go");
        };
        assert!(client.endpoint.drive().is_none());
        let (sender, threads) = mpsc::channel();
        peer.fetch(tfwire::Fetch::new("5"), move |_| sender.send(thread::current().id()).unwrap()).unwrap();
        let thread = loop {
            driver.poll();
            if let Ok(thread) = threads.try_recv() {
                break thread;
            }
            thread::yield_now();
        };
        assert_eq!(thread, thread::current().id());
        if round % 2 == 0 {
            driver.finish()
        } else {
            drop(driver)
        }
        if round % 3 == 0 {
            check(&peer, 100_000).unwrap();
        } else if round % 7 == 0 {
            check(&server.connect(&client), 10).unwrap();
        }
    }
    assert!(client.runtime.stats()["shm"].tensors_received >= 200);
}
