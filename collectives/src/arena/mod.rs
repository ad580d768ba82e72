//! Shared memory for the ranks of one host, which the thread that waits for a collective reads itself.
//!
//! Each rank has an arena with its [doorbells](doorbell) and a [ring] for every other rank of its host. A
//! message stays in its ring until it has been used, so it is folded from there and copied only once. One
//! that finds no room goes by the rank's connection instead, so a sender never waits for the arena.

mod copy;
mod doorbell;
mod mapping;
mod ring;

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{self, FallocateFlags, MemfdFlags, Mode, OFlags, SealFlags};
use serde::{Deserialize, Serialize};

pub(crate) use self::doorbell::{Doorbells, Sleeper};
use self::mapping::Mapping;
use self::ring::Ring;
pub(crate) use self::ring::{Record, RingReader, RingWriter};
use crate::schedule::topology::LARGEST_MESH;

/// The first page has the doorbells.
const PAGE: usize = 4096;

/// A rank's own arena.
pub(crate) struct Arena {
    file: OwnedFd,
    mapping: Arc<Mapping>,
    nonce: u64,
    ring_len: usize,
    verifies: bool,
}

/// What a rank needs to write to its ring in another's arena.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct RingAddress {
    process: u32,
    descriptor: i32,
    nonce: u64,
    offset: usize,
    ring_len: usize,
    wants_checksums: bool,
}

impl Arena {
    /// For a host with this many ranks. Only the rings that are opened take memory.
    pub(crate) fn create(ranks: usize, verifies: bool) -> io::Result<Self> {
        let (nonce, ring_len) = (getrandom::u64()?, ring_len(ranks));
        let file = fs::memfd_create(name(nonce), MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        let len = PAGE + ranks * Ring::footprint(ring_len);
        fs::ftruncate(&file, len as u64)?;
        // Shrinking it would kill the others by SIGBUS.
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        reserve(&file, 0, PAGE)?;
        Ok(Self { mapping: Arc::new(Mapping::shared(&file, len)?), file, nonce, ring_len, verifies })
    }

    pub(crate) fn doorbells(&self) -> Doorbells {
        Doorbells::at_start_of(self.mapping.clone())
    }

    /// Opens the ring for the rank with this place on the host. It is done once for each.
    pub(crate) fn open_ring(&self, index: usize) -> io::Result<(RingReader, RingAddress)> {
        let Self { nonce, ring_len, verifies, .. } = *self;
        let offset = PAGE + index * Ring::footprint(ring_len);
        reserve(&self.file, offset, Ring::footprint(ring_len))?;
        let (process, descriptor) = (std::process::id(), self.file.as_raw_fd());
        let reader = RingReader::new(Ring::new(self.mapping.clone(), offset, ring_len, nonce)?, verifies);
        Ok((reader, RingAddress { process, descriptor, nonce, offset, ring_len, wants_checksums: verifies }))
    }
}

impl RingAddress {
    /// This needs no right to trace the other process. It fails across users and pid namespaces.
    pub(crate) fn open(&self) -> io::Result<RingWriter> {
        let path = format!("/proc/{}/fd/{}", self.process, self.descriptor);
        // In another pid namespace the path could lead anywhere.
        if !std::fs::read_link(&path)?.to_string_lossy().starts_with(&format!("/memfd:{}", name(self.nonce)))
        {
            return Err(io::Error::other("its pid names another process here"));
        }
        let file = fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
        let mapping = Arc::new(Mapping::shared(&file, fs::fstat(&file)?.st_size as usize)?);
        let ring = Ring::new(mapping.clone(), self.offset, self.ring_len, self.nonce)?;
        Ok(RingWriter::new(ring, Doorbells::at_start_of(mapping), self.wants_checksums))
    }
}

/// A rank that is ahead writes the first chunks of every gradient, so a few ranks get room for many.
fn ring_len(ranks: usize) -> usize {
    match ranks {
        ..=4 => 4 << 20,
        5..=LARGEST_MESH => 1 << 20,
        _ => 256 << 10,
    }
}

fn name(nonce: u64) -> String {
    format!("tfwire-arena-{nonce:016x}")
}

/// Now rather than by SIGBUS at the first touch, if memory is short.
fn reserve(file: &OwnedFd, offset: usize, len: usize) -> io::Result<()> {
    Ok(fs::fallocate(file, FallocateFlags::empty(), offset as u64, len as u64)?)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::network::{Header, LastStart};

    fn header(message_id: u64) -> Header {
        Header { view: 1, collective: 2, message_id }
    }

    fn contents(message_id: u64, len: usize) -> Vec<u8> {
        let mut random = fastrand::Rng::with_seed(message_id);
        std::iter::repeat_with(|| random.u8(..)).take(len).collect()
    }

    #[test]
    fn records_that_are_released_in_any_order_are_never_overwritten_before() {
        let arena = Arena::create(40, true).unwrap();
        let (mut reader, address) = arena.open_ring(39).unwrap();
        let (mut writer, mut random) = (address.open().unwrap(), fastrand::Rng::with_seed(3));
        let (mut held, mut refused) = (Vec::new(), 0);
        for message_id in 0..5000 {
            let len = [random.usize(..40), random.usize(..20_000)][random.usize(..2)];
            if writer.write(header(message_id), LastStart(message_id), &contents(message_id, len)) {
                let (found, _, record) = reader.read().unwrap().unwrap();
                assert_eq!((found, record.len()), (header(message_id), len));
                held.push((message_id, record));
            } else {
                refused += 1;
            }
            while held.len() > random.usize(..100) {
                let (message_id, record) = held.swap_remove(random.usize(..held.len()));
                assert!(*record == contents(message_id, record.len()));
            }
            assert!(!reader.has_records());
        }
        assert!((100..4000).contains(&refused), "{refused}");
    }

    #[test]
    fn a_sleeper_misses_no_record() {
        let arena = Arena::create(2, false).unwrap();
        let (mut reader, address) = arena.open_ring(1).unwrap();
        let (mut writer, doorbells) = (address.open().unwrap(), arena.doorbells());
        std::thread::scope(|scope| {
            scope.spawn(move || {
                for message_id in 0..20_000 {
                    while !writer.write(header(message_id), LastStart(message_id), &message_id.to_le_bytes())
                    {
                    }
                    (0..message_id % 300).for_each(|_| std::hint::spin_loop());
                }
            });
            for message_id in 0..20_000u64 {
                while !reader.has_records() {
                    let armed = doorbells.arm(Sleeper::Caller);
                    let start = std::time::Instant::now();
                    if !reader.has_records() {
                        doorbells.sleep(Sleeper::Caller, armed, Some(Duration::from_secs(60)));
                    }
                    assert!(start.elapsed() < Duration::from_secs(60), "a wake-up was lost");
                }
                assert_eq!(*reader.read().unwrap().unwrap().2, message_id.to_le_bytes());
            }
        });
    }

    #[test]
    fn damage_is_found_if_checksums_are_on() {
        let arena = Arena::create(2, true).unwrap();
        let (mut reader, address) = arena.open_ring(0).unwrap();
        let mut writer = RingAddress { wants_checksums: false, ..address }.open().unwrap();
        assert!(writer.write(header(0), LastStart(0), b"tensor"));
        assert_eq!(reader.read().err().unwrap().code, tfwire::Code::DataLoss);
    }

    #[test]
    fn an_invitation_opens_nothing_but_its_arena() {
        let (arena, other) = (Arena::create(2, false).unwrap(), Arena::create(2, false).unwrap());
        let (_reader, address) = arena.open_ring(0).unwrap();
        assert!(RingAddress { descriptor: other.file.as_raw_fd(), ..address }.open().is_err());
        assert!(RingAddress { offset: usize::MAX - 63, ..address }.open().is_err());
    }
}
