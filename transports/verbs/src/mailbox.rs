//! Messages, copied fragment by fragment through slots that are registered once.

use std::collections::VecDeque;
use std::slice;

use tfwire_api::{Completion, Context, Error, ErrorKind, OpId, Result, Segment, Segments};

use crate::credits::{Credits, SPARE_SLOTS};
use crate::ibv::{CompletionQueue, Done, QueuePair, Rights, Role, Work};
use crate::pins::{self, Pinned, Pins};
use crate::port::Port;
use crate::route::Route;
use crate::wire::{Header, Offer, Signal};

/// The bytes in a slot, and so the most in a fragment.
const SLOT: usize = 8 << 10;
const MIN_WINDOW: u16 = 2;
const MAX_WINDOW: u16 = 64;
/// One link takes about this fraction of a limit on locked memory, to leave room for others.
const SHARE_OF_LIMIT: usize = 16;
/// The tag of every send. That of a receive is its slot.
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

/// A fragment that waits in its slot for a posted receive.
struct Arrival {
    slot: u16,
    len: usize,
    is_last: bool,
}

pub(crate) struct Mailbox {
    // Dropped before the slots that it writes to.
    pair: QueuePair,
    pub completions: CompletionQueue,
    /// [`depth`](Self::depth) slots to receive in, then a ring of `window` to send from.
    slots: Pinned,
    window: u16,
    credits: Credits,
    outbox: VecDeque<Message>,
    signals: VecDeque<Signal>,
    /// The sends that the device holds, each with the completion that it brings.
    unacknowledged: VecDeque<Option<Completion>>,
    /// Every send takes the next slot of the ring, if only to keep the count simple.
    next_slot: u16,
    inbox: VecDeque<Message>,
    arrivals: VecDeque<Arrival>,
    failure: Option<Error>,
}

impl Mailbox {
    pub(crate) fn new(port: &Port, pins: &Pins) -> Result<Self> {
        let affordable = pins::limit().map_or(usize::MAX, |limit| limit / SHARE_OF_LIMIT / (2 * SLOT));
        let deepest = port.queue_depth().saturating_sub(SPARE_SLOTS.into()) as usize;
        let mut window = affordable.min(deepest).clamp(MIN_WINDOW.into(), MAX_WINDOW.into()) as u16;
        let slots = loop {
            let len = usize::from(2 * window + SPARE_SLOTS) * SLOT;
            match pins.allocate(&port.domain, len, Rights::LocalWrite) {
                Err(_) if window > MIN_WINDOW => window = MIN_WINDOW.max(window / 2),
                slots => break slots?,
            }
        };
        let depth = u32::from(window + SPARE_SLOTS);
        let completions = port.new_completion_queue(2 * depth)?;
        let mut mailbox = Self {
            pair: port.new_queue_pair(&port.domain, &completions, Role::Messages { depth })?,
            completions,
            slots,
            window,
            credits: Credits::new(window, 0),
            outbox: VecDeque::new(),
            signals: VecDeque::new(),
            unacknowledged: VecDeque::new(),
            next_slot: 0,
            inbox: VecDeque::new(),
            arrivals: VecDeque::new(),
            failure: None,
        };
        (0..mailbox.depth()).try_for_each(|slot| mailbox.await_send(slot))?;
        Ok(mailbox)
    }

    pub(crate) fn number(&self) -> u32 {
        self.pair.number()
    }

    pub(crate) fn window(&self) -> u16 {
        self.window
    }

    pub(crate) fn connect(&mut self, route: &Route, psn: u32, theirs: &Offer) -> std::io::Result<()> {
        self.credits = Credits::new(self.window, theirs.window);
        self.pair.connect(route, theirs.mailbox, psn, theirs.psn)
    }

    /// # Safety
    /// The segments are host memory, valid until the send completes or the mailbox is dropped.
    pub(crate) unsafe fn send(&mut self, id: OpId, segments: &[Segment]) {
        self.outbox.push_back(Message { id, rest: Segments::new(segments), copied: 0 });
    }

    /// # Safety
    /// As for [`send`](Self::send), and they are writable.
    pub(crate) unsafe fn receive(&mut self, id: OpId, segments: &[Segment]) {
        self.inbox.push_back(Message { id, rest: Segments::new(segments), copied: 0 });
    }

    /// Queues a signal. It overtakes messages and needs no credit: should it find the spare slots
    /// taken, the device repeats it until the peer has polled.
    pub(crate) fn signal(&mut self, signal: Signal) {
        self.signals.push_back(signal);
    }

    /// Moves at most a window in each direction, and says whether anything moved.
    pub(crate) fn progress(
        &mut self,
        completed: &mut Vec<Completion>,
        mut on_signal: impl FnMut(Signal) -> Result<Option<Signal>>,
    ) -> Result<bool> {
        let batch = self.completions.poll().context(ErrorKind::Broken, "polling for messages")?;
        let reaped = batch.iter().try_for_each(|done| self.reap(done, completed, &mut on_signal));
        let (moved, before) = (!batch.is_empty() || self.has_work(), completed.len());
        self.failure = self.failure.take().or(reaped.err());
        self.deliver(completed)?;
        if let Some(failure) = &self.failure {
            // What arrived ahead of it is still good, and the core posts one receive at a time.
            return if completed.len() > before { Ok(true) } else { Err(failure.clone()) };
        }
        while self.can_transmit() {
            self.transmit()?;
        }
        Ok(moved)
    }

    /// Whether `progress` would move something even without a completion.
    pub(crate) fn has_work(&self) -> bool {
        self.can_transmit() || !(self.inbox.is_empty() || self.arrivals.is_empty())
    }

    /// Says whether the device has stopped.
    pub(crate) fn stop(&mut self) -> bool {
        self.pair.destroy()
    }

    fn reap(
        &mut self,
        done: &Done,
        completed: &mut Vec<Completion>,
        on_signal: &mut impl FnMut(Signal) -> Result<Option<Signal>>,
    ) -> Result<()> {
        done.status.context(ErrorKind::Broken, "the queue pair for messages has failed")?;
        if done.tag == SEND {
            completed.extend(self.unacknowledged.pop_front().flatten());
            return Ok(());
        }
        let violation =
            || ErrorKind::Broken.because(format!("the peer sent a bad header, {:#x}", done.immediate));
        let slot = done.tag as u16;
        match Header::decode(done.immediate).ok_or_else(violation)? {
            Header::Fragment { is_last, credits } => {
                self.arrivals.push_back(Arrival { slot, len: done.len, is_last });
                return self.credits.regain(credits).ok_or_else(violation);
            }
            Header::Credit(credits) => self.credits.regain(credits).ok_or_else(violation)?,
            Header::Signal(signal) => self.signals.extend(on_signal(signal)?),
        }
        self.await_send(slot)
    }

    fn deliver(&mut self, completed: &mut Vec<Completion>) -> Result<()> {
        while let Some(&Arrival { slot, len, is_last }) = self.arrivals.front() {
            let fragment = self.slot(slot).slice(0, len);
            let Some(message) = self.inbox.front_mut() else { break };
            // SAFETY: the device is done with the slot, and `receive` was promised the memory.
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
            self.arrivals.pop_front();
            self.await_send(slot)?;
            self.credits.owe();
        }
        Ok(())
    }

    fn can_transmit(&self) -> bool {
        let has_fragment = !self.outbox.is_empty() && self.credits.can_spend();
        self.unacknowledged.len() < self.window.into()
            && (has_fragment || self.credits.is_due() || !self.signals.is_empty())
    }

    /// Sends a signal, else a fragment, else credit.
    fn transmit(&mut self) -> Result<()> {
        let slot = self.slot(self.depth() + self.next_slot);
        let (header, len, completion) = if let Some(signal) = self.signals.pop_front() {
            (Header::Signal(signal), 0, None)
        } else if let Some(message) = self.outbox.front_mut().filter(|_| self.credits.can_spend()) {
            // SAFETY: the last send from this slot is acknowledged, and `send` was promised the memory.
            let len = unsafe { message.rest.drain_to(slice::from_raw_parts_mut(slot.data, slot.len)) };
            message.copied += len;
            let is_last = message.rest.is_empty();
            // Reported only once the peer's device has it, so that a close cannot take it back.
            let completion = is_last.then(|| message.completion());
            if is_last {
                self.outbox.pop_front();
            }
            self.credits.spend();
            (Header::Fragment { is_last, credits: self.credits.repay() }, len, completion)
        } else {
            (Header::Credit(self.credits.repay()), 0, None)
        };
        self.next_slot = (self.next_slot + 1) % self.window;
        self.unacknowledged.push_back(completion);
        let work = Work::Send { from: (&self.slots.region, slot.slice(0, len)), immediate: header.encode() };
        // SAFETY: the slots outlive the queue pair, and this one rests until its acknowledgement.
        unsafe { self.pair.post(SEND, work) }.context(ErrorKind::Broken, "posting a send")
    }

    fn await_send(&mut self, slot: u16) -> Result<()> {
        let memory = self.slot(slot);
        // SAFETY: the slots outlive the queue pair, and this one is read only after its completion.
        let posted = unsafe { self.pair.post_receive(slot.into(), &self.slots.region, memory) };
        posted.context(ErrorKind::Broken, "posting a receive")
    }

    fn depth(&self) -> u16 {
        self.window + SPARE_SLOTS
    }

    fn slot(&self, index: u16) -> Segment {
        self.slots.memory().slice(usize::from(index) * SLOT, SLOT)
    }
}
