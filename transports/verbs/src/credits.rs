//! Flow control: a fragment is written only to slots of the peer's ring that are known to be free.

/// Receives beyond one for each slot, for sends that carry credit alone.
///
/// Each of those returns half a ring or more, and no further credit falls due until its receiver
/// has seen it and spent some. So two are the most that can wait.
pub(crate) const SPARE_RECEIVES: u16 = 2;

pub(crate) struct Credits {
    /// In each side's ring.
    slots: u16,
    /// Our slots that we have emptied without telling the peer yet.
    owed: u16,
    /// The peer's slots that we have filled without hearing of them since.
    spent: u16,
}

impl Credits {
    pub(crate) fn new(slots: u16) -> Self {
        Self { slots, owed: 0, spent: 0 }
    }

    pub(crate) fn available(&self) -> u16 {
        self.slots - self.spent
    }

    pub(crate) fn spend(&mut self, slots: u16) {
        self.spent += slots;
    }

    /// Takes credit back from the peer, or `None` if it is more than was spent.
    pub(crate) fn regain(&mut self, credits: u16) -> Option<()> {
        self.spent = self.spent.checked_sub(credits)?;
        Some(())
    }

    /// Notes that some of our slots are free again.
    pub(crate) fn owe(&mut self, slots: u16) {
        self.owed = (self.owed + slots).min(self.slots);
    }

    /// Whether what we owe is worth a send of its own.
    pub(crate) fn is_due(&self) -> bool {
        self.owed >= self.slots.div_ceil(SPARE_RECEIVES)
    }

    /// All that we owe, to go with the next send.
    pub(crate) fn repay(&mut self) -> u16 {
        std::mem::take(&mut self.owed)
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
                    receiver.owe(fragment);
                    waiting.extend(receiver.is_due().then(|| receiver.repay()));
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
