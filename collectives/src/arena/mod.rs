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
pub(crate) use self::ring::{Reader, Record, Writer};
use crate::layout::LARGEST_MESH;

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
pub(crate) struct Invitation {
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
    pub(crate) fn open_ring(&self, index: usize) -> io::Result<(Reader, Invitation)> {
        let Self { nonce, ring_len, verifies, .. } = *self;
        let offset = PAGE + index * Ring::footprint(ring_len);
        reserve(&self.file, offset, Ring::footprint(ring_len))?;
        let (process, descriptor) = (std::process::id(), self.file.as_raw_fd());
        let reader = Reader::new(Ring::new(self.mapping.clone(), offset, ring_len, nonce)?, verifies);
        Ok((reader, Invitation { process, descriptor, nonce, offset, ring_len, wants_checksums: verifies }))
    }
}

impl Invitation {
    /// This needs no right to trace the other process. It fails across users and pid namespaces.
    pub(crate) fn accept(&self) -> io::Result<Writer> {
        let path = format!("/proc/{}/fd/{}", self.process, self.descriptor);
        // In another pid namespace the path could lead anywhere.
        if !std::fs::read_link(&path)?.to_string_lossy().starts_with(&format!("/memfd:{}", name(self.nonce)))
        {
            return Err(io::Error::other("its pid names another process here"));
        }
        let file = fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
        let mapping = Arc::new(Mapping::shared(&file, fs::fstat(&file)?.st_size as usize)?);
        let ring = Ring::new(mapping.clone(), self.offset, self.ring_len, self.nonce)?;
        Ok(Writer::new(ring, Doorbells::at_start_of(mapping), self.wants_checksums))
    }
}

/// A rank that is ahead writes the first pieces of every gradient, so a few ranks get room for many.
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

    fn header(part: u64) -> Header {
        Header { view: 1, collective: 2, part }
    }

    fn contents(part: u64, len: usize) -> Vec<u8> {
        let mut random = fastrand::Rng::with_seed(part);
        std::iter::repeat_with(|| random.u8(..)).take(len).collect()
    }

    #[test]
    fn records_that_are_released_in_any_order_are_never_overwritten_before() {
        let arena = Arena::create(40, true).unwrap();
        let (mut reader, invitation) = arena.open_ring(39).unwrap();
        let (mut writer, mut random) = (invitation.accept().unwrap(), fastrand::Rng::with_seed(3));
        let (mut held, mut refused) = (Vec::new(), 0);
        for part in 0..5000 {
            let len = [random.usize(..40), random.usize(..20_000)][random.usize(..2)];
            if writer.write(header(part), LastStart(part), &contents(part, len)) {
                let (found, _, record) = reader.read().unwrap().unwrap();
                assert_eq!((found, record.len()), (header(part), len));
                held.push((part, record));
            } else {
                refused += 1;
            }
            while held.len() > random.usize(..100) {
                let (part, record) = held.swap_remove(random.usize(..held.len()));
                assert!(*record == contents(part, record.len()));
            }
            assert!(!reader.has_news());
        }
        assert!((100..4000).contains(&refused), "{refused}");
    }

    #[test]
    fn a_sleeper_misses_no_record() {
        let arena = Arena::create(2, false).unwrap();
        let (mut reader, invitation) = arena.open_ring(1).unwrap();
        let (mut writer, doorbells) = (invitation.accept().unwrap(), arena.doorbells());
        std::thread::scope(|scope| {
            scope.spawn(move || {
                for part in 0..20_000 {
                    while !writer.write(header(part), LastStart(part), &part.to_le_bytes()) {}
                    (0..part % 300).for_each(|_| std::hint::spin_loop());
                }
            });
            for part in 0..20_000u64 {
                while !reader.has_news() {
                    let armed = doorbells.arm(Sleeper::Caller);
                    let start = std::time::Instant::now();
                    if !reader.has_news() {
                        doorbells.sleep(Sleeper::Caller, armed, Some(Duration::from_secs(60)));
                    }
                    assert!(start.elapsed() < Duration::from_secs(60), "a wake-up was lost");
                }
                assert_eq!(*reader.read().unwrap().unwrap().2, part.to_le_bytes());
            }
        });
    }

    #[test]
    fn damage_is_found_if_checksums_are_on() {
        let arena = Arena::create(2, true).unwrap();
        let (mut reader, invitation) = arena.open_ring(0).unwrap();
        let mut writer = Invitation { wants_checksums: false, ..invitation }.accept().unwrap();
        assert!(writer.write(header(0), LastStart(0), b"tensor"));
        assert_eq!(reader.read().err().unwrap().code, tfwire::Code::DataLoss);
    }

    #[test]
    fn an_invitation_opens_nothing_but_its_arena() {
        let (arena, other) = (Arena::create(2, false).unwrap(), Arena::create(2, false).unwrap());
        let (_reader, invitation) = arena.open_ring(0).unwrap();
        assert!(Invitation { descriptor: other.file.as_raw_fd(), ..invitation }.accept().is_err());
        assert!(Invitation { offset: usize::MAX - 63, ..invitation }.accept().is_err());
    }
}
