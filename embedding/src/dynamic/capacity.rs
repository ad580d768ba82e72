//! Checks, before a table changes, whether it can hold the keys that are to be loaded into it.

use tfwire::{Code, Result};

use super::{DynamicTable, STRIPES};
use crate::support::memory::with_capacity;

/// How many keys are to be inserted into each stripe.
#[derive(Default)]
pub(crate) struct KeyCounts {
    all: [usize; STRIPES],
    /// Those that the table lacks.
    new: [usize; STRIPES],
}

impl DynamicTable {
    pub(crate) fn count_keys(&self, keys: &[i64], counts: &mut KeyCounts) {
        for &key in keys {
            let stripe = self.stripe_of(key);
            counts.all[stripe] += 1;
            counts.new[stripe] += usize::from(!self.stripes[stripe].lock().contains(key));
        }
    }

    /// Reserves the memory for the counted keys. Fails if some of them would evict others.
    pub(crate) fn reserve(&self, counts: &KeyCounts) -> Result<()> {
        self.check_capacity(&counts.all)?;
        for (stripe, &new) in self.stripes.iter().zip(&counts.new) {
            stripe.lock().reserve(new)?;
        }
        Ok(())
    }

    /// Checks that none of `keys`, which may repeat, would evict another.
    pub(super) fn check_capacity_for(&self, keys: &[i64]) -> Result<()> {
        let count = |keys: &[i64]| {
            let mut counts = [0; STRIPES];
            for &key in keys {
                counts[self.stripe_of(key)] += 1;
            }
            counts
        };
        if self.check_capacity(&count(keys)).is_ok() {
            return Ok(());
        }
        let mut distinct = with_capacity(keys.len())?;
        distinct.extend_from_slice(keys);
        distinct.sort_unstable();
        distinct.dedup();
        self.check_capacity(&count(&distinct))
    }

    fn check_capacity(&self, counts: &[usize; STRIPES]) -> Result<()> {
        for (stripe, &count) in self.stripes.iter().zip(counts) {
            let room = stripe.lock().capacity();
            if count <= room {
                continue;
            }
            let (keys, stripes) = (counts.iter().sum::<usize>(), self.stripes.len());
            let problem = match self.config.capacity {
                Some(capacity) if keys > capacity => format!("its capacity is {capacity}"),
                _ => format!("{count} fall into one of its {stripes} parts, whose capacity is {room}"),
            };
            let message = format!("the table cannot hold {keys} keys at one rank: {problem}");
            return Err(Code::ResourceExhausted.because(message));
        }
        Ok(())
    }
}
