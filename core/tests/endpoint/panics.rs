//! A panic in a transport or in the application's code fails one connection at most.

use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Waker;

use tfwire::api::{
    self, Allocation, Capabilities, Completion, Host, MemoryKind, Op, OpId, Segment, Side, Wait,
};
use tfwire::{Bytes, Code, Fetch, Link, Options, Provider, Runtime, Settings, Transport};

use crate::harness::*;

/// tcp, under another name, which panics once in the method that is named.
#[derive(Clone)]
struct Faulty {
    method: &'static str,
    has_panicked: Arc<AtomicBool>,
}

struct Wrapped<T>(T, Faulty);

impl Faulty {
    fn enter(&self, method: &str) {
        if method == self.method && !self.has_panicked.swap(true, SeqCst) {
            panic!("on purpose, in {method}");
        }
    }
}

impl Provider for Faulty {
    fn name(&self) -> &str {
        "faulty"
    }

    fn open(&self, host: Arc<dyn Host>) -> api::Result<Box<dyn Transport>> {
        Ok(Box::new(Wrapped(tfwire_tcp::Tcp.open(host)?, self.clone())))
    }
}

impl Transport for Wrapped<Box<dyn Transport>> {
    fn link(&self, side: Side, waker: Waker) -> api::Result<Box<dyn Link>> {
        self.1.enter("link");
        Ok(Box::new(Wrapped(self.0.link(side, waker)?, self.1.clone())))
    }

    fn needs_socket(&self) -> bool {
        true
    }

    fn forget(&self, _: Allocation) {
        self.1.enter("forget");
    }
}

impl Link for Wrapped<Box<dyn Link>> {
    fn offer(&mut self) -> api::Result<Vec<u8>> {
        self.1.enter("offer");
        self.0.offer()
    }

    fn connect(&mut self, offer: &[u8], socket: Option<TcpStream>) -> api::Result<()> {
        self.1.enter("connect");
        self.0.connect(offer, socket)
    }

    fn is_connected(&mut self) -> api::Result<bool> {
        if self.1.method == "close after losing" && !self.1.has_panicked.load(SeqCst) {
            return Err(api::ErrorKind::Unreachable.because("it loses"));
        }
        self.0.is_connected()
    }

    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    unsafe fn post(&mut self, id: OpId, op: Op<'_>) -> api::Result<()> {
        self.1.enter("post");
        // SAFETY: by the caller.
        unsafe { self.0.post(id, op) }
    }

    fn progress(&mut self, completions: &mut Vec<Completion>) -> api::Result<bool> {
        self.1.enter("progress");
        self.0.progress(completions)
    }

    fn arm(&mut self) -> api::Result<Wait> {
        self.0.arm()
    }

    fn close(&mut self) -> bool {
        self.1.enter("close");
        self.1.enter("close after losing");
        self.0.close()
    }
}

/// A device whose transport panics as soon as its memory is seen.
struct FaultyDevice;

impl Provider for FaultyDevice {
    fn name(&self) -> &str {
        "cuda"
    }

    fn device(&self) -> Option<MemoryKind> {
        Some(MemoryKind::Cuda)
    }

    fn open(&self, _: Arc<dyn Host>) -> api::Result<Box<dyn Transport>> {
        panic!("on purpose")
    }
}

fn node_with(provider: impl Provider + 'static, transport: &str) -> Node {
    let variables = [("TFWIRE_TRANSPORTS", transport), ("TFWIRE_POOL_IDLE", "1ms")];
    let runtime =
        Runtime::with_transports(Settings::from_variables(variables).unwrap(), vec![Box::new(provider)]);
    Node::open(runtime, Options::new("node", "127.0.0.1")).unwrap()
}

#[test]
fn an_endpoint_outlives_a_panic_in_any_method_of_its_transport() {
    for method in ["link", "offer", "connect", "close after losing", "post", "progress", "close", "forget"] {
        for is_at_the_dialer in [true, false] {
            let [faulty, sound] = [method, ""].map(|method| Faulty { method, has_panicked: Arc::default() });
            let has_panicked = faulty.has_panicked.clone();
            let (faulty, sound) = (node_with(faulty, "faulty"), node_with(sound, "faulty"));
            let (client, server) = if is_at_the_dialer { (faulty, sound) } else { (sound, faulty) };

            let first = client.connect(&server);
            let _ = check(&first, 1 << 20);
            first.close();
            eventually(method, || has_panicked.load(SeqCst));
            check(&client.connect(&server), 1 << 20).unwrap_or_else(|error| panic!("{method}: {error}"));
            assert_eq!(client.carriers(), ["faulty"]);
        }
    }
}

#[test]
fn a_panic_as_a_fetch_starts_fails_that_connection_alone() {
    let (server, client) = (Node::new(&[]), node_with(FaultyDevice, "shm"));
    let (struck, spared) = (client.connect(&server), client.connect(&server));
    let on_device = Segment { data: std::ptr::dangling_mut(), len: 8, kind: MemoryKind::Cuda };
    // SAFETY: nothing gets as far as the memory.
    let error = start(&struck, unsafe { Fetch::new("8").into_memory(on_device) }).wait().unwrap_err();
    assert!(error.code == Code::Internal && error.message.contains("panicked"), "{error}");
    check(&spared, 1 << 20).unwrap();
}

struct PanicsWhenDropped(Vec<u8>);

impl AsRef<[u8]> for PanicsWhenDropped {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for PanicsWhenDropped {
    fn drop(&mut self) {
        panic!("on purpose");
    }
}

/// Alone, because two panics at once would abort the process.
#[test]
fn tensors_whose_owners_panic_still_arrive() {
    alone(|| {
        let (server, client) = (Node::new(&[]), Node::new(&[]));
        let peer = client.connect(&server);
        for len in [10, 1 << 20] {
            let fetches = [(); 50].map(|()| start(&peer, Fetch::new("owned")));
            for request in [(); 50].map(|()| server.next_parked()) {
                request.reply("", Bytes::from_owner(PanicsWhenDropped(vec![7; len])));
            }
            assert!(fetches.into_iter().all(|fetch| *fetch.wait().unwrap().data == vec![7; len]));
        }
    });
}

#[test]
fn a_placer_that_panics_when_dropped_stops_neither_a_cancel_nor_a_close() {
    let (server, client) = (Node::new(&[]), Node::new(&[]));
    let placed = || {
        let held = PanicsWhenDropped(Vec::new());
        Fetch::new("never").placed_by(move |_| drop(held))
    };
    let peer = client.connect(&server);
    let cancelled = start(&peer, placed());
    peer.cancel(cancelled.0);
    assert_eq!(cancelled.wait().unwrap_err().code, Code::Cancelled);

    let peer = client.connect(&server);
    let closed = [start(&peer, placed()), start(&peer, placed()), start(&peer, Fetch::new("never"))];
    peer.close();
    assert_eq!(closed.map(|fetch| fetch.wait().unwrap_err().code), [Code::Aborted; 3]);
    check(&client.connect(&server), 1).unwrap();
}
