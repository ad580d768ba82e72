//! One port's share of a link: reads and writes in both directions, and the repair after one fails.

use std::collections::VecDeque;
use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use tfwire_api::{Access, Context, Error, ErrorKind, OpId, Result, Segment};

use crate::ibv::{CompletionQueue, Domain, Fault, QueuePair, Region, Rights, Role, Work};
use crate::pins::{Pinned, Pins};
use crate::port::Port;
use crate::probe::{Attempt, PROBE};
use crate::route::Route;
use crate::wire::{PSN_MASK, RailOffer};

/// The bytes under way at which a rail takes no more, so that a faster one gets them.
const MAX_LOAD: usize = 8 << 20;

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
/// The cycle is `Closed → Probing → Ready → Faulted → Closed`. Only a failed probe or verb leaves it.
enum State {
    /// It waits for the peer's offer, or for its word that the responder is reset.
    Closed,
    Probing(Attempt),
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
    peer: Option<(Route, RailOffer)>,
    state: State,
    psn: u32,
    /// Counts the requester's resets. It tags requests, so that late completions are recognised.
    epoch: u64,
    under_way: VecDeque<(Piece, Arc<Region>)>,
    load: usize,
}

impl Rail {
    pub(crate) fn new(port: &Arc<Port>, pins: &Pins, psn: u32) -> Result<Self> {
        let (depth, peer_domain) = (port.queue_depth(), port.new_domain()?);
        let completions = port.new_completion_queue(depth + 1)?;
        Ok(Self {
            requester: port.new_queue_pair(&port.domain, &completions, Role::Requester { depth })?,
            responder: port.new_queue_pair(&peer_domain, &completions, Role::Responder)?,
            beacon: pins.allocate(&peer_domain, PROBE, Rights::RemoteRead)?,
            probe_target: pins.allocate(&port.domain, PROBE, Rights::LocalWrite)?,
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
            address: (&self.port.choice).into(),
            requester: self.requester.number(),
            responder: self.responder.number(),
            beacon_address: self.beacon.memory().data.expose_provenance() as u64,
            beacon_key: self.beacon.region.remote_key(),
        }
    }

    /// Connects both queue pairs and starts the probe. If that fails, the rail is retired.
    pub(crate) fn connect(&mut self, theirs: RailOffer, their_psn: u32) {
        match self.port.route_to(&theirs.address) {
            Ok(route) => self.peer = Some((route, theirs)),
            Err(error) => return self.state = State::Retired(error),
        }
        self.open_responder(their_psn);
        self.open_requester();
    }

    /// Makes the responder as new, for a requester whose packets start at `their_psn`.
    pub(crate) fn open_responder(&mut self, their_psn: u32) {
        let Some((route, theirs)) = &self.peer else { return };
        let responder = &mut self.responder;
        if let Err(cause) =
            responder.reset().and_then(|()| responder.connect(route, theirs.requester, 0, their_psn))
        {
            self.retire(&cause);
        }
    }

    /// Puts a closed requester to the probe.
    pub(crate) fn open_requester(&mut self) {
        if let State::Closed = self.state {
            self.probe(Attempt::first(Instant::now()));
        }
    }

    /// Gives a probe that is under way its whole time again.
    pub(crate) fn extend_probe(&mut self) {
        if let State::Probing(attempt) = &mut self.state {
            attempt.extend(Instant::now());
        }
    }

    /// After a fault, once: the packet number at which the peer is to reopen its responder.
    pub(crate) fn take_reopen_request(&mut self) -> Option<u32> {
        matches!(self.state, State::Faulted).then(|| {
            self.state = State::Closed;
            self.psn
        })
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
            Access::Write => Work::Write { from: (&region, memory), address, key },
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
                _ if done.tag != self.epoch => {}
                (State::Probing(_), Ok(())) => self.state = State::Ready,
                (&State::Probing(attempt), Err(fault)) => self.probe_after(attempt, &fault),
                (_, Ok(())) => self.finish_oldest(Outcome::Moved, &mut report),
                (_, Err(fault)) => self.recover(fault, &mut report)?,
            }
        }
        if let State::Probing(attempt) = self.state
            && attempt.is_overdue(Instant::now())
        {
            self.probe_after(attempt, &"no answer");
        }
        Ok(!batch.is_empty())
    }

    /// Says whether the device has stopped, for us and for the peer.
    pub(crate) fn stop(&mut self) -> bool {
        self.requester.destroy() & self.responder.destroy()
    }

    /// One refused key, as after a cancelled step, stops the queue pairs at both ends.
    fn recover(&mut self, fault: Fault, report: &mut impl FnMut(Piece, Outcome)) -> Result<()> {
        self.reset_requester().context(ErrorKind::Broken, "resetting a queue pair")?;
        let cause = format!("a read or write on {} has failed: {fault}", self.port.choice.port);
        self.finish_oldest(Outcome::Failed(ErrorKind::Refused.because(cause)), report);
        while !self.under_way.is_empty() {
            self.finish_oldest(Outcome::Returned, report);
        }
        // Packets of the old connection may still be on their way.
        self.psn = random_psn()?;
        if self.is_ready() {
            self.state = State::Faulted;
        }
        Ok(())
    }

    fn finish_oldest(&mut self, outcome: Outcome, report: &mut impl FnMut(Piece, Outcome)) {
        if let Some((piece, _region)) = self.under_way.pop_front() {
            self.load -= piece.len;
            report(piece, outcome);
        }
    }

    fn reset_requester(&mut self) -> io::Result<()> {
        self.epoch += 1;
        self.requester.reset()
    }

    fn probe_after(&mut self, failed: Attempt, cause: &dyn Display) {
        match failed.next(Instant::now()) {
            Some(attempt) => self.probe(attempt),
            None => self.retire(cause),
        }
    }

    /// Every attempt has the same packet numbers, so a responder that saw one answers the next again.
    fn probe(&mut self, attempt: Attempt) {
        self.state = State::Probing(attempt);
        let Some((route, theirs)) = self.peer else { return };
        let posted = self.reset_requester().and_then(|()| {
            self.requester.connect(&route, theirs.responder, self.psn, 0)?;
            let into = (&self.probe_target.region, self.probe_target.memory());
            let work = Work::Read { into, address: theirs.beacon_address, key: theirs.beacon_key };
            // SAFETY: the target outlives the queue pair, and nobody looks at it.
            unsafe { self.requester.post(self.epoch, work) }
        });
        if let Err(cause) = posted {
            self.retire(&cause);
        }
    }

    fn retire(&mut self, cause: &dyn Display) {
        let Some((_, theirs)) = &self.peer else { return };
        self.state = State::Retired(ErrorKind::Unreachable.because(format!(
            "{} ({}) does not reach {}: {cause}; check RDMA_DEVICE, RDMA_GID_INDEX and RDMA_MTU at both ends",
            self.port.choice.port,
            self.offer().address,
            theirs.address
        )));
    }
}

/// A first packet number. Queue pair numbers are reused, so only this keeps stray packets out.
pub(crate) fn random_psn() -> Result<u32> {
    Ok(getrandom::u32().context(ErrorKind::Broken, "drawing a packet number")? & PSN_MASK)
}
