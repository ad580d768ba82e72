use bytes::Bytes;
use tfwire::Result;

use super::checks::malformed;

/// Reads fields from the front of a frame.
pub(super) struct FrameReader<'a> {
    frame: &'a Bytes,
    rest: &'a [u8],
}

impl<'a> FrameReader<'a> {
    pub(super) fn new(frame: &'a Bytes) -> Self {
        Self { frame, rest: frame }
    }

    pub(super) fn position(&self) -> usize {
        self.frame.len() - self.rest.len()
    }

    pub(super) fn remaining(&self) -> usize {
        self.rest.len()
    }

    pub(super) fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let (at, left) = (self.position(), self.rest.len());
        let cut_short = || {
            malformed(format!("it is cut short: expected {len} bytes at offset {at}, but {left} are left"))
        };
        self.rest.split_off(..len).ok_or_else(cut_short)
    }

    /// As [`take`](Self::take), but the result keeps the frame's memory alive.
    pub(super) fn share(&mut self, len: usize) -> Result<Bytes> {
        Ok(self.frame.slice_ref(self.take(len)?))
    }

    pub(super) fn array<const LEN: usize>(&mut self) -> Result<[u8; LEN]> {
        Ok(self.take(LEN)?.try_into().expect("that many were taken"))
    }

    /// A little-endian, signed 32-bit size.
    pub(super) fn size32(&mut self) -> Result<usize> {
        size(i32::from_le_bytes(self.array()?).into())
    }

    /// A little-endian, signed 64-bit size.
    pub(super) fn size64(&mut self) -> Result<usize> {
        size(i64::from_le_bytes(self.array()?))
    }

    pub(super) fn finish(&self) -> Result<()> {
        match self.rest.len() {
            0 => Ok(()),
            surplus => Err(malformed(format!("it has {surplus} unexpected bytes at its end"))),
        }
    }
}

fn size(number: i64) -> Result<usize> {
    number.try_into().map_err(|_| malformed(format!("{number} is not a size")))
}
