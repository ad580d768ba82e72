//! A link: one mailbox, a rail for each port, and what the peer may reach through them.

use std::collections::HashMap;
use std::net::TcpStream;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll;
use tfwire_api::{
    Access, Capabilities, Completion, Context, ErrorKind, Exposed, Level, Link, MemoryKinds, Op, OpId,
    Result, Segment, Side, Wait,
};

use crate::ibv::{CompletionQueue, Region, Rights};
use crate::mailbox::Mailbox;
use crate::pins::Pins;
use crate::port::Port;
use crate::rail::{Rail, random_psn};
use crate::transfers::Transfers;
use crate::wire::{Key, Offer, Signal};

pub(crate) struct VerbsLink {
    side: Side,
    mailbox: Mailbox,
    /// Paired with the peer's in order. The first shares its port with the mailbox.
    rails: Vec<Rail>,
    /// A bit for each retired rail that the user has been told of.
    reported: u32,
    transfers: Transfers,
    /// A region for each rail. None is cached: a key must end with its exposure.
    exposed: HashMap<u64, Vec<Region>>,
    exposures: u64,
    pins: Arc<Pins>,
    psn: u32,
    /// Readable when any of the completion queues is.
    epoll: OwnedFd,
}

impl VerbsLink {
    pub(crate) fn new(side: Side, ports: &[Arc<Port>], pins: &Arc<Pins>) -> Result<Self> {
        let psn = random_psn()?;
        // The rails come first: the mailbox can make do with whatever locked memory is left.
        let rails = ports.iter().map(|port| Rail::new(port, pins, psn)).collect::<Result<_>>()?;
        let mut link = Self {
            side,
            mailbox: Mailbox::new(&ports[0], pins)?,
            rails,
            reported: 0,
            transfers: Transfers::default(),
            exposed: HashMap::new(),
            exposures: 0,
            pins: pins.clone(),
            psn,
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)
                .context(ErrorKind::Unusable, "creating an epoll")?,
        };
        for queue in completion_queues(&mut link.mailbox, &mut link.rails) {
            epoll::add(&link.epoll, queue, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
                .context(ErrorKind::Unusable, "watching a completion queue")?;
        }
        Ok(link)
    }

    /// Whether the first rail has passed its probe, or why it cannot.
    fn is_first_rail_ready(&self) -> Result<bool> {
        self.rails[0].retirement().cloned().map_or(Ok(self.rails[0].is_ready()), Err)
    }

    fn report_retirements(&mut self) {
        for (index, rail) in self.rails.iter().enumerate() {
            if let Some(why) = rail.retirement().filter(|_| self.reported & 1 << index == 0) {
                self.reported |= 1 << index;
                self.pins.host.log(Level::Warn, &format!("verbs goes on without one port: {why}"));
            }
        }
    }
}

impl Link for VerbsLink {
    fn offer(&mut self) -> Result<Vec<u8>> {
        let rails = self.rails.iter().map(Rail::offer).collect();
        Ok(Offer { psn: self.psn, mailbox: self.mailbox.number(), window: self.mailbox.window(), rails }
            .encode())
    }

    fn connect(&mut self, offer: &[u8], _socket: Option<TcpStream>) -> Result<()> {
        let theirs = Offer::decode(offer).ok_or_else(|| {
            ErrorKind::Unreachable.because("the peer's offer is damaged, or from another release of tfwire")
        })?;
        self.rails.truncate(theirs.rails.len());
        // Before the rails, so that a peer whose probe succeeds knows that it may send.
        let (port, address) = (&self.rails[0].port, &theirs.rails[0].address);
        self.mailbox
            .connect(&port.route_to(address)?, self.psn, &theirs)
            .context(ErrorKind::Unreachable, &format!("connecting {} to {address}", port.choice.port))?;
        for (rail, offer) in self.rails.iter_mut().zip(theirs.rails) {
            rail.connect(offer, theirs.psn);
        }
        self.is_first_rail_ready().map(drop)
    }

    /// The other rails join as their own probes succeed.
    fn is_connected(&mut self) -> Result<bool> {
        for rail in &mut self.rails {
            // The listener connects first, so silence may only mean that the dialer is busy. If the path
            // is dead the dialer says so, and the core has a deadline too.
            if self.side == Side::Listener {
                rail.extend_probe();
            }
            rail.poll(|_, _| {})?;
        }
        self.is_first_rail_ready()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { read: self.pins.kinds(), write: MemoryKinds::HOST, ..Capabilities::MESSAGES }
    }

    unsafe fn post(&mut self, id: OpId, op: Op<'_>) -> Result<()> {
        let part = |key, offset, local: Segment| {
            Key::decode(key, self.rails.len())?.narrow(offset, local.len as u64)
        };
        // SAFETY: the caller's promise is the same, and `close` stops the device.
        unsafe {
            match op {
                Op::Send(segments) => self.mailbox.send(id, segments),
                Op::Recv(segments) => self.mailbox.receive(id, segments),
                Op::Read { into, key, offset } => {
                    self.transfers.post(id, Access::Read, into, part(key, offset, into))
                }
                Op::Write { from, key, offset } => {
                    self.transfers.post(id, Access::Write, from, part(key, offset, from))
                }
            }
        }
        Ok(())
    }

    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<bool> {
        let mut moved = false;
        for (index, rail) in (0..).zip(&mut self.rails) {
            moved |= rail.poll(|piece, outcome| self.transfers.settle(piece, outcome, completions))?;
            if let Some(psn) = rail.take_reopen_request() {
                self.mailbox.signal(Signal::Reopen { rail: index, psn });
            }
        }
        moved |= self.mailbox.progress(completions, |signal| answer(&mut self.rails, signal))?;
        moved |= self.transfers.issue(&mut self.rails, &self.pins, completions)?;
        self.report_retirements();
        Ok(moved)
    }

    fn arm(&mut self) -> Result<Wait> {
        if self.mailbox.has_work() || self.transfers.has_work(&self.rails) {
            return Ok(Wait::Ready);
        }
        for queue in completion_queues(&mut self.mailbox, &mut self.rails) {
            if queue.arm().context(ErrorKind::Broken, "arming a completion queue")? {
                return Ok(Wait::Ready);
            }
        }
        Ok(Wait::readable(self.epoll.as_raw_fd()))
    }

    unsafe fn expose(&mut self, memory: Segment, access: Access) -> Result<Exposed> {
        if !self.pins.kinds().contains(memory.kind) || memory.len == 0 {
            let Segment { len, kind, .. } = memory;
            return Err(
                ErrorKind::Refused.because(format!("verbs cannot expose {len} bytes of {kind} memory"))
            );
        }
        let rights = if access == Access::Read { Rights::RemoteRead } else { Rights::RemoteWrite };
        // SAFETY: the caller keeps the memory until `withdraw` or `close`, which drop the regions.
        let register = |rail: &Rail| unsafe { self.pins.register(&rail.peer_domain, memory, rights) };
        let regions = self.rails.iter().map(register).collect::<Result<Vec<_>>>();
        let regions = regions.inspect_err(|refusal| self.pins.warn_of_staging(memory, refusal))?;
        let key = Key {
            address: memory.data.expose_provenance() as u64,
            len: memory.len as u64,
            by_rail: regions.iter().map(Region::remote_key).collect(),
        };
        self.exposures += 1;
        self.exposed.insert(self.exposures, regions);
        Ok(Exposed { id: self.exposures, key: key.encode() })
    }

    fn withdraw(&mut self, id: u64) {
        self.exposed.remove(&id);
    }

    fn close(&mut self) -> bool {
        let is_quiet =
            self.rails.iter_mut().fold(self.mailbox.stop(), |is_quiet, rail| rail.stop() & is_quiet);
        if is_quiet {
            // The core frees the memory next, so none of it may stay pinned.
            self.exposed.clear();
            self.rails.clear();
        }
        is_quiet
    }
}

fn completion_queues<'a>(
    mailbox: &'a mut Mailbox,
    rails: &'a mut [Rail],
) -> impl Iterator<Item = &'a mut CompletionQueue> {
    [&mut mailbox.completions].into_iter().chain(rails.iter_mut().map(|rail| &mut rail.completions))
}

/// Does what the peer's signal asks, and returns the reply if it needs one.
fn answer(rails: &mut [Rail], signal: Signal) -> Result<Option<Signal>> {
    let (Signal::Reopen { rail: index, .. } | Signal::Reopened { rail: index }) = signal;
    let Some(rail) = rails.get_mut(usize::from(index)) else {
        return Err(ErrorKind::Broken.because(format!("the peer named rail {index}, which this link lacks")));
    };
    match signal {
        Signal::Reopen { psn, .. } => {
            rail.open_responder(psn);
            Ok(Some(Signal::Reopened { rail: index }))
        }
        Signal::Reopened { .. } => {
            rail.open_requester();
            Ok(None)
        }
    }
}
