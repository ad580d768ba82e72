//! Lays a message out without writing it, so that its size is known before memory is allocated.

use std::ops::Range;
use std::{mem, ptr};

use tfwire::ALIGNMENT;

use crate::Array;

#[derive(Default)]
pub(crate) struct Encoder<'a> {
    /// The literal bytes since the last array. Formats append to it.
    pub(super) bytes: Vec<u8>,
    /// Everything before `bytes`.
    sections: Vec<Section<'a>>,
    /// The total length of `sections`.
    laid_out: usize,
    frame_starts: Vec<usize>,
}

enum Section<'a> {
    Bytes(Vec<u8>),
    Array(&'a Array<'a>),
}

impl<'a> Encoder<'a> {
    pub(crate) fn len(&self) -> usize {
        self.laid_out.saturating_add(self.bytes.len())
    }

    pub(super) fn put_array(&mut self, array: &'a Array<'a>) {
        self.laid_out = self.len().saturating_add(array.len());
        self.sections.extend([Section::Bytes(mem::take(&mut self.bytes)), Section::Array(array)]);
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

    /// Writes the message to `rest`, which must have [`len`](Self::len) bytes.
    pub(crate) fn write(&self, mut rest: &mut [u8]) {
        let mut next = |len: usize| rest.split_off_mut(..len).expect("the buffer is as long as the message");
        for section in &self.sections {
            match section {
                Section::Bytes(bytes) => next(bytes.len()).copy_from_slice(bytes),
                Section::Array(array) => array.copy_to(next(array.len())),
            }
        }
        next(self.bytes.len()).copy_from_slice(&self.bytes);
    }

    pub(crate) fn frames(&self) -> Vec<Range<usize>> {
        let starts = [0].into_iter().chain(self.frame_starts.iter().copied());
        let ends = self.frame_starts.iter().copied().chain([self.len()]);
        starts.zip(ends).map(|(start, end)| start..end).collect()
    }

    /// The range of each array's items in the message. It is empty for an array that the format re-encodes.
    pub(crate) fn items(&self, arrays: &[Array<'_>]) -> Vec<Range<usize>> {
        let (mut items, mut offset) = (vec![0..0; arrays.len()], 0);
        // Most formats keep the order, so the search continues from the last match.
        let mut order = (0..arrays.len()).cycle();
        for section in &self.sections {
            let start = offset;
            match section {
                Section::Bytes(bytes) => offset += bytes.len(),
                Section::Array(array) => {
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
