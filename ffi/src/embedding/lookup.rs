use std::ffi::c_char;
use std::ptr;

use tfwire::{Code, Result};
use tfwire_embedding::{Batch, Lookup, LookupOptions, PooledGradient, Samples, UnknownKeys};

use super::exchange::{with_exchange, workers};
use super::memory::{outputs, pooled};
use super::{tfwire_memory, tfwire_table};
use crate::collectives::tfwire_exchange;
use crate::runtime::runtime;
use crate::types::{array, guard, output, text, tfwire_bytes, tfwire_status};

/// A run of floats.
#[repr(C)]
pub struct tfwire_floats {
    /// May be null if `len` is zero.
    pub data: *const f32,
    /// Their number.
    pub len: usize,
}

impl tfwire_floats {
    /// # Safety
    /// Its pointer is null or as its fields say, during `'a`.
    pub(super) unsafe fn get<'a>(&self, name: &str) -> Result<&'a [f32]> {
        // SAFETY: by the caller.
        unsafe { array(self.data, self.len, name) }
    }
}

/// What one rank looks up in one table.
#[repr(C)]
pub struct tfwire_batch {
    /// Of all samples.
    pub ids: *const i64,
    /// Their number.
    pub ids_len: usize,
    /// Whether `layout` has two numbers for each id, of which the first is its sample, as in a sparse
    /// tensor. Otherwise it has 0 and then the end of each sample's ids, as in a ragged one.
    pub has_coordinates: bool,
    /// Which ids belong to which sample.
    pub layout: *const i64,
    /// Its numbers.
    pub layout_len: usize,
    /// With coordinates, the number of samples.
    pub samples: usize,
    /// Whether there are `weights`.
    pub is_weighted: bool,
    /// One for each id.
    pub weights: tfwire_floats,
    /// "sum", "mean" or "sqrtn".
    pub combiner: *const c_char,
}

impl tfwire_batch {
    /// # Safety
    /// Its pointers are null or as their fields say.
    unsafe fn read(&self) -> Result<Batch<'_>> {
        // SAFETY: by the caller.
        unsafe {
            Ok(Batch {
                ids: array(self.ids, self.ids_len, "ids")?,
                samples: self.samples()?,
                weights: self.is_weighted.then(|| self.weights.get("weights")).transpose()?,
                combiner: text(self.combiner, "combiner")?.parse()?,
            })
        }
    }

    /// # Safety
    /// Its layout is null or as its fields say.
    unsafe fn samples(&self) -> Result<Samples<'_>> {
        // SAFETY: by the caller.
        let layout = unsafe { array(self.layout, self.layout_len, "layout") }?;
        let coordinates = Samples::Coordinates { count: self.samples, pairs: layout };
        Ok(if self.has_coordinates { coordinates } else { Samples::Splits(layout) })
    }
}

/// What else a lookup in one table can be told.
#[repr(C)]
pub struct tfwire_lookup_options {
    /// For the keys that a dynamic table lacks: "insert"; "filter", which inserts each with the table's
    /// chance of admission; or "zeros", with which the lookup changes nothing. A key that is not inserted
    /// gives zeros and gets no gradient.
    pub unknown_keys: *const c_char,
    /// Whether there is a `padding`.
    pub has_padding: bool,
    /// An id that stands for none: it has no row, and does not count in a mean.
    pub padding: i64,
    /// 0, or if the ids were floats, the least magnitude at which their type confuses integers. Such an id
    /// is refused.
    pub float_limit: u64,
    /// Null, or a batch with the layout that the weights came in. One unlike that of the ids is refused.
    pub weights_layout: *const tfwire_batch,
}

impl tfwire_lookup_options {
    /// # Safety
    /// Its pointers are null or as their fields say.
    unsafe fn read(&self) -> Result<LookupOptions<'_>> {
        // SAFETY: by the caller.
        let (unknown_keys, weight_samples) = unsafe {
            (text(self.unknown_keys, "unknown_keys")?, self.weights_layout.as_ref().map(|it| it.samples()))
        };
        let mut options = LookupOptions::default();
        options.unknown_keys = match unknown_keys {
            "insert" => UnknownKeys::Insert,
            "filter" => UnknownKeys::Filter,
            "zeros" => UnknownKeys::Zeros,
            other => return Err(Code::InvalidArgument.because(format!("unknown_keys cannot be {other:?}"))),
        };
        options.padding = self.has_padding.then_some(self.padding);
        options.float_limit = (self.float_limit > 0).then_some(self.float_limit);
        options.weight_samples = weight_samples.transpose()?;
        Ok(options)
    }
}

/// Looks up a batch in each of `count` tables. The ranks give the same tables, and batches of any sizes.
///
/// `vectors` gets, for each table, a row of floats for each sample. `trace` is for the gradient.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_tables_lookup(
    exchange: *const tfwire_exchange,
    tables: *const tfwire_table,
    batches: *const tfwire_batch,
    count: usize,
    vectors: *mut tfwire_memory,
    trace: *mut tfwire_memory,
) -> tfwire_status {
    // SAFETY: the caller passes the same, and there need be no options.
    unsafe { tfwire_tables_lookup_with(exchange, tables, batches, ptr::null(), count, vectors, trace) }
}

/// As `tfwire_tables_lookup`, with `options` for each table unless that is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_tables_lookup_with(
    exchange: *const tfwire_exchange,
    tables: *const tfwire_table,
    batches: *const tfwire_batch,
    options: *const tfwire_lookup_options,
    count: usize,
    vectors: *mut tfwire_memory,
    trace: *mut tfwire_memory,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes an exchange, arrays of that length and a place for the trace, or null.
        let (found, vectors, trace) = unsafe {
            let pairs = array(tables, count, "tables")?.iter().zip(array(batches, count, "batches")?);
            let options = if options.is_null() { &[] } else { array(options, count, "options")? };
            let (vectors, trace) = (outputs(vectors, count, "vectors")?, output(trace, "trace")?);
            let mut lookups = Vec::new();
            for (at, (table, batch)) in pairs.enumerate() {
                let options = options.get(at).map(|it| it.read()).transpose()?.unwrap_or_default();
                lookups.push(Lookup { table: table.read()?, batch: batch.read()?, options });
            }
            (with_exchange(exchange, |it| it.lookup_with(&lookups))?, vectors, trace)
        };
        trace.write(pooled(&found.trace)?.into());
        vectors.iter_mut().zip(found.vectors).for_each(|(out, rows)| _ = out.write(rows.into()));
        Ok(())
    })
}

/// Takes the gradients of a lookup's `count` results back to the owners of the rows.
///
/// For each table, `indices` gets distinct int64 rows of this rank's shard, or keys, and `values` a row of
/// floats for each: the gradient of the sum of all ranks' losses.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_tables_gradient(
    exchange: *const tfwire_exchange,
    trace: tfwire_bytes,
    upstream: *const tfwire_floats,
    count: usize,
    indices: *mut tfwire_memory,
    values: *mut tfwire_memory,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes an exchange, bytes and arrays of that length, or null.
        let (gradients, indices, values) = unsafe {
            let (trace, upstream) = (trace.get("trace")?, read_upstream(upstream, count)?);
            let (indices, values) = (outputs(indices, count, "indices")?, outputs(values, count, "values")?);
            (with_exchange(exchange, |it| it.gradient(trace, &upstream))?, indices, values)
        };
        let rows = gradients.iter().map(|it| pooled(bytemuck::cast_slice(&it.indices)));
        indices
            .iter_mut()
            .zip(rows.collect::<Result<Vec<_>>>()?)
            .for_each(|(out, it)| _ = out.write(it.into()));
        values.iter_mut().zip(gradients).for_each(|(out, it)| _ = out.write(it.values.into()));
        Ok(())
    })
}

/// As `tfwire_tables_gradient`, but each table's gradient stays as it arrives: a vector for each bag of ids.
///
/// `tfwire_gradient_merge` and `tfwire_table_add_gradient` take those bytes, aligned as they are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_tables_send_gradient(
    exchange: *const tfwire_exchange,
    trace: tfwire_bytes,
    upstream: *const tfwire_floats,
    count: usize,
    gradients: *mut tfwire_memory,
) -> tfwire_status {
    // SAFETY: the caller passes an exchange, bytes and arrays of that length, or null.
    guard(|| unsafe {
        let (trace, upstream) = (trace.get("trace")?, read_upstream(upstream, count)?);
        let places = outputs(gradients, count, "gradients")?;
        for (out, gradient) in
            places.iter_mut().zip(with_exchange(exchange, |it| it.send_gradient(trace, &upstream))?)
        {
            out.write(gradient.into());
        }
        Ok(())
    })
}

/// Turns a result of `tfwire_tables_send_gradient` into those of `tfwire_tables_gradient`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_gradient_merge(
    gradient: tfwire_bytes,
    indices: *mut tfwire_memory,
    values: *mut tfwire_memory,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes bytes and places for the results, or null.
        let (gradient, indices, values) =
            unsafe { (gradient.get("gradient")?, output(indices, "indices")?, output(values, "values")?) };
        let merged = PooledGradient::from_bytes(gradient)?.merge(runtime()?.pool(), workers()?)?;
        indices.write(pooled(bytemuck::cast_slice(&merged.indices))?.into());
        values.write(merged.values.into());
        Ok(())
    })
}

/// # Safety
/// `upstream` is null, or `count` runs that are as their fields say during `'a`.
unsafe fn read_upstream<'a>(upstream: *const tfwire_floats, count: usize) -> Result<Vec<&'a [f32]>> {
    // SAFETY: by the caller.
    unsafe { array(upstream, count, "upstream")?.iter().map(|it| it.get("upstream")).collect() }
}
