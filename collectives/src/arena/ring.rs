//! Messages from one rank to another, as records that the reader may release in any order.
//!
//! A record announces itself by a stamp in its first cache line, so a few bytes cross between the cores as
//! that line alone. Positions count bytes from the ring's first use, and never wrap.

use std::collections::BTreeMap;
use std::io;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use tfwire::api::Segment;
use tfwire::api::sync::Mutex;
use tfwire::{Code, Result};
use twox_hash::XxHash3_64;

use super::PAGE;
use super::copy::Copier;
use super::doorbell::{Doorbells, Sleeper};
use super::mapping::Mapping;
use crate::network::{Header, LastStart};

const LINE: usize = 64;
/// The length of a record that only fills the ring's end.
const PADDING: u64 = u64::MAX;

/// What follows a record's stamp.
#[derive(Clone, Copy)]
#[repr(C)]
struct Prefix {
    len: u64,
    view: u64,
    collective: u64,
    message_id: u64,
    last_start: LastStart,
    checksum: u64,
}

const PREFIX_END: usize = size_of::<AtomicU64>() + size_of::<Prefix>();

/// Where in a record its bytes start: in the first line if they fit there.
fn data_offset(len: usize) -> usize {
    if PREFIX_END + len <= LINE { PREFIX_END } else { LINE }
}

fn record_len(len: usize) -> usize {
    (data_offset(len) + len).next_multiple_of(LINE)
}

fn checksum(header: Header, data: &[u8]) -> u64 {
    XxHash3_64::oneshot_with_seed(header.collective ^ header.message_id, data)
}

/// A page with the position up to which records are released, and then the records.
pub(super) struct Ring {
    memory: Segment,
    len: usize,
    /// In every stamp, so that no tensor's old bytes look like one.
    nonce: u64,
    _mapping: Arc<Mapping>,
}

impl Ring {
    pub(super) fn footprint(len: usize) -> usize {
        PAGE + len
    }

    pub(super) fn new(mapping: Arc<Mapping>, offset: usize, len: usize, nonce: u64) -> io::Result<Self> {
        let is_aligned = offset.is_multiple_of(PAGE) && len.is_power_of_two() && len >= PAGE;
        if !is_aligned || offset.checked_add(Self::footprint(len)).is_none_or(|end| end > mapping.0.len) {
            return Err(io::Error::other("the ring is not inside the arena"));
        }
        // Odd, so that no stamp is zero.
        Ok(Self {
            memory: mapping.0.slice(offset, Self::footprint(len)),
            len,
            nonce: nonce | 1,
            _mapping: mapping,
        })
    }

    fn released(&self) -> &AtomicU64 {
        // SAFETY: the page is aligned, and holds nothing else.
        unsafe { &*self.memory.data.cast() }
    }

    fn room_to_end(&self, position: u64) -> usize {
        self.len - (position as usize & (self.len - 1))
    }

    /// At least a line, and aligned to one.
    fn record(&self, position: u64) -> *mut u8 {
        self.memory.data.wrapping_add(PAGE + self.len - self.room_to_end(position))
    }

    fn stamp(&self, position: u64) -> &AtomicU64 {
        // SAFETY: it is aligned. Until its record is written, it holds bytes that are done with.
        unsafe { &*self.record(position).cast() }
    }

    fn prefix(&self, position: u64) -> *mut Prefix {
        self.record(position).wrapping_add(size_of::<AtomicU64>()).cast()
    }
}

pub(crate) struct RingWriter {
    ring: Ring,
    doorbells: Doorbells,
    position: u64,
    /// As last seen. Looking costs a cache miss.
    released: u64,
    copier: Copier,
    sends_checksums: bool,
}

impl RingWriter {
    pub(super) fn new(ring: Ring, doorbells: Doorbells, sends_checksums: bool) -> Self {
        Self { ring, doorbells, position: 0, released: 0, copier: Copier::default(), sends_checksums }
    }

    /// Says whether there was room.
    pub(crate) fn write(&mut self, header: Header, last_start: LastStart, data: &[u8]) -> bool {
        let (len, to_end) = (record_len(data.len()), self.ring.room_to_end(self.position));
        let padding = if len > to_end { to_end } else { 0 };
        if data.len() > self.ring.len / 4 || !self.has_room(padding + len) {
            return false;
        }
        let Header { view, collective, message_id } = header;
        let checksum = if self.sends_checksums { checksum(header, data) } else { 0 };
        let prefix = Prefix { len: data.len() as u64, view, collective, message_id, last_start, checksum };
        // SAFETY: both records lie in memory that the reader has released. Long data starts at a line.
        unsafe {
            if padding > 0 {
                self.publish(Prefix { len: PADDING, ..prefix }, padding);
            }
            let place = self.ring.record(self.position).add(data_offset(data.len()));
            self.copier.copy(data, place);
            self.publish(prefix, len);
        }
        self.doorbells.ring(&[Sleeper::Caller, Sleeper::Background]);
        true
    }

    fn has_room(&mut self, len: usize) -> bool {
        let needed = (self.position + len as u64).saturating_sub(self.ring.len as u64);
        if self.released < needed {
            self.released = self.ring.released().load(Acquire);
        }
        self.released >= needed
    }

    /// # Safety
    /// The reader has released the `len` bytes at the position.
    unsafe fn publish(&mut self, prefix: Prefix, len: usize) {
        // SAFETY: by the caller.
        unsafe { self.ring.prefix(self.position).write(prefix) };
        self.ring.stamp(self.position).store(self.position ^ self.ring.nonce, Release);
        self.position += len as u64;
    }
}

pub(crate) struct RingReader {
    shared: Arc<Consumer>,
    position: u64,
    verifies: bool,
}

struct Consumer {
    ring: Ring,
    /// The position up to which all is released, and the later records that are: their ends by their starts.
    released: Mutex<(u64, BTreeMap<u64, u64>)>,
}

impl RingReader {
    pub(super) fn new(ring: Ring, verifies: bool) -> Self {
        Self { shared: Arc::new(Consumer { ring, released: Mutex::default() }), position: 0, verifies }
    }

    /// The most records that can have been written and not read.
    pub(crate) fn capacity(&self) -> usize {
        self.shared.ring.len / LINE
    }

    pub(crate) fn has_records(&self) -> bool {
        let ring = &self.shared.ring;
        ring.stamp(self.position).load(Acquire) == self.position ^ ring.nonce
    }

    pub(crate) fn read(&mut self) -> Result<Option<(Header, LastStart, Record)>> {
        while self.has_records() {
            let (ring, start) = (&self.shared.ring, self.position);
            // SAFETY: the stamp says that the record is written, and it stays so until it is released.
            let Prefix { len, view, collective, message_id, last_start, checksum: sum } =
                unsafe { ring.prefix(start).read() };
            if len == PADDING {
                self.position += ring.room_to_end(start) as u64;
                self.shared.release(start, self.position);
                continue;
            }
            if len > ring.len as u64 || record_len(len as usize) > ring.room_to_end(start) {
                return Err(Code::DataLoss.because("a message in shared memory is damaged"));
            }
            let len = len as usize;
            self.position += record_len(len) as u64;
            let data = Segment::host(ring.record(start).wrapping_add(data_offset(len)), len);
            let (header, record) = (
                Header { view, collective, message_id },
                Record { shared: self.shared.clone(), start, data },
            );
            if self.verifies && sum != checksum(header, &record) {
                return Err(
                    Code::DataLoss.because("a message was damaged in shared memory (TFWIRE_CHECKSUM)")
                );
            }
            return Ok(Some((header, last_start, record)));
        }
        Ok(None)
    }
}

impl Consumer {
    fn release(&self, start: u64, end: u64) {
        let (position, later) = &mut *self.released.lock();
        if start != *position {
            later.insert(start, end);
            return;
        }
        *position = end;
        while let Some(end) = later.remove(position) {
            *position = end;
        }
        self.ring.released().store(*position, Release);
    }
}

/// A message's bytes, where they lie in the ring.
pub(crate) struct Record {
    shared: Arc<Consumer>,
    start: u64,
    data: Segment,
}

impl Deref for Record {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: they are inside the ring, and the writer leaves them alone until they are released.
        unsafe { self.data.as_bytes() }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.shared.release(self.start, self.start + record_len(self.data.len) as u64);
    }
}
