//! The handles through which an application uses a connection. Each sends [commands](Command) to the engine.

mod command;
mod message;
mod meter;
mod request;
mod rpc;

use std::collections::BTreeMap;

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Wake, Waker};
use std::time::Instant;

use tfwire_api::sync::Mutex;

pub(crate) use self::command::Command;
pub(crate) use self::message::with_completion;
pub use self::message::{Body, Incoming, Offer};
pub(crate) use self::meter::Meter;
pub use self::request::Request;
use self::rpc::Calls;
pub use self::rpc::{Call, CallId, MAX_METHOD, MAX_TENSORS, Message, Part};
pub(crate) use self::rpc::{CallHandler, serve_calls};
use crate::mailbox::Mailbox;
use crate::unwind::contain;
use crate::{Code, Counters, Error, Fetch, Fetched, MAX_KEY, Result};

/// The transport that works through shared memory.
pub(crate) const SHARED_MEMORY: &str = "shm";

/// Unique in the process.
pub(crate) type PeerId = usize;

/// A fetch, for [`Peer::cancel`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FetchId(pub u64);

/// One connection to another endpoint. Clones are the same connection.
///
/// It lasts until either endpoint closes, or the peer is lost. Then every fetch fails, and a new
/// [`connect`](crate::Endpoint::connect) makes a new connection.
#[derive(Clone)]
pub struct Peer(Arc<Shared>);

struct Shared {
    id: PeerId,
    name: String,
    engine: Arc<Mailbox<Command>>,
    fetches_started: AtomicU64,
    streams: AtomicUsize,
    window: AtomicUsize,
    transport: OnceLock<String>,
    failure: OnceLock<Error>,
    meter: OnceLock<Meter>,
    calls: Calls,
    /// By subscription. There is no map once they have been called.
    close_callbacks: Mutex<Option<BTreeMap<u64, OnClose>>>,
    subscriptions_made: AtomicU64,
}

type OnClose = Box<dyn FnOnce(&Peer) + Send>;

/// A callback that waits for a connection's end; see [`Peer::subscribe_to_close`].
#[must_use = "dropping it removes the callback"]
pub struct Subscription {
    peer: Weak<Shared>,
    id: u64,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let Some(peer) = self.peer.upgrade().filter(|peer| !peer.engine.is_inherited()) else { return };
        let callback = peer.close_callbacks.lock().as_mut().and_then(|all| all.remove(&self.id));
        // Outside the lock: it may own another subscription.
        drop(callback);
    }
}

impl Peer {
    /// Makes a peer, and has the engine keep a connection for it.
    pub(crate) fn new(name: String, engine: &Arc<Mailbox<Command>>) -> Self {
        static PEERS_MADE: AtomicU64 = AtomicU64::new(0);
        let peer = Self(Arc::new(Shared {
            id: PEERS_MADE.fetch_add(1, Ordering::Relaxed) as PeerId,
            name,
            engine: engine.clone(),
            fetches_started: AtomicU64::new(0),
            streams: AtomicUsize::new(0),
            window: AtomicUsize::new(0),
            transport: OnceLock::new(),
            failure: OnceLock::new(),
            meter: OnceLock::new(),
            calls: Calls::default(),
            close_callbacks: Mutex::new(Some(BTreeMap::new())),
            subscriptions_made: AtomicU64::new(0),
        }));
        if engine.send(Command::Open(peer.clone())).is_err() {
            peer.set_failure(closed());
            peer.notify_closed();
        }
        peer
    }

    /// The name that the other endpoint gave itself.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The transport that the two endpoints have agreed on, once they have.
    pub fn transport(&self) -> Option<&str> {
        self.0.transport.get().map(String::as_str)
    }

    /// Over how many further sockets this side spreads its bulk data at present. On tcp they come as needed.
    pub fn streams(&self) -> usize {
        self.0.streams.load(Ordering::Relaxed)
    }

    /// How many bytes of [sends](Self::send) must be under way to keep those [streams](Self::streams) busy.
    pub fn window(&self) -> usize {
        self.0.window.load(Ordering::Relaxed)
    }

    /// Why the connection has ended, if it has.
    pub fn failure(&self) -> Option<&Error> {
        self.0.failure.get()
    }

    /// Has `closed` called once the connection has ended, after all that arrived on it has been delivered.
    ///
    /// It is called as a fetch's callback is. If that time has passed, this returns the
    /// [failure](Self::failure).
    pub fn on_close(&self, closed: impl FnOnce(&Self) + Send + 'static) -> Result<()> {
        self.add_close_callback(Box::new(closed)).map(drop)
    }

    /// As [`on_close`](Self::on_close), for as long as the subscription is kept.
    pub fn subscribe_to_close(&self, closed: impl FnOnce(&Self) + Send + 'static) -> Result<Subscription> {
        let id = self.add_close_callback(Box::new(closed))?;
        Ok(Subscription { peer: Arc::downgrade(&self.0), id })
    }

    fn add_close_callback(&self, callback: OnClose) -> Result<u64> {
        if self.0.engine.is_inherited() {
            return Err(inherited());
        }
        let mut callbacks = self.0.close_callbacks.lock();
        let Some(callbacks) = &mut *callbacks else {
            return Err(self.failure().cloned().unwrap_or_else(closed));
        };
        let id = self.0.subscriptions_made.fetch_add(1, Ordering::Relaxed);
        callbacks.insert(id, callback);
        Ok(id)
    }

    /// The counters of its transport, once it has one, if that works through shared memory.
    ///
    /// A caller that maps memory of its own with the peer counts what it carries here.
    pub fn shared_memory_counters(&self) -> Option<&Counters> {
        self.meter().filter(|_| self.transport() == Some(SHARED_MEMORY)).map(|meter| &meter.counters)
    }

    /// Asks for a tensor.
    ///
    /// Unless this returns an error, `done` is called exactly once. That is on the endpoint's thread
    /// or in its [driver](crate::Endpoint::drive), never inside this call or a cancel.
    /// While it runs, no tensor of the endpoint moves, so it must not wait for one.
    pub fn fetch(
        &self,
        mut fetch: Fetch,
        done: impl FnOnce(Result<Fetched>) + Send + 'static,
    ) -> Result<FetchId> {
        if fetch.key.len() > MAX_KEY {
            let problem = format!("a key has {} bytes, and the limit is {MAX_KEY}", fetch.key.len());
            return Err(Code::InvalidArgument.because(problem));
        }
        let id = self.0.fetches_started.fetch_add(1, Ordering::Relaxed);
        let (peer, since) = (self.clone(), Instant::now());
        let (key, borrowed) = (fetch.is_tensor.then(|| fetch.key.clone()), fetch.borrowed.map(|it| it.len));
        let placed = fetch.watch_placement();
        let done = move |result: Result<Fetched>| {
            if let (Some(key), Some(meter), Ok(fetched)) = (key, peer.meter(), &result) {
                let len = borrowed.or_else(|| placed?.get().copied()).unwrap_or(fetched.data.len());
                meter.fetched(&key, len, since);
            }
            done(result);
        };
        let command = Command::Fetch { peer: self.clone(), id, fetch, done: Box::new(done) };
        self.submit(command).map(|()| FetchId(id))
    }

    /// Has a fetch complete soon with [`Code::Cancelled`], unless it has completed.
    pub fn cancel(&self, fetch: FetchId) {
        self.0.engine.notify(Command::Cancel { peer: self.id(), id: fetch.0 });
    }

    /// Ends the connection, and fails what waits on it with [`Code::Aborted`].
    pub fn close(&self) {
        self.fail(Code::Aborted.because("the connection was closed"));
    }

    pub(crate) fn submit(&self, command: Command) -> Result<()> {
        self.0
            .engine
            .send(command)
            .map_err(|_| if self.0.engine.is_inherited() { inherited() } else { closed() })
    }

    pub(crate) fn notify_closed(&self) {
        let callbacks = self.0.close_callbacks.lock().take();
        for callback in callbacks.unwrap_or_default().into_values() {
            contain(|| callback(self));
        }
    }

    /// What the connection's links wake the engine with.
    pub(crate) fn waker(&self) -> Waker {
        struct PeerWaker(Peer);

        impl Wake for PeerWaker {
            fn wake(self: Arc<Self>) {
                self.0.engine().notify(Command::Wake(self.0.id()));
            }
        }

        Arc::new(PeerWaker(self.clone())).into()
    }

    pub(crate) fn id(&self) -> PeerId {
        self.0.id
    }

    pub(crate) fn engine(&self) -> &Arc<Mailbox<Command>> {
        &self.0.engine
    }

    pub(crate) fn calls(&self) -> &Calls {
        &self.0.calls
    }

    /// It is there once a link is.
    pub(crate) fn meter(&self) -> Option<&Meter> {
        self.0.meter.get()
    }

    pub(crate) fn start_meter(&self, meter: Meter) -> &Meter {
        self.0.meter.get_or_init(|| meter)
    }

    pub(crate) fn fail(&self, cause: Error) {
        self.0.engine.notify(Command::Fail { peer: self.id(), cause });
    }

    pub(crate) fn set_capacity(&self, (streams, window): (usize, usize)) {
        self.0.streams.store(streams, Ordering::Relaxed);
        self.0.window.store(window, Ordering::Relaxed);
    }

    pub(crate) fn set_transport(&self, name: &str) {
        self.0.transport.get_or_init(|| name.to_owned());
    }

    pub(crate) fn set_failure(&self, cause: Error) {
        self.0.failure.get_or_init(|| cause);
    }
}

impl PartialEq for Peer {
    /// Whether both are the same connection.
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

pub(crate) fn closed() -> Error {
    Code::Aborted.because("the endpoint is closed")
}

fn inherited() -> Error {
    Code::FailedPrecondition.because("the endpoint was opened before a fork; open one in this process")
}
