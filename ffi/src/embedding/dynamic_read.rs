//! Reading a rank's own shard of a dynamic table.

use std::time::{Duration, UNIX_EPOCH};

use super::dynamic::find;
use super::exchange::workers;
use super::memory::{array_mut, pooled};
use super::tfwire_memory;
use crate::runtime::runtime;
use crate::types::{array, guard, output, tfwire_status};

/// Fills `values` with a row for each key. A key that is missing is inserted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_dynamic_read(
    dynamic: i64,
    keys: *const i64,
    keys_len: usize,
    values: *mut f32,
    values_len: usize,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes arrays of those lengths, or null.
        let (keys, out) =
            unsafe { (array(keys, keys_len, "keys")?, array_mut(values, values_len, "values")?) };
        find(dynamic)?.read(keys, out, workers()?)
    })
}

/// Gives all keys as int64, in no set order, and a row of floats for each.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_dynamic_export(
    dynamic: i64,
    keys: *mut tfwire_memory,
    values: *mut tfwire_memory,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes places for the results, or null.
        let out = unsafe { (output(keys, "keys")?, output(values, "values")?) };
        let (keys, values) = find(dynamic)?.export(runtime()?.pool(), workers()?)?;
        out.0.write(pooled(bytemuck::cast_slice(&keys))?.into());
        out.1.write(values.into());
        Ok(())
    })
}

/// As `tfwire_dynamic_read`, but it changes nothing. A key that is missing gives the row that it would get.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_dynamic_peek(
    dynamic: i64,
    keys: *const i64,
    keys_len: usize,
    values: *mut f32,
    values_len: usize,
) -> tfwire_status {
    // SAFETY: the caller passes arrays of those lengths, or null.
    guard(|| unsafe {
        find(dynamic)?.peek(
            array(keys, keys_len, "keys")?,
            array_mut(values, values_len, "values")?,
            workers()?,
        )
    })
}

/// As `tfwire_dynamic_read`, and gives the int64 keys that this has evicted, with a row of floats for each.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_dynamic_read_and_evict(
    dynamic: i64,
    keys: *const i64,
    keys_len: usize,
    values: *mut f32,
    values_len: usize,
    evicted_keys: *mut tfwire_memory,
    evicted_values: *mut tfwire_memory,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes arrays of those lengths and places for the results, or null.
        let (keys, values, out) = unsafe {
            let out = (output(evicted_keys, "evicted_keys")?, output(evicted_values, "evicted_values")?);
            (array(keys, keys_len, "keys")?, array_mut(values, values_len, "values")?, out)
        };
        let evicted = find(dynamic)?.read_and_evict(keys, values, workers()?)?;
        let (keys, rows) =
            (pooled(bytemuck::cast_slice(&evicted.keys))?, pooled(bytemuck::cast_slice(&evicted.rows))?);
        out.0.write(keys.into());
        out.1.write(rows.into());
        Ok(())
    })
}

/// Gives keys as int64. If `since` is 0, those are all, in an order that keeps their turns to be evicted.
///
/// Otherwise they are those whose rows were last written at that many nanoseconds of Unix time, or later.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_dynamic_keys(
    dynamic: i64,
    since: u64,
    keys: *mut tfwire_memory,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a place for the result, or null.
        let (out, table) = (unsafe { output(keys, "keys") }?, find(dynamic)?);
        let keys = match since {
            0 => table.try_keys()?,
            _ => table.keys_changed_since(UNIX_EPOCH + Duration::from_nanos(since))?,
        };
        out.write(pooled(bytemuck::cast_slice(&keys))?.into());
        Ok(())
    })
}
