//! An established link to one peer: the eager channel, a rail for each port, and the memory exposed to the
//! peer.

use std::mem;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::io::Errno;
use tfwire_api::{Access, Completion, Context, ErrorKind, Level, Op, OpId, Result, Segment, Wait};

use super::eager::EagerChannel;
use super::exposures::Exposures;
use super::rail::{Rail, random_psn};
use super::transfers::Transfers;
use super::wire::{Endpoints, Key, Signal};
use crate::ibv::CompletionQueue;
use crate::memory::registration::Registrar;
use crate::ports::port::Port;
use crate::ports::route::Address;

/// How often a link polls the devices' events if it never sleeps, or if its port is down and may time out.
const PORT_CHECK: Duration = Duration::from_millis(50);
/// The polling interval during a probe, since no event signals its timeout.
const PROBE_POLL: Duration = Duration::from_millis(1);

pub(crate) struct Connection {
    channel: EagerChannel,
    /// The first shares its port with the channel.
    rails: Vec<Rail>,
    /// A bit for each retired rail that has been logged and reported to the peer.
    reported: u32,
    transfers: Transfers,
    pub exposures: Exposures,
    registrar: Arc<Registrar>,
    psn: u32,
    /// Readable when a completion queue or a device has an event.
    epoll: OwnedFd,
    next_port_check: Instant,
    is_first_port_down: bool,
    signals: Vec<Signal>,
    /// The devices' monitors wake the link for as long as this lives.
    _waker: Arc<Waker>,
}

impl Connection {
    pub(crate) fn new(ports: &[Arc<Port>], registrar: &Arc<Registrar>, waker: &Waker) -> Result<Self> {
        let psn = random_psn()?;
        // The rails are created first, since the channel can shrink its rings to fit the locked memory that
        // is left.
        let mut rails =
            ports.iter().map(|port| Rail::new(port, registrar, psn)).collect::<Result<Vec<_>>>()?;
        let mut channel = EagerChannel::new(&ports[0], &rails[0].peer_domain, registrar)?;

        let epoll =
            epoll::create(epoll::CreateFlags::CLOEXEC).context(ErrorKind::Unusable, "creating an epoll")?;
        let (data, shared_waker) = (epoll::EventData::new_u64(0), Arc::new(waker.clone()));
        for queue in completion_queues(&mut channel, &mut rails) {
            epoll::add(&epoll, queue, data, epoll::EventFlags::IN)
                .context(ErrorKind::Unusable, "watching a completion queue")?;
        }
        for port in ports {
            match epoll::add(&epoll, &*port.monitor.device, data, epoll::EventFlags::IN) {
                // Two ports of one device share its descriptor.
                Err(Errno::EXIST) => continue,
                added => added.context(ErrorKind::Unusable, "watching a device")?,
            }
            port.monitor.subscribe(&shared_waker);
        }

        let domains = rails.iter().map(|rail| rail.peer_domain.clone()).collect();
        Ok(Self {
            channel,
            rails,
            reported: 0,
            transfers: Transfers::default(),
            exposures: Exposures::new(registrar.clone(), domains, waker.clone()),
            registrar: registrar.clone(),
            psn,
            epoll,
            next_port_check: Instant::now(),
            is_first_port_down: false,
            signals: Vec::new(),
            _waker: shared_waker,
        })
    }

    pub(crate) fn endpoints(&self) -> Endpoints {
        let rails = self.rails.iter().map(Rail::info).collect();
        Endpoints { psn: self.psn, channel: self.channel.info(), rails }
    }

    /// Connects every queue pair to the peer's on `ports`. It may block for seconds.
    pub(crate) fn connect(&mut self, ports: &[Address], theirs: &Endpoints) -> Result<()> {
        let (port, address) = (&self.rails[0].port, &ports[0]);
        self.channel
            .connect(&port.route_to(address)?, &theirs.channel, (self.psn, theirs.psn))
            .context(ErrorKind::Unreachable, &format!("connecting {} to {address}", port.selected.port))?;
        for ((rail, address), info) in self.rails.iter_mut().zip(ports).zip(&theirs.rails) {
            rail.connect(*address, *info, theirs.psn);
        }
        self.rails[0].retirement().cloned().map_or(Ok(()), Err)
    }

    pub(crate) fn start_probes(&mut self) {
        for rail in &mut self.rails {
            rail.start_probe();
        }
    }

    /// Whether the first rail has passed its probe, or why it never will. The other rails are used as their
    /// own probes pass.
    pub(crate) fn has_passed_probe(&mut self) -> Result<bool> {
        for rail in &mut self.rails {
            rail.poll(|_, _| {})?;
        }
        self.rails[0].retirement().cloned().map_or(Ok(self.rails[0].is_ready()), Err)
    }

    /// # Safety
    /// As for [`Link::post`](tfwire_api::Link::post), until [`stop`](Self::stop) returns true.
    pub(crate) unsafe fn post(&mut self, id: OpId, op: Op<'_>) {
        let remote = |key, offset, local: Segment| Key::decode(key)?.narrow(offset, local.len as u64);
        // SAFETY: by the caller.
        unsafe {
            match op {
                Op::Send(segments) => self.channel.send(id, segments),
                Op::Recv(segments) => self.channel.receive(id, segments),
                Op::Read { into, key, offset } => {
                    self.transfers.post(id, Access::Read, into, remote(key, offset, into))
                }
                Op::Write { from, key, offset } => {
                    self.transfers.post(id, Access::Write, from, remote(key, offset, from))
                }
            }
        }
    }

    pub(crate) fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<bool> {
        let mut moved = false;
        if Instant::now() >= self.next_port_check {
            self.check_ports()?;
        }
        for (index, rail) in (0..).zip(&mut self.rails) {
            moved |= rail.poll(|chunk, outcome| self.transfers.finish_chunk(chunk, outcome, completions))?;
            if let Some((requester, psn)) = rail.take_reopen_request() {
                self.channel.signal(Signal::Reopen { rail: index, requester, psn });
            }
        }
        self.report_retirements();
        for signal in self.exposures.progress() {
            self.channel.signal(signal);
        }
        match self.channel.progress(completions, &mut self.signals) {
            Ok(has_moved) => moved |= has_moved,
            Err(cause) => {
                self.check_ports()?;
                let state = if self.is_first_port_down { ", which is down" } else { "" };
                return Err(cause
                    .kind
                    .because(format!("on {}{state}: {cause}", self.rails[0].port.selected.port)));
            }
        }
        for signal in mem::take(&mut self.signals) {
            self.handle(signal)?;
        }
        moved |= self.transfers.issue(&mut self.rails, &self.registrar, completions)?;
        Ok(moved)
    }

    pub(crate) fn arm(&mut self) -> Result<Wait> {
        self.check_ports()?;
        let has_work =
            self.channel.has_work() || self.exposures.has_work() || self.transfers.has_work(&self.rails);
        if has_work || self.rails.iter().any(Rail::has_work) {
            return Ok(Wait::Ready);
        }
        for queue in completion_queues(&mut self.channel, &mut self.rails) {
            if queue.arm().context(ErrorKind::Broken, "arming a completion queue")? {
                return Ok(Wait::Ready);
            }
        }
        Ok(match self.rails.iter().any(Rail::is_probing) {
            true => Wait::Interval(PROBE_POLL),
            false if self.is_first_port_down => Wait::Interval(PORT_CHECK),
            false => Wait::readable(self.epoll.as_raw_fd()),
        })
    }

    /// Destroys the queue pairs. Returns whether the device has stopped accessing memory, for us and for the
    /// peer.
    pub(crate) fn stop(&mut self) -> bool {
        let mut is_quiet = self.channel.stop();
        for rail in &mut self.rails {
            is_quiet &= rail.stop();
        }
        if is_quiet {
            // The core frees the memory next, so none of it may stay pinned.
            self.exposures.withdraw_all();
            self.rails.clear();
        }
        is_quiet
    }

    /// Retires any further rail whose port is down. The first port carries the messages, so it gets
    /// `TFWIRE_PEER_TIMEOUT` to come back before the link fails.
    fn check_ports(&mut self) -> Result<()> {
        self.next_port_check = Instant::now() + PORT_CHECK;
        for rail in self.rails[1..].iter_mut().filter(|rail| rail.port.down_since().is_some()) {
            rail.retire(&"the port is down");
        }
        let port = &self.rails[0].port;
        let (down_since, timeout) = (port.down_since(), port.settings.peer_timeout);
        self.is_first_port_down = down_since.is_some();
        if down_since.is_some_and(|since| since.elapsed() >= timeout) {
            let problem = format!(
                "the port {} has been down for {timeout:?} (TFWIRE_PEER_TIMEOUT)",
                port.selected.port
            );
            return Err(ErrorKind::Broken.because(problem));
        }
        Ok(())
    }

    fn handle(&mut self, signal: Signal) -> Result<()> {
        match signal {
            Signal::Reopen { rail, requester, psn } => {
                if let Some(responder) = self.rail(rail)?.reopen_responder(requester, psn) {
                    self.channel.signal(Signal::Reopened { rail, responder });
                }
            }
            Signal::Reopened { rail, responder } => self.rail(rail)?.reopen_requester(responder),
            Signal::Retired { rail } => self.rail(rail)?.retire(&"the peer has stopped using it"),
            Signal::Registered { id, end, keys } => self.transfers.update(|blocks| blocks.add(id, end, keys)),
            Signal::Withdrawn { id } => self.transfers.update(|blocks| blocks.remove(id)),
        }
        Ok(())
    }

    fn rail(&mut self, index: u8) -> Result<&mut Rail> {
        let rail = self.rails.get_mut(usize::from(index));
        rail.ok_or_else(|| {
            ErrorKind::Broken.because(format!("the peer named rail {index}, which this link lacks"))
        })
    }

    fn report_retirements(&mut self) {
        for (index, rail) in (0..).zip(&self.rails) {
            if let Some(why) = rail.retirement().filter(|_| self.reported & 1 << index == 0) {
                self.reported |= 1 << index;
                self.channel.signal(Signal::Retired { rail: index });
                self.registrar.host.log(Level::Warn, &format!("verbs goes on without one port: {why}"));
            }
        }
    }
}

fn completion_queues<'a>(
    channel: &'a mut EagerChannel,
    rails: &'a mut [Rail],
) -> impl Iterator<Item = &'a mut CompletionQueue> {
    [&mut channel.completions].into_iter().chain(rails.iter_mut().map(|rail| &mut rail.completions))
}
