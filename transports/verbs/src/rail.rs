//! One port's share of a link: reads and writes in both directions, and the repair after one fails.

use std::collections::VecDeque;
use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tfwire_api::{Access, Context, Error, ErrorKind, OpId, Result, Segment};

use crate::ibv::{CompletionQueue, Domain, Fault, QueuePair, Region, Rights, Role, SETUP_TRIES, Work};
use crate::port::Port;
use crate::registration::{Pinned, Registrar};
use crate::route::{Address, Route};
use crate::wire::{PSN_MASK, RailOffer};

/// The bytes under way at which a rail takes no more, so that a faster one gets them.
const MAX_LOAD: usize = 8 << 20;
/// The bytes that a probe reads: the largest packet there is, since a switch may drop only those.
const PROBE: usize = 4096;
/// A device waits for seconds before it repeats a lost packet, unless a later one shows the gap. So a
/// probe is this many reads, each after this long without an answer.
const PROBE_READS: u32 = 8;
const PROBE_INTERVAL: Duration = Duration::from_millis(250);
/// A repair holds up every peer while it connects.
const REPAIR_TRIES: u32 = 2;
/// Set in the tags of a probe's reads.
const PROBING: u64 = 1 << 63;

/// A part of a posted read or write.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub id: OpId,
    pub offset: usize,
    pub len: usize,
}

pub(crate) enum Outcome {
    Moved,
    Failed(Error),
    /// It was queued behind a piece that failed, and can be tried again.
    Returned,
}

/// The state of the requester. The responder's is the peer's concern.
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
    /// The peer has yet to be told.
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
    beacon: Pinned,
    probe_target: Pinned,
    peer: Option<(Address, Route, RailOffer)>,
    state: State,
    psn: u32,
    /// Counts the requesters that it has had. It tags requests, so that late completions are recognised.
    epoch: u64,
    under_way: VecDeque<(Piece, Arc<Region>)>,
    load: usize,
}

impl Rail {
    pub(crate) fn new(port: &Arc<Port>, registrar: &Registrar, psn: u32) -> Result<Self> {
        let peer_domain = port.new_domain()?;
        // What a failed requester has left may still be there when the next probes.
        let completions = port.new_completion_queue(port.queue_depth() + 2 * PROBE_READS)?;
        Ok(Self {
            requester: new_requester(port, &completions)?,
            responder: port.new_queue_pair(&peer_domain, &completions, Role::Responder)?,
            beacon: registrar.allocate(&peer_domain, PROBE, Rights::RemoteRead)?,
            probe_target: registrar.allocate(&port.domain, PROBE, Rights::LocalWrite)?,
            completions,
            port: port.clone(),
            peer_domain,
            peer: None,
            state: State::Closed,
            psn,
            epoch: 0,
            under_way: VecDeque::new(),
            load: 0,
        })
    }

    pub(crate) fn offer(&self) -> RailOffer {
        RailOffer {
            requester: self.requester.number(),
            responder: self.responder.number(),
            beacon_address: self.beacon.memory().data.expose_provenance() as u64,
            beacon_key: self.beacon.region.remote_key(),
        }
    }

    /// Connects both queue pairs, which may block for seconds. If that fails, the rail is retired.
    pub(crate) fn connect(&mut self, address: Address, theirs: RailOffer, their_psn: u32) {
        let route = match self.port.route_to(&address) {
            Ok(route) => route,
            Err(error) => return self.state = State::Retired(error),
        };
        self.peer = Some((address, route, theirs));
        let connected = self.responder.connect(&route, theirs.requester, (0, their_psn), SETUP_TRIES);
        let connected = connected
            .and_then(|()| self.requester.connect(&route, theirs.responder, (self.psn, 0), SETUP_TRIES));
        if let Err(cause) = connected {
            self.retire(&cause);
        }
    }

    /// Puts the requester to the probe. The peer's responder must be connected.
    pub(crate) fn start_probe(&mut self) {
        if let State::Closed = self.state {
            self.probe(0);
        }
    }

    /// After a fault, once: the new requester and its first packet number, for the peer to reopen its responder.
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
        let reopened = self.port.new_queue_pair(&self.peer_domain, &self.completions, Role::Responder);
        let reopened = reopened.map_err(io::Error::other).and_then(|responder| {
            self.responder = responder;
            self.responder.connect(&route, requester, (0, their_psn), REPAIR_TRIES)
        });
        reopened.inspect_err(|cause| self.retire(cause)).ok().map(|()| self.responder.number())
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

    /// Whether `poll` has pieces to give back.
    pub(crate) fn has_work(&self) -> bool {
        self.retirement().is_some() && !self.under_way.is_empty()
    }

    pub(crate) fn is_ready(&self) -> bool {
        matches!(self.state, State::Ready)
    }

    /// Why it will never be ready again, if that is so.
    pub(crate) fn retirement(&self) -> Option<&Error> {
        if let State::Retired(error) = &self.state { Some(error) } else { None }
    }

    /// The bytes under way.
    pub(crate) fn load(&self) -> usize {
        self.load
    }

    pub(crate) fn has_room(&self) -> bool {
        self.is_ready() && self.load < MAX_LOAD && self.under_way.len() < self.port.queue_depth() as usize
    }

    /// Moves `piece`, which is `memory` here and at `address` under `key` there.
    ///
    /// # Safety
    /// `memory` stays valid, and is left alone, until the piece has an outcome or the rail has stopped.
    pub(crate) unsafe fn issue(
        &mut self,
        piece: Piece,
        access: Access,
        (region, memory): (Arc<Region>, Segment),
        (address, key): (u64, u32),
    ) -> Result<()> {
        let work = match access {
            Access::Read => Work::Read { into: (&region, memory), address, key },
            Access::Write => Work::Write { from: (&region, memory), address, key, immediate: None },
        };
        // SAFETY: by the caller; `under_way` holds the region.
        unsafe { self.requester.post(self.epoch, work) }
            .context(ErrorKind::Broken, "posting a read or write")?;
        self.under_way.push_back((piece, region));
        self.load += piece.len;
        Ok(())
    }

    /// Reports the pieces that the device has let go of, and says whether anything happened.
    pub(crate) fn poll(&mut self, mut report: impl FnMut(Piece, Outcome)) -> Result<bool> {
        let batch = self.completions.poll().context(ErrorKind::Broken, "polling for reads and writes")?;
        for done in &batch {
            match (&self.state, done.status) {
                _ if done.tag & !PROBING != self.epoch => {}
                (State::Retired(_), _) => {}
                (State::Probing { .. }, Ok(())) => self.state = State::Ready,
                (State::Probing { .. }, Err(fault)) => self.retire(&fault),
                (_, Ok(())) if done.tag & PROBING != 0 => {}
                (_, Ok(())) => self.finish_oldest(Outcome::Moved, &mut report),
                (_, Err(fault)) => self.recover(fault, &mut report)?,
            }
        }
        if let State::Probing { reads, next } = self.state
            && Instant::now() >= next
        {
            self.probe(reads);
        }
        if self.has_work() {
            self.return_pieces(None, &mut report)?;
        }
        Ok(!batch.is_empty())
    }

    /// Says whether the device has stopped, for us and for the peer.
    pub(crate) fn stop(&mut self) -> bool {
        self.requester.destroy() & self.responder.destroy()
    }

    /// Gives the rail up for good. The first cause sticks, and the next `poll` gives its pieces back.
    pub(crate) fn retire(&mut self, cause: &dyn Display) {
        let (None, Some((theirs, ..))) = (self.retirement(), &self.peer) else { return };
        self.state = State::Retired(ErrorKind::Unreachable.because(format!(
            "{} ({}) does not reach {theirs}: {cause}; check RDMA_DEVICE, RDMA_GID_INDEX and RDMA_MTU at both ends",
            self.port.choice.port,
            Address::from(&self.port.choice),
        )));
    }

    /// One refused key, as after a cancelled step, stops the queue pairs at both ends.
    fn recover(&mut self, fault: Fault, report: &mut impl FnMut(Piece, Outcome)) -> Result<()> {
        let cause = format!("a read or write on {} has failed: {fault}", self.port.choice.port);
        self.return_pieces(Some(ErrorKind::Refused.because(cause)), report)?;
        // Packets of the old connection may still be on their way.
        self.psn = random_psn()?;
        match new_requester(&self.port, &self.completions) {
            Ok(requester) => (self.requester, self.state) = (requester, State::Faulted),
            Err(cause) => self.retire(&cause),
        }
        Ok(())
    }

    /// Destroys the requester and reports all that it held: the oldest with `failure`, if there is one.
    fn return_pieces(
        &mut self,
        failure: Option<Error>,
        report: &mut impl FnMut(Piece, Outcome),
    ) -> Result<()> {
        if !self.requester.destroy() {
            return Err(ErrorKind::Broken.because("a queue pair cannot be destroyed"));
        }
        self.epoch += 1;
        if let Some(failure) = failure {
            self.finish_oldest(Outcome::Failed(failure), report);
        }
        while !self.under_way.is_empty() {
            self.finish_oldest(Outcome::Returned, report);
        }
        Ok(())
    }

    fn finish_oldest(&mut self, outcome: Outcome, report: &mut impl FnMut(Piece, Outcome)) {
        if let Some((piece, _region)) = self.under_way.pop_front() {
            self.load -= piece.len;
            report(piece, outcome);
        }
    }

    /// Posts a further read of the probe, after so many have had no answer.
    fn probe(&mut self, reads: u32) {
        let Some((.., theirs)) = self.peer else { return };
        if reads == PROBE_READS {
            return self.retire(&"no answer");
        }
        self.state = State::Probing { reads: reads + 1, next: Instant::now() + PROBE_INTERVAL };
        let into = (&self.probe_target.region, self.probe_target.memory());
        let work = Work::Read { into, address: theirs.beacon_address, key: theirs.beacon_key };
        // SAFETY: the target outlives the queue pair, and nobody looks at it.
        if let Err(cause) = unsafe { self.requester.post(self.epoch | PROBING, work) } {
            self.retire(&cause);
        }
    }
}

fn new_requester(port: &Port, completions: &CompletionQueue) -> Result<QueuePair> {
    port.new_queue_pair(
        &port.domain,
        completions,
        Role::Requester { depth: port.queue_depth() + PROBE_READS },
    )
}

/// A first packet number. Queue pair numbers are reused, so only this keeps stray packets out.
pub(crate) fn random_psn() -> Result<u32> {
    Ok(getrandom::u32().context(ErrorKind::Broken, "drawing a packet number")? & PSN_MASK)
}
