//! A message that has been laid out but not written, so that its size is known before memory is taken.

use std::ops::Range;
use std::{mem, ptr};

use tfwire::ALIGNMENT;

use crate::Array;

#[derive(Default)]
pub(crate) struct Draft<'a> {
    /// The bytes since the last array or frame. Encoders write here.
    pub(super) bytes: Vec<u8>,
    /// What came before them.
    pieces: Vec<Piece<'a>>,
    /// The length of `pieces`.
    laid_out: usize,
    frame_starts: Vec<usize>,
}

enum Piece<'a> {
    Bytes(Vec<u8>),
    Array(&'a Array<'a>),
}

impl<'a> Draft<'a> {
    pub(crate) fn len(&self) -> usize {
        self.laid_out.saturating_add(self.bytes.len())
    }

    pub(super) fn put_array(&mut self, array: &'a Array<'a>) {
        self.laid_out = self.len().saturating_add(array.len());
        self.pieces.extend([Piece::Bytes(mem::take(&mut self.bytes)), Piece::Array(array)]);
    }

    /// Pads the `len` bytes before it to a multiple of [`ALIGNMENT`].
    pub(super) fn pad(&mut self, len: usize) {
        self.bytes.resize(self.bytes.len() + padding(len), 0);
    }

    /// Starts a frame, unless this is the first.
    pub(super) fn start_frame(&mut self) {
        if self.len() > 0 {
            self.frame_starts.push(self.len());
        }
    }

    /// Fills `rest`, which has [`len`](Self::len) bytes.
    pub(crate) fn write(&self, mut rest: &mut [u8]) {
        let mut next = |len: usize| rest.split_off_mut(..len).expect("the buffer is as long as the draft");
        for piece in &self.pieces {
            match piece {
                Piece::Bytes(bytes) => next(bytes.len()).copy_from_slice(bytes),
                Piece::Array(array) => array.copy_to(next(array.len())),
            }
        }
        next(self.bytes.len()).copy_from_slice(&self.bytes);
    }

    pub(crate) fn frames(&self) -> Vec<Range<usize>> {
        let starts = [0].into_iter().chain(self.frame_starts.iter().copied());
        let ends = self.frame_starts.iter().copied().chain([self.len()]);
        starts.zip(ends).map(|(start, end)| start..end).collect()
    }

    /// Where the items of each of `arrays` lie. There are none for one that the format writes in its own way.
    pub(crate) fn items(&self, arrays: &[Array<'_>]) -> Vec<Range<usize>> {
        let (mut items, mut offset) = (vec![0..0; arrays.len()], 0);
        // Formats mostly keep the order.
        let mut order = (0..arrays.len()).cycle();
        for piece in &self.pieces {
            let start = offset;
            match piece {
                Piece::Bytes(bytes) => offset += bytes.len(),
                Piece::Array(array) => {
                    offset += array.len();
                    let is_it = |&index: &usize| ptr::addr_eq(&arrays[index], *array);
                    if let Some(index) = order.by_ref().take(arrays.len()).find(is_it) {
                        items[index] = start..offset;
                    }
                }
            }
        }
        items
    }
}

/// The zeros that follow `len` bytes.
pub(super) fn padding(len: usize) -> usize {
    len.wrapping_neg() % ALIGNMENT
}
