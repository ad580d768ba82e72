//! Reads the table of another release, which may be shorter or longer than this release's.
//!
//! [`PluginTable`] and [`HostTable`] hold the entries of the first release, which every table has. Users
//! can construct them, so they get no more fields. To add an entry, declare a `repr(C)` struct with that
//! table and then an `Option` of the function, implement [`Table`] for it, and send and read that struct.

use std::mem::{MaybeUninit, offset_of};

use super::table::{ABI_VERSION, Header, HostTable, PluginTable};
use crate::{ErrorKind, Result};

const ENTRY_SIZE: usize = size_of::<*const ()>();

/// # Safety
/// It starts with a [`Header`], and zeros are valid in all of it but the functions in `REQUIRED`.
pub(super) unsafe trait Table {
    /// The name and the offset of each function that every release has, in order.
    const REQUIRED: &[(&str, usize)];
}

macro_rules! required {
    ($table:ident: $($entry:ident)*) => {
        // SAFETY: the list has every function of the table that is not an `Option`.
        unsafe impl Table for $table {
            const REQUIRED: &[(&str, usize)] = &[$((stringify!($entry), offset_of!($table, $entry))),*];
        }
    };
}

required!(HostTable: release address setting log helpers spawn allocate free allocation);
required!(PluginTable:
    name settings check open transport_free needs_socket forget link
    link_free offer connect is_connected capabilities post progress arm expose withdraw close
);

impl Header {
    pub(super) const fn of<T: Table>() -> Self {
        Self { version: ABI_VERSION, size: size_of::<T>() as u32 }
    }
}

/// Copies a table. Entries that it lacks are `None`, and those that `T` lacks are left out.
///
/// # Safety
/// `table` is null, or points to as many bytes as its header says.
pub(super) unsafe fn read<T: Table>(table: *const T, whose: &str) -> Result<T> {
    let refuse = |problem: String| Err(ErrorKind::Unusable.because(format!("{whose} {problem}")));
    if table.is_null() {
        return refuse("has no table".into());
    }
    // SAFETY: every version starts with the header.
    let Header { version, size } = unsafe { table.cast::<Header>().read() };
    let advice = "build both from one release of tfwire";
    if version != ABI_VERSION {
        return refuse(format!("has plug-in ABI version {version}, not {ABI_VERSION}; {advice}"));
    }
    let least = T::REQUIRED.last().map_or(size_of::<Header>(), |(_, offset)| offset + ENTRY_SIZE);
    if (size as usize) < least {
        return refuse(format!("has a table of {size} bytes, and the least is {least}; {advice}"));
    }

    let mut copy = MaybeUninit::<T>::zeroed();
    let start = copy.as_mut_ptr().cast::<u8>();
    // Whole entries only, since half of one would be a wrong address.
    let shared = size_of::<T>().min(size as usize / ENTRY_SIZE * ENTRY_SIZE);
    // SAFETY: both tables have at least `shared` bytes.
    unsafe { start.copy_from_nonoverlapping(table.cast(), shared) };
    for &(name, offset) in T::REQUIRED {
        // SAFETY: the offset is that of a pointer in the copy.
        if unsafe { start.add(offset).cast::<*const ()>().read() }.is_null() {
            return refuse(format!("has a table whose `{name}` is null"));
        }
    }
    // SAFETY: by `Table`, since no required function is null.
    Ok(unsafe { copy.assume_init() })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::{Host, Provider, Transport};

    /// The table of a later release.
    #[repr(C)]
    struct Grown {
        first: PluginTable,
        added: Option<extern "C" fn() -> u32>,
    }

    // SAFETY: zeros are `None`.
    unsafe impl Table for Grown {
        const REQUIRED: &[(&str, usize)] = PluginTable::REQUIRED;
    }

    #[derive(Default)]
    struct Absent;

    impl Provider for Absent {
        fn name(&self) -> &str {
            "absent"
        }

        fn open(&self, _: Arc<dyn Host>) -> Result<Box<dyn Transport>> {
            Err(ErrorKind::Unusable.because("it is absent"))
        }
    }

    #[test]
    fn an_added_entry_is_read_only_from_a_table_that_has_all_of_it() {
        extern "C" fn seven() -> u32 {
            7
        }
        let first_size = size_of::<PluginTable>() as u32;
        for (size, expected) in [(first_size, None), (first_size + 4, None), (first_size + 8, Some(7))] {
            let mut table = Grown { first: PluginTable::of::<Absent>(), added: Some(seven) };
            table.first.header.size = size;
            // SAFETY: the table has at least that size.
            let copy = unsafe { read(&table, "it") }.unwrap();
            assert_eq!(copy.added.map(|added| added()), expected, "{size} bytes");
        }
    }
}
