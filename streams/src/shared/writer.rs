//! The writer's side of shared memory: it creates and reuses the slots for one reader.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use tfwire::api::Segment;
use tfwire::api::sync::Mutex;

use super::address::SlotAddress;
use super::mapping::{FREE, Mapping, RETIRED, SENT};

/// Each slot is a mapping in both processes, and the kernel allows a process 65,530.
const MAX_SLOTS: usize = 2048;
/// This many slots may exceed the limit, for the messages that a reader has prefetched or is using in its
/// step.
pub(super) const SPARE_SLOTS: usize = 6;

pub(crate) struct SlotWriter {
    socket: UnixDatagram,
    token: u64,
    limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// With their numbers.
    slots: Vec<(u64, Arc<Mapping>)>,
    bytes: usize,
    made: u64,
    /// Where the last search ended. Slots are usually freed in the order in which they were sent.
    cursor: usize,
}

/// A slot that the writer is filling. It is not handed out again while this lives.
pub(crate) struct Slot {
    number: u64,
    mapping: Arc<Mapping>,
    len: usize,
}

impl SlotWriter {
    /// `limit` is for the bytes in all its slots. It fails unless the reader is in this network namespace.
    pub(crate) fn connect(slot_address: SlotAddress, limit: usize) -> io::Result<Self> {
        let socket = UnixDatagram::unbound()?;
        socket.connect_addr(&slot_address.socket_address()?)?;
        Ok(Self { socket, token: slot_address.token, limit, state: Mutex::default() })
    }

    /// A slot of at least `len` bytes. `None` if the reader holds too many, or the system has no memory.
    pub(crate) fn take(&self, len: usize) -> Option<Slot> {
        let mut state = self.state.lock();
        let (number, mapping) = match state.find_free(len) {
            Some(found) => found,
            None => {
                let capacity = size_class(len);
                state.make_room(capacity, self.limit.saturating_add(capacity.saturating_mul(SPARE_SLOTS)))?;
                let made = self.make(&mut state, capacity);
                made.inspect_err(|cause| tracing::debug!("no shared memory for a reader: {cause}")).ok()?
            }
        };
        Some(Slot { number, mapping, len })
    }

    fn make(&self, state: &mut State, capacity: usize) -> io::Result<(u64, Arc<Mapping>)> {
        tfwire::descriptors::make_room().map_err(io::Error::other)?;
        // If the reader is not receiving descriptors, fail before allocating the memory.
        let mut waiting = [rustix::event::PollFd::new(&self.socket, rustix::event::PollFlags::OUT)];
        if rustix::event::poll(&mut waiting, Some(&Default::default()))? == 0 {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let (mapping, file) = Mapping::create(capacity)?;
        state.made += 1;

        let header = [self.token, state.made].map(u64::to_le_bytes);
        tfwire_shm::descriptors::send(&self.socket, header.as_flattened(), file.as_fd())?;

        let slot = (state.made, Arc::new(mapping));
        state.bytes += capacity;
        state.slots.push(slot.clone());
        Ok(slot)
    }
}

impl State {
    fn find_free(&mut self, len: usize) -> Option<(u64, Arc<Mapping>)> {
        let fits = |mapping: &Mapping| (len..=2 * len).contains(&mapping.capacity());
        let mut order = (self.cursor..self.slots.len()).chain(0..self.cursor.min(self.slots.len()));
        self.cursor = order.find(|&index| fits(&self.slots[index].1) && is_free(&self.slots[index].1))?;
        Some(self.slots[self.cursor].clone())
    }

    /// Retires unused slots, which all have the wrong size, until a new one fits under the limit.
    fn make_room(&mut self, capacity: usize, limit: usize) -> Option<()> {
        while self.bytes.saturating_add(capacity) > limit || self.slots.len() >= MAX_SLOTS {
            let is_spare =
                |mapping: &Arc<Mapping>| is_free(mapping) || mapping.state().load(Acquire) == RETIRED;
            let index = self.slots.iter().position(|(_, mapping)| is_spare(mapping))?;
            let (_, mapping) = self.slots.swap_remove(index);
            mapping.state().store(RETIRED, Release);
            self.bytes -= mapping.capacity();
        }
        Some(())
    }
}

/// The order of the checks matters: a [`Slot`] marks its mapping as sent before it drops its reference.
fn is_free(mapping: &Arc<Mapping>) -> bool {
    let is_unheld = Arc::strong_count(mapping) == 1;
    std::sync::atomic::fence(Acquire);
    is_unheld && mapping.state().load(Acquire) == FREE
}

/// At most an eighth more, so that messages whose lengths vary a little share their slots.
fn size_class(len: usize) -> usize {
    len.next_multiple_of(1 << len.max(8).ilog2() >> 3)
}

impl Slot {
    /// Hands it to the reader, and returns its number. It must not be written again.
    pub(crate) fn hand_over(&self) -> u64 {
        self.mapping.state().store(SENT, Release);
        self.number
    }

    pub(crate) fn segment(&self) -> Segment {
        self.mapping.bytes(self.len)
    }
}

impl AsMut<[u8]> for Slot {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: it was free when it was taken, and there is one `Slot` for it.
        unsafe { slice::from_raw_parts_mut(self.segment().data, self.len) }
    }
}
