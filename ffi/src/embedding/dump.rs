use std::ffi::{OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tfwire::{Code, Result};
use tfwire_embedding::{Slot, Stored, Table};

use super::exchange::with_exchange;
use super::memory::pooled;
use super::{tfwire_memory, tfwire_table};
use crate::collectives::tfwire_exchange;
use crate::types::{array, guard, output, text, tfwire_bytes, tfwire_status};

/// The tables of a dump.
#[repr(C)]
pub struct tfwire_dump {
    /// A path that all ranks share.
    pub folder: tfwire_bytes,
    /// Each table, followed by an optimizer's slots for it.
    pub tables: *const tfwire_table,
    /// For each of those: "" if it is a table, or else the optimizer and the slot, such as "Adam-m".
    pub slots: *const *const c_char,
    /// Their number.
    pub count: usize,
}

impl tfwire_dump {
    /// # Safety
    /// Its pointers are null or as their fields say.
    unsafe fn read<'a, Shard>(
        &'a self,
        read: impl Fn(&tfwire_table) -> Result<Table<'a, Shard>>,
    ) -> Result<(&'a Path, Vec<Stored<'a, Shard>>)> {
        // SAFETY: by the caller.
        let (folder, tables, slots) = unsafe {
            let slots = array(self.slots, self.count, "slots")?.iter().map(|&it| text(it, "slots"));
            (self.folder.get("folder")?, array(self.tables, self.count, "tables")?, slots)
        };
        let mut stored = Vec::<Stored<Shard>>::new();
        for (table, slot) in tables.iter().zip(slots) {
            let (table, slot) = (read(table)?, slot?);
            match (slot.split_once('-'), stored.last_mut()) {
                _ if slot.is_empty() => stored.push(Stored { table, slots: Vec::new() }),
                (Some((optimizer, name)), Some(last)) => {
                    last.slots.push(Slot { optimizer, name, rows: table.rows })
                }
                _ => return Err(Code::InvalidArgument.because(format!("{slot:?} is not a table's slot"))),
            }
        }
        Ok((Path::new(OsStr::from_bytes(folder)), stored))
    }
}

/// Writes tables in SparseOperationKit's format, with `notes` for a load to give back.
///
/// Their files are replaced all at once or not at all. The folder's other files stay.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_tables_dump(
    exchange: *const tfwire_exchange,
    dump: tfwire_dump,
    notes: *const c_char,
) -> tfwire_status {
    // SAFETY: the caller passes an exchange, tables and a string, or null.
    guard(|| unsafe {
        let ((folder, tables), notes) = (dump.read(|it| it.read())?, text(notes, "notes")?);
        with_exchange(exchange, |it| it.dump_values(folder, &tables, notes))
    })
}

/// Fills tables from a dump by any number of ranks, and gives its notes.
///
/// A file that is cut short, damaged or foreign gives the status 15, data loss, and changes nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_tables_load(
    exchange: *const tfwire_exchange,
    dump: tfwire_dump,
    notes: *mut tfwire_memory,
) -> tfwire_status {
    // SAFETY: the caller passes an exchange, tables that nothing else uses and a place for the result, or
    // null.
    guard(|| unsafe {
        let ((folder, mut tables), out) = (dump.read(|it| it.read_mut())?, output(notes, "notes")?);
        out.write(
            pooled(with_exchange(exchange, |it| it.load_values(folder, &mut tables))?.as_bytes())?.into(),
        );
        Ok(())
    })
}
