//! Flow control: a fragment is sent only when a slot is known to wait for it.

/// Receive slots beyond the window, for sends that carry credit alone.
///
/// Each of those returns half a window or more, and no further credit falls due until its receiver
/// has seen it and spent some. So two are the most that can wait.
pub(crate) const SPARE_SLOTS: u16 = 2;

pub(crate) struct Credits {
    /// Our slots that the peer may fill.
    window: u16,
    /// Those that we have emptied without telling it yet.
    owed: u16,
    /// The peer's slots that we may fill.
    their_window: u16,
    /// Those that we have filled without hearing of them since.
    spent: u16,
}

impl Credits {
    pub(crate) fn new(window: u16, their_window: u16) -> Self {
        Self { window, owed: 0, their_window, spent: 0 }
    }

    pub(crate) fn can_spend(&self) -> bool {
        self.spent < self.their_window
    }

    pub(crate) fn spend(&mut self) {
        self.spent += 1;
    }

    /// Takes credit back from the peer, or `None` if it is more than was spent.
    pub(crate) fn regain(&mut self, credits: u16) -> Option<()> {
        self.spent = self.spent.checked_sub(credits)?;
        Some(())
    }

    /// Notes that one of our slots is posted again.
    pub(crate) fn owe(&mut self) {
        self.owed += 1;
    }

    /// Whether what we owe is worth a send of its own.
    pub(crate) fn is_due(&self) -> bool {
        self.owed >= self.window.div_ceil(SPARE_SLOTS)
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
    fn a_one_way_stream_neither_stalls_nor_overruns_the_spare_slots() {
        for window in 1..=64 {
            let (mut sender, mut receiver) = (Credits::new(1, window), Credits::new(window, 1));
            for _ in 0..10 {
                assert!(sender.can_spend(), "a window of {window} has stalled");
                // The worst case: the sender looks at nothing until it has run dry.
                let mut waiting = Vec::new();
                while sender.can_spend() {
                    sender.spend();
                    receiver.owe();
                    waiting.extend(receiver.is_due().then(|| receiver.repay()));
                }
                assert!(waiting.len() <= SPARE_SLOTS.into());
                waiting.into_iter().for_each(|credits| sender.regain(credits).unwrap());
            }
        }
    }

    #[test]
    fn credit_that_was_never_spent_is_refused() {
        let mut credits = Credits::new(4, 4);
        credits.spend();
        assert_eq!((credits.regain(2), credits.regain(1)), (None, Some(())));
    }
}
