//! The eager channel: messages, pushed with RDMA writes from a ring here into a ring at the peer.
//!
//! Both rings are registered once, so a message costs two copies and no registration.

use std::collections::VecDeque;
use std::sync::Arc;
use std::{io, slice};

use tfwire_api::{Completion, Context, Error, ErrorKind, OpId, Result, Segment, Segments};

use super::credits::{Credits, SPARE_RECEIVES};
use super::wire::{ChannelInfo, Header, MAX_SIGNAL, Signal};
use crate::ibv::{
    CompletionQueue, Domain, PairRole, QueuePair, Rights, Route, SETUP_TRIES, WorkCompletion, WorkRequest,
};
use crate::memory::registration::{self, Pinned, Registrar};
use crate::ports::port::Port;

/// A ring is allocated in slots of this size. A fragment is one RDMA write, of at most `FRAGMENT` slots.
const SLOT: usize = 8 << 10;
const FRAGMENT: u16 = 8;
const MIN_SLOTS: u16 = 2;
/// 1 MiB, which is 80 µs at 100 Gb/s.
const MAX_SLOTS: u16 = 128;
/// A link's rings take at most this fraction of the limit on locked memory, to leave room for other links.
const SHARE_OF_LIMIT: usize = 16;
/// The tag of every send. A receive's tag is the number of its buffer.
const SEND: u64 = u64::MAX;

/// A posted message: the memory yet to be copied, and the bytes that have been.
struct Message {
    id: OpId,
    rest: Segments,
    copied: usize,
}

impl Message {
    fn completion(&self) -> Completion {
        Completion { id: self.id, result: Ok(self.copied) }
    }
}

/// A fragment that waits in the ring for a posted receive.
struct Fragment {
    len: usize,
    is_last: bool,
}

/// A work request that has been posted and has not completed.
struct Sending {
    slots: u16,
    completion: Option<Completion>,
}

pub(crate) struct EagerChannel {
    // Dropped before the memory that it writes to.
    pair: QueuePair,
    pub completions: CompletionQueue,
    /// The ring that the peer writes. Its key covers nothing else.
    incoming: Pinned,
    /// The ring to send from, and then a buffer for a signal for each receive and each send.
    local: Pinned,
    capacity: u16,
    /// The slots in use in each ring: the smaller of the two sides' capacities.
    slots: u16,
    their_ring: (u64, u32),
    credits: Credits,

    outbox: VecDeque<Message>,
    signals: VecDeque<Signal>,
    sending: VecDeque<Sending>,
    slots_sending: u16,
    signals_sent: usize,
    next_out: u16,

    inbox: VecDeque<Message>,
    fragments: VecDeque<Fragment>,
    next_in: u16,
    failure: Option<Error>,
}

impl EagerChannel {
    /// `domain` must belong to this one peer.
    pub(crate) fn new(port: &Port, domain: &Arc<Domain>, registrar: &Registrar) -> Result<Self> {
        let affordable =
            registration::limit().map_or(usize::MAX, |limit| limit / SHARE_OF_LIMIT / (2 * SLOT));
        let deepest = port.queue_depth().saturating_sub(SPARE_RECEIVES.into()) as usize;
        let mut capacity = affordable.min(deepest).clamp(MIN_SLOTS.into(), MAX_SLOTS.into()) as u16;
        let allocate = |capacity: u16| {
            let (ring, signals) = (usize::from(capacity) * SLOT, usize::from(2 * capacity + SPARE_RECEIVES));
            let incoming = registrar.allocate(domain, ring, Rights::RemoteWrite)?;
            Ok((incoming, registrar.allocate(domain, ring + signals * MAX_SIGNAL, Rights::LocalWrite)?))
        };
        let (incoming, local) = loop {
            match allocate(capacity) {
                Err::<_, Error>(_) if capacity > MIN_SLOTS => capacity = MIN_SLOTS.max(capacity / 2),
                rings => break rings?,
            }
        };
        let depth = capacity + SPARE_RECEIVES;
        let completions = port.new_completion_queue(2 * u32::from(depth))?;
        let mut channel = Self {
            pair: port.new_queue_pair(domain, &completions, PairRole::Messages { depth: depth.into() })?,
            completions,
            incoming,
            local,
            capacity,
            slots: 0,
            their_ring: (0, 0),
            credits: Credits::new(0),
            outbox: VecDeque::new(),
            signals: VecDeque::new(),
            sending: VecDeque::new(),
            slots_sending: 0,
            signals_sent: 0,
            next_out: 0,
            inbox: VecDeque::new(),
            fragments: VecDeque::new(),
            next_in: 0,
            failure: None,
        };
        for buffer in 0..depth.into() {
            channel.post_receive(buffer)?;
        }
        Ok(channel)
    }

    pub(crate) fn info(&self) -> ChannelInfo {
        ChannelInfo {
            pair: self.pair.number(),
            slots: self.capacity,
            ring_address: self.incoming.memory().data.expose_provenance() as u64,
            ring_key: self.incoming.region.remote_key(),
        }
    }

    /// It may block for seconds.
    pub(crate) fn connect(
        &mut self,
        route: &Route,
        theirs: &ChannelInfo,
        psns: (u32, u32),
    ) -> io::Result<()> {
        self.slots = self.capacity.min(theirs.slots);
        self.credits = Credits::new(self.slots);
        self.their_ring = (theirs.ring_address, theirs.ring_key);
        self.pair.connect(route, theirs.pair, psns, SETUP_TRIES)
    }

    /// # Safety
    /// The segments are host memory, valid until the send completes or the channel is dropped.
    pub(crate) unsafe fn send(&mut self, id: OpId, segments: &[Segment]) {
        self.outbox.push_back(Message { id, rest: Segments::new(segments), copied: 0 });
    }

    /// # Safety
    /// As for [`send`](Self::send), and they are writable.
    pub(crate) unsafe fn receive(&mut self, id: OpId, segments: &[Segment]) {
        self.inbox.push_back(Message { id, rest: Segments::new(segments), copied: 0 });
    }

    /// Queues a signal. It overtakes messages and needs no credit: if it finds no posted receive, the device
    /// retries until the peer has polled.
    pub(crate) fn signal(&mut self, signal: Signal) {
        self.signals.push_back(signal);
    }

    /// Moves at most a ring in each direction, and says whether anything moved.
    pub(crate) fn progress(
        &mut self,
        completed: &mut Vec<Completion>,
        signals: &mut Vec<Signal>,
    ) -> Result<bool> {
        let batch = self.completions.poll().context(ErrorKind::Broken, "polling for messages")?;
        for done in &batch {
            if let Err(cause) = self.handle_completion(done, completed, signals) {
                self.failure.get_or_insert(cause);
                break;
            }
        }
        let (moved, before) = (!batch.is_empty() || self.has_work(), completed.len());
        self.deliver(completed)?;
        if let Some(failure) = &self.failure {
            // Messages that arrived before the failure are still delivered. The core posts one receive at a
            // time, so the failure is reported only when nothing more completes.
            return if completed.len() > before { Ok(true) } else { Err(failure.clone()) };
        }
        while self.can_transmit() {
            self.transmit()?;
        }
        Ok(moved)
    }

    /// Whether `progress` would move something even without a completion.
    pub(crate) fn has_work(&self) -> bool {
        self.can_transmit() || !(self.inbox.is_empty() || self.fragments.is_empty())
    }

    /// Returns whether the device has stopped.
    pub(crate) fn stop(&mut self) -> bool {
        self.pair.destroy()
    }

    fn handle_completion(
        &mut self,
        done: &WorkCompletion,
        completed: &mut Vec<Completion>,
        signals: &mut Vec<Signal>,
    ) -> Result<()> {
        done.status.context(ErrorKind::Broken, "the queue pair for messages has failed")?;
        if done.tag == SEND {
            if let Some(Sending { slots, completion }) = self.sending.pop_front() {
                self.slots_sending -= slots;
                completed.extend(completion);
            }
            return Ok(());
        }
        let violation =
            || ErrorKind::Broken.because(format!("the peer sent a bad header, {:#x}", done.immediate));
        match Header::decode(done.immediate).ok_or_else(violation)? {
            Header::Fragment { len, is_last, credits } if self.fragments.len() < self.slots.into() => {
                self.fragments.push_back(Fragment { len, is_last });
                self.credits.regain(credits).ok_or_else(violation)?;
            }
            Header::Fragment { .. } => return Err(violation()),
            Header::Credit(credits) => self.credits.regain(credits).ok_or_else(violation)?,
            Header::Signal => {
                let buffer = self.signal_buffer(done.tag as usize);
                // SAFETY: the device is done with the buffer.
                let bytes = unsafe { slice::from_raw_parts(buffer.data, done.len.min(buffer.len)) };
                signals.push(Signal::decode(bytes).ok_or_else(violation)?);
            }
        }
        self.post_receive(done.tag as usize)
    }

    fn deliver(&mut self, completed: &mut Vec<Completion>) -> Result<()> {
        while let (Some(&Fragment { len, is_last }), Some(message)) =
            (self.fragments.front(), self.inbox.front_mut())
        {
            let slots = slots_for(len);
            if self.next_in + slots > self.slots {
                return Err(ErrorKind::Broken.because("the peer sent a fragment past the end of the ring"));
            }
            let fragment = self.incoming.memory().slice(usize::from(self.next_in) * SLOT, len);
            // SAFETY: the peer has no credit for these slots, and `receive` was promised the memory.
            let copied = unsafe { message.rest.fill_from(slice::from_raw_parts(fragment.data, len)) };
            message.copied += copied;
            if copied < len {
                let room = message.copied;
                return Err(
                    ErrorKind::Broken.because(format!("a message is longer than the {room} bytes for it"))
                );
            }
            if is_last {
                completed.push(message.completion());
                self.inbox.pop_front();
            }
            self.fragments.pop_front();
            self.next_in = (self.next_in + slots) % self.slots;
            self.credits.free_slots(slots);
        }
        Ok(())
    }

    /// The slots that the next fragment may take. They are free in both rings.
    fn room(&self) -> u16 {
        let free = self.credits.available().min(self.slots - self.slots_sending);
        free.min(self.slots - self.next_out).min(FRAGMENT)
    }

    fn can_transmit(&self) -> bool {
        let has_fragment = !self.outbox.is_empty() && self.room() > 0;
        self.sending.len() < self.slots.into()
            && (has_fragment || self.credits.is_due() || !self.signals.is_empty())
    }

    /// Sends a signal, else a fragment, else credit.
    fn transmit(&mut self) -> Result<()> {
        let (room, offset) = (usize::from(self.room()) * SLOT, usize::from(self.next_out) * SLOT);
        let (ring, region) = (self.local.memory(), &self.local.region);
        let mut sending = Sending { slots: 0, completion: None };
        let work = if let Some(signal) = self.signals.pop_front() {
            let (capacity, bytes) = (usize::from(self.capacity), signal.encode());
            let buffer =
                self.signal_buffer(capacity + usize::from(SPARE_RECEIVES) + self.signals_sent % capacity);
            self.signals_sent += 1;
            // SAFETY: there are more buffers than outstanding requests, so this one is free.
            let len = unsafe { Segments::new(&[buffer]).fill_from(&bytes) };
            WorkRequest::Send { from: (region, buffer.slice(0, len)), immediate: Header::Signal.encode() }
        } else if let Some(message) = self.outbox.front_mut().filter(|_| room > 0) {
            let slots = ring.slice(offset, room);
            // SAFETY: the device is done with these slots, and `send` was promised the memory.
            let len = unsafe { message.rest.drain_to(slice::from_raw_parts_mut(slots.data, slots.len)) };
            message.copied += len;
            let is_last = message.rest.is_empty();
            // The send completes only once the peer's device has it, so that closing the link cannot lose it.
            sending = Sending { slots: slots_for(len), completion: is_last.then(|| message.completion()) };
            if is_last {
                self.outbox.pop_front();
            }
            self.credits.spend(sending.slots);
            self.next_out = (self.next_out + sending.slots) % self.slots;
            let credits = self.credits.take_grant();
            let header = Header::Fragment { len, is_last, credits };
            let (address, key) = (self.their_ring.0.wrapping_add(offset as u64), self.their_ring.1);
            WorkRequest::Write {
                from: (region, slots.slice(0, len)),
                address,
                key,
                immediate: Some(header.encode()),
            }
        } else {
            let credits = self.credits.take_grant();
            WorkRequest::Send {
                from: (region, ring.slice(0, 0)),
                immediate: Header::Credit(credits).encode(),
            }
        };
        self.slots_sending += sending.slots;
        self.sending.push_back(sending);
        // SAFETY: the memory outlives the queue pair, and is not touched until the request has completed.
        unsafe { self.pair.post(SEND, work) }.context(ErrorKind::Broken, "posting a send")
    }

    /// An RDMA write with an immediate consumes a receive too, but does not touch its buffer.
    fn post_receive(&mut self, buffer: usize) -> Result<()> {
        let memory = self.signal_buffer(buffer);
        // SAFETY: the buffer outlives the queue pair, and is read only after its completion.
        let posted = unsafe { self.pair.post_receive(buffer as u64, &self.local.region, memory) };
        posted.context(ErrorKind::Broken, "posting a receive")
    }

    fn signal_buffer(&self, index: usize) -> Segment {
        self.local.memory().slice(usize::from(self.capacity) * SLOT + index * MAX_SIGNAL, MAX_SIGNAL)
    }
}

/// An empty fragment takes a slot too, since the slots also count the peer's receives.
fn slots_for(len: usize) -> u16 {
    len.div_ceil(SLOT).max(1) as u16
}
