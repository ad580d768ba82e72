use std::ffi::c_char;

use tfwire::{Code, Result};
use tfwire_embedding::{Place, Placement, Rows, Table, Values, ValuesMut, f16};

use super::dynamic;
use super::exchange::workers;
use super::memory::array_mut;
use super::{tfwire_initializer, tfwire_memory};
use crate::runtime::runtime;
use crate::types::{array, guard, output, text, tfwire_status};

/// As the `dynamic` of a `tfwire_table`: it is static, and its `shard` points to float16 values.
pub const TFWIRE_STATIC_FLOAT16: i64 = -1;

/// One rank's view of a table of floats.
#[repr(C)]
pub struct tfwire_table {
    /// The same at every rank.
    pub name: *const c_char,
    /// The length of a row.
    pub dimension: usize,
    /// The rank that has all rows. If it is negative, id k belongs to rank k mod N.
    pub owner: i64,
    /// The number of a dynamic table, or else 0 or `TFWIRE_STATIC_FLOAT16` for a static one, which the next
    /// three describe.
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
    pub(super) unsafe fn read<'a>(&self) -> Result<Table<'a, Values<'a>>> {
        // SAFETY: by the caller.
        unsafe {
            self.with(match self.dynamic {
                TFWIRE_STATIC_FLOAT16 => {
                    Values::Float16(array(self.shard.cast::<f16>(), self.shard_len, "shard")?)
                }
                _ => Values::Float32(array(self.shard, self.shard_len, "shard")?),
            })
        }
    }

    /// # Safety
    /// As for [`read`](Self::read), and nothing else uses the shard.
    pub(super) unsafe fn read_mut<'a>(&self) -> Result<Table<'a, ValuesMut<'a>>> {
        // SAFETY: by the caller.
        unsafe {
            self.with(match self.dynamic {
                TFWIRE_STATIC_FLOAT16 => {
                    ValuesMut::Float16(array_mut(self.shard.cast(), self.shard_len, "shard")?)
                }
                _ => ValuesMut::Float32(array_mut(self.shard, self.shard_len, "shard")?),
            })
        }
    }

    unsafe fn with<'a, Shard>(&self, shard: Shard) -> Result<Table<'a, Shard>> {
        let rows = match self.dynamic {
            0 | TFWIRE_STATIC_FLOAT16 => Rows::Static { count: self.rows, shard },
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
    // SAFETY: the caller passes a string and a place for the result, or null.
    guard(|| unsafe { make_shard([rows, dimension], false, owner, Place { rank, size }, initializer, shard) })
}

/// As `tfwire_table_make_shard`, in float16.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_table_make_float16_shard(
    rows: usize,
    dimension: usize,
    owner: i64,
    rank: usize,
    size: usize,
    initializer: tfwire_initializer,
    shard: *mut tfwire_memory,
) -> tfwire_status {
    // SAFETY: the caller passes a string and a place for the result, or null.
    guard(|| unsafe { make_shard([rows, dimension], true, owner, Place { rank, size }, initializer, shard) })
}

/// # Safety
/// The initializer has a string, and `shard` is a place for the result, or they are null.
unsafe fn make_shard(
    shape: [usize; 2],
    is_float16: bool,
    owner: i64,
    place: Place,
    initializer: tfwire_initializer,
    shard: *mut tfwire_memory,
) -> Result<()> {
    // SAFETY: by the caller.
    let (sampler, out) = unsafe { (initializer.read()?, output(shard, "shard")?) };
    let Place { rank, size } = place;
    if rank >= size {
        return Err(Code::InvalidArgument.because(format!("there is no rank {rank} among {size}")));
    }
    out.write(
        sampler.shard(shape, is_float16, placement(owner), place, runtime()?.pool(), workers()?)?.into(),
    );
    Ok(())
}
