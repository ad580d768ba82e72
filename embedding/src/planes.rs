//! Changing rows of a table together with an optimizer's slots for them, in one pass.

use multiversion::multiversion;

use crate::prefetch::{AHEAD, prefetch};
use crate::values::{AsValues, ValuesMut};

/// The most slots that a [`Rule`](crate::Rule) has.
pub(crate) const SLOTS: usize = 2;

/// Of all rows, or of one. Those that are not in use are empty.
pub(crate) type Slots<'a> = [&'a mut [f32]; SLOTS];

/// Arrays that have their rows in the same order.
pub(crate) struct Planes<'a> {
    pub(crate) dimension: usize,
    pub(crate) table: ValuesMut<'a>,
    pub(crate) slots: Slots<'a>,
}

/// A row, and its place in the caller's list.
#[derive(Clone, Copy, Default)]
pub(crate) struct Target {
    pub(crate) row: usize,
    pub(crate) position: usize,
}

impl Planes<'_> {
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
    mut planes: Planes,
    targets: &[Target],
    mut action: F,
) {
    let mut scratch = Vec::new();
    for target in targets.iter().take(AHEAD) {
        planes.prefetch(target.row);
    }
    for (at, &Target { row, position }) in targets.iter().enumerate() {
        if let Some(later) = targets.get(at + AHEAD) {
            planes.prefetch(later.row);
        }
        let range = row * planes.dimension..(row + 1) * planes.dimension;
        let [first, second] = &mut planes.slots;
        let slots = [
            first.get_mut(range.clone()).unwrap_or_default(),
            second.get_mut(range.clone()).unwrap_or_default(),
        ];
        planes.table.edit(
            range,
            &mut scratch,
            #[inline(always)]
            |values| action(position, values, slots),
        );
    }
}
