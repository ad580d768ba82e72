//! Two connections on a link that exists only in memory, and moves only when a test says so.

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use bytes::Bytes;
use tfwire_api::device::{Copier, DeviceLink};
use tfwire_api::sync::Mutex;
use tfwire_api::{
    Access, Capabilities, Completion, ErrorKind, Exposed, Link, MemoryKind, MemoryKinds, Op, OpId, Segment,
    Segments, Wait,
};

use super::{Connection, Event, Fetch, Fetched, Offered, Payload, Reply, RequestId, StreamId, Tag};
use crate::{Counters, Data, Error, Pool, Result, Settings};

/// The bit that makes an address the simulated device's, and faults if the CPU follows it.
const ON_DEVICE: usize = 1 << 62;

pub(super) fn on_device(memory: Segment) -> Segment {
    Segment { data: memory.data.map_addr(|it| it | ON_DEVICE), kind: MemoryKind::Cuda, ..memory }
}

fn backing(memory: Segment) -> *mut u8 {
    memory.data.map_addr(|it| it & !ON_DEVICE)
}

/// One side of the link, and its device.
#[derive(Default)]
pub(super) struct Port {
    sends: VecDeque<(OpId, Segment)>,
    receives: VecDeque<(OpId, Segment)>,
    pub(super) reads: Vec<(OpId, Segment, u64, usize)>,
    pub(super) exposed: HashMap<u64, Segment>,
    exposures: u64,
    pub(super) copies: Vec<(OpId, Segment, Segment)>,
    copied: Vec<Completion>,
    /// Whether the link takes the device's memory.
    pub(super) is_direct: bool,
    completions: Vec<Completion>,
    /// Until this is set, a closed link is not quiet, and its operations can still be carried out.
    pub(super) may_become_quiet: bool,
    is_quiet: bool,
    pub(super) is_broken: bool,
}

struct SimulatedLink {
    port: Arc<Mutex<Port>>,
    reads: bool,
}

impl Link for SimulatedLink {
    fn offer(&mut self) -> tfwire_api::Result<Vec<u8>> {
        unreachable!("it starts connected")
    }

    fn connect(&mut self, _: &[u8], _: Option<TcpStream>) -> tfwire_api::Result<()> {
        unreachable!("it starts connected")
    }

    fn capabilities(&self) -> Capabilities {
        let kind = if self.port.lock().is_direct { MemoryKind::Cuda } else { MemoryKind::Host };
        let messages = MemoryKinds::HOST.with(kind);
        let read = if self.reads { messages } else { MemoryKinds::NONE };
        Capabilities { max_len: Capabilities::MIN_LEN, messages, read, ..Capabilities::MESSAGES }
    }

    unsafe fn post(&mut self, id: OpId, op: Op<'_>) -> tfwire_api::Result<()> {
        let mut port = self.port.lock();
        if let Op::Send(&[memory]) | Op::Recv(&[memory]) | Op::Read { into: memory, .. } = op {
            assert!(port.is_direct || memory.kind == MemoryKind::Host);
        }
        match op {
            Op::Send(&[message]) => port.sends.push_back((id, message)),
            Op::Recv(&[room]) => port.receives.push_back((id, room)),
            Op::Read { into, key, offset } => {
                port.reads.push((id, into, key.try_into().map_or(0, u64::from_le_bytes), offset as usize));
            }
            _ => panic!("the core posted {op:?}"),
        }
        Ok(())
    }

    fn progress(&mut self, completions: &mut Vec<Completion>) -> tfwire_api::Result<bool> {
        let mut port = self.port.lock();
        completions.append(&mut port.completions);
        if port.is_broken { Err(ErrorKind::Broken.because("it was cut")) } else { Ok(false) }
    }

    fn arm(&mut self) -> tfwire_api::Result<Wait> {
        Ok(Wait::Waker)
    }

    unsafe fn expose(&mut self, memory: Segment, _: Access) -> tfwire_api::Result<Exposed> {
        if !self.reads {
            return Err(ErrorKind::Refused.because("no reads"));
        }
        let mut port = self.port.lock();
        port.exposures += 1;
        let id = port.exposures;
        port.exposed.insert(id, memory);
        Ok(Exposed { id, key: id.to_le_bytes().to_vec() })
    }

    fn withdraw(&mut self, id: u64) {
        self.port.lock().exposed.remove(&id).expect("it was exposed");
    }

    fn close(&mut self) -> bool {
        let mut port = self.port.lock();
        if port.may_become_quiet {
            *port = Port {
                may_become_quiet: true,
                is_quiet: true,
                copies: mem::take(&mut port.copies),
                copied: mem::take(&mut port.copied),
                ..Port::default()
            };
        }
        port.may_become_quiet
    }
}

struct SimulatedDevice(Arc<Mutex<Port>>);

impl Copier for SimulatedDevice {
    const KIND: MemoryKind = MemoryKind::Cuda;

    fn admit(&mut self, memory: Segment) -> tfwire_api::Result<()> {
        let is_ours = memory.data.addr() & ON_DEVICE != 0;
        is_ours.then_some(()).ok_or_else(|| ErrorKind::Refused.because("no device has it"))
    }

    unsafe fn start(&mut self, id: OpId, from: Segment, to: Segment) -> tfwire_api::Result<()> {
        self.0.lock().copies.push((id, from, to));
        Ok(())
    }

    fn progress(&mut self, completions: &mut Vec<Completion>) -> tfwire_api::Result<bool> {
        completions.append(&mut self.0.lock().copied);
        Ok(false)
    }

    fn arm(&mut self) -> tfwire_api::Result<Wait> {
        Ok(Wait::Waker)
    }

    /// A copy cannot be stopped.
    fn close(&mut self) -> bool {
        let mut port = self.0.lock();
        port.copied.clear();
        port.copies.is_empty()
    }
}

fn connection(settings: &Settings, pool: &Pool, port: &Arc<Mutex<Port>>) -> Connection {
    let port = port.clone();
    let devices = move |_| Ok(Box::new(DeviceLink::new(SimulatedDevice(port.clone()))) as Box<dyn Link>);
    Connection::new("the peer", settings, pool, Box::new(devices), Instant::now())
}

pub(super) struct Side {
    pub(super) connection: Connection,
    pub(super) port: Arc<Mutex<Port>>,
    pub(super) pool: Pool,
    pub(super) counters: Counters,
    /// Requests that wait for `answer`.
    pub(super) parked: Vec<(RequestId, Bytes)>,
    /// Fetches that wait to be placed, with their sizes.
    pub(super) unplaced: Vec<(RequestId, usize)>,
    pub(super) messages: Vec<(Tag, Data)>,
    pub(super) offers: Vec<(Tag, Offered)>,
    /// Streams that it has asked for.
    pub(super) wanted_streams: Vec<StreamId>,
    pub(super) results: Arc<Mutex<HashMap<RequestId, Result<Fetched>>>>,
    /// How many of its tensors have not been released.
    pub(super) held: Arc<AtomicUsize>,
    pub(super) is_closed: bool,
}

/// A tensor that is spoilt as soon as it is released, as its owner's next step would spoil it.
struct Tensor(Vec<u8>, Arc<AtomicUsize>);

impl AsRef<[u8]> for Tensor {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        std::hint::black_box(&mut self.0).fill(0xdd);
        self.1.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Side {
    fn new(settings: &Settings, reads: bool) -> Self {
        let (port, pool, counters) = (Arc::<Mutex<Port>>::default(), Pool::new(1 << 30), Counters::default());
        let mut connection = connection(settings, &pool, &port);
        connection.attach(
            Box::new(SimulatedLink { port: port.clone(), reads }),
            "simulation",
            counters.clone(),
        );
        let (parked, unplaced, messages, offers, results, held) = Default::default();
        Self {
            connection,
            port,
            pool,
            counters,
            parked,
            unplaced,
            messages,
            offers,
            wanted_streams: Vec::new(),
            results,
            held,
            is_closed: false,
        }
    }

    pub(super) fn fetch(&mut self, id: RequestId, fetch: Fetch) {
        let results = self.results.clone();
        let done = move |result| assert!(results.lock().insert(id, result).is_none(), "{id} completed twice");
        self.connection.fetch(id, fetch, Box::new(done));
    }

    pub(super) fn send(&mut self, tag: Tag, data: Vec<u8>) {
        self.held.fetch_add(1, Ordering::Relaxed);
        self.connection.send(tag, Bytes::from_owner(Tensor(data, self.held.clone())));
    }

    /// Accepts every offer. Each result goes under the offer's id.
    pub(super) fn accept_offers(&mut self) -> Vec<(Tag, RequestId)> {
        let accept = |(tag, offered): (Tag, Offered)| {
            let (id, results) = (offered.id, self.results.clone());
            let done =
                move |result| assert!(results.lock().insert(id, result).is_none(), "{id} completed twice");
            self.connection.accept(tag, &offered, Fetch::new("offer"), Box::new(done)).unwrap();
            (tag, id)
        };
        mem::take(&mut self.offers).into_iter().map(accept).collect()
    }

    pub(super) fn answer(&mut self, id: RequestId, data: Vec<u8>) {
        self.answer_from(MemoryKind::Host, id, data);
    }

    pub(super) fn answer_from(&mut self, kind: MemoryKind, id: RequestId, data: Vec<u8>) {
        self.held.fetch_add(1, Ordering::Relaxed);
        let tensor = Tensor(data, self.held.clone());
        let data = match kind == MemoryKind::Host || tensor.0.is_empty() {
            true => Payload::Host(Bytes::from_owner(tensor)),
            false => Payload::Device { memory: on_device(tensor.0[..].into()), owner: Arc::new(tensor) },
        };
        self.connection.reply(id, Ok(Reply { meta: "meta".into(), data, is_tensor: true })).unwrap();
    }

    /// Does what the engine does in one turn, and says whether anything moved.
    pub(super) fn poll(&mut self, now: Instant) -> bool {
        let moved = match self.connection.poll(now) {
            Ok(moved) => moved,
            Err(cause) => {
                self.connection.fail(cause);
                true
            }
        };
        self.is_closed |= self.connection.close();
        for event in self.connection.events().collect::<Vec<_>>() {
            match event {
                Event::Requested { id, key } => self.parked.push((id, key)),
                Event::Described { id, len, .. } => self.unplaced.push((id, len)),
                Event::Fetched { done, result } => done(result),
                Event::Message { tag, data } => self.messages.push((tag, data)),
                Event::Offer { tag, offered } => self.offers.push((tag, offered)),
                Event::OpenStream(id) => self.wanted_streams.push(id),
            }
        }
        if self.is_closed {
            // The engine drops a connection that has closed, and fails latecomers on a new one.
            let settings = Settings::from_variables::<&str>([]).unwrap();
            self.connection = connection(&settings, &self.pool, &self.port);
            self.connection.fail(crate::peer::closed());
        }
        moved
    }

    pub(super) fn error(&self, id: RequestId) -> Option<Error> {
        self.results.lock().get(&id).map(|result| result.as_ref().expect_err("it succeeded").clone())
    }

    /// Acts as a peer that takes every message and allows every read, and says whether there were any.
    pub(super) fn complete_all_but_receives(&mut self) -> bool {
        let Port { sends, reads, completions, .. } = &mut *self.port.lock();
        let before = completions.len();
        let ended = sends.drain(..).chain(reads.drain(..).map(|(id, into, ..)| (id, into)));
        completions.extend(ended.map(|(id, memory)| Completion { id, result: Ok(memory.len) }));
        completions.len() > before
    }

    /// Ends one of the device's copies.
    pub(super) fn copy(&mut self, choice: usize, fail: bool) -> bool {
        let mut port = self.port.lock();
        let Some(index) = choice.checked_rem(port.copies.len()) else { return false };
        let (id, from, to) = port.copies.remove(index);
        // SAFETY: the copy is outstanding, so both are valid.
        unsafe { backing(from).copy_to_nonoverlapping(backing(to), from.len) };
        let result = if fail { Err(ErrorKind::Refused.because("ECC error")) } else { Ok(from.len) };
        port.copied.push(Completion { id, result });
        true
    }

    /// Has a message arrive that no connection has sent.
    pub(super) fn inject(&mut self, message: &[u8]) {
        let mut port = self.port.lock();
        let (id, room) = port.receives.pop_front().expect("a receive is posted");
        // SAFETY: the receive is posted, so its memory is valid.
        let len = unsafe { Segments::new(&[room]).fill_from(message) };
        port.completions.push(Completion { id, result: Ok(len) });
    }
}

/// Moves the next message between two ends of a link, if there is a receive for it.
pub(super) fn deliver(from: &Mutex<Port>, to: &Mutex<Port>) -> bool {
    let (mut sender, mut receiver) = (from.lock(), to.lock());
    let (Some(&(sent, message)), Some(&(received, room))) = (sender.sends.front(), receiver.receives.front())
    else {
        return false;
    };
    assert!(message.len <= room.len, "a message does not fit its receive");
    // SAFETY: both are posted, so their memory is valid.
    unsafe { backing(message).copy_to_nonoverlapping(backing(room), message.len) };
    sender.sends.pop_front();
    receiver.receives.pop_front();
    sender.completions.push(Completion { id: sent, result: Ok(message.len) });
    receiver.completions.push(Completion { id: received, result: Ok(message.len) });
    true
}

/// One end of a further link, for a stream.
pub(super) fn stream_link(port: &Arc<Mutex<Port>>) -> Box<dyn Link> {
    Box::new(SimulatedLink { port: port.clone(), reads: false })
}

pub(super) struct Simulation {
    pub(super) sides: [Side; 2],
    pub(super) now: Instant,
}

impl Simulation {
    pub(super) fn new(reads: bool, variables: &[(&str, &str)]) -> Self {
        let settings = Settings::from_variables(variables.iter().copied()).unwrap();
        Self { sides: [Side::new(&settings, reads), Side::new(&settings, reads)], now: Instant::now() }
    }

    /// Moves the next message that `from` has sent, if the other side has a receive for it.
    pub(super) fn deliver(&mut self, from: usize) -> bool {
        deliver(&self.sides[from].port, &self.sides[1 - from].port)
    }

    /// Ends one of `side`'s reads. Like a cross-process read, it sees garbage once the sender is gone.
    pub(super) fn read(&mut self, side: usize, choice: usize, refuse: bool) -> bool {
        let (mut reader, owner) = (self.sides[side].port.lock(), self.sides[1 - side].port.lock());
        let Some(index) = choice.checked_rem(reader.reads.len()) else { return false };
        let (id, into, key, offset) = reader.reads.remove(index);
        // SAFETY: the read is posted and the source exposed, so both are valid.
        unsafe {
            match owner.exposed.get(&key) {
                Some(source) if !refuse => {
                    backing(source.slice(offset, into.len)).copy_to(backing(into), into.len)
                }
                Some(_) => backing(into).write_bytes(0xee, into.len),
                None if owner.is_quiet => backing(into).write_bytes(0xdd, into.len),
                None => panic!("a tensor was withdrawn under a read"),
            }
        }
        let result = if refuse { Err(ErrorKind::Refused.because("denied")) } else { Ok(into.len) };
        reader.completions.push(Completion { id, result });
        true
    }

    /// Moves messages until both sides are idle, but ends no read and no copy.
    pub(super) fn exchange(&mut self) {
        while self.sides[0].poll(self.now) | self.sides[1].poll(self.now) | self.deliver(0) | self.deliver(1)
        {
        }
    }

    /// Runs until nothing more can happen.
    pub(super) fn settle(&mut self) {
        self.exchange();
        while (0..2).any(|side| self.read(side, 0, false) | self.sides[side].copy(0, false)) {
            self.exchange();
        }
    }
}
