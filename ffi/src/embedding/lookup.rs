use std::ffi::c_char;

use tfwire::Result;
use tfwire_embedding::{Batch, Samples};

use super::exchange::with_exchange;
use super::memory::{outputs, pooled};
use crate::pointer::{array, output, text};
use crate::{guard, tfwire_bytes, tfwire_exchange, tfwire_memory, tfwire_status, tfwire_table};

/// A run of floats.
#[repr(C)]
pub struct tfwire_floats {
    /// May be null if `len` is zero.
    pub data: *const f32,
    /// Their number.
    pub len: usize,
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
            let (layout, weights) = (array(self.layout, self.layout_len, "layout")?, &self.weights);
            let coordinates = Samples::Coordinates { count: self.samples, pairs: layout };
            Ok(Batch {
                ids: array(self.ids, self.ids_len, "ids")?,
                samples: if self.has_coordinates { coordinates } else { Samples::Splits(layout) },
                weights: self.is_weighted.then(|| array(weights.data, weights.len, "weights")).transpose()?,
                combiner: text(self.combiner, "combiner")?.parse()?,
            })
        }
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
    guard(|| {
        // SAFETY: the caller passes an exchange, arrays of that length and a place for the trace, or null.
        let (found, vectors, trace) = unsafe {
            let pairs = array(tables, count, "tables")?.iter().zip(array(batches, count, "batches")?);
            let (vectors, trace) = (outputs(vectors, count, "vectors")?, output(trace, "trace")?);
            let lookups: Vec<_> = pairs.map(|it| Ok((it.0.read()?, it.1.read()?))).collect::<Result<_>>()?;
            (with_exchange(exchange, |it| it.lookup(&lookups))?, vectors, trace)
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
            let upstream =
                array(upstream, count, "upstream")?.iter().map(|it| array(it.data, it.len, "upstream"));
            let (trace, upstream) = (trace.get("trace")?, upstream.collect::<Result<Vec<_>>>()?);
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
