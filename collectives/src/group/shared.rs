//! A group's [`Protocol`] behind a lock, and the events that drive it: from callers, the endpoint, the arena
//! and a timer. Whichever thread brings an event does the work that follows from it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use tfwire::api::fork::Origin;
use tfwire::api::sync::Mutex;
use tfwire::{Body, Code, Error, Incoming, Peer, Result, Tag, Timer};

use super::links::{Event, Links, Received};
use super::wire::{self, Kind, Ordered};
use crate::arena::{Arena, Doorbells, Sleeper};
use crate::coordinator::Timeouts;
use crate::gpu::Worker;
use crate::member::Names;
use crate::monitor::{Monitor, timeline};
use crate::network::Token;
use crate::protocol::{Completion, Protocol, Setup, TICK};
use crate::schedule::topology::Topology;
use crate::{CollectiveId, Member, Node, Outcome, Rank};

/// A process may exit as soon as its collective completes, so that waits for what the rank has to tell
/// others. A frozen rank delays it by no more than this.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(2);

type UserHandler = Box<dyn Fn(Rank, &[u8]) + Send + Sync>;

pub(crate) struct Shared {
    pub(crate) node: Arc<Node>,
    pub(crate) members: Arc<[Member]>,
    pub(crate) rank: Rank,
    pub(super) size: usize,
    channel: u64,
    pub(super) origin: Origin,
    /// Whether the data is expected to go by the arena alone.
    pub(super) is_shared_memory: bool,
    pub(super) doorbells: Doorbells,
    /// The threads that are reading the arena, or will when it rings.
    pub(super) pollers: AtomicUsize,
    /// The group has ended, and nothing is left to do.
    pub(super) is_closed: AtomicBool,
    pub(super) user_handler: OnceLock<UserHandler>,
    state: Mutex<State>,
}

pub(super) struct State {
    pub(super) protocol: Protocol<Links>,
    /// With the first collective that was not started at the last tick.
    timer: Option<(Timer, CollectiveId)>,
    /// Since when ordered messages have been on their way.
    sending_since: Option<Instant>,
    has_background_thread: bool,
    /// From the first collective on a GPU.
    pub(super) gpu: Option<Worker>,
    is_closing: bool,
    user_messages: Vec<(Rank, Vec<u8>)>,
}

impl Shared {
    pub(super) fn form(
        node: &Arc<Node>,
        id: &str,
        rank: Rank,
        members: Vec<Member>,
        timeouts: Timeouts,
    ) -> Result<Arc<Self>> {
        let (channel, size) = (wire::channel(id), members.len());
        let names = Names::of(&members);
        let may_share_memory = members.iter().all(|member| member.may_share_memory);
        let topology = Topology::new(members.iter().map(|member| &member.host), may_share_memory);
        let arena = create_arena(node, &members[rank], &members);
        let doorbells = arena.as_ref().map_or_else(Doorbells::private, |arena| Ok(arena.doorbells()));
        let doorbells = doorbells
            .map_err(|cause| Code::ResourceExhausted.because(format!("cannot form a group: {cause}")))?;

        let is_shared_memory = topology.is_shared_memory;
        let hosts = members.iter().map(|member| member.host.clone()).collect();
        let monitor = Monitor::new(rank, names.clone(), hosts, node.runtime.settings().straggler_warning);
        let setup = Setup { rank, names, topology, timeouts, pool: node.runtime.pool().clone(), monitor };
        let members: Arc<[Member]> = members.into();
        let shared = Arc::new_cyclic(|this| {
            let links = Links::new(node.clone(), this.clone(), (channel, rank), members.clone(), arena);
            let protocol = Protocol::new(setup, links, Instant::now());
            let state = State {
                protocol,
                timer: None,
                sending_since: None,
                has_background_thread: false,
                gpu: None,
                is_closing: false,
                user_messages: Vec::new(),
            };
            Self {
                node: node.clone(),
                members,
                rank,
                size,
                channel,
                origin: Origin::here(),
                is_shared_memory,
                doorbells,
                pollers: AtomicUsize::new(0),
                is_closed: AtomicBool::new(false),
                user_handler: OnceLock::new(),
                state: Mutex::new(state),
            }
        });
        // Under the lock, so that no later message overtakes those that have waited.
        let mut state = shared.state.lock();
        for message in node.router.open(channel, id, &shared)? {
            shared.deliver(&mut state, message);
        }
        state.protocol.open();
        drop(state);
        shared.with(|_| {});
        Ok(shared)
    }

    /// Runs `action`, does what follows from it, and then announces what has completed.
    ///
    /// A panic ends the group, and then there is no result.
    pub(super) fn with<T>(self: &Arc<Self>, action: impl FnOnce(&mut State) -> T) -> Option<T> {
        let mut state = self.state.lock();
        if state.timer.is_none() {
            state.protocol.set_time(Instant::now());
        }
        let result = catch_unwind(AssertUnwindSafe(|| {
            let result = action(&mut state);
            self.process_events(&mut state);
            result
        }));
        if result.is_err() {
            let _ = catch_unwind(AssertUnwindSafe(|| {
                state.protocol.abort(panicked());
                self.process_events(&mut state);
            }));
        }

        let may_announce = state.has_delivered();
        let completions: SmallVec<[Completion; 1]> =
            if may_announce { state.protocol.take_completions().collect() } else { SmallVec::new() };
        let user_messages = std::mem::take(&mut state.user_messages);
        let report = state.protocol.take_report();
        let closes = if may_announce { self.close_if_over(&mut state) } else { None };
        drop(state);

        if let Some(report) = report {
            tracing::warn!("{report}");
        }
        let has_completed = !completions.is_empty() || closes.is_some();
        completions.into_iter().for_each(Completion::announce);
        if let Some(handler) = self.user_handler.get() {
            user_messages.iter().for_each(|(from, bytes)| handler(*from, bytes));
        }
        if let Some(cause) = closes {
            self.node.router.close(self.channel, self.rank, cause);
            self.is_closed.store(true, SeqCst);
            self.doorbells.arm(Sleeper::Background);
            self.doorbells.ring(&[Sleeper::Background]);
        }
        if has_completed {
            self.doorbells.ring(&[Sleeper::Caller]);
        }
        result.ok()
    }

    /// Before a collective on a GPU is started.
    pub(super) fn start_gpu_thread(self: &Arc<Self>) -> Result<()> {
        let mut state = self.state.lock();
        if state.gpu.is_none() && !state.is_closing {
            state.gpu = Some(Worker::spawn(self.clone())?);
        }
        Ok(())
    }

    /// Reads the arena. Returns whether it had records, and whether the endpoint has transfers of the group.
    pub(super) fn poll(self: &Arc<Self>) -> (bool, bool) {
        let state = self.state.lock();
        let (has_records, has_transfers) = (state.has_records(), state.protocol.network.transfers > 0);
        drop(state);
        if has_records {
            self.with(State::read_arena);
        }
        (has_records, has_transfers)
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.state.lock().protocol.is_busy()
    }

    pub(crate) fn end_cause(&self) -> Option<Error> {
        self.state.lock().protocol.end_cause().cloned()
    }

    pub(crate) fn abort(self: &Arc<Self>, cause: Error) {
        self.with(|state| state.protocol.abort(cause));
    }

    /// As [`Protocol::finish_launched`].
    pub(crate) fn finish_on_gpu(self: &Arc<Self>, id: CollectiveId, result: Option<Result<Outcome>>) {
        self.with(|state| state.protocol.finish_launched(id, result));
    }

    pub(crate) fn clock_offset(&self) -> i64 {
        self.state.lock().protocol.clock_offset()
    }

    pub(crate) fn timeline_tag(&self) -> Tag {
        wire::tag(self.channel, self.rank, Kind::Timeline)
    }

    pub(crate) fn receive(self: &Arc<Self>, message: Incoming) {
        self.with(|state| self.deliver(state, message));
    }

    pub(crate) fn connection_closed(self: &Arc<Self>, rank: Rank, peer: &Peer) {
        self.with(|state| state.protocol.network.connection_closed(rank, peer));
    }

    /// A send has ended: of data, or else of an ordered message.
    pub(super) fn sent(self: &Arc<Self>, token: Option<Token>) {
        self.with(|State { protocol, .. }| match token {
            Some(token) => {
                protocol.network.transfers -= 1;
                protocol.sent(token);
            }
            None => protocol.network.ordered_in_flight -= 1,
        });
    }

    pub(super) fn fetched(self: &Arc<Self>, token: Token, peer: &Peer, result: Result<()>) {
        self.with(|State { protocol, .. }| {
            let links = &mut protocol.network;
            links.transfers -= 1;
            let result = result
                .map_err(|error| if peer.failure().is_some() { links.cause_of_loss(peer) } else { error });
            protocol.fetched(token, result);
        });
    }

    fn deliver(self: &Arc<Self>, state: &mut State, message: Incoming) {
        let (from, kind) = wire::parse(message.tag);
        let peer = message.peer.clone();
        if from >= self.size || from == self.rank {
            let problem = format!("{} has another list of the group's members", peer.name());
            return state.protocol.abort(Code::FailedPrecondition.because(problem));
        }
        state.protocol.network.learn_connection(from, &peer);
        if let Kind::Timeline = kind {
            return timeline::receive(message, Some(self.clone()));
        }
        match (kind, message.body) {
            (Kind::Timeline, _) => {}
            (Kind::Data(header, last_start), body) => {
                state.protocol.data(from, header, last_start, body.into())
            }
            (Kind::Ordered(number), Body::Data(data)) => state.receive_ordered(from, number, &data),
            (Kind::Ordered(number), Body::Offer(offer)) => {
                let this = self.clone();
                // If either fails, so does the connection, or the endpoint is closing.
                let _ = offer.receive(move |data| match data {
                    Ok(data) => _ = this.with(|state| state.receive_ordered(from, number, &data)),
                    Err(_) if peer.failure().is_some() => {}
                    Err(cause) => _ = this.with(|state| state.protocol.abort(cause)),
                });
            }
        }
    }

    fn process_events(self: &Arc<Self>, state: &mut State) {
        loop {
            state.protocol.flush();
            if let Some(worker) = &state.gpu {
                state.protocol.launched.drain(..).for_each(|job| worker.send(job));
            }
            if state.protocol.end_cause().is_some() {
                state.protocol.network.dial_all();
            }
            if state.protocol.network.events.is_empty() {
                match self.keep_progress(state) {
                    Err(cause) if state.protocol.end_cause().is_none() => state.protocol.abort(cause),
                    _ => return,
                }
            }
            while let Some(event) = state.protocol.network.events.pop_front() {
                match event {
                    Event::Sent(token) => state.protocol.sent(token),
                    Event::Lost(rank, cause) => {
                        // What it wrote before it went is still good.
                        state.read_arena();
                        state.protocol.lost(rank, cause);
                    }
                }
            }
        }
    }

    /// Makes sure that a timer and some thread will look at what is pending.
    fn keep_progress(self: &Arc<Self>, state: &mut State) -> Result<()> {
        let is_sending = state.protocol.network.ordered_in_flight > 0;
        state.sending_since = is_sending.then(|| state.sending_since.unwrap_or_else(Instant::now));
        let has_suspects = !state.protocol.network.suspects.is_empty();
        if state.timer.is_none() && (state.protocol.is_busy() || is_sending || has_suspects) {
            self.start_timer(state)?;
        }
        if self.pollers.load(SeqCst) > 0
            || !state.protocol.is_busy()
            || state.protocol.network.readers.is_empty()
        {
            return Ok(());
        }
        if !state.has_background_thread {
            self.spawn_background_thread()?;
            state.has_background_thread = true;
        }
        self.doorbells.arm(Sleeper::Background);
        if state.has_records() {
            self.doorbells.ring(&[Sleeper::Background]);
        }
        Ok(())
    }

    fn start_timer(self: &Arc<Self>, state: &mut State) -> Result<()> {
        let this = Arc::downgrade(self);
        let timer = Timer::start(TICK, move || {
            if let Some(this) = this.upgrade() {
                this.tick();
            }
        })?;
        state.timer = Some((timer, state.protocol.next_id()));
        Ok(())
    }

    fn tick(self: &Arc<Self>) {
        self.with(|state| {
            let now = Instant::now();
            state.protocol.tick(now);
            state.protocol.network.tick(now);
            // While collectives keep coming it runs on, so that none of them has to start it.
            if state.timer.take().is_some_and(|(_, next_id)| next_id != state.protocol.next_id()) {
                let _ = self.start_timer(state);
            }
        });
    }

    /// Returns the cause of the group's end, once.
    fn close_if_over(&self, state: &mut State) -> Option<Error> {
        let cause =
            state.protocol.end_cause().filter(|_| !state.protocol.is_busy() && !state.is_closing)?.clone();
        state.is_closing = true;
        state.protocol.network.close();
        if let Some(worker) = &mut state.gpu {
            worker.stop();
        }
        Some(cause)
    }
}

impl State {
    fn has_delivered(&self) -> bool {
        self.sending_since.is_none_or(|since| since.elapsed() >= DELIVERY_TIMEOUT)
    }

    fn has_records(&self) -> bool {
        self.protocol.network.readers.iter().any(|(_, reader, _)| reader.has_records())
    }

    /// Delivers all that had been written when it began.
    pub(super) fn read_arena(&mut self) {
        for index in 0..self.protocol.network.readers.len() {
            for _ in 0..self.protocol.network.readers[index].1.capacity() {
                let (from, reader, counters) = &mut self.protocol.network.readers[index];
                match reader.read() {
                    Ok(Some((header, last_start, record))) => {
                        counters.received(record.len() as u64);
                        let from = *from;
                        self.protocol.data(from, header, last_start, Received::Arena(record));
                    }
                    Ok(None) => break,
                    Err(cause) => return self.protocol.abort(cause),
                }
            }
        }
    }

    fn receive_ordered(&mut self, from: Rank, number: u64, bytes: &[u8]) {
        let ordered = match Ordered::decode(bytes) {
            Ok(ordered) => ordered,
            Err(cause) => return self.protocol.abort(cause),
        };
        for ordered in self.protocol.network.put_in_order(from, number, ordered) {
            match ordered {
                Ordered::Hello => {}
                Ordered::Arena(address) => self.protocol.network.open_writer(from, &address),
                Ordered::User(bytes) => self.user_messages.push((from, bytes)),
                Ordered::Control(control) => {
                    // It must not overtake the data that was sent before it.
                    self.read_arena();
                    self.protocol.control(from, control);
                }
            }
        }
    }
}

/// There is none for a rank that is alone on its host. Without one, the connections carry all.
fn create_arena(node: &Node, own: &Member, members: &[Member]) -> Option<Arena> {
    let neighbours = members.iter().filter(|member| member.host == own.host).count();
    if neighbours == 1 || !own.may_share_memory {
        return None;
    }
    let arena = Arena::create(neighbours, node.runtime.settings().checksum);
    arena.inspect_err(|cause| tracing::info!("cannot make an arena for collectives: {cause}")).ok()
}

pub(crate) fn panicked() -> Error {
    Code::Internal.because("the group has stopped after a fault in tfwire")
}
