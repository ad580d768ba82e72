//! A [`Link`] whose peer is an accelerator's memory, made from anything that can copy to and from it.
//!
//! The device runs no endpoint, so the link carries no messages, and is connected when it is made.
//! The host exposes the device's memory itself, and then reads and writes it by that key.

use std::collections::HashMap;
use std::net::TcpStream;

use crate::{
    Access, Capabilities, Completion, ErrorKind, Exposed, Link, MemoryKind, MemoryKinds, Op, OpId, Result,
    Segment, Wait,
};

/// Copies between the host and one kind of device. No method waits for a copy.
pub trait Copier: Send {
    /// The memory that it reaches.
    const KIND: MemoryKind;

    /// Refuses `memory` unless all of it is the device's, as far as that can be known.
    fn admit(&mut self, memory: Segment) -> Result<()>;

    /// Starts a copy, to be reported once under `id`. Copies may complete in any order.
    ///
    /// # Safety
    /// One segment is host memory and the other was admitted. They are equally long, not empty, and
    /// valid until the copy completes or [`close`](Self::close) returns true.
    unsafe fn start(&mut self, id: OpId, from: Segment, to: Segment) -> Result<()>;

    /// As [`Link::progress`].
    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<bool>;

    /// As [`Link::arm`], but [`Wait::Waker`] or [`Wait::Ready`] only: the link to the peer has the
    /// descriptor.
    fn arm(&mut self) -> Result<Wait>;

    /// As [`Link::close`].
    fn close(&mut self) -> bool;
}

/// The link to a device. Memory may be withdrawn only when no operation on it is outstanding.
pub struct DeviceLink<C> {
    copier: C,
    exposed: HashMap<u64, (Segment, Access)>,
    exposures: u64,
    /// Operations that completed without the copier: empty ones, and refused ones.
    ended: Vec<Completion>,
}

impl<C: Copier> DeviceLink<C> {
    /// A link that `copier` carries.
    pub fn new(copier: C) -> Self {
        Self { copier, exposed: HashMap::new(), exposures: 0, ended: Vec::new() }
    }

    /// The device's side of an operation on `host`.
    fn find(&self, host: Segment, key: &[u8], offset: u64, access: Access) -> Result<Segment> {
        let exposed = key.try_into().ok().and_then(|id| self.exposed.get(&u64::from_ne_bytes(id)));
        let problem = match exposed {
            _ if host.kind != MemoryKind::Host => "one side of a copy must be host memory",
            Some(&(memory, allowed)) if allowed == access => match memory.len.checked_sub(host.len) {
                Some(last) if offset <= last as u64 => return Ok(memory.slice(offset as usize, host.len)),
                _ => "the copy does not lie inside the device's memory",
            },
            _ => "the device's memory is not exposed for that",
        };
        Err(ErrorKind::Refused.because(problem))
    }
}

impl<C: Copier> Link for DeviceLink<C> {
    fn offer(&mut self) -> Result<Vec<u8>> {
        Err(no_peer::<C>())
    }

    fn connect(&mut self, _offer: &[u8], _socket: Option<TcpStream>) -> Result<()> {
        Err(no_peer::<C>())
    }

    fn capabilities(&self) -> Capabilities {
        let host = MemoryKinds::HOST;
        Capabilities { max_len: usize::MAX, messages: MemoryKinds::NONE, read: host, write: host }
    }

    unsafe fn post(&mut self, id: OpId, op: Op<'_>) -> Result<()> {
        let copy = match op {
            Op::Read { into, key, offset } => self.find(into, key, offset, Access::Read).map(|it| (it, into)),
            Op::Write { from, key, offset } => {
                self.find(from, key, offset, Access::Write).map(|it| (from, it))
            }
            Op::Send(_) | Op::Recv(_) => return Err(no_peer::<C>()),
        };
        match copy {
            // SAFETY: `expose` admitted the device's side, and the caller keeps both valid.
            Ok((from, to)) if from.len > 0 => return unsafe { self.copier.start(id, from, to) },
            ended => self.ended.push(Completion { id, result: ended.map(|_| 0) }),
        }
        Ok(())
    }

    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<bool> {
        completions.append(&mut self.ended);
        self.copier.progress(completions)
    }

    fn arm(&mut self) -> Result<Wait> {
        if self.ended.is_empty() { self.copier.arm() } else { Ok(Wait::Ready) }
    }

    unsafe fn expose(&mut self, memory: Segment, access: Access) -> Result<Exposed> {
        if memory.kind != C::KIND {
            return Err(ErrorKind::Refused.because(format!("it is {} memory, not {}", memory.kind, C::KIND)));
        }
        if memory.len > 0 {
            self.copier.admit(memory)?;
        }
        self.exposures += 1;
        self.exposed.insert(self.exposures, (memory, access));
        Ok(Exposed { id: self.exposures, key: self.exposures.to_ne_bytes().into() })
    }

    fn withdraw(&mut self, id: u64) {
        self.exposed.remove(&id);
    }

    fn close(&mut self) -> bool {
        self.copier.close()
    }
}

fn no_peer<C: Copier>() -> crate::Error {
    ErrorKind::Unreachable.because(format!("it reaches {} memory, not another endpoint", C::KIND))
}
