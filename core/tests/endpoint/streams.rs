//! Bulk data on several sockets to one peer.

use std::fs;
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc;
use std::thread;

use tfwire::{Bytes, Fetch, Options, Peer};
use tfwire_conformance::pattern;

use crate::filters::{bytes_received, drop_packets, link_sockets};
use crate::harness::*;

const LEN: usize = 16 << 20;
const TLS: Variables<'_> = &[("TFWIRE_TCP_TLS", "1"), ("TFWIRE_SECRET", "ours")];

/// A client that fetches from a server over tcp, with checksums. It has dialed.
struct Pair {
    server: Node,
    client: Node,
    peer: Peer,
    tensor: Bytes,
}

impl Pair {
    fn new(variables: Variables<'_>) -> Self {
        let variables = [&[("TFWIRE_TRANSPORTS", "tcp"), ("TFWIRE_CHECKSUM", "1")], variables].concat();
        let (server, client) = (Node::new(&variables), Node::new(&variables));
        Self { peer: client.connect(&server), server, client, tensor: pattern(1, LEN).into() }
    }

    /// Fetches the tensor, does `meanwhile` once that is on its way, and returns the server's streams.
    fn fetch(&self, meanwhile: impl FnOnce()) -> usize {
        let fetch = start(&self.peer, Fetch::new("w"));
        let request = self.server.next_parked();
        let back = request.peer().clone();
        request.reply("", self.tensor.clone());
        meanwhile();
        assert!(*fetch.wait().unwrap().data == self.tensor, "the tensor differs");
        assert_eq!(self.client.carriers(), ["tcp"]);
        back.streams()
    }

    fn fetch_until(&self, streams: usize) {
        eventually("the streams are open", || self.fetch(|| {}) == streams && self.peer.streams() > 0);
    }

    /// The client's ends of the streams, in the order in which they were opened.
    fn sockets(&self) -> Vec<TcpStream> {
        let port = self.server.endpoint.local_address().port();
        let mut sockets = link_sockets(|socket| socket.peer_addr().is_ok_and(|it| it.port() == port));
        // The main link's is there twice.
        let addresses: Vec<_> = sockets.iter().map(|socket| socket.local_addr().ok()).collect();
        sockets.retain(|it| addresses.iter().filter(|&&other| other == it.local_addr().ok()).count() == 1);
        sockets
    }
}

#[test]
fn bulk_data_is_spread_over_sockets_to_the_one_data_port() {
    alone(|| {
        for encryption in [&[], TLS] {
            let pair = Pair::new(&[encryption, &[("TFWIRE_TCP_STREAMS", "4")]].concat());
            (0..20).for_each(|_| check(&pair.peer, 10_000).unwrap());
            assert!(pair.sockets().is_empty(), "small tensors need none");
            pair.fetch_until(4);
            (0..4).for_each(|_| _ = pair.fetch(|| {}));
            let shares: Vec<_> = pair.sockets().iter().map(bytes_received).collect();
            assert!(shares.len() == 4 && shares.iter().all(|&bytes| bytes > 1 << 20), "{shares:?}");
            assert!(shares.iter().sum::<u64>() > 3 * LEN as u64, "{shares:?}");
        }
    });
}

#[test]
fn a_stream_that_is_cut_or_goes_deaf_in_mid_transfer_fails_nothing() {
    alone(|| {
        let cut = |socket: &TcpStream| socket.shutdown(Shutdown::Both).unwrap();
        for (encryption, harm) in [(TLS, cut as fn(&TcpStream)), (&[], cut), (&[], drop_packets)] {
            let pair = Pair::new(&[encryption, &[("TFWIRE_TCP_STREAMS", "3")]].concat());
            pair.fetch_until(3);
            let victim = pair.sockets().remove(1);
            let (address, before) = (victim.local_addr().unwrap(), bytes_received(&victim));
            pair.fetch(|| {
                while bytes_received(&victim) == before {
                    thread::yield_now();
                }
                harm(&victim);
            });
            drop(victim);
            eventually("it is replaced", || {
                pair.fetch(|| {}) == 3
                    && pair.sockets().iter().all(|it| it.local_addr().ok() != Some(address))
            });
        }
    });
}

#[test]
fn streams_take_the_interfaces_that_are_named() {
    alone(|| {
        let pair = Pair::new(&[("TFWIRE_TCP_INTERFACES", " 127.0.0.2, LO"), ("TFWIRE_TCP_STREAMS", "1-2")]);
        pair.fetch_until(2);
        (0..2).for_each(|_| _ = pair.fetch(|| {}));
        let describe = |it: &TcpStream| {
            assert!(bytes_received(it) > 1 << 20);
            format!("{} to {}", it.local_addr().unwrap().ip(), it.peer_addr().unwrap().ip())
        };
        let mut paths: Vec<_> = pair.sockets().iter().map(describe).collect();
        paths.sort();
        assert_eq!(paths, ["127.0.0.1 to 127.0.0.1", "127.0.0.2 to 127.0.0.2"]);
    });
}

#[test]
fn an_interface_that_is_not_there_is_named() {
    let options = Options::new("node", "127.0.0.1");
    let error = Node::open(runtime(&[("TFWIRE_TCP_INTERFACES", "lo,eht0")]), options).err().unwrap();
    assert!(error.message.starts_with("TFWIRE_TCP_INTERFACES names eht0: no such interface"), "{error}");
}

#[test]
fn a_peer_that_allows_no_streams_gets_its_tensors_on_the_main_link() {
    let server = Node::new(&[("TFWIRE_TRANSPORTS", "tcp")]);
    let client = logged("unstriped", &[("TFWIRE_TRANSPORTS", "tcp"), ("TFWIRE_TCP_STREAMS", "0")]);
    let peer = server.connect(&client);
    let back = {
        start(&peer, Fetch::new("hello"));
        client.next_parked().peer().clone()
    };
    eventually("the refusal is logged", || {
        check(&back, LEN).unwrap();
        lines_about("stream to unstriped").iter().any(|line| line.contains("TFWIRE_TCP_STREAMS is 0"))
    });
    assert_eq!((peer.streams(), client.carriers()), (0, vec!["tcp".to_owned()]));
}

#[test]
fn streams_leave_half_of_the_descriptors_alone() {
    alone(|| {
        drop(logged("thrifty", &[]));
        crate::descriptors::set_limit(200, 200);
        let _files: Vec<_> = (0..100).map(|_| fs::File::open("/dev/null").unwrap()).collect();
        let pair = Pair::new(&[]);
        eventually("the reason is logged", || {
            assert_eq!(pair.fetch(|| {}), 0);
            !lines_about("half of the process's descriptors").is_empty()
        });
    });
}

#[test]
fn helpers_move_the_streams_and_the_callbacks_stay_on_the_engine() {
    alone(|| {
        let pair = Pair::new(&[TLS, &[("TFWIRE_TCP_STREAMS", "4"), ("TFWIRE_HELPERS", "3")]].concat());
        eventually("the helpers have worked", || {
            let (sender, threads) = mpsc::channel();
            let done = move |result: tfwire::Result<_>| {
                sender.send(result.map(|_| thread::current().name().map(str::to_owned))).unwrap()
            };
            pair.peer.fetch(Fetch::new("w"), done).unwrap();
            pair.server.next_parked().reply("", pair.tensor.clone());
            assert_eq!(threads.recv_timeout(TIMEOUT).unwrap().unwrap().unwrap(), "tfwire-engine");
            helper_nanoseconds() > 20_000_000
        });
    });
}

fn helper_nanoseconds() -> u64 {
    let read = |task: &fs::DirEntry, name| fs::read_to_string(task.path().join(name)).unwrap_or_default();
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let helpers = tasks.filter(|task| read(task, "comm") == "tfwire-helper\n");
    helpers.filter_map(|task| read(&task, "schedstat").split(' ').next()?.parse::<u64>().ok()).sum()
}
