//! Messages over a stream of bytes, for transports that have only that: a socket, a ring, a pipe.
//!
//! Each message travels as its length, in eight little-endian bytes, and then its bytes.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::RawFd;

use arrayvec::ArrayVec;

use crate::{Completion, ErrorKind, MAX_SEGMENTS, Op, OpId, Result, Segment, Segments, Wait};

const HEADER: usize = size_of::<u64>();
/// This much is read together with a header, so that a short message takes one system call.
const READ_AHEAD: usize = 256;

/// The most segments that [`Framed`] hands to a [`Stream`] at once.
pub const MAX_RUNS: usize = 4 * (MAX_SEGMENTS + 1);

/// A reliable stream of bytes that never blocks.
pub trait Stream {
    /// Writes a prefix of `from`, and returns its length: zero if the stream is full.
    ///
    /// # Safety
    /// The segments are readable host memory.
    unsafe fn write(&mut self, from: &[Segment]) -> Result<usize>;

    /// Fills a prefix of `into`, and returns its length: zero if nothing has arrived.
    ///
    /// # Safety
    /// The segments are writable host memory.
    unsafe fn read(&mut self, into: &[Segment]) -> Result<usize>;
}

/// The sends and receives that are posted on a [`Stream`]. All but a message's first bytes move in place.
#[derive(Default)]
pub struct Framed {
    sends: VecDeque<Sending>,
    receives: VecDeque<Receiving>,
    ahead: ReadAhead,
}

struct Sending {
    id: OpId,
    header: [u8; HEADER],
    header_written: usize,
    body: Segments,
}

struct Receiving {
    id: OpId,
    body: Segments,
    /// The message's length, once its header has arrived.
    len: Option<usize>,
}

/// Bytes that have been read from the stream, but not yet consumed by a receive.
struct ReadAhead {
    bytes: [u8; READ_AHEAD],
    unread: Range<usize>,
}

impl Default for ReadAhead {
    fn default() -> Self {
        Self { bytes: [0; READ_AHEAD], unread: 0..0 }
    }
}

impl ReadAhead {
    fn unread(&self) -> &[u8] {
        &self.bytes[self.unread.clone()]
    }

    /// Moves the unread bytes to the front, and returns the room behind them.
    fn room(&mut self) -> Segment {
        self.bytes.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        (&mut self.bytes[self.unread.end..]).into()
    }
}

impl Framed {
    /// Queues a send or a receive. One-sided operations are an error.
    ///
    /// # Safety
    /// As for [`Link::post`](crate::Link::post): the memory stays valid until the operation
    /// completes, or until [`progress`](Self::progress) is never called again.
    pub unsafe fn post(&mut self, id: OpId, op: Op<'_>) -> Result<()> {
        match op {
            Op::Send(segments) => {
                let body = Segments::new(segments);
                let header = (body.len() as u64).to_le_bytes();
                self.sends.push_back(Sending { id, header, header_written: 0, body });
            }
            Op::Recv(segments) => {
                self.receives.push_back(Receiving { id, body: Segments::new(segments), len: None })
            }
            Op::Read { .. } | Op::Write { .. } => {
                return Err(ErrorKind::Broken.because("a stream carries no one-sided operation"));
            }
        }
        Ok(())
    }

    /// Whether a send waits for room in the stream.
    pub fn is_sending(&self) -> bool {
        !self.sends.is_empty()
    }

    /// Whether a receive waits for bytes.
    pub fn is_receiving(&self) -> bool {
        !self.receives.is_empty()
    }

    /// Writes once and reads at most one message, and says whether anything moved.
    pub fn progress(&mut self, stream: &mut impl Stream, completions: &mut Vec<Completion>) -> Result<bool> {
        let sent = self.send(stream, completions);
        // Deliver what the peer wrote before it went away. A failed send will fail again at the next call.
        if self.receive(stream, completions)? { Ok(true) } else { sent }
    }

    fn send(&mut self, stream: &mut impl Stream, completions: &mut Vec<Completion>) -> Result<bool> {
        let runs = self.sends.iter().flat_map(|send| {
            let header = Segment::from(&send.header[send.header_written..]);
            [header].into_iter().chain(send.body.as_slice().iter().copied())
        });
        let runs: ArrayVec<_, MAX_RUNS> = runs.filter(|run| run.len > 0).take(MAX_RUNS).collect();
        // SAFETY: the headers are ours, and `post` was promised the bodies.
        let written = if runs.is_empty() { 0 } else { unsafe { stream.write(&runs)? } };

        let mut left = written;
        while let Some(send) = self.sends.front_mut() {
            let of_header = left.min(HEADER - send.header_written);
            send.header_written += of_header;
            left -= of_header;
            let of_body = send.body.advance(left);
            left -= of_body;
            if send.header_written < HEADER || !send.body.is_empty() {
                break;
            }
            completions
                .push(Completion { id: send.id, result: Ok(u64::from_le_bytes(send.header) as usize) });
            self.sends.pop_front();
        }
        Ok(written > 0)
    }

    fn receive(&mut self, stream: &mut impl Stream, completions: &mut Vec<Completion>) -> Result<bool> {
        let Some(receive) = self.receives.front_mut() else { return Ok(false) };
        let ahead = &mut self.ahead;
        let mut moved = false;
        let len = match receive.len {
            Some(len) => len,
            None => {
                if ahead.unread.len() < HEADER {
                    // SAFETY: the room is ours.
                    let read = unsafe { stream.read(&[ahead.room()])? };
                    ahead.unread.end += read;
                    moved = read > 0;
                }
                let Some((header, rest)) = ahead.unread().split_first_chunk() else { return Ok(moved) };
                let (len, room) = (u64::from_le_bytes(*header), receive.body.len());
                if len > room as u64 {
                    return Err(ErrorKind::Broken
                        .because(format!("a message of {len} bytes does not fit a receive of {room}")));
                }
                receive.body.truncate(len as usize);
                // SAFETY: `post` was promised the body.
                let copied = unsafe { receive.body.fill_from(rest) };
                ahead.unread.start += HEADER + copied;
                moved = true;
                receive.len = Some(len as usize);
                len as usize
            }
        };

        if !receive.body.is_empty() {
            // The same call also reads the start of the next message.
            let mut runs: ArrayVec<_, MAX_RUNS> = receive.body.as_slice().iter().copied().collect();
            runs.push(ahead.room());
            // SAFETY: the room is ours, and `post` was promised the body.
            let read = unsafe { stream.read(&runs)? };
            let of_body = receive.body.advance(read);
            ahead.unread.end += read - of_body;
            moved |= read > 0;
        }
        if receive.body.is_empty() {
            completions.push(Completion { id: receive.id, result: Ok(len) });
            self.receives.pop_front();
        }
        Ok(moved)
    }

    /// Whether [`progress`](Self::progress) has work although the stream may have no new bytes.
    pub fn is_ready(&self) -> bool {
        self.is_receiving() && self.ahead.unread.len() >= HEADER
    }

    /// What [`Link::arm`](crate::Link::arm) returns, if the stream is the descriptor `fd`.
    pub fn wait_on(&self, fd: RawFd) -> Wait {
        if self.is_ready() {
            return Wait::Ready;
        }
        Wait::Descriptor { fd, readable: self.is_receiving(), writable: self.is_sending() }
    }
}
