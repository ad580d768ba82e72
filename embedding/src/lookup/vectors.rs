//! The vectors that travel between this rank and the others. The lookup and its gradient move the same
//! ones, in opposite directions. Those from a rank to itself are made where they are needed.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use serde::{Deserialize, Serialize};
use tfwire::{Buffer, Code, Result};

use crate::exchange::Exchange;
use crate::exchange::messages::Messages;
use crate::rows::matrix::Matrix;
use crate::rows::values::Values;

/// The vectors of one table.
#[derive(Serialize, Deserialize)]
pub(super) struct Vectors {
    pub(super) dimension: usize,
    /// A row for each vector. The columns are samples at the rank that requests the vectors, and the table's
    /// rows at the rank that serves them.
    pub(super) matrix: Matrix,
    /// Where each rank's rows start, and where the last ends.
    starts: Vec<usize>,
}

impl Vectors {
    pub(super) fn new(dimension: usize) -> Self {
        Self { dimension, matrix: Matrix::default(), starts: vec![0] }
    }

    pub(super) fn add_rank(&mut self, rows: &Matrix) -> Result<()> {
        self.matrix.append(rows)?;
        self.starts.push(self.matrix.rows());
        Ok(())
    }

    /// The range of a rank's vectors in a buffer of all ranks'.
    fn bytes_of(&self, rank: usize) -> Range<usize> {
        let len = self.dimension * size_of::<f32>();
        self.starts[rank] * len..self.starts[rank + 1] * len
    }

    /// Makes a rank's vectors from `source`, which has a row for each of the matrix's columns.
    fn make(&self, rank: usize, source: Values, out: &mut [u8], exchange: &Exchange) {
        let rows = self.starts[rank]..self.starts[rank + 1];
        self.matrix.multiply(rows, source, cast_slice_mut(out), exchange.workers);
    }

    /// Makes this rank's own vectors in `buffer`, which is laid out for `incoming`.
    pub(super) fn keep_own(&self, source: Values, incoming: &Self, buffer: &mut [u8], exchange: &Exchange) {
        let rank = exchange.place().rank;
        self.make(rank, source, &mut buffer[incoming.bytes_of(rank)], exchange);
    }
}

/// Messages for the other ranks that are filled with vectors, a table at a time.
pub(super) struct Packer {
    messages: Messages,
    /// The bytes written to each message so far.
    filled: Vec<usize>,
}

impl Packer {
    pub(super) fn new(tables: &[Vectors], exchange: &Exchange) -> Result<Self> {
        let place = exchange.place();
        let lens = (0..place.size).map(|rank| if rank == place.rank { 0 } else { message_len(tables, rank) });
        Ok(Self { messages: Messages::new(exchange.pool, lens)?, filled: vec![0; place.size] })
    }

    /// Makes the next table's vectors from `source`.
    pub(super) fn pack(&mut self, vectors: &Vectors, source: Values, exchange: &Exchange) {
        for rank in other_ranks(exchange) {
            let out = &mut self.messages.get_mut(rank)[self.filled[rank]..][..vectors.bytes_of(rank).len()];
            vectors.make(rank, source, out, exchange);
            self.filled[rank] += out.len();
        }
    }

    pub(super) fn finish(self) -> Messages {
        self.messages
    }
}

/// Puts the other ranks' vectors into each table's buffer, in the order of its matrix's rows.
pub(super) fn unpack(
    messages: &Messages,
    tables: &[Vectors],
    buffers: &mut [Buffer],
    exchange: &Exchange,
) -> Result<()> {
    for rank in other_ranks(exchange) {
        let mut rest = messages.get(rank);
        if rest.len() != message_len(tables, rank) {
            return Err(
                Code::FailedPrecondition.because(format!("rank {rank} is running a different lookup"))
            );
        }
        for (vectors, buffer) in tables.iter().zip(&mut *buffers) {
            let own;
            (own, rest) = rest.split_at(vectors.bytes_of(rank).len());
            buffer[vectors.bytes_of(rank)].copy_from_slice(own);
        }
    }
    Ok(())
}

fn message_len(tables: &[Vectors], rank: usize) -> usize {
    tables.iter().map(|it| it.bytes_of(rank).len()).sum()
}

fn other_ranks(exchange: &Exchange) -> impl Iterator<Item = usize> + use<> {
    let place = exchange.place();
    (0..place.size).filter(move |&rank| rank != place.rank)
}
