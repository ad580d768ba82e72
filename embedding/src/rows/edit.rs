//! Changes rows of a table together with an optimizer's slots for them, in one pass.

use multiversion::multiversion;

use super::values::{AsValues, ValuesMut};
use crate::support::prefetch::{AHEAD, prefetch};

/// The most slots that a [`Rule`](crate::Rule) has.
pub(crate) const SLOTS: usize = 2;

/// The slots of all rows, or of one row. Those that are not in use are empty.
pub(crate) type Slots<'a> = [&'a mut [f32]; SLOTS];

/// A table's values and its slots, with their rows in the same order.
pub(crate) struct RowArrays<'a> {
    pub(crate) dimension: usize,
    pub(crate) table: ValuesMut<'a>,
    pub(crate) slots: Slots<'a>,
}

/// A row, and its position in the caller's list.
#[derive(Clone, Copy, Default)]
pub(crate) struct RowRef {
    pub(crate) row: usize,
    pub(crate) position: usize,
}

impl RowArrays<'_> {
    #[inline(always)]
    fn prefetch(&self, row: usize) {
        let range = row * self.dimension..(row + 1) * self.dimension;
        self.table.as_values().prefetch(range.clone());
        for slot in &self.slots {
            prefetch(slot.get(range.clone()).unwrap_or_default());
        }
    }
}

/// Calls `action` with each target's position, row and slots, in order.
#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
pub(crate) fn edit_rows<F: FnMut(usize, &mut [f32], Slots)>(
    mut arrays: RowArrays,
    targets: &[RowRef],
    mut action: F,
) {
    let mut scratch = Vec::new();
    for target in targets.iter().take(AHEAD) {
        arrays.prefetch(target.row);
    }
    for (at, &RowRef { row, position }) in targets.iter().enumerate() {
        if let Some(later) = targets.get(at + AHEAD) {
            arrays.prefetch(later.row);
        }
        let range = row * arrays.dimension..(row + 1) * arrays.dimension;
        let [first, second] = &mut arrays.slots;
        let slots = [
            first.get_mut(range.clone()).unwrap_or_default(),
            second.get_mut(range.clone()).unwrap_or_default(),
        ];
        arrays.table.edit(
            range,
            &mut scratch,
            #[inline(always)]
            |values| action(position, values, slots),
        );
    }
}
