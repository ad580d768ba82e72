//! Which transport an endpoint picks for each peer, and what it logs of that.

use tfwire::{Code, Options};

use crate::filters::deny_system_call;
use crate::harness::*;

fn node(name: &str, transports: &str) -> Node {
    // No machine has this device, so verbs loses even where there is a card.
    logged(name, &[("TFWIRE_TRANSPORTS", transports), ("RDMA_DEVICE", "absent")])
}

#[test]
fn each_peer_gets_the_best_transport_that_reaches_it_and_one_line_says_why() {
    let chooser = node("chooser", "");
    for (other, expected) in [(node("near", ""), "shm"), (node("far", "verbs,tcp"), "tcp")] {
        let peer = chooser.connect(&other);
        [1, 1 << 20].into_iter().for_each(|len| check(&peer, len).unwrap());
        assert_eq!(peer.transport(), Some(expected));
        assert_eq!(chooser.runtime.stats()[expected].bytes_received, 1 + (1 << 20));
    }
    let [near, far] = lines_about("chooser").try_into().unwrap();
    assert_eq!(near, "chooser reaches near over shm");
    let verbs = chooser.runtime.transports().into_iter().find(|it| it.name == "verbs").unwrap().problem;
    let shm = "at the peer, it is not among the transports in use, verbs, tcp";
    assert_eq!(far, format!("chooser reaches far over tcp (not shm: {shm}; not verbs: {})", verbs.unwrap()));
}

#[test]
fn the_dialers_order_decides_and_may_hold_any_plugin() {
    let server = node("server", "shm,tcp,unix,zmq");
    for (order, expected) in [("tcp,shm", "tcp"), ("mpi,zmq,shm", "zmq"), ("unix,zmq", "unix")] {
        let client = node("client", order);
        check(&client.connect(&server), 1).unwrap();
        assert_eq!(client.carriers(), [expected]);
    }
}

#[test]
fn an_order_with_an_unknown_name_or_nothing_usable_is_an_error() {
    let error = |order| {
        let options = Options::new("node", "127.0.0.1");
        Node::open(runtime(&[("TFWIRE_TRANSPORTS", order)]), options).err().unwrap()
    };
    let (unknown, unusable) = (error("tcp,pigeon"), error("mpi"));
    assert_eq!([unknown.code, unusable.code], [Code::InvalidArgument, Code::FailedPrecondition]);
    assert!(unknown.message.starts_with(r#"TFWIRE_TRANSPORTS: no transport is named "pigeon""#), "{unknown}");
    assert!(unusable.message.contains("mpirun"), "{unusable}");
}

#[test]
fn where_shared_memory_has_run_out_tcp_takes_over_with_one_notice() {
    let server = node("roomy", "shm,tcp");
    let client = deny_system_call(libc::SYS_fallocate, libc::ENOSPC, || node("cramped", "shm,tcp"));
    let peer = client.connect(&server);
    [1, 1 << 20, 1 << 22].into_iter().for_each(|len| check(&peer, len).unwrap());
    assert_eq!(client.carriers(), ["tcp"]);
    let [notice] = lines_about("cramped").try_into().unwrap();
    assert!(notice.contains("over tcp (not shm: cannot share memory: No space left on device"), "{notice}");
}

#[test]
fn where_reads_are_denied_the_rings_take_over_with_one_notice() {
    let server = node("readable", "shm,tcp");
    // A code that no other test logs.
    let client = deny_system_call(libc::SYS_process_vm_readv, libc::EACCES, || node("blind", "shm,tcp"));
    let peer = client.connect(&server);
    [1 << 20, 1 << 22].into_iter().for_each(|len| check(&peer, len).unwrap());
    let stats = &client.runtime.stats()["shm"];
    assert_eq!((stats.bytes_received, stats.bytes_read), (5 << 20, 0));
    assert_eq!(lines_about("cannot read a peer's memory (Permission denied").len(), 1);
}
