use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use tfwire::{Bytes, Code, Directory, Fetch};
use tfwire_conformance::Memory;

use crate::filters::drop_all_packets;
use crate::harness::*;
use crate::paths::{on_every_path, scaled};

on_every_path!(
    a_killed_peer_fails_all_that_waits,
    a_frozen_peer_is_given_up,
    a_busy_peer_is_not_given_up,
    closing_fails_fetches_and_releases_tensors,
    a_tensor_that_was_released_arrives_although_its_sender_closes,
    a_slow_receiver_gets_the_last_tensor_of_a_sender_that_closes,
    a_slow_receiver_gets_the_last_tensor_of_a_sender_that_exits,
);

fn a_killed_peer_fails_all_that_waits(transport: &str, variables: Variables<'_>) {
    let (remote, client) = (Remote::new(variables), Node::new(variables));
    let (peer, memory) = (client.endpoint.connect(&remote.ticket), Memory::zeroed(scaled(1 << 30)));
    let parked = start(&peer, Fetch::new("never"));
    // SAFETY: the memory outlives the wait.
    let moving =
        start(&peer, unsafe { Fetch::new(scaled(1 << 30).to_string()).into_memory(memory.segment()) });
    check(&peer, 1).unwrap();
    remote.signal(libc::SIGKILL);
    let killed = Instant::now();

    for fetch in [parked, moving] {
        let error = fetch.wait().unwrap_err();
        assert_eq!(error.code, Code::Unavailable, "{error}");
        assert!(error.message.contains(&format!("from /job:far over {transport}")), "{error}");
    }
    assert_eq!(check(&peer, 1).unwrap_err().code, Code::Unavailable);
    assert!(killed.elapsed() < Duration::from_secs(5));
}

fn a_frozen_peer_is_given_up(transport: &str, variables: Variables<'_>) {
    let (remote, client) =
        (Remote::new(variables), Node::new(&[variables, &[("TFWIRE_PEER_TIMEOUT", "1s")]].concat()));
    let peer = client.endpoint.connect(&remote.ticket);
    check(&peer, 1).unwrap();
    remote.freeze();
    let error = start(&peer, Fetch::new("never")).wait().unwrap_err();
    assert_eq!((error.code, peer.transport()), (Code::Unavailable, Some(transport)));
    assert!(error.message.contains("no sign of life for 1s"), "{error}");
}

/// Its link is full, in both directions, and its engine stands still for longer than the timeout.
fn a_busy_peer_is_not_given_up(transport: &str, variables: Variables<'_>) {
    let short_timeout = [variables, &[("TFWIRE_PEER_TIMEOUT", "2s"), ("TFWIRE_WINDOW", "64MiB")]].concat();
    let (server, client, len) = (Node::new(&short_timeout), Node::new(&short_timeout), scaled(64 << 20));
    let forwards = client.connect(&server);
    let outward = start(&forwards, Fetch::new("huge"));
    let request = server.next_parked();
    let inward = start(request.peer(), Fetch::new(len.to_string()));
    let backwards = request.peer().clone();
    request.reply("", vec![1; len]);
    backwards.fetch(Fetch::new("1"), |_| thread::sleep(Duration::from_secs(3))).unwrap();
    assert_eq!([outward, inward].map(|fetch| fetch.wait().unwrap().data.len()), [len; 2]);
    check(&forwards, 1).unwrap();
    assert_eq!(client.carriers(), [transport]);
}

fn closing_fails_fetches_and_releases_tensors(transport: &str, variables: Variables<'_>) {
    let (server, client) = (Node::new(variables), Node::new(variables));
    let (outward, inward) = (server.connect(&client), client.connect(&server));
    let (own, theirs) = (start(&outward, Fetch::new("never")), start(&inward, Fetch::new("late")));
    let (_parked, late, tensor) = (client.next_parked(), server.next_parked(), Bytes::from(vec![1; 1 << 20]));
    server.endpoint.close();

    late.reply("", tensor.clone());
    assert!(tensor.is_unique());
    assert_eq!(own.wait().unwrap_err().code, Code::Aborted);
    assert_eq!((theirs.wait().unwrap_err().code, inward.transport()), (Code::Unavailable, Some(transport)));
    assert_eq!(outward.fetch(Fetch::new("1"), drop).unwrap_err().code, Code::Aborted);
    assert_eq!(server.connect(&client).failure().unwrap().code, Code::Aborted);
    let pool = server.runtime.pool().stats();
    assert_eq!((pool.idle, pool.staging, pool.tensors), (0, 0, 0));
}

struct Tells(Vec<u8>, #[expect(dead_code, reason = "dropping it is the signal")] mpsc::Sender<()>);

impl AsRef<[u8]> for Tells {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// The last step of a job: a worker exits as soon as its collective says that it is done.
fn a_tensor_that_was_released_arrives_although_its_sender_closes(transport: &str, variables: Variables<'_>) {
    let client = Node::new(variables);
    for len in [10, 100_000, scaled(6 << 20)].repeat(10) {
        let (server, (sender, released)) = (Node::new(variables), mpsc::channel());
        let fetch = start(&client.connect(&server), Fetch::new("last"));
        server.next_parked().reply("", Bytes::from_owner(Tells(vec![7; len], sender)));
        let _ = released.recv();
        drop(server);
        assert!(*fetch.wait().unwrap().data == vec![7; len]);
    }
    assert_eq!(client.carriers(), [transport]);
}

fn a_slow_receiver_gets_the_last_tensor_of_a_sender_that_closes(transport: &str, variables: Variables<'_>) {
    receive_slowly_from(transport, variables, |node| node.endpoint.close());
}

fn a_slow_receiver_gets_the_last_tensor_of_a_sender_that_exits(transport: &str, variables: Variables<'_>) {
    receive_slowly_from(transport, variables, |_| std::process::exit(0));
}

/// The tensor is still in the sender's socket when that leaves, and then the receiver asks for another.
fn receive_slowly_from(transport: &str, variables: Variables<'_>, leave: fn(&Node)) {
    const LEN: usize = 1 << 20;
    let remote = Remote::obeying(variables, |node, _| {
        let (sender, released) = mpsc::channel();
        node.next_parked().reply("", Bytes::from_owner(Tells(vec![7; LEN], sender)));
        let _ = released.recv();
        leave(node);
    });
    let client = Node::new(variables);
    let peer = client.endpoint.connect(&remote.ticket);
    let (place, placements) = mpsc::channel();
    let last = start(&peer, Fetch::new("last").placed_by(move |placement| place.send(placement).unwrap()));
    remote.tell("send, and leave");
    let placement = placements.recv_timeout(TIMEOUT).unwrap();

    // The sender sees that the bytes are wanted only once the receiver's engine is stuck in a callback.
    remote.freeze();
    drop(placement);
    thread::sleep(Duration::from_millis(20));
    let (resume, stuck) = mpsc::channel::<()>();
    peer.cancel(peer.fetch(Fetch::new("never"), move |_| _ = stuck.recv()).unwrap());
    thread::sleep(Duration::from_millis(20));
    remote.signal(libc::SIGCONT);
    thread::sleep(Duration::from_millis(200));

    start(&peer, Fetch::new("another"));
    drop(resume);
    assert!(*last.wait().unwrap().data == vec![7; LEN]);
    assert_eq!(client.carriers(), [transport]);
}

#[test]
fn two_peers_that_close_with_full_sockets_do_not_wait_for_each_other() {
    let variables = [("TFWIRE_TRANSPORTS", "tcp"), ("TFWIRE_PEER_TIMEOUT", "1h"), ("TFWIRE_WINDOW", "64MiB")];
    for _ in 0..5 {
        let (server, client) = (Node::new(&variables), Node::new(&variables));
        let outward = start(&client.connect(&server), Fetch::new("huge"));
        let request = server.next_parked();
        let inward = start(request.peer(), Fetch::new("huge"));
        let tensor = Bytes::from(vec![1; 256 << 20]);
        client.next_parked().reply("", tensor.clone());
        request.reply("", tensor);
        thread::sleep(Duration::from_millis(10));
        let closing = [server, client].map(|node| thread::spawn(move || drop(node)));
        eventually("both have closed", || closing.iter().all(|it| it.is_finished()));
        // Either outcome is right, but there is one.
        let _ = (outward.wait(), inward.wait());
    }
}

#[test]
fn a_peer_that_is_frozen_from_the_start_is_lost_and_not_tried_by_another_way() {
    let (remote, client) = (Remote::new(&[]), Node::new(&[("TFWIRE_CONNECT_TIMEOUT", "1s")]));
    remote.freeze();
    let error = check(&client.endpoint.connect(&remote.ticket), 1).unwrap_err();
    assert!(error.code == Code::Unavailable && error.message.contains("no sign of life"), "{error}");
}

#[test]
fn a_link_whose_packets_vanish_is_given_up_although_the_heartbeats_arrive() {
    alone(|| {
        let variables = [("TFWIRE_TRANSPORTS", "tcp"), ("TFWIRE_PEER_TIMEOUT", "2s")];
        let (server, client) = (Node::new(&variables), Node::new(&variables));
        let peer = client.connect(&server);
        check(&peer, 1).unwrap();
        drop_all_packets(server.endpoint.local_address());
        let error = check(&peer, 1).unwrap_err();
        assert!(error.code == Code::Unavailable && error.message.contains("network has dropped"), "{error}");
        check(&client.connect(&server), 1).unwrap();
    });
}

#[test]
fn a_callback_may_panic_or_close_its_endpoint() {
    let (server, client) = (Node::new(&[]), Node::new(&[]));
    let peer = client.connect(&server);
    peer.fetch(Fetch::new("1"), |_| panic!("on purpose")).unwrap();
    check(&peer, 1).unwrap();

    let (endpoint, pending) = (Arc::new(client.endpoint), start(&peer, Fetch::new("never")));
    peer.fetch(Fetch::new("1"), move |_| endpoint.close()).unwrap();
    assert_eq!(pending.wait().unwrap_err().code, Code::Aborted);
}

#[test]
fn a_restarted_peer_is_introduced_again_and_its_old_ticket_is_useless() {
    let (first_life, directory) = (Node::new(&[]), Directory::new(Node::new(&[]).endpoint));
    let (old, port) = (first_life.endpoint.ticket().clone(), first_life.endpoint.local_address().port());
    assert_eq!(directory.find("ps").err().unwrap().code, Code::NotFound);
    check(&directory.introduce("ps", Some(&old)).unwrap(), 1).unwrap();
    drop(first_life);
    eventually("the peer is lost", || directory.find("ps").is_err_and(|error| error.code == Code::NotFound));

    let second_life = Node::new(&[("TFWIRE_PORT", &port.to_string())]);
    let error = check(&directory.endpoint().connect(&old), 1).unwrap_err();
    assert!(error.message.contains("may have restarted"), "{error}");
    directory.introduce("ps", Some(second_life.endpoint.ticket())).unwrap();
    check(&directory.find("ps").unwrap(), 1).unwrap();
}
