//! Memory that a writer fills and a reader on its host then uses in place.
//!
//! A *slot* is one anonymous file, which only one reader ever gets. Its descriptor goes over a Unix socket
//! when it is made, so it stays valid after the writer's death, and needs no right to look into the writer.
//! From then on a message names the slot by its number. A word at its start says who has it:
//!
//! ```text
//! FREE --the writer sends it--> SENT --the reader drops its last tensor--> FREE
//!   \--the writer needs another size--> RETIRED <--the reader has forked meanwhile
//! ```
//!
//! The writer has a limit. Past it, as when the reader keeps every tensor, it sends copies instead.

mod address;
mod mapping;
mod reader;
mod writer;

pub(crate) use self::address::SlotAddress;
pub(crate) use self::reader::SlotReader;
pub(crate) use self::writer::{Slot, SlotWriter};

/// A message up to this length is copied, since it fits in the response that would name its slot.
pub(crate) const MAX_COPIED: usize = 32 << 10;

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 100_000;

    fn pair(limit: usize) -> (SlotWriter, SlotReader) {
        let slot_reader = SlotReader::open().unwrap();
        (SlotWriter::connect(slot_reader.slot_address(), limit).unwrap(), slot_reader)
    }

    fn pass(
        slot_writer: &SlotWriter,
        slot_reader: &SlotReader,
        byte: u8,
        len: usize,
    ) -> Option<bytes::Bytes> {
        let mut slot = slot_writer.take(len)?;
        slot.as_mut().fill(byte);
        Some(slot_reader.read_slot(slot.hand_over(), len).unwrap())
    }

    #[test]
    fn a_slot_is_used_again_only_after_the_reader_has_dropped_it_and_outlives_the_writer() {
        let (slot_writer, slot_reader) = pair(0);
        let mut held: Vec<_> = (0..).map_while(|byte| pass(&slot_writer, &slot_reader, byte, LEN)).collect();
        assert_eq!(held.len(), writer::SPARE_SLOTS);
        let place = held.remove(0).as_ptr();
        let again = pass(&slot_writer, &slot_reader, 9, LEN).unwrap();
        drop((slot_writer, slot_reader));
        assert!(again.as_ptr() == place && again == vec![9; LEN] && held[0] == vec![1; LEN]);
    }

    #[test]
    fn free_slots_give_way_to_one_of_another_size() {
        let (slot_writer, slot_reader) = pair(0);
        for len in [80 * LEN, LEN, 3 * LEN, 8 * LEN, LEN / 2, 70 * LEN] {
            assert_eq!(pass(&slot_writer, &slot_reader, 1, len).unwrap().len(), len);
        }
    }

    #[test]
    fn a_slot_with_the_wrong_token_and_a_length_past_the_end_are_refused() {
        let (slot_writer, slot_reader) = pair(10 * LEN);
        let other =
            SlotWriter::connect(SlotAddress { token: 1, ..slot_reader.slot_address() }, 10 * LEN).unwrap();
        assert!(slot_reader.read_slot(other.take(LEN).unwrap().hand_over(), LEN).is_err());
        assert!(slot_reader.read_slot(slot_writer.take(LEN).unwrap().hand_over(), 2 * LEN).is_err());
    }
}
