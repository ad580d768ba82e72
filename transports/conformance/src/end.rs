use std::collections::{HashMap, HashSet};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use tfwire_api::{Access, Exposed, Link, Op, OpId, Result, Segment, Side, Transport, Wait};

use crate::Memory;

/// How long anything may take before it counts as a hang. Emulated guests are slow.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(120);

struct EventWaker(OwnedFd);

impl Wake for EventWaker {
    fn wake(self: Arc<Self>) {
        rustix::io::write(&self.0, &1u64.to_ne_bytes()).expect("an eventfd takes a write");
    }
}

/// One end of a link, driven as the core drives it. It checks that completions come once.
pub struct End {
    /// The link under test.
    pub link: Box<dyn Link>,
    waker: Arc<EventWaker>,
    next_id: OpId,
    outstanding: HashSet<OpId>,
    completed: HashMap<OpId, Result<usize>>,
    order: Vec<OpId>,
    lent: Vec<Memory>,
    /// Broken or closed: only `close` may be called.
    ended: bool,
    quiet: bool,
}

impl End {
    /// An end that is not connected yet.
    pub fn new(transport: &dyn Transport, side: Side) -> Self {
        let waker = Arc::new(EventWaker(eventfd(0, EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC).unwrap()));
        Self {
            link: transport.link(side, Waker::from(waker.clone())).expect("a link can be made"),
            waker,
            next_id: u64::from(u32::MAX),
            outstanding: HashSet::new(),
            completed: HashMap::new(),
            order: Vec::new(),
            lent: Vec::new(),
            ended: false,
            quiet: false,
        }
    }

    /// Posts a send of one message, gathered from `buffers`.
    pub fn send(&mut self, buffers: &[&Memory]) -> OpId {
        self.post(buffers, |segments| Op::Send(segments))
    }

    /// Posts a receive of one message, scattered to `buffers`.
    pub fn recv(&mut self, buffers: &[&Memory]) -> OpId {
        self.post(buffers, |segments| Op::Recv(segments))
    }

    /// Posts a read.
    pub fn read(&mut self, into: &Memory, key: &[u8], offset: usize) -> OpId {
        self.lent.push(into.clone());
        self.post_lent(Op::Read { into: into.segment(), key, offset: offset as u64 })
    }

    /// Posts a write.
    pub fn write(&mut self, from: &Memory, key: &[u8], offset: usize) -> OpId {
        self.lent.push(from.clone());
        self.post_lent(Op::Write { from: from.segment(), key, offset: offset as u64 })
    }

    /// Exposes `memory` to the peer.
    pub fn expose(&mut self, memory: &Memory, access: Access) -> Result<Exposed> {
        self.lent.push(memory.clone());
        // SAFETY: `lent` holds the memory until the link is quiet.
        unsafe { self.link.expose(memory.segment(), access) }
    }

    fn post(&mut self, buffers: &[&Memory], op: impl Fn(&[Segment]) -> Op<'_>) -> OpId {
        self.lent.extend(buffers.iter().map(|&buffer| buffer.clone()));
        let segments: Vec<_> = buffers.iter().map(|buffer| buffer.segment()).collect();
        self.post_lent(op(&segments))
    }

    fn post_lent(&mut self, op: Op<'_>) -> OpId {
        self.next_id += 1;
        self.outstanding.insert(self.next_id);
        // SAFETY: `lent` holds the memory until the link is quiet.
        unsafe { self.link.post(self.next_id, op) }.expect("the link takes the operation");
        self.next_id
    }

    /// Sends `bytes` and waits for the completion.
    pub fn send_now(&mut self, bytes: &[u8]) {
        let id = self.send(&[&Memory::new(bytes.to_vec())]);
        assert_eq!(self.wait(id), Ok(bytes.len()));
    }

    /// Waits for a message of at most `room` bytes.
    pub fn recv_now(&mut self, room: usize) -> Vec<u8> {
        let memory = Memory::zeroed(room);
        let id = self.recv(&[&memory]);
        let len = self.wait(id).expect("a message arrives");
        memory.bytes()[..len].to_vec()
    }

    /// Drives the link until `id` completes or the link breaks.
    pub fn wait(&mut self, id: OpId) -> Result<usize> {
        self.wait_until(id, Instant::now() + TIMEOUT).expect("the operation hangs, or a wake-up was lost")
    }

    /// As [`wait`](Self::wait), but gives up at `deadline`.
    pub fn wait_until(&mut self, id: OpId, deadline: Instant) -> Option<Result<usize>> {
        loop {
            if let Some(result) = self.completed.remove(&id) {
                return Some(result);
            }
            let left = deadline.checked_duration_since(Instant::now())?;
            if let Err(error) = self.turn(left) {
                return self.completed.remove(&id).or(Some(Err(error)));
            }
        }
    }

    /// Makes progress once and, if nothing moved, sleeps as the link asks, for `timeout` at most.
    pub fn turn(&mut self, timeout: Duration) -> Result<()> {
        let mut completions = Vec::new();
        let moved = self.link.progress(&mut completions);
        let idle = completions.is_empty();
        for completion in completions {
            assert!(self.outstanding.remove(&completion.id), "{completion:?} was not outstanding");
            self.order.push(completion.id);
            self.completed.insert(completion.id, completion.result);
        }
        let wait = moved.and_then(|moved| if moved || !idle { Ok(None) } else { self.link.arm().map(Some) });
        if wait.is_err() {
            self.ended = true;
        }
        if let Some(wait) = wait? {
            self.sleep(wait, timeout);
        }
        Ok(())
    }

    /// Drives the link briefly, so that the peer can progress. Returns false once the link has broken or
    /// closed.
    pub fn idle(&mut self) -> bool {
        !self.ended && self.turn(Duration::from_millis(5)).is_ok()
    }

    fn sleep(&self, wait: Wait, timeout: Duration) {
        let mut watched = vec![PollFd::new(&self.waker.0, PollFlags::IN)];
        let timeout = match wait {
            Wait::Ready => return thread::yield_now(),
            Wait::Waker => timeout,
            Wait::Interval(interval) => interval.min(timeout),
            Wait::Descriptor { fd, readable, writable } => {
                let mut flags = PollFlags::empty();
                flags.set(PollFlags::IN, readable);
                flags.set(PollFlags::OUT, writable);
                // SAFETY: a link keeps its descriptor open until it is dropped.
                watched.push(PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(fd) }, flags));
                timeout
            }
        };
        // Errors are harmless: a signal, or an eventfd that was not written, only means another turn.
        let _ = poll(&mut watched, Some(&timeout.try_into().unwrap()));
        let _ = rustix::io::read(&self.waker.0, &mut [0; 8]);
    }

    /// Every operation that has completed, in that order.
    pub fn completion_order(&self) -> &[OpId] {
        &self.order
    }

    /// Closes the link, and waits until it is quiet.
    pub fn close(&mut self) {
        let deadline = Instant::now() + TIMEOUT;
        while !self.quiet && !self.link.close() {
            assert!(Instant::now() < deadline, "the link never becomes quiet");
            thread::sleep(Duration::from_millis(1));
        }
        self.ended = true;
        self.quiet = true;
    }
}

impl Drop for End {
    fn drop(&mut self) {
        if thread::panicking() {
            // The link may not be quiet, and a second panic would hide the first.
            std::mem::forget(std::mem::take(&mut self.lent));
        } else {
            self.close();
        }
    }
}
