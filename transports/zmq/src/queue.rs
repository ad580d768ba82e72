//! Posted sends and receives. A message is one ZeroMQ message, with a frame for each segment.

use std::collections::VecDeque;
use std::task::Waker;

use tfwire_api::{Completion, Context, Error, ErrorKind, OpId, Result, Segment, Segments};
use zmq::{Message, Socket};

use crate::zero_copy::ZeroCopySender;

/// ZeroMQ delivers nothing until a message is whole, in a buffer of its own. At this size the copy
/// out of it overlaps the next message's arrival, and finds its source in the cache.
pub(crate) const MAX_LEN: usize = 1 << 20;
/// The most messages that ZeroMQ holds for a link, in each direction.
pub(crate) const DEPTH: usize = 16;

pub(crate) fn lost() -> Error {
    ErrorKind::Broken.because("the ZeroMQ connection was lost")
}

pub(crate) struct Sends {
    waiting: VecDeque<(OpId, Segments)>,
    /// Each send with the count of released frames at which it is complete.
    in_flight: VecDeque<(Completion, u64)>,
    sender: ZeroCopySender,
    /// The connection has ended. `arm` reports that, once all that arrived has been received.
    is_refused: bool,
}

impl Sends {
    pub(crate) fn new(waker: Waker) -> Self {
        let (waiting, in_flight) = Default::default();
        Self { waiting, in_flight, sender: ZeroCopySender::new(waker), is_refused: false }
    }

    /// # Safety
    /// The memory stays valid until the send completes, or [`is_quiet`](Self::is_quiet) after the
    /// last [`advance`](Self::advance).
    pub(crate) unsafe fn post(&mut self, id: OpId, from: &[Segment]) {
        self.waiting.push_back((id, Segments::new(from)));
    }

    /// Completes the sends that were written, and passes on as many as there is room for. Returns whether it
    /// did either.
    pub(crate) fn advance(&mut self, socket: &mut Socket, completions: &mut Vec<Completion>) -> Result<bool> {
        let released = self.sender.released();
        let written = self.in_flight.partition_point(|&(_, due)| due <= released);
        completions.extend(self.in_flight.drain(..written).map(|(completion, _)| completion));

        let handed = self.ready();
        for (id, mut body) in self.waiting.drain(..handed) {
            let completion = Completion { id, result: Ok(body.len()) };
            loop {
                let frame = body.take(usize::MAX).unwrap_or(Segment::from(&[][..]));
                // SAFETY: `post` was promised the memory.
                match unsafe { self.sender.send(socket, frame, !body.is_empty()) } {
                    // The socket has no high-water mark, so this means that the connection has ended.
                    Err(zmq::Error::EAGAIN) => {
                        self.is_refused = true;
                        return Ok(true);
                    }
                    sent => sent.context(ErrorKind::Broken, "sending")?,
                }
                if body.is_empty() {
                    break;
                }
            }
            self.in_flight.push_back((completion, self.sender.sent()));
        }
        Ok(written + handed > 0)
    }

    /// Returns whether [`advance`](Self::advance) has work. If not, the waker is woken when it has.
    pub(crate) fn arm(&self) -> bool {
        if self.ready() > 0 {
            return true;
        }
        let Some(&(_, due)) = self.in_flight.front() else { return false };
        self.sender.wake_on_release();
        due <= self.sender.released()
    }

    /// How many sends can be handed to ZeroMQ now.
    fn ready(&self) -> usize {
        if self.is_refused { 0 } else { self.waiting.len().min(DEPTH - self.in_flight.len()) }
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.sender.released() == self.sender.sent()
    }
}

#[derive(Default)]
pub(crate) struct Receives(VecDeque<(OpId, Segments)>);

impl Receives {
    /// # Safety
    /// The memory stays valid until the receive completes, or [`advance`](Self::advance) is never
    /// called again.
    pub(crate) unsafe fn post(&mut self, id: OpId, into: &[Segment]) {
        self.0.push_back((id, Segments::new(into)));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Receives at most one message, and says whether it did.
    pub(crate) fn advance(&mut self, socket: &Socket, completions: &mut Vec<Completion>) -> Result<bool> {
        let Some((id, into)) = self.0.front_mut() else { return Ok(false) };
        let (mut frame, mut len, room) = (Message::new(), 0, into.len());
        loop {
            match socket.recv(&mut frame, zmq::DONTWAIT) {
                Err(zmq::Error::EINTR) => continue,
                // The frames of a message arrive together or not at all.
                Err(zmq::Error::EAGAIN) if len == 0 => return Ok(false),
                received => received.context(ErrorKind::Broken, "receiving")?,
            }
            len += frame.len();
            if len > room {
                return Err(ErrorKind::Broken
                    .because(format!("a message of {len} bytes or more does not fit a receive of {room}")));
            }
            // SAFETY: `post` was promised the memory.
            unsafe { into.fill_from(&frame) };
            if !frame.get_more() {
                break;
            }
        }
        completions.push(Completion { id: *id, result: Ok(len) });
        self.0.pop_front();
        Ok(true)
    }
}
