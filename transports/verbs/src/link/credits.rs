//! Flow control: a fragment is written only to slots of the peer's ring that are known to be free.

/// Receives beyond one for each slot, for sends that carry only credit.
///
/// Each such send returns at least half a ring, and no more credit is due until the peer has seen it and
/// spent some. So at most two can be outstanding.
pub(crate) const SPARE_RECEIVES: u16 = 2;

pub(crate) struct Credits {
    /// The size of each side's ring.
    slots: u16,
    /// Slots of our ring that have been freed, but not yet granted to the peer.
    freed: u16,
    /// Slots of the peer's ring that we have filled, and that it has not granted again.
    spent: u16,
}

impl Credits {
    pub(crate) fn new(slots: u16) -> Self {
        Self { slots, freed: 0, spent: 0 }
    }

    pub(crate) fn available(&self) -> u16 {
        self.slots - self.spent
    }

    pub(crate) fn spend(&mut self, slots: u16) {
        self.spent += slots;
    }

    /// Accepts credit from the peer. `None` if it is more than was spent.
    pub(crate) fn regain(&mut self, credits: u16) -> Option<()> {
        self.spent = self.spent.checked_sub(credits)?;
        Some(())
    }

    /// Notes that some of our slots are free again.
    pub(crate) fn free_slots(&mut self, slots: u16) {
        self.freed = (self.freed + slots).min(self.slots);
    }

    /// Whether enough slots are free to be worth a send that carries only credit.
    pub(crate) fn is_due(&self) -> bool {
        self.freed >= self.slots.div_ceil(SPARE_RECEIVES)
    }

    /// Takes the credit to grant with the next send.
    pub(crate) fn take_grant(&mut self) -> u16 {
        std::mem::take(&mut self.freed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_one_way_stream_neither_stalls_nor_overruns_the_spare_receives() {
        for slots in 1..=128 {
            let (mut sender, mut receiver) = (Credits::new(slots), Credits::new(slots));
            for _ in 0..10 {
                assert!(sender.available() > 0, "a ring of {slots} has stalled");
                // The worst case: the sender looks at nothing until it has run dry.
                let mut waiting = Vec::new();
                while let fragment @ 1.. = sender.available().min(3) {
                    sender.spend(fragment);
                    receiver.free_slots(fragment);
                    waiting.extend(receiver.is_due().then(|| receiver.take_grant()));
                }
                assert!(waiting.len() <= SPARE_RECEIVES.into());
                waiting.into_iter().for_each(|credits| sender.regain(credits).unwrap());
            }
        }
    }

    #[test]
    fn credit_that_was_never_spent_is_refused() {
        let mut credits = Credits::new(4);
        credits.spend(1);
        assert_eq!((credits.regain(2), credits.regain(1)), (None, Some(())));
    }
}
