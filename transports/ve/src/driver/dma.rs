//! Double-buffered DMA.
//!
//! A chunk is copied from the host into one half of the host's window, by DMA to the same half of the VE's
//! window, and from there to its destination; or the other way. While the engine moves one half, the
//! processors fill or empty the other. Since the engine sees only the windows, a chunk may have any address
//! and length.

use std::ptr;
use std::rc::Rc;

use tfwire_api::{ErrorKind, MemoryKind, Result, Segment};

use crate::aveo::{DmaEngine, DmaHandle, VeProcess, address, ve_memory};

/// The engine moves multiples of this many bytes.
const WORD: usize = 4;
/// The engine takes less than 128 MB.
const MAX_CHUNK: usize = 120 << 20;
/// A chunk costs three calls to the VE, which should be negligible beside moving its bytes.
const MIN_CHUNK: usize = 2 << 20;
/// The start of a copy's first chunk and the end of its last overlap with nothing, so it is cut into this
/// many.
const CHUNKS: usize = 16;

pub(crate) struct Dma {
    engine: DmaEngine,
    half: usize,
    /// The offset of the half that the next chunk uses.
    next: usize,
}

/// A chunk in flight, which occupies one half of the windows.
pub(crate) struct DmaChunk {
    transfer: DmaHandle,
    offset: usize,
    to: Segment,
}

impl Dma {
    /// Sets DMA up with windows of at least `len` bytes, and tests it.
    pub(crate) fn new(process: &Rc<VeProcess>, len: usize) -> Result<Self> {
        let engine = DmaEngine::new(process, len)?;
        let mut dma = Self { half: engine.host_window().len() / 2, engine, next: 0 };
        dma.probe()?;
        Ok(dma)
    }

    /// The length of the chunks into which a copy of `len` bytes is cut.
    pub(crate) fn chunk_len(&self, len: usize) -> usize {
        chunk_len(len, self.half)
    }

    pub(crate) fn engine(&self) -> &DmaEngine {
        &self.engine
    }

    /// # Safety
    /// One segment is the host's and one the VE's. Both are valid until [`finish`](Self::finish), and no
    /// longer than a [chunk](Self::chunk_len). Of the earlier pieces, only the last may be unfinished.
    pub(crate) unsafe fn start(&mut self, from: Segment, to: Segment) -> Result<DmaChunk> {
        let offset = self.next;
        self.next = self.half - offset;
        if from.kind == MemoryKind::Host {
            let half = self.engine.host_window().slice(offset, from.len);
            // SAFETY: by the caller, who has also finished the chunk that had this half.
            unsafe { ptr::copy_nonoverlapping(from.data, half.data, from.len) };
        } else {
            self.engine.copy_on_ve(address(from), self.engine.ve_window() + offset as u64, from.len)?;
        }
        let transfer = self.engine.post(to.kind, offset, to.len.next_multiple_of(WORD))?;
        Ok(DmaChunk { transfer, offset, to })
    }

    pub(crate) fn finish(&self, DmaChunk { transfer, offset, to }: DmaChunk) -> Result<()> {
        self.engine.wait(transfer)?;
        if to.kind != MemoryKind::Host {
            return self.engine.copy_on_ve(self.engine.ve_window() + offset as u64, address(to), to.len);
        }
        // SAFETY: the engine is done with this half, and the caller of `start` vouched for `to`.
        unsafe {
            ptr::copy_nonoverlapping(self.engine.host_window().slice(offset, to.len).data, to.data, to.len)
        };
        Ok(())
    }

    /// Sends a few bytes there and back, so that a machine on which DMA does not work falls back.
    fn probe(&mut self) -> Result<()> {
        let (sent, mut returned) = (*b"to the VE", [0; 9]);
        // The middle of a half, which chunks this short do not reach.
        let spare = ve_memory(self.engine.ve_window() + self.half as u64 / 2, sent.len());
        for (from, to) in [(sent.as_slice().into(), spare), (spare, returned.as_mut_slice().into())] {
            // SAFETY: the arrays outlive the chunk, which is the only one.
            let chunk = unsafe { self.start(from, to) }?;
            self.finish(chunk)?;
        }
        if returned != sent {
            return Err(ErrorKind::Unusable.because("a trial DMA did not deliver its bytes"));
        }
        Ok(())
    }
}

fn chunk_len(len: usize, half: usize) -> usize {
    len.div_ceil(CHUNKS).next_multiple_of(MIN_CHUNK).min(half).min(MAX_CHUNK)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chunk_fits_its_half_and_the_engine_at_any_size() {
        for len in [1, (256 << 20) + 1, 3 << 30, 96 << 30] {
            for half in [1 << 20, 128 << 20, 4 << 30] {
                let chunk = chunk_len(len, half);
                assert!((1..=half).contains(&chunk) && chunk < 128_000_000 && chunk.is_multiple_of(WORD));
            }
        }
    }
}
