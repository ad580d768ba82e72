//! A rail: the queue pairs of a link on one port. It carries RDMA reads and writes in both directions, and is
//! repaired after one of them fails.

use std::collections::VecDeque;
use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tfwire_api::{Access, Context, Error, ErrorKind, OpId, Result, Segment};

use super::wire::{PSN_MASK, RailInfo};
use crate::ibv::{
    CompletionQueue, Domain, Fault, PairRole, QueuePair, Region, Rights, Route, SETUP_TRIES, WorkRequest,
};
use crate::memory::registration::{Pinned, Registrar};
use crate::ports::port::Port;
use crate::ports::route::Address;

/// A rail takes no more chunks at this many bytes in flight, so that a faster rail gets them.
const MAX_LOAD: usize = 8 << 20;
/// The bytes that a probe reads: the largest packet there is, since a switch may drop only those.
const PROBE: usize = 4096;
/// A device waits for seconds before it resends a lost packet, unless a later packet reveals the gap. So a
/// probe makes up to this many reads, each after `PROBE_INTERVAL` without a response.
const PROBE_READS: u32 = 8;
const PROBE_INTERVAL: Duration = Duration::from_millis(250);
/// Few, since a repair connects on the endpoint's thread and so blocks every peer.
const REPAIR_TRIES: u32 = 2;
/// Set in the tags of a probe's reads.
const PROBING: u64 = 1 << 63;

/// A slice of a posted read or write.
#[derive(Clone, Copy)]
pub(crate) struct Chunk {
    pub id: OpId,
    pub offset: usize,
    pub len: usize,
}

pub(crate) enum Outcome {
    Transferred,
    Failed(Error),
    /// It was queued behind a chunk that failed, and can be retried.
    Retry,
}

/// The state of the requester. The peer tracks the responder's.
///
/// The cycle is `Closed → Probing → Ready → Faulted → Closed`. A queue pair is never reset, since some
/// cards cannot do that: a fault is repaired with new ones.
enum State {
    /// It waits for the peer's responder to be connected.
    Closed,
    Probing {
        reads: u32,
        next: Instant,
    },
    Ready,
    /// A request has failed, and the peer has not been asked for a new responder yet.
    Faulted,
    Retired(Error),
}

pub(crate) struct Rail {
    // The queue pairs are dropped before the regions that they use.
    requester: QueuePair,
    responder: QueuePair,
    pub completions: CompletionQueue,
    pub port: Arc<Port>,
    /// The responder's domain. All that is registered in it is for this peer.
    pub peer_domain: Arc<Domain>,
    probe_source: Pinned,
    probe_target: Pinned,
    peer: Option<(Address, Route, RailInfo)>,
    state: State,
    psn: u32,
    /// Counts the rail's requesters. Requests are tagged with it, so that late completions of an old one are
    /// ignored.
    generation: u64,
    in_flight: VecDeque<(Chunk, Arc<Region>)>,
    load: usize,
}

impl Rail {
    pub(crate) fn new(port: &Arc<Port>, registrar: &Registrar, psn: u32) -> Result<Self> {
        let peer_domain = port.new_domain()?;
        // With room for a failed requester's completions, which may still be there when the next one probes.
        let completions = port.new_completion_queue(port.queue_depth() + 2 * PROBE_READS)?;
        Ok(Self {
            requester: new_requester(port, &completions)?,
            responder: port.new_queue_pair(&peer_domain, &completions, PairRole::Responder)?,
            probe_source: registrar.allocate(&peer_domain, PROBE, Rights::RemoteRead)?,
            probe_target: registrar.allocate(&port.domain, PROBE, Rights::LocalWrite)?,
            completions,
            port: port.clone(),
            peer_domain,
            peer: None,
            state: State::Closed,
            psn,
            generation: 0,
            in_flight: VecDeque::new(),
            load: 0,
        })
    }

    pub(crate) fn info(&self) -> RailInfo {
        RailInfo {
            requester: self.requester.number(),
            responder: self.responder.number(),
            probe_address: self.probe_source.memory().data.expose_provenance() as u64,
            probe_key: self.probe_source.region.remote_key(),
        }
    }

    /// Connects both queue pairs, which may block for seconds. If that fails, the rail is retired.
    pub(crate) fn connect(&mut self, address: Address, theirs: RailInfo, their_psn: u32) {
        let route = match self.port.route_to(&address) {
            Ok(route) => route,
            Err(error) => {
                self.state = State::Retired(error);
                return;
            }
        };
        self.peer = Some((address, route, theirs));
        let connected = self.responder.connect(&route, theirs.requester, (0, their_psn), SETUP_TRIES);
        let connected = connected
            .and_then(|()| self.requester.connect(&route, theirs.responder, (self.psn, 0), SETUP_TRIES));
        if let Err(cause) = connected {
            self.retire(&cause);
        }
    }

    /// Starts to probe the path with a read. The peer's responder must be connected.
    pub(crate) fn start_probe(&mut self) {
        if let State::Closed = self.state {
            self.probe(0);
        }
    }

    /// After a fault, once: the new requester and its first packet number, for the peer to reopen its
    /// responder.
    pub(crate) fn take_reopen_request(&mut self) -> Option<(u32, u32)> {
        if !matches!(self.state, State::Faulted) {
            return None;
        }
        self.state = State::Closed;
        Some((self.requester.number(), self.psn))
    }

    /// Replaces the responder, and returns the new one's number. If that fails, the rail is retired.
    pub(crate) fn reopen_responder(&mut self, requester: u32, their_psn: u32) -> Option<u32> {
        let (_, route, _) = self.peer?;
        match self.replace_responder(&route, requester, their_psn) {
            Ok(()) => Some(self.responder.number()),
            Err(cause) => {
                self.retire(&cause);
                None
            }
        }
    }

    fn replace_responder(&mut self, route: &Route, requester: u32, their_psn: u32) -> io::Result<()> {
        let responder = self.port.new_queue_pair(&self.peer_domain, &self.completions, PairRole::Responder);
        self.responder = responder.map_err(io::Error::other)?;
        self.responder.connect(route, requester, (0, their_psn), REPAIR_TRIES)
    }

    pub(crate) fn reopen_requester(&mut self, responder: u32) {
        let (State::Closed, Some((_, route, _))) = (&self.state, self.peer) else { return };
        match self.requester.connect(&route, responder, (self.psn, 0), REPAIR_TRIES) {
            Ok(()) => self.probe(0),
            Err(cause) => self.retire(&cause),
        }
    }

    pub(crate) fn is_probing(&self) -> bool {
        matches!(self.state, State::Probing { .. })
    }

    /// Whether `poll` has chunks to return.
    pub(crate) fn has_work(&self) -> bool {
        self.retirement().is_some() && !self.in_flight.is_empty()
    }

    pub(crate) fn is_ready(&self) -> bool {
        matches!(self.state, State::Ready)
    }

    /// Why it will never be ready again, if that is so.
    pub(crate) fn retirement(&self) -> Option<&Error> {
        if let State::Retired(error) = &self.state { Some(error) } else { None }
    }

    /// The bytes in flight.
    pub(crate) fn load(&self) -> usize {
        self.load
    }

    pub(crate) fn has_room(&self) -> bool {
        self.is_ready() && self.load < MAX_LOAD && self.in_flight.len() < self.port.queue_depth() as usize
    }

    /// Posts `chunk`, which is `memory` here, and `address` under `key` at the peer.
    ///
    /// # Safety
    /// `memory` stays valid and untouched until the chunk has an outcome or the rail has stopped.
    pub(crate) unsafe fn issue(
        &mut self,
        chunk: Chunk,
        access: Access,
        (region, memory): (Arc<Region>, Segment),
        (address, key): (u64, u32),
    ) -> Result<()> {
        let work = match access {
            Access::Read => WorkRequest::Read { into: (&region, memory), address, key },
            Access::Write => WorkRequest::Write { from: (&region, memory), address, key, immediate: None },
        };
        // SAFETY: by the caller; `in_flight` holds the region.
        unsafe { self.requester.post(self.generation, work) }
            .context(ErrorKind::Broken, "posting a read or write")?;
        self.in_flight.push_back((chunk, region));
        self.load += chunk.len;
        Ok(())
    }

    /// Reports the chunks that have ended, and returns whether anything happened.
    pub(crate) fn poll(&mut self, mut report: impl FnMut(Chunk, Outcome)) -> Result<bool> {
        let batch = self.completions.poll().context(ErrorKind::Broken, "polling for reads and writes")?;
        for done in &batch {
            match (&self.state, done.status) {
                _ if done.tag & !PROBING != self.generation => {}
                (State::Retired(_), _) => {}
                (State::Probing { .. }, Ok(())) => self.state = State::Ready,
                (State::Probing { .. }, Err(fault)) => self.retire(&fault),
                (_, Ok(())) if done.tag & PROBING != 0 => {}
                (_, Ok(())) => self.finish_oldest(Outcome::Transferred, &mut report),
                (_, Err(fault)) => self.recover(fault, &mut report)?,
            }
        }
        if let State::Probing { reads, next } = self.state
            && Instant::now() >= next
        {
            self.probe(reads);
        }
        if self.has_work() {
            self.return_chunks(None, &mut report)?;
        }
        Ok(!batch.is_empty())
    }

    /// Returns whether the device has stopped accessing memory, for us and for the peer.
    pub(crate) fn stop(&mut self) -> bool {
        let is_requester_gone = self.requester.destroy();
        let is_responder_gone = self.responder.destroy();
        is_requester_gone && is_responder_gone
    }

    /// Stops using the rail for good, keeping the first cause. The next `poll` returns its chunks.
    pub(crate) fn retire(&mut self, cause: &dyn Display) {
        let (None, Some((theirs, ..))) = (self.retirement(), &self.peer) else { return };
        self.state = State::Retired(ErrorKind::Unreachable.because(format!(
            "{} ({}) does not reach {theirs}: {cause}; check RDMA_DEVICE, RDMA_GID_INDEX and \
             RDMA_MTU at both ends",
            self.port.selected.port,
            Address::from(&self.port.selected),
        )));
    }

    /// Replaces the requester. One refused key, as after a cancelled step, stops the queue pairs at both
    /// ends.
    fn recover(&mut self, fault: Fault, report: &mut impl FnMut(Chunk, Outcome)) -> Result<()> {
        let cause = format!("a read or write on {} has failed: {fault}", self.port.selected.port);
        self.return_chunks(Some(ErrorKind::Refused.because(cause)), report)?;
        // Packets of the old connection may still be on their way.
        self.psn = random_psn()?;
        match new_requester(&self.port, &self.completions) {
            Ok(requester) => {
                self.requester = requester;
                self.state = State::Faulted;
            }
            Err(cause) => self.retire(&cause),
        }
        Ok(())
    }

    /// Destroys the requester and reports all its chunks: the oldest with `failure`, if there is one.
    fn return_chunks(
        &mut self,
        failure: Option<Error>,
        report: &mut impl FnMut(Chunk, Outcome),
    ) -> Result<()> {
        if !self.requester.destroy() {
            return Err(ErrorKind::Broken.because("a queue pair cannot be destroyed"));
        }
        self.generation += 1;
        if let Some(failure) = failure {
            self.finish_oldest(Outcome::Failed(failure), report);
        }
        while !self.in_flight.is_empty() {
            self.finish_oldest(Outcome::Retry, report);
        }
        Ok(())
    }

    fn finish_oldest(&mut self, outcome: Outcome, report: &mut impl FnMut(Chunk, Outcome)) {
        if let Some((chunk, _region)) = self.in_flight.pop_front() {
            self.load -= chunk.len;
            report(chunk, outcome);
        }
    }

    /// Posts another read of the probe, after `reads` have gone unanswered.
    fn probe(&mut self, reads: u32) {
        let Some((.., theirs)) = self.peer else { return };
        if reads == PROBE_READS {
            return self.retire(&"no answer");
        }
        self.state = State::Probing { reads: reads + 1, next: Instant::now() + PROBE_INTERVAL };
        let into = (&self.probe_target.region, self.probe_target.memory());
        let work = WorkRequest::Read { into, address: theirs.probe_address, key: theirs.probe_key };
        // SAFETY: the target outlives the queue pair, and nobody looks at it.
        if let Err(cause) = unsafe { self.requester.post(self.generation | PROBING, work) } {
            self.retire(&cause);
        }
    }
}

fn new_requester(port: &Port, completions: &CompletionQueue) -> Result<QueuePair> {
    port.new_queue_pair(
        &port.domain,
        completions,
        PairRole::Requester { depth: port.queue_depth() + PROBE_READS },
    )
}

/// A first packet sequence number. Queue pair numbers are reused, so only this keeps stray packets out.
pub(crate) fn random_psn() -> Result<u32> {
    Ok(getrandom::u32().context(ErrorKind::Broken, "drawing a packet number")? & PSN_MASK)
}
