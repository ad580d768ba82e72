//! Memory that a writer fills and a reader on its host then uses in place.
//!
//! A *slot* is one anonymous file, which only one reader ever gets. Its descriptor goes over a Unix socket
//! when it is made, so it stays valid after the writer's death, and needs no right to look into the writer.
//! From then on a message names the slot by its number. A word at its start says who has it:
//!
//! ```text
//! FREE --the writer sends it--> LENT --the reader drops its last tensor--> FREE
//!   \--the writer needs another size--> RETIRED <--the reader has forked meanwhile
//! ```
//!
//! The writer has a limit. Past it, as when the reader keeps every tensor, it sends copies instead.

mod borrower;
mod lender;
mod mapping;

use std::fmt;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::str::FromStr;

pub(crate) use self::borrower::Borrower;
pub(crate) use self::lender::{Lender, Slot};

/// Up to this length a copy rides in the message that would name the slot.
pub(crate) const LONGEST_COPIED: usize = 32 << 10;

/// What a writer needs to lend to a reader. It must stay between the two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Invitation {
    /// Of the reader's socket, which anyone on the host can see.
    name: u64,
    /// Proves that a descriptor comes from the writer.
    pub(crate) token: u64,
}

impl Invitation {
    fn address(self) -> std::io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("tfwire-slots-{:016x}", self.name))
    }
}

impl fmt::Display for Invitation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.name, self.token)
    }
}

impl FromStr for Invitation {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (name, token) = text.split_once('-').ok_or(())?;
        Ok(Self { name: name.parse().map_err(drop)?, token: token.parse().map_err(drop)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 100_000;

    fn pair(limit: usize) -> (Lender, Borrower) {
        let borrower = Borrower::open().unwrap();
        (Lender::connect(borrower.invitation(), limit).unwrap(), borrower)
    }

    fn pass(lender: &Lender, borrower: &Borrower, byte: u8, len: usize) -> Option<bytes::Bytes> {
        let mut slot = lender.take(len)?;
        slot.as_mut().fill(byte);
        Some(borrower.borrow(slot.lend(), len).unwrap())
    }

    #[test]
    fn a_slot_is_used_again_only_after_the_reader_has_dropped_it_and_outlives_the_writer() {
        let (lender, borrower) = pair(0);
        let mut held: Vec<_> = (0..).map_while(|byte| pass(&lender, &borrower, byte, LEN)).collect();
        assert_eq!(held.len(), lender::SPARE_SLOTS);
        let place = held.remove(0).as_ptr();
        let again = pass(&lender, &borrower, 9, LEN).unwrap();
        drop((lender, borrower));
        assert!(again.as_ptr() == place && again == vec![9; LEN] && held[0] == vec![1; LEN]);
    }

    #[test]
    fn free_slots_give_way_to_one_of_another_size() {
        let (lender, borrower) = pair(0);
        for len in [80 * LEN, LEN, 3 * LEN, 8 * LEN, LEN / 2, 70 * LEN] {
            assert_eq!(pass(&lender, &borrower, 1, len).unwrap().len(), len);
        }
    }

    #[test]
    fn a_strangers_slot_and_a_length_past_the_end_are_refused() {
        let (lender, borrower) = pair(10 * LEN);
        let stranger = Lender::connect(Invitation { token: 1, ..borrower.invitation() }, 10 * LEN).unwrap();
        assert!(borrower.borrow(stranger.take(LEN).unwrap().lend(), LEN).is_err());
        assert!(borrower.borrow(lender.take(LEN).unwrap().lend(), 2 * LEN).is_err());
    }
}
