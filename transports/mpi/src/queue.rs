//! Posted sends and receives. One segment moves in place; several go through a copy.

use std::collections::VecDeque;

use tfwire_api::{Completion, ErrorKind, MemoryKind, OpId, Result, Segment, Segments};

use crate::request::{Request, TaggedChannel};
use crate::runtime::CallGuard;

/// A message up to this size is copied first, as MPI would do anyway. That lets a link close without waiting
/// for a frozen peer.
const MAX_STAGED: usize = 4 << 10;

#[derive(Default)]
pub(crate) struct Sends(VecDeque<(OpId, usize, Request)>);

impl Sends {
    /// # Safety
    /// The memory fits one message, and stays valid for as long as a request borrows it.
    pub(crate) unsafe fn post(
        &mut self,
        guard: &CallGuard,
        to: TaggedChannel,
        id: OpId,
        from: &[Segment],
    ) -> Result<()> {
        let mut from = Segments::new(from);
        let len = from.len();
        let request = match *from.as_slice() {
            [whole] if len > MAX_STAGED || whole.kind != MemoryKind::Host => {
                // SAFETY: the caller's promise.
                unsafe { to.send(guard, whole) }?
            }
            _ => {
                let mut bytes = vec![0; len];
                // SAFETY: the caller's promise.
                unsafe { from.drain_to(&mut bytes) };
                Request::send_staged(guard, to, bytes)?
            }
        };
        self.0.push_back((id, len, request));
        Ok(())
    }

    /// Completes the sends that the peer has received, except the last `unannounced`.
    pub(crate) fn reap(
        &mut self,
        guard: &CallGuard,
        unannounced: u64,
        completions: &mut Vec<Completion>,
    ) -> Result<()> {
        while self.0.len() as u64 > unannounced && self.0[0].2.test(guard)? {
            let (id, len, _) = self.0[0];
            completions.push(Completion { id, result: Ok(len) });
            self.0.pop_front();
        }
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn abandon(&mut self) -> impl Iterator<Item = Request> {
        self.0.drain(..).map(|(.., request)| request)
    }
}

#[derive(Default)]
pub(crate) struct Receives {
    posted: VecDeque<(OpId, Segments)>,
    /// The length and the request of the first posted receive, once its message has been probed.
    arriving: Option<(usize, Request)>,
    completed: u64,
}

impl Receives {
    /// # Safety
    /// The memory stays valid until the receive completes, or is abandoned and borrows nothing.
    pub(crate) unsafe fn post(&mut self, id: OpId, into: &[Segment]) {
        self.posted.push_back((id, Segments::new(into)));
    }

    /// Receives at most one message, and says whether one has begun to arrive.
    pub(crate) fn reap(
        &mut self,
        guard: &CallGuard,
        from: TaggedChannel,
        completions: &mut Vec<Completion>,
    ) -> Result<bool> {
        let mut began = false;
        if self.arriving.is_none()
            && let Some(len) = from.probe(guard)?
            && let Some((_, into)) = self.posted.front_mut()
        {
            if len > into.len() {
                return Err(ErrorKind::Broken
                    .because(format!("a message of {len} bytes does not fit a receive of {}", into.len())));
            }
            into.truncate(len);
            let request = match *into.as_slice() {
                // SAFETY: `post` was promised the memory.
                [whole] => unsafe { from.receive(guard, whole) }?,
                _ => Request::receive_staged(guard, from, len)?,
            };
            self.arriving = Some((len, request));
            began = true;
        }
        if let Some((len, request)) = &mut self.arriving
            && request.test(guard)?
            && let Some((id, mut into)) = self.posted.pop_front()
        {
            // SAFETY: `post` was promised the memory. Only a message of several segments is staged, and those
            // are host memory.
            unsafe { into.fill_from(request.staged().unwrap_or_default()) };
            completions.push(Completion { id, result: Ok(*len) });
            self.arriving = None;
            self.completed += 1;
        }
        Ok(began)
    }

    pub(crate) fn completed(&self) -> u64 {
        self.completed
    }

    /// Whether a receive waits for one of the first `announced` messages.
    pub(crate) fn is_due(&self, announced: u64) -> bool {
        self.arriving.is_some() || (!self.posted.is_empty() && self.completed < announced)
    }

    pub(crate) fn abandon(&mut self) -> Option<Request> {
        self.posted.clear();
        self.arriving.take().map(|(_, request)| request)
    }
}
