//! A table's gradient, both as it arrives at the rows' owner and merged by row.

use bytemuck::cast_slice_mut;
use tfwire::{Buffer, Pool, Result};

use crate::rows::matrix::Matrix;
use crate::rows::values::Values;
use crate::support::codec::{encode_into, encoded_len};
use crate::support::invalid;
use crate::support::memory::floats;
use crate::support::workers::Workers;

/// The gradient of the sum of all ranks' losses, for this rank's shard of a table.
pub struct Gradient {
    /// Distinct rows of a static table's shard, or keys of a dynamic table.
    pub indices: Vec<i64>,
    /// A float32 row for each.
    pub values: Buffer,
}

/// The gradient as it arrives: a vector for each bag of ids that this rank has pooled.
///
/// With many ids in a bag that is much smaller, and gradient descent can use it as it is.
pub struct PooledGradient<'a> {
    pub(crate) dimension: usize,
    /// A row for each bag, whose columns are the table's rows.
    pub(crate) matrix: Matrix,
    pub(crate) vectors: &'a [f32],
}

impl<'a> PooledGradient<'a> {
    /// Allocates the encoding of a gradient for the bags in `matrix`: the vectors, which are yet to be
    /// written, then the bags, and then the length of the vectors.
    pub(crate) fn allocate(dimension: usize, matrix: &Matrix, pool: &Pool) -> Result<Buffer> {
        let (bags, len) = ((dimension, matrix), matrix.rows() * dimension * size_of::<f32>());
        let end = len + encoded_len(&bags)?;
        let mut buffer = pool.take(end + size_of::<u64>())?;
        encode_into(&bags, &mut buffer[len..end])?;
        buffer[end..].copy_from_slice(&(len as u64).to_le_bytes());
        Ok(buffer)
    }

    /// Reads one of the results of [`Exchange::send_gradient`](crate::Exchange::send_gradient).
    pub fn from_bytes(bytes: &'a [u8]) -> Result<Self> {
        let read = || {
            let (rest, len) = bytes.split_last_chunk()?;
            let (vectors, bags) = rest.split_at_checked(u64::from_le_bytes(*len).try_into().ok()?)?;
            let (dimension, matrix): (usize, Matrix) = postcard::from_bytes(bags).ok()?;
            let vectors: &[f32] = bytemuck::try_cast_slice(vectors).ok()?;
            let fits = dimension > 0 && matrix.rows().checked_mul(dimension) == Some(vectors.len());
            fits.then_some(Self { dimension, matrix, vectors })
        };
        read().ok_or_else(|| invalid("that is not the gradient of a lookup"))
    }

    /// Sums the vectors that each row gets.
    pub fn merge(mut self, pool: &Pool, workers: &Workers) -> Result<Gradient> {
        let indices = self.matrix.compact_all();
        let mut values = floats(pool, indices.len(), self.dimension)?;
        let source = Values::Float32(self.vectors);
        self.matrix.multiply_transposed(indices.len(), source, cast_slice_mut(&mut values), workers);
        Ok(Gradient { indices, values })
    }
}
