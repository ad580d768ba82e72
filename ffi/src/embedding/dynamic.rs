//! Dynamic tables go by number and not by pointer, because a graph that names one may outlive it.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use tfwire::api::sync::RwLock;
use tfwire::{Code, Result};
use tfwire_embedding::{DynamicConfig, DynamicTable, Initializer, Sampler};

use crate::types::{borrow, guard, output, text, tfwire_status};

static TABLES: RwLock<BTreeMap<i64, Arc<DynamicTable>>> = RwLock::new(BTreeMap::new());

/// A row's first values, which depend only on this and its id.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct tfwire_initializer {
    /// "random" (within 0.05 of 0), "uniform" (from 0 to 1), "normal", "zeros", "ones" or a number. Except
    /// for a slot, also "uniform(LOW, HIGH)", "normal(MEAN, DEVIATION)" or "truncated_normal(MEAN,
    /// DEVIATION)".
    pub distribution: *const c_char,
    /// Another gives other values.
    pub seed: u64,
}

impl tfwire_initializer {
    /// # Safety
    /// Its pointer is null or a string.
    pub(super) unsafe fn read(self) -> Result<Sampler> {
        // SAFETY: by the caller.
        Sampler::parse(unsafe { text(self.distribution, "distribution") }?, self.seed)
    }
}

/// What a dynamic table is made with.
#[repr(C)]
pub struct tfwire_dynamic_options {
    /// The length of a row.
    pub dimension: usize,
    /// For a new key.
    pub initializer: tfwire_initializer,
    /// Unless it is 0, a key beyond so many evicts the one that was read or inserted longest ago.
    pub capacity: usize,
    /// Whether lookups refuse wider ids, and dumps have 32-bit keys.
    pub has_int32_keys: bool,
    /// Whether it stores its rows as float16. They are given and taken as floats all the same.
    pub is_float16: bool,
    /// Whether it notes when each row was last written, for `tfwire_dynamic_keys`.
    pub tracks_changes: bool,
    /// The chance that a lookup with the filter inserts a new key.
    pub admission: f32,
}

/// All that decides which keys a dynamic table's filter will admit, and what new rows will hold.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct tfwire_random_state {
    /// That of its initializer.
    pub seed: u64,
    /// The lookups that have used its filter.
    pub draws: u64,
}

pub(super) fn find(number: i64) -> Result<Arc<DynamicTable>> {
    let gone = || Code::NotFound.because("the dynamic table has been freed, or belongs to another process");
    TABLES.read().get(&number).cloned().ok_or_else(gone)
}

/// At random, so that another process's number finds nothing.
fn register(table: DynamicTable) -> i64 {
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
    let options = tfwire_dynamic_options {
        dimension,
        initializer,
        capacity,
        has_int32_keys,
        is_float16: false,
        tracks_changes: false,
        admission: 1.0,
    };
    // SAFETY: the caller passes a string and a place for the result, or null.
    unsafe { tfwire_dynamic_new_with(&options, dynamic) }
}

/// As `tfwire_dynamic_new`, with further options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_dynamic_new_with(
    options: *const tfwire_dynamic_options,
    dynamic: *mut i64,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes options that have a string, and a place for the result, or null.
        let (options, sampler, out) = unsafe {
            let options = borrow(options, "options")?;
            (options, options.initializer.read()?, output(dynamic, "dynamic")?)
        };
        let mut config = DynamicConfig::new(options.dimension, sampler);
        config.capacity = (options.capacity > 0).then_some(options.capacity);
        config.has_int32_keys = options.has_int32_keys;
        config.is_float16 = options.is_float16;
        config.tracks_changes = options.tracks_changes;
        config.admission = options.admission;
        out.write(register(DynamicTable::with_config(config)?));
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
        let (distribution, out) =
            unsafe { (text(initializer.distribution, "distribution")?, output(slot, "slot")?) };
        let initializer = Initializer { distribution: distribution.parse()?, seed: initializer.seed };
        out.write(register(find(dynamic)?.slot(initializer)?));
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

/// Gives what must be saved beside the rows, if a table is to go on exactly as this one would.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_dynamic_random_state(
    dynamic: i64,
    state: *mut tfwire_random_state,
) -> tfwire_status {
    guard(|| {
        let tfwire_embedding::RandomState { seed, draws } = find(dynamic)?.random_state();
        // SAFETY: the caller passes a place for the result, or null.
        unsafe { output(state, "state") }?.write(tfwire_random_state { seed, draws });
        Ok(())
    })
}

/// Sets that.
#[unsafe(no_mangle)]
pub extern "C" fn tfwire_dynamic_set_random_state(dynamic: i64, state: tfwire_random_state) -> tfwire_status {
    guard(|| {
        find(dynamic)?
            .set_random_state(tfwire_embedding::RandomState { seed: state.seed, draws: state.draws });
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
