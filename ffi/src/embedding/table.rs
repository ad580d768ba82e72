use std::ffi::c_char;

use tfwire::{Code, Result};
use tfwire_embedding::{Place, Placement, Rows, Table, Update};

use super::dynamic;
use super::exchange::workers;
use super::memory::array_mut;
use crate::pointer::{array, borrow, output, text};
use crate::runtime::runtime;
use crate::{guard, tfwire_initializer, tfwire_memory, tfwire_status};

/// One rank's view of a table of floats.
#[repr(C)]
pub struct tfwire_table {
    /// The same at every rank.
    pub name: *const c_char,
    /// The length of a row.
    pub dimension: usize,
    /// The rank that has all rows. If it is negative, id k belongs to rank k mod N.
    pub owner: i64,
    /// The number of a dynamic table, or 0 for a static one, which the next three describe.
    pub dynamic: i64,
    /// The rows of all ranks together.
    pub rows: usize,
    /// This rank's, by rising id. Only an update and a load write to it, and then none may overlap.
    pub shard: *mut f32,
    /// Its floats.
    pub shard_len: usize,
}

impl tfwire_table {
    /// # Safety
    /// Its pointers are null or as their fields say, during `'a`.
    pub(super) unsafe fn read<'a>(&self) -> Result<Table<'a>> {
        // SAFETY: by the caller.
        unsafe { self.with(array(self.shard, self.shard_len, "shard")?) }
    }

    /// # Safety
    /// As for [`read`](Self::read), and nothing else uses the shard.
    pub(super) unsafe fn read_mut<'a>(&self) -> Result<Table<'a, &'a mut [f32]>> {
        // SAFETY: by the caller.
        unsafe { self.with(array_mut(self.shard, self.shard_len, "shard")?) }
    }

    unsafe fn with<'a, Shard>(&self, shard: Shard) -> Result<Table<'a, Shard>> {
        let rows = match self.dynamic {
            0 => Rows::Static { count: self.rows, shard },
            number => Rows::Dynamic(dynamic::find(number)?),
        };
        // SAFETY: as for `read`.
        let name = unsafe { text(self.name, "name") }?;
        Ok(Table { name, dimension: self.dimension, placement: placement(self.owner), rows })
    }
}

fn placement(owner: i64) -> Placement {
    owner.try_into().map_or(Placement::Distributed, Placement::Localized)
}

/// Makes the shard that `rank`, of `size` ranks, has of a static table. The rest is as in `tfwire_table`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_table_make_shard(
    rows: usize,
    dimension: usize,
    owner: i64,
    rank: usize,
    size: usize,
    initializer: tfwire_initializer,
    shard: *mut tfwire_memory,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a string and a place for the result, or null.
        let (initializer, out) = unsafe { (initializer.read()?, output(shard, "shard")?) };
        if rank >= size {
            return Err(Code::InvalidArgument.because(format!("there is no rank {rank} among {size}")));
        }
        let (place, pool) = (Place { rank, size }, runtime()?.pool());
        out.write(initializer.shard([rows, dimension], placement(owner), place, pool, workers()?)?.into());
        Ok(())
    })
}

/// Updates this rank's rows at `indices`, which are rows of the shard or a dynamic table's keys.
///
/// `how` is "add", which adds `scale` times the values, or "overwrite"; these skip a key that is missing.
/// "insert" takes such a key, and "replace" also drops all the others.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_table_update(
    table: *const tfwire_table,
    how: *const c_char,
    scale: f32,
    indices: *const i64,
    indices_len: usize,
    values: *const f32,
    values_len: usize,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a table, a string and arrays of those lengths, or null.
        let (mut table, how, indices, values) = unsafe {
            (
                borrow(table, "table")?.read_mut()?,
                text(how, "how")?,
                array(indices, indices_len, "indices")?,
                array(values, values_len, "values")?,
            )
        };
        let update = match how {
            "add" => Update::Add(scale),
            "overwrite" => Update::Overwrite,
            "insert" => Update::Insert,
            "replace" => Update::Replace,
            _ => return Err(Code::InvalidArgument.because(format!("there is no update {how:?}"))),
        };
        table.update(update, indices, values, workers()?)
    })
}
