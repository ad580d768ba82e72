//! Sparse matrices. Pooling, combining and both steps of the gradient are each one of them times some rows.

use std::ops::Range;

use multiversion::multiversion;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tfwire::{Buffer, Code, Pool, Result};

use crate::Workers;
use crate::prefetch::{AHEAD, prefetch};

/// Room for rows of floats, with any contents.
pub(crate) fn floats(pool: &Pool, rows: usize, dimension: usize) -> Result<Buffer> {
    let len = rows.checked_mul(dimension).and_then(|len| len.checked_mul(size_of::<f32>()));
    let too_large = || Code::ResourceExhausted.because(format!("no memory for {rows} x {dimension} floats"));
    pool.take(len.ok_or_else(too_large)?)
}

/// In compressed rows. It has fewer than 2³² entries.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Matrix {
    /// Where each row's entries end.
    pub(crate) ends: Vec<u32>,
    pub(crate) columns: Vec<i64>,
    /// Empty if all are 1.
    pub(crate) weights: Vec<f32>,
}

impl Matrix {
    /// With a 1 in each row, at these columns.
    pub(crate) fn selecting(columns: Vec<i64>) -> Self {
        Self { ends: (1..=columns.len() as u32).collect(), columns, weights: Vec::new() }
    }

    pub(crate) fn rows(&self) -> usize {
        self.ends.len()
    }

    fn start(&self, row: usize) -> usize {
        row.checked_sub(1).map_or(0, |before| self.ends[before] as usize)
    }

    /// Ends the row that the latest entries are in.
    pub(crate) fn end_row(&mut self) {
        self.ends.push(self.columns.len() as u32);
    }

    /// Puts the rows of `other` below its own.
    pub(crate) fn append(&mut self, other: &Self) -> Result<()> {
        let (before, after) = (self.columns.len(), self.columns.len() + other.columns.len());
        if u32::try_from(after).is_err() {
            return Err(Code::ResourceExhausted.because(format!("{after} ids are too many for one lookup")));
        }
        self.ends.extend(other.ends.iter().map(|end| end + before as u32));
        self.columns.extend(&other.columns);
        if !(self.weights.is_empty() && other.weights.is_empty()) {
            self.weights.resize(before, 1.0);
            self.weights.extend(&other.weights);
            self.weights.resize(after, 1.0);
        }
        Ok(())
    }

    /// Numbers the columns that are in use from 0, and returns what they were. If there are more than
    /// `limit`, it gives up and changes nothing.
    pub(crate) fn compact(&mut self, limit: usize) -> Option<Vec<i64>> {
        let room = self.columns.len().min(limit) + 1;
        let mut numbers = FxHashMap::with_capacity_and_hasher(room, Default::default());
        let mut distinct = Vec::with_capacity(room);
        let mut renumbered = Vec::with_capacity(self.columns.len());
        for &column in &self.columns {
            renumbered.push(*numbers.entry(column).or_insert_with(|| {
                distinct.push(column);
                distinct.len() as i64 - 1
            }));
            if distinct.len() > limit {
                return None;
            }
        }
        self.columns = renumbered;
        Some(distinct)
    }

    /// As [`compact`](Self::compact), with no limit.
    pub(crate) fn compact_all(&mut self) -> Vec<i64> {
        self.compact(usize::MAX).unwrap_or_default()
    }

    /// Its columns must go from 0 to below `width`.
    pub(crate) fn transposed(&self, width: usize) -> Self {
        let mut next = vec![0u32; width];
        self.columns.iter().for_each(|&column| next[column as usize] += 1);
        next.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        let (mut columns, mut weights) = (vec![0; self.columns.len()], vec![0.0; self.weights.len()]);
        for row in 0..self.rows() {
            for entry in self.start(row)..self.ends[row] as usize {
                let at = &mut next[self.columns[entry] as usize];
                columns[*at as usize] = row as i64;
                if let Some(&weight) = self.weights.get(entry) {
                    weights[*at as usize] = weight;
                }
                *at += 1;
            }
        }
        Self { ends: next, columns, weights }
    }

    /// Fills `out` with some rows of the product with a dense matrix, whose rows `source` gives.
    pub(crate) fn multiply<'a>(
        &self,
        rows: Range<usize>,
        source: &(impl Fn(usize) -> &'a [f32] + Sync),
        out: &mut [f32],
        workers: &Workers,
    ) {
        if out.is_empty() {
            return;
        }
        let dimension = out.len() / rows.len();
        let work = (self.start(rows.end) - self.start(rows.start)) * dimension;
        let share = rows.len().div_ceil(workers.shares(work));
        workers.run(work, out.chunks_mut(share * dimension).enumerate(), |(index, part)| {
            sum_rows(self, rows.start + index * share, source, dimension, part);
        });
    }
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn sum_rows<'a, F: Fn(usize) -> &'a [f32]>(
    matrix: &Matrix,
    first: usize,
    source: &F,
    dimension: usize,
    out: &mut [f32],
) {
    let mut start = matrix.start(first);
    for (sum, &end) in out.chunks_exact_mut(dimension).zip(&matrix.ends[first..]) {
        if start == end as usize {
            sum.fill(0.0);
        }
        for entry in start..end as usize {
            if let Some(&later) = matrix.columns.get(entry + AHEAD) {
                prefetch(source(later as usize));
            }
            let weight = matrix.weights.get(entry).copied().unwrap_or(1.0);
            let pairs = sum.iter_mut().zip(source(matrix.columns[entry] as usize));
            if entry == start {
                pairs.for_each(|(sum, value)| *sum = weight * value);
            } else {
                pairs.for_each(|(sum, value)| *sum += weight * value);
            }
        }
        start = end as usize;
    }
}
