//! The vectors that travel between this rank and the others. The lookup and its gradient move the same
//! ones, in opposite directions.

use serde::{Deserialize, Serialize};
use tfwire::{Buffer, Code, Result};

use crate::Exchange;
use crate::matrix::{Matrix, floats};
use crate::parcels::Parcels;

/// Those of one table.
#[derive(Serialize, Deserialize)]
pub(super) struct Vectors {
    pub(super) dimension: usize,
    /// A row for each vector. The columns are samples where they are asked for, and the table's rows
    /// where they are served.
    pub(super) matrix: Matrix,
    /// How many there are for each rank.
    counts: Vec<usize>,
}

impl Vectors {
    pub(super) fn new(dimension: usize) -> Self {
        Self { dimension, matrix: Matrix::default(), counts: Vec::new() }
    }

    pub(super) fn add_rank(&mut self, rows: &Matrix) -> Result<()> {
        self.counts.push(rows.rows());
        self.matrix.append(rows)
    }

    /// In floats.
    fn len(&self, rank: usize) -> usize {
        self.counts[rank] * self.dimension
    }

    /// Adds up the `received` vectors into a row for each of the matrix's `width` columns.
    pub(super) fn gather(&self, received: &[&[f32]], width: usize, exchange: &Exchange) -> Result<Buffer> {
        let mut sums = floats(exchange.pool, width, self.dimension)?;
        let out = bytemuck::cast_slice_mut(&mut sums);
        self.matrix.transposed(width).multiply(0..width, &|vector| received[vector], out, exchange.workers);
        Ok(sums)
    }
}

/// Parcels that are filled with vectors, a table at a time.
pub(super) struct Packer {
    parcels: Parcels,
    /// The floats in each so far.
    filled: Vec<usize>,
}

impl Packer {
    pub(super) fn new(tables: &[Vectors], exchange: &Exchange) -> Result<Self> {
        let ranks = exchange.place().size;
        let len = |rank| tables.iter().map(|it| it.len(rank) * size_of::<f32>()).sum();
        Ok(Self { parcels: Parcels::new(exchange.pool, (0..ranks).map(len))?, filled: vec![0; ranks] })
    }

    /// Makes the next table's vectors from `source`, which has a row for each of its matrix's columns.
    pub(super) fn pack(&mut self, vectors: &Vectors, source: &[f32], exchange: &Exchange) {
        let (mut first, dimension) = (0, vectors.dimension);
        let row = |column: usize| &source[column * dimension..][..dimension];
        for (rank, filled) in self.filled.iter_mut().enumerate() {
            let parcel: &mut [f32] = bytemuck::cast_slice_mut(self.parcels.get_mut(rank));
            let (out, end) = (&mut parcel[*filled..][..vectors.len(rank)], first + vectors.counts[rank]);
            vectors.matrix.multiply(first..end, &row, out, exchange.workers);
            (first, *filled) = (end, *filled + out.len());
        }
    }

    pub(super) fn finish(self) -> Parcels {
        self.parcels
    }
}

/// For each table, its vectors in the order of its matrix's rows.
pub(super) fn unpack<'a>(
    parcels: &'a Parcels,
    tables: &[Vectors],
    ranks: usize,
) -> Result<Vec<Vec<&'a [f32]>>> {
    let mut found: Vec<_> = tables.iter().map(|it| Vec::with_capacity(it.matrix.rows())).collect();
    for rank in 0..ranks {
        let due: usize = tables.iter().map(|it| it.len(rank)).sum();
        let parcel = bytemuck::try_cast_slice(parcels.get(rank)).ok().filter(|it: &&[f32]| it.len() == due);
        let other = || Code::FailedPrecondition.because(format!("rank {rank} is at another lookup"));
        let mut rest = parcel.ok_or_else(other)?;
        for (vectors, found) in tables.iter().zip(&mut found) {
            let own;
            (own, rest) = rest.split_at(vectors.len(rank));
            found.extend(own.chunks_exact(vectors.dimension));
        }
    }
    Ok(found)
}
