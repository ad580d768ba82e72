//! Sparse matrices. Pooling, combining and both steps of the gradient each multiply one by some dense rows.

use std::ops::Range;

use multiversion::multiversion;
use serde::{Deserialize, Serialize};
use tfwire::{Code, Result};

use super::rule::add_scaled;
use super::values::Values;
use crate::support::hash::mix;
use crate::support::prefetch::AHEAD;
use crate::support::raw_array;
use crate::support::workers::Workers;

/// A matrix in compressed sparse row (CSR) form, with fewer than 2³² entries.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Matrix {
    /// Where each row's entries end.
    #[serde(with = "raw_array")]
    pub(crate) ends: Vec<u32>,
    #[serde(with = "raw_array")]
    pub(crate) columns: Vec<i64>,
    /// Empty if all are 1.
    #[serde(with = "raw_array")]
    pub(crate) weights: Vec<f32>,
}

impl Matrix {
    /// The matrix with a single 1 in each row, at these columns.
    pub(crate) fn selecting(columns: Vec<i64>) -> Self {
        Self { ends: (1..=columns.len() as u32).collect(), columns, weights: Vec::new() }
    }

    pub(crate) fn rows(&self) -> usize {
        self.ends.len()
    }

    fn start(&self, row: usize) -> usize {
        row.checked_sub(1).map_or(0, |before| self.ends[before] as usize)
    }

    pub(crate) fn entries(&self, row: usize) -> Range<usize> {
        self.start(row)..self.ends[row] as usize
    }

    #[inline(always)]
    pub(crate) fn weight(&self, entry: usize) -> f32 {
        self.weights.get(entry).copied().unwrap_or(1.0)
    }

    pub(crate) fn row_of_each_entry(&self) -> Vec<u32> {
        // Rows are short and of any length, so a loop over each would be mispredicted.
        let mut rows = vec![0; self.columns.len() + 1];
        for &end in &self.ends {
            rows[end as usize] += 1;
        }
        rows.pop();
        let mut row = 0;
        for ended in &mut rows {
            row += *ended;
            *ended = row;
        }
        rows
    }

    /// Drops the entries of the columns that are not kept. All rows stay.
    pub(crate) fn retain(&mut self, is_kept: impl Fn(i64) -> bool) {
        let (mut start, mut kept) = (0, 0);
        for end in &mut self.ends {
            for entry in start..*end as usize {
                if is_kept(self.columns[entry]) {
                    self.columns[kept] = self.columns[entry];
                    if !self.weights.is_empty() {
                        self.weights[kept] = self.weights[entry];
                    }
                    kept += 1;
                }
            }
            start = *end as usize;
            *end = kept as u32;
        }
        self.columns.truncate(kept);
        self.weights.truncate(kept);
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

    /// Renumbers the columns that are in use from 0, and returns their old numbers. If there are more than
    /// `limit`, it gives up and changes nothing.
    pub(crate) fn compact(&mut self, limit: usize) -> Option<Vec<i64>> {
        let room = self.columns.len().min(limit) + 1;
        // Linear probing, with four bytes an entry: a map of pairs would not fit in a CPU core's cache.
        let len = (3 * room).next_power_of_two();
        let (mut table, shift) = (vec![0u32; len], u64::BITS - len.trailing_zeros());
        let mut distinct = Vec::with_capacity(room);
        let mut renumbered = Vec::with_capacity(self.columns.len());
        for &column in &self.columns {
            let mut at = (mix(column as u64) >> shift) as usize;
            while table[at] != 0 && distinct[table[at] as usize - 1] != column {
                at = (at + 1) & (len - 1);
            }
            if table[at] == 0 {
                if distinct.len() == limit {
                    return None;
                }
                distinct.push(column);
                table[at] = distinct.len() as u32;
            }
            renumbered.push(i64::from(table[at] - 1));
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
        for &column in &self.columns {
            next[column as usize] += 1;
        }
        // From each column's count to the start of its entries.
        let mut start = 0;
        for slot in &mut next {
            let count = *slot;
            *slot = start;
            start += count;
        }
        let (mut columns, mut weights) = (vec![0; self.columns.len()], vec![0.0; self.weights.len()]);
        for (entry, row) in self.row_of_each_entry().into_iter().enumerate() {
            let at = &mut next[self.columns[entry] as usize];
            columns[*at as usize] = row.into();
            if let Some(&weight) = self.weights.get(entry) {
                weights[*at as usize] = weight;
            }
            *at += 1;
        }
        Self { ends: next, columns, weights }
    }

    /// Fills `out` with some rows of the product with `source`, which has a row for each column.
    pub(crate) fn multiply(&self, rows: Range<usize>, source: Values, out: &mut [f32], workers: &Workers) {
        if out.is_empty() {
            return;
        }
        let dimension = out.len() / rows.len();
        let work = (self.start(rows.end) - self.start(rows.start)) * dimension;
        let rows_per_job = rows.len().div_ceil(workers.job_count(work));
        workers.run(work, out.chunks_mut(rows_per_job * dimension).enumerate(), |(index, chunk)| {
            sum_rows(self, rows.start + index * rows_per_job, source, dimension, chunk);
        });
    }

    /// Fills `out` with the product of the transpose and `source`. The matrix has `width` columns.
    pub(crate) fn multiply_transposed(
        &self,
        width: usize,
        source: Values,
        out: &mut [f32],
        workers: &Workers,
    ) {
        self.transposed(width).multiply(0..width, source, out, workers);
    }
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn sum_rows(matrix: &Matrix, first: usize, source: Values, dimension: usize, out: &mut [f32]) {
    let range_of = |column: i64| column as usize * dimension..(column as usize + 1) * dimension;
    let (mut start, mut scratch) = (matrix.start(first), Vec::new());
    for (sum, &end) in out.chunks_exact_mut(dimension).zip(&matrix.ends[first..]) {
        if start == end as usize {
            sum.fill(0.0);
        }
        for entry in start..end as usize {
            if let Some(&later) = matrix.columns.get(entry + AHEAD) {
                source.prefetch(range_of(later));
            }
            let (weight, row) =
                (matrix.weight(entry), source.get(range_of(matrix.columns[entry]), &mut scratch));
            if entry == start {
                for (sum, value) in sum.iter_mut().zip(row) {
                    *sum = weight * value;
                }
            } else {
                add_scaled(sum, weight, row);
            }
        }
        start = end as usize;
    }
}
