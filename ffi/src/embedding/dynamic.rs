//! Dynamic tables go by number and not by pointer, because a graph that names one may outlive it.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use tfwire::api::sync::RwLock;
use tfwire::{Code, Result};
use tfwire_embedding::{DynamicOptions, DynamicTable, Initializer};

use super::exchange::workers;
use super::memory::{array_mut, pooled};
use crate::pointer::{array, output, text};
use crate::runtime::runtime;
use crate::{guard, tfwire_memory, tfwire_status};

static TABLES: RwLock<BTreeMap<i64, Arc<DynamicTable>>> = RwLock::new(BTreeMap::new());

/// A row's first values, which depend only on this and its id.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct tfwire_initializer {
    /// "random" (within 0.05 of 0), "uniform" (from 0 to 1), "normal", "zeros", "ones" or a number.
    pub distribution: *const c_char,
    /// Another gives other values.
    pub seed: u64,
}

impl tfwire_initializer {
    /// # Safety
    /// Its pointer is null or a string.
    pub(super) unsafe fn read(self) -> Result<Initializer> {
        // SAFETY: by the caller.
        let distribution = unsafe { text(self.distribution, "distribution") }?.parse()?;
        Ok(Initializer { distribution, seed: self.seed })
    }
}

pub(super) fn find(number: i64) -> Result<Arc<DynamicTable>> {
    let gone = || Code::NotFound.because("the dynamic table has been freed, or belongs to another process");
    TABLES.read().get(&number).cloned().ok_or_else(gone)
}

/// At random, so that another process's number finds nothing.
fn enrol(table: DynamicTable) -> i64 {
    let number = (RandomState::new().hash_one(()) >> 1) as i64 | 1;
    TABLES.write().insert(number, Arc::new(table));
    number
}

/// Makes this rank's part of a table that takes any id, and gives its number, which is not 0.
///
/// Unless `capacity` is 0, a key beyond so many evicts the one that was read or inserted longest ago.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_dynamic_new(
    dimension: usize,
    initializer: tfwire_initializer,
    capacity: usize,
    has_int32_keys: bool,
    dynamic: *mut i64,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a string and a place for the result, or null.
        let (initializer, out) = unsafe { (initializer.read()?, output(dynamic, "dynamic")?) };
        let capacity = (capacity > 0).then_some(capacity);
        out.write(enrol(DynamicTable::new(DynamicOptions {
            dimension,
            initializer,
            capacity,
            has_int32_keys,
        })?));
        Ok(())
    })
}

/// Makes a dynamic table for an optimizer's state, whose keys come and go with those of `dynamic`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_dynamic_new_slot(
    dynamic: i64,
    initializer: tfwire_initializer,
    slot: *mut i64,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a string and a place for the result, or null.
        let (initializer, out) = unsafe { (initializer.read()?, output(slot, "slot")?) };
        out.write(enrol(find(dynamic)?.slot(initializer)?));
        Ok(())
    })
}

/// Gives the number of keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_dynamic_count(dynamic: i64, count: *mut usize) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a place for the result, or null.
        unsafe { output(count, "count") }?.write(find(dynamic)?.count());
        Ok(())
    })
}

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

/// Frees a dynamic table, once the calls that use it have returned. Any other number is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn tfwire_dynamic_free(dynamic: i64) {
    guard(|| {
        let removed = TABLES.write().remove(&dynamic);
        drop(removed);
        Ok(())
    });
}
