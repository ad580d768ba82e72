//! The link of a stream, which a helper thread drives while the engine cannot keep up.
//!
//! A link that keeps up finds little to copy in each call. So a long call shows that bytes are piling up.
//! The engine keeps one such link for itself, and hands any other to a helper until that link is idle.
//! The protocol and the callbacks stay on the engine.

use std::net::TcpStream;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{mem, thread};

use mio::Registry;
use tfwire_api::sync::Mutex;
use tfwire_api::{Capabilities, Completion, Context, ErrorKind, Link, Op, OpId, Result, Segment, Wait};

use super::watch::Watch;
use crate::peer::PeerId;
use crate::unwind::contain;
use crate::{Peer, Runtime};

/// Some hundred kilobytes of copying, beside which a helper's wake-up is cheap.
const LONG_CALL: Duration = Duration::from_micros(100);
/// The link that the engine has kept loses that place after so long without a long call.
const KEPT_FOR: Duration = Duration::from_millis(5);
/// A helper gives a link back once nothing has moved for this long, or so that other jobs get their turn.
const IDLE_LIMIT: Duration = Duration::from_micros(200);
const TURN: Duration = Duration::from_millis(10);
/// An idle link is polled only this often, so that many of them do not slow the main link down.
const IDLE_POLL: Duration = Duration::from_micros(20);

/// What the streams of one engine share.
pub(super) struct StreamHost {
    runtime: Runtime,
    /// The engine's.
    pub(super) registry: Registry,
    /// The address of the link that the engine has kept, and the time of its last long call.
    kept: Mutex<Option<(usize, Instant)>>,
}

impl StreamHost {
    pub(super) fn new(runtime: Runtime, registry: Registry) -> Self {
        Self { runtime, registry, kept: Mutex::default() }
    }

    /// Says whether the engine keeps this link, which has just made a long call.
    fn keeps(&self, link: usize, now: Instant) -> bool {
        let mut kept = self.kept.lock();
        let is_kept = kept.is_none_or(|(other, since)| other == link || now - since > KEPT_FOR);
        if is_kept {
            *kept = Some((link, now));
        }
        is_kept
    }
}

/// It sleeps on nothing that its caller must watch: it wakes the peer's connection by itself.
pub(super) struct StreamLink {
    /// Gone while it is handed over.
    link: Option<Box<dyn Link>>,
    capabilities: Capabilities,
    handover: Arc<Handover>,
    host: Arc<StreamHost>,
    peer: PeerId,
    watch: Watch,
    last_moved: Instant,
    /// While it is idle.
    next_poll: Option<Instant>,
}

/// What passes between the engine and a helper.
struct Handover {
    state: Mutex<State>,
    waker: Waker,
}

#[derive(Default)]
struct State {
    /// On its way to the helper.
    lent: Option<Box<dyn Link>>,
    /// On its way back, with its error if it had one.
    returned: Option<(Box<dyn Link>, Result<()>)>,
    is_recalled: bool,
    posted: Vec<Posted>,
    completions: Vec<Completion>,
}

struct Posted {
    id: OpId,
    is_send: bool,
    memory: Segment,
}

impl StreamLink {
    pub(super) fn new(link: Box<dyn Link>, peer: &Peer, host: Arc<StreamHost>) -> Self {
        Self {
            capabilities: link.capabilities(),
            link: Some(link),
            handover: Arc::new(Handover { state: Mutex::default(), waker: peer.waker() }),
            host,
            peer: peer.id(),
            watch: Watch::default(),
            last_moved: Instant::now(),
            next_poll: None,
        }
    }

    fn hand_over(&mut self) {
        self.handover.state.lock().lent = self.link.take();
        let handover = self.handover.clone();
        if self.host.runtime.try_spawn(move || handover.drive()) {
            self.watch.clear(&self.host.registry);
        } else {
            self.link = self.handover.state.lock().lent.take();
        }
    }

    /// Takes what the helper has finished, and the link if it has come back.
    fn collect(&mut self, completions: &mut Vec<Completion>) -> Result<bool> {
        let mut state = self.handover.state.lock();
        let has_completions = !state.completions.is_empty();
        completions.append(&mut state.completions);
        let Some((link, outcome)) = state.returned.take() else { return Ok(has_completions) };
        let link = self.link.insert(link);
        outcome?;
        post_all(&mut **link, mem::take(&mut state.posted))?;
        Ok(true)
    }
}

impl Link for StreamLink {
    fn offer(&mut self) -> Result<Vec<u8>> {
        Err(ErrorKind::Broken.because("a stream is connected already"))
    }

    fn connect(&mut self, _: &[u8], _: Option<TcpStream>) -> Result<()> {
        self.offer().map(drop)
    }

    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    unsafe fn post(&mut self, id: OpId, op: Op<'_>) -> Result<()> {
        self.next_poll = None;
        if let Some(link) = &mut self.link {
            // SAFETY: by the caller.
            return unsafe { link.post(id, op) };
        }
        let (Op::Send(&[memory]) | Op::Recv(&[memory])) = op else {
            return Err(ErrorKind::Broken.because("a stream carries only messages of one segment"));
        };
        self.handover.state.lock().posted.push(Posted { id, is_send: matches!(op, Op::Send(_)), memory });
        Ok(())
    }

    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<bool> {
        let Some(link) = &mut self.link else { return self.collect(completions) };
        let start = Instant::now();
        if self.next_poll.is_some_and(|next| start < next) {
            return Ok(false);
        }
        if !link.progress(completions)? {
            self.next_poll = (start - self.last_moved >= IDLE_LIMIT).then(|| start + IDLE_POLL);
            return Ok(false);
        }
        self.last_moved = Instant::now();
        self.next_poll = None;
        let address = Arc::as_ptr(&self.handover).addr();
        if self.last_moved - start >= LONG_CALL && !self.host.keeps(address, self.last_moved) {
            self.hand_over();
        }
        Ok(true)
    }

    fn arm(&mut self) -> Result<Wait> {
        self.next_poll = None;
        let Some(link) = &mut self.link else { return Ok(Wait::Waker) };
        match link.arm()? {
            // Its next bytes wait for a frame on the main link, and must not wake the engine meanwhile.
            Wait::Descriptor { readable: false, writable: false, .. } => {
                self.watch.clear(&self.host.registry);
                Ok(Wait::Waker)
            }
            Wait::Descriptor { fd, readable, writable } => {
                let watched = self.watch.set(&self.host.registry, self.peer, fd, readable, writable);
                watched.context(ErrorKind::Broken, "cannot sleep on a stream").and(Ok(Wait::Waker))
            }
            wait => Ok(wait),
        }
    }

    fn close(&mut self) -> bool {
        self.watch.clear(&self.host.registry);
        if self.link.is_none() {
            let mut state = self.handover.state.lock();
            state.is_recalled = true;
            self.link = state.lent.take().or_else(|| Some(state.returned.take()?.0));
        }
        self.link.as_mut().is_some_and(|link| link.close())
    }
}

impl Handover {
    /// The helper's job.
    fn drive(&self) {
        let Some(mut link) = self.state.lock().lent.take() else { return };
        let outcome = contain(|| self.drive_until_idle(&mut *link));
        let outcome = outcome.unwrap_or_else(|| Err(ErrorKind::Broken.because("its transport has panicked")));
        self.state.lock().returned = Some((link, outcome));
        self.waker.wake_by_ref();
    }

    fn drive_until_idle(&self, link: &mut dyn Link) -> Result<()> {
        let start = Instant::now();
        let (mut last_moved, mut completions) = (start, Vec::new());
        while last_moved.elapsed() < IDLE_LIMIT && start.elapsed() < TURN {
            let mut state = self.state.lock();
            if state.is_recalled {
                break;
            }
            let posted = mem::take(&mut state.posted);
            drop(state);
            post_all(link, posted)?;
            let progress = link.progress(&mut completions);
            if !completions.is_empty() {
                self.state.lock().completions.append(&mut completions);
                self.waker.wake_by_ref();
            }
            if progress? {
                last_moved = Instant::now();
            } else {
                thread::yield_now();
            }
        }
        Ok(())
    }
}

fn post_all(link: &mut dyn Link, posted: Vec<Posted>) -> Result<()> {
    for Posted { id, is_send, memory } in posted {
        let memory = [memory];
        // SAFETY: `StreamLink::post` was promised the memory, and `close` waits for the link to come back.
        unsafe { link.post(id, if is_send { Op::Send(&memory) } else { Op::Recv(&memory) }) }?;
    }
    Ok(())
}
