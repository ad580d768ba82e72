//! Double-buffered DMA.
//!
//! A piece goes from the host into one half of the host's window, by DMA to the same half of the VE's,
//! and from there to its place; or the other way. While the engine moves one half, the processors fill
//! or empty the other. As the engine sees only the windows, a piece may have any address and length.

use std::ptr;
use std::rc::Rc;

use tfwire_api::{ErrorKind, MemoryKind, Result, Segment};

use crate::aveo::{Engine, Process, Transfer};
use crate::card::{address, ve_memory};

/// What the engine counts in.
const WORD: usize = 4;
/// The engine takes less than 128 MB.
const LONGEST_PIECE: usize = 120 << 20;
/// A piece costs three calls to the VE, which should be little beside its bytes.
const SHORTEST_PIECE: usize = 2 << 20;
/// Nothing overlaps the start of a copy's first piece or the end of its last, so it has this many.
const PIECES: usize = 16;

pub(crate) struct Dma {
    engine: Engine,
    half: usize,
    /// The offset of the half that the next piece takes.
    next: usize,
}

/// A piece that holds one half of the windows.
pub(crate) struct Piece {
    transfer: Transfer,
    offset: usize,
    to: Segment,
}

impl Dma {
    /// Sets DMA up with windows of at least `len` bytes, and tries it.
    pub(crate) fn new(process: &Rc<Process>, len: usize) -> Result<Self> {
        let engine = Engine::new(process, len)?;
        let mut dma = Self { half: engine.host_window().len() / 2, engine, next: 0 };
        dma.probe()?;
        Ok(dma)
    }

    /// The pieces that a copy of `len` bytes is cut into.
    pub(crate) fn piece_len(&self, len: usize) -> usize {
        piece_len(len, self.half)
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.engine
    }

    /// # Safety
    /// One segment is the host's and one the VE's. Both are valid until [`finish`](Self::finish), and no
    /// longer than a [piece](Self::piece_len). Of the earlier pieces, only the last may be unfinished.
    pub(crate) unsafe fn start(&mut self, from: Segment, to: Segment) -> Result<Piece> {
        let offset = self.next;
        self.next = self.half - offset;
        if from.kind == MemoryKind::Host {
            let half = self.engine.host_window().slice(offset, from.len);
            // SAFETY: by the caller, who has also finished the piece that had this half.
            unsafe { ptr::copy_nonoverlapping(from.data, half.data, from.len) };
        } else {
            self.engine.copy_on_ve(address(from), self.engine.ve_window() + offset as u64, from.len)?;
        }
        Ok(Piece { transfer: self.engine.post(to.kind, offset, to.len.next_multiple_of(WORD))?, offset, to })
    }

    pub(crate) fn finish(&self, Piece { transfer, offset, to }: Piece) -> Result<()> {
        self.engine.wait(transfer)?;
        if to.kind != MemoryKind::Host {
            return self.engine.copy_on_ve(self.engine.ve_window() + offset as u64, address(to), to.len);
        }
        // SAFETY: the engine has let go of this half, and the caller of `start` vouched for `to`.
        unsafe {
            ptr::copy_nonoverlapping(self.engine.host_window().slice(offset, to.len).data, to.data, to.len)
        };
        Ok(())
    }

    /// Sends a few bytes there and back, so that a machine on which DMA does not work falls back.
    fn probe(&mut self) -> Result<()> {
        let (sent, mut returned) = (*b"to the VE", [0; 9]);
        // The middle of a half, which pieces this short do not reach.
        let spare = ve_memory(self.engine.ve_window() + self.half as u64 / 2, sent.len());
        for (from, to) in [(sent.as_slice().into(), spare), (spare, returned.as_mut_slice().into())] {
            // SAFETY: the arrays outlive the piece, which is the only one.
            let piece = unsafe { self.start(from, to) }?;
            self.finish(piece)?;
        }
        (returned == sent)
            .then_some(())
            .ok_or_else(|| ErrorKind::Unusable.because("a trial DMA lost its bytes"))
    }
}

fn piece_len(len: usize, half: usize) -> usize {
    len.div_ceil(PIECES).next_multiple_of(SHORTEST_PIECE).min(half).min(LONGEST_PIECE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_fits_its_half_and_the_engine_at_any_size() {
        for len in [1, (256 << 20) + 1, 3 << 30, 96 << 30] {
            for half in [1 << 20, 128 << 20, 4 << 30] {
                let piece = piece_len(len, half);
                assert!((1..=half).contains(&piece) && piece < 128_000_000 && piece.is_multiple_of(WORD));
            }
        }
    }
}
