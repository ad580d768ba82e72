//! A message that has been laid out but not written, so that its size is known before memory is taken.

use std::mem;

use bytes::Bytes;
use tfwire::{ALIGNMENT, Buffer};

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

/// A message's memory, and what is to be dropped after it.
struct Owner<T>(Buffer, T);

impl<T> AsRef<[u8]> for Owner<T> {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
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

    /// Fills `buffer`, which has [`len`](Self::len) bytes. `receipt` is dropped with the last frame.
    pub(crate) fn write(&self, mut buffer: Buffer, receipt: impl Send + 'static) -> Vec<Bytes> {
        let mut rest = &mut buffer[..];
        let mut next = |len: usize| rest.split_off_mut(..len).expect("the buffer is as long as the draft");
        for piece in &self.pieces {
            match piece {
                Piece::Bytes(bytes) => next(bytes.len()).copy_from_slice(bytes),
                Piece::Array(array) => array.copy_to(next(array.len())),
            }
        }
        next(self.bytes.len()).copy_from_slice(&self.bytes);

        let whole = Bytes::from_owner(Owner(buffer, receipt));
        let starts = [0].into_iter().chain(self.frame_starts.iter().copied());
        let ends = self.frame_starts.iter().copied().chain([whole.len()]);
        starts.zip(ends).map(|(start, end)| whole.slice(start..end)).collect()
    }
}

/// The zeros that follow `len` bytes.
pub(super) fn padding(len: usize) -> usize {
    len.wrapping_neg() % ALIGNMENT
}
