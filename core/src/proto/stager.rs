//! Copies between devices and pool buffers, for the memory that a connection's link does not take.

use std::mem;

use rustc_hash::FxHashMap;
use tfwire_api::fork::PerProcess;
use tfwire_api::sync::Mutex;
use tfwire_api::{Access, Completion, Link, MemoryKind, Op, OpId, Segment, Wait};

use super::backlog::Chunk;
use super::incoming::Upload;
use super::{Reply, RequestId};
use crate::{Buffer, Code, Counters, Error, Pool, Result};

/// Makes a [link to the device](tfwire_api::device) whose memory is of that kind.
pub(crate) type OpenDevice = Box<dyn Fn(MemoryKind) -> Result<Box<dyn Link>> + Send>;

/// What a copy is for.
pub(super) enum CopyPurpose {
    /// A whole tensor is copied to the host, before its request is answered.
    Reply(RequestId, Reply),
    /// A chunk is copied to the host, and then goes back to the backlog.
    Chunk(Chunk),
    /// What has arrived is copied to the device.
    Upload(Upload),
}

struct Copy {
    purpose: CopyPurpose,
    host: Buffer,
    kind: MemoryKind,
    exposed: u64,
}

/// It holds the host's side of each copy, so it must be [quiet](Self::close) before it is dropped.
pub(super) struct Stager {
    open: OpenDevice,
    pool: Pool,
    /// Each is opened when its kind of memory is first seen.
    links: Vec<(MemoryKind, Box<dyn Link>)>,
    copies: FxHashMap<OpId, Copy>,
    started: OpId,
    completions: Vec<Completion>,
    ended: Vec<(CopyPurpose, Result<Buffer>)>,
    pub(super) counters: Counters,
}

impl Stager {
    pub(super) fn new(open: OpenDevice, pool: Pool) -> Self {
        let (links, copies, completions, ended, counters) = Default::default();
        Self { open, pool, links, copies, started: 0, completions, ended, counters }
    }

    /// Checks that a device has `memory`, before any transport is trusted with it.
    pub(super) fn admit(&mut self, memory: Segment) -> Result<()> {
        if memory.kind == MemoryKind::Host {
            Ok(())
        } else {
            check_device_memory(self.link(memory.kind)?, memory)
        }
    }

    /// Starts to copy `from` into a new buffer.
    ///
    /// # Safety
    /// `purpose` keeps `from` valid.
    pub(super) unsafe fn download(&mut self, from: Segment, purpose: CopyPurpose) -> Result<()> {
        match self.pool.stage(from.len) {
            // SAFETY: by the caller.
            Ok(host) => unsafe { self.start(from, Access::Read, host, purpose) },
            Err(cause) => {
                self.ended.push((purpose, Err(cause)));
                Ok(())
            }
        }
    }

    /// Starts to copy `from` to the device.
    ///
    /// # Safety
    /// `to` is as long, and stays valid until `poll` returns its purpose or the stager is quiet.
    pub(super) unsafe fn upload(&mut self, from: Buffer, to: Segment, purpose: CopyPurpose) -> Result<()> {
        // SAFETY: by the caller.
        unsafe { self.start(to, Access::Write, from, purpose) }
    }

    unsafe fn start(
        &mut self,
        device: Segment,
        access: Access,
        host: Buffer,
        purpose: CopyPurpose,
    ) -> Result<()> {
        let kind = device.kind;
        // SAFETY: by the callers.
        let exposed =
            self.link(kind).and_then(|it| unsafe { it.expose(device, access) }.map_err(failed(kind)));
        let exposed = match exposed {
            Ok(exposed) => exposed,
            Err(cause) => {
                self.ended.push((purpose, Err(cause)));
                return Ok(());
            }
        };
        let op = match access {
            Access::Read => Op::Read { into: host.segment(), key: &exposed.key, offset: 0 },
            Access::Write => Op::Write { from: host.segment(), key: &exposed.key, offset: 0 },
        };
        self.started += 1;
        let id = self.started;
        self.copies.insert(id, Copy { purpose, host, kind, exposed: exposed.id });
        // SAFETY: `copies` keeps the buffer until the operation completes, or the link is quiet.
        unsafe { self.link(kind)?.post(id, op) }.map_err(failed(kind))
    }

    /// The copies that have ended, each with its buffer or the reason why it has failed.
    pub(super) fn poll(&mut self) -> Result<Vec<(CopyPurpose, Result<Buffer>)>> {
        for (kind, link) in &mut self.links {
            link.progress(&mut self.completions).map_err(failed(*kind))?;
            for Completion { id, result } in self.completions.drain(..) {
                let copy = self.copies.remove(&id);
                let Copy { purpose, host, kind, exposed } =
                    copy.ok_or_else(|| Code::Internal.because("a device completed a copy twice"))?;
                link.withdraw(exposed);
                if let Ok(len) = result {
                    self.counters.staged(len as u64);
                }
                self.ended.push((purpose, result.map(|_| host).map_err(failed(kind))));
            }
        }
        Ok(mem::take(&mut self.ended))
    }

    /// Says whether the connection may sleep, in which case the devices will wake it.
    pub(super) fn arm(&mut self) -> Result<bool> {
        let mut may_sleep = self.ended.is_empty();
        for (kind, link) in &mut self.links {
            may_sleep &= link.arm().map_err(failed(*kind))? == Wait::Waker;
        }
        Ok(may_sleep)
    }

    pub(super) fn is_copying(&self) -> bool {
        !self.copies.is_empty()
    }

    /// Abandons all copies, and says whether the devices have let go of their memory.
    pub(super) fn close(&mut self) -> bool {
        self.links.retain_mut(|(_, link)| !link.close());
        self.links.is_empty()
    }

    fn link(&mut self, kind: MemoryKind) -> Result<&mut dyn Link> {
        let index = self.links.iter().position(|&(of, _)| of == kind).unwrap_or(self.links.len());
        if index == self.links.len() {
            self.links.push((kind, (self.open)(kind)?));
        }
        Ok(&mut *self.links[index].1)
    }
}

/// A device's fault is not a lost peer, which TensorFlow would try to recover from.
fn failed(kind: MemoryKind) -> impl Fn(tfwire_api::Error) -> Error {
    move |cause| Code::Internal.because(format!("cannot copy {kind} memory: {cause}"))
}

/// Checks that the device behind `link` has `memory`.
pub(crate) fn check_device_memory(link: &mut dyn Link, memory: Segment) -> Result<()> {
    // SAFETY: nothing is posted before it is withdrawn.
    let exposed = unsafe { link.expose(memory, Access::Read) };
    link.withdraw(exposed.map_err(|cause| Code::InvalidArgument.because(cause.message))?.id);
    Ok(())
}

/// Logs why a transport that takes a device's memory has refused some: once for each cause.
pub(super) fn explain_staging(kind: MemoryKind, cause: &str) {
    /// A cause may hold an address, and so be new each time.
    const MOST_CAUSES: usize = 8;
    static LOGGED: PerProcess<Mutex<Vec<String>>> = PerProcess::new();
    if kind == MemoryKind::Host {
        return;
    }
    let mut logged = LOGGED.get().lock();
    if logged.len() < MOST_CAUSES && !logged.iter().any(|known| known == cause) {
        logged.push(cause.into());
        tracing::info!("a tensor in {kind} memory is staged through the host: {cause}");
    }
}
