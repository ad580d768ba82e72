//! Finding out, before a table changes, whether it can hold the keys that were saved.

use tfwire::{Code, Result};

use super::{DynamicTable, STRIPES};
use crate::memory::with_capacity;

/// Of keys that are to be inserted, by stripe.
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

    /// Takes the memory for the counted keys. It is an error if some of them would evict others.
    pub(crate) fn reserve(&self, counts: &KeyCounts) -> Result<()> {
        self.check_capacity(&counts.all)?;
        for (stripe, &new) in self.stripes.iter().zip(&counts.new) {
            stripe.lock().reserve(new)?;
        }
        Ok(())
    }

    /// That none of `keys`, which may repeat, would evict another.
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
            let (keys, parts) = (counts.iter().sum::<usize>(), self.stripes.len());
            let problem = match self.config.capacity {
                Some(capacity) if keys > capacity => format!("its capacity is {capacity}"),
                _ => format!("{count} fall into one of its {parts} parts, whose capacity is {room}"),
            };
            let message = format!("the table cannot hold {keys} keys at one rank: {problem}");
            return Err(Code::ResourceExhausted.because(message));
        }
        Ok(())
    }
}
