//! The list of a folder's tables, which SparseOperationKit's loader needs and tfwire's does not.
//!
//! It holds the number of tables, and then each field for all tables in turn. Numbers are big-endian.

use std::fs;

use tfwire::Result;

use super::folder::{Folder, write_new};
use super::stored::{Stored, sanitize};
use crate::rows::values::Values;

const FILE: &str = "meta_info";
/// The widths of the fields: the keys' type, the weights' type, the dimension, the number of rows, the
/// table's name and the optimizer's.
const WIDTHS: [usize; 6] = [4, 4, 4, 8, 256, 32];
const NAME: usize = 4;

/// The fields of one table.
pub(super) struct TableEntry([Vec<u8>; WIDTHS.len()]);

impl TableEntry {
    pub(super) fn of(stored: &Stored<Values>, rows: u64) -> Self {
        let (numbers, optimizer) = (stored.numbers(), stored.slots.first().map_or("", |it| it.optimizer));
        Self([
            (numbers[0] as u32).to_be_bytes().into(),
            (numbers[1] as u32).to_be_bytes().into(),
            (stored.table.dimension as u32).to_be_bytes().into(),
            rows.to_be_bytes().into(),
            right_aligned(&sanitize(stored.table.name), WIDTHS[NAME]),
            right_aligned(optimizer, WIDTHS[NAME + 1]),
        ])
    }
}

/// Stages the new list: the folder's other tables, and then `entries`.
pub(super) fn write(folder: Folder, entries: Vec<TableEntry>) -> Result<()> {
    let mut all = fs::read(folder.current(FILE)).ok().and_then(|it| parse(&it)).unwrap_or_default();
    all.retain(|old| entries.iter().all(|new| new.0[NAME] != old.0[NAME]));
    all.extend(entries);
    let mut bytes = Vec::from((all.len() as u32).to_be_bytes());
    for field in 0..WIDTHS.len() {
        bytes.extend(all.iter().flat_map(|entry| &entry.0[field]));
    }
    write_new(&folder.staged(FILE), &bytes)
}

fn parse(bytes: &[u8]) -> Option<Vec<TableEntry>> {
    let (count, fields) = bytes.split_first_chunk()?;
    let count = u32::from_be_bytes(*count) as usize;
    if fields.len() != count * WIDTHS.iter().sum::<usize>() {
        return None;
    }
    let field = |table: usize, field: usize| {
        let start = count * WIDTHS[..field].iter().sum::<usize>() + table * WIDTHS[field];
        fields[start..][..WIDTHS[field]].to_vec()
    };
    Some((0..count).map(|table| TableEntry(std::array::from_fn(|it| field(table, it)))).collect())
}

fn right_aligned(text: &str, width: usize) -> Vec<u8> {
    let end = (0..=width.min(text.len())).rfind(|&it| text.is_char_boundary(it)).unwrap_or(0);
    [&vec![b' '; width - end], &text.as_bytes()[..end]].concat()
}
