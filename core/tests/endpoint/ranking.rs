//! Which transport an endpoint picks for each peer, and what it logs of that.

use std::io::{self, Write};
use std::sync::Once;

use parking_lot::Mutex;
use tfwire::{Code, Options};

use crate::harness::*;

/// The log of the whole process, since the lines come from the endpoints' own threads.
static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct ToLog;

impl Write for ToLog {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.lock().write(bytes)
    }
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn node(name: &str, transports: &str) -> Node {
    static LOGGING: Once = Once::new();
    let bare = tracing_subscriber::fmt().without_time().with_level(false).with_target(false);
    LOGGING.call_once(|| bare.with_writer(|| ToLog).init());
    // No machine has this device, so verbs loses even where there is a card.
    let variables = [("TFWIRE_TRANSPORTS", transports), ("RDMA_DEVICE", "absent")];
    Node::open(runtime(&variables), Options::new(name, "127.0.0.1")).unwrap()
}

fn lines_about(name: &str) -> Vec<String> {
    String::from_utf8_lossy(&LOG.lock()).lines().filter(|it| it.contains(name)).map(str::to_owned).collect()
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
