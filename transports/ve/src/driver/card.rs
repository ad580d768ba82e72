//! The VE process as the driver's thread uses it: chooses a method for each copy, and runs its chunks.

use std::rc::Rc;

use tfwire_api::{Error, MemoryKind, Result, Segment};

use super::dma::{Dma, DmaChunk};
use crate::aveo::{Library, Request, VeProcess, address};
use crate::settings::Settings;

/// Long enough for AVEO to pipeline internally, and short enough for other copies to get a turn.
const CALL_CHUNK: usize = 16 << 20;

pub(crate) struct Card {
    process: Rc<VeProcess>,
    dma: Option<Dma>,
    dma_threshold: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum CopyMethod {
    /// AVEO's read and write calls.
    Calls,
    Dma,
    /// From the VE's memory to the VE's memory.
    Within,
}

/// A chunk in flight. There are at most [`Card::DEPTH`], and they are finished in order.
pub(crate) enum Chunk {
    Call(Request),
    Dma(DmaChunk),
}

impl Card {
    /// One chunk for each half of the DMA windows.
    pub(crate) const DEPTH: usize = 2;

    /// Starts the VE process. If DMA was wanted and is unavailable, also returns the reason.
    pub(crate) fn open(settings: &Settings) -> Result<(Self, Option<Error>)> {
        let library = Library::load(settings.library.as_deref())?;
        let process = Rc::new(VeProcess::start(library, settings.node, settings.veorun.as_deref())?);
        let mut card = Self { process, dma: None, dma_threshold: settings.dma_threshold };
        if settings.dma_buffer > 0 {
            match Dma::new(&card.process, settings.dma_buffer) {
                Ok(dma) => card.dma = Some(dma),
                Err(why) => return Ok((card, Some(why))),
            }
        }
        Ok((card, None))
    }

    pub(crate) fn process(&self) -> &VeProcess {
        &self.process
    }

    /// The method for a whole copy, and the length of its chunks.
    pub(crate) fn plan(&self, from: Segment, to: Segment) -> (CopyMethod, usize) {
        match &self.dma {
            _ if from.kind == to.kind => (CopyMethod::Within, CALL_CHUNK),
            Some(dma) if from.len >= self.dma_threshold => (CopyMethod::Dma, dma.chunk_len(from.len)),
            _ => (CopyMethod::Calls, CALL_CHUNK),
        }
    }

    /// Starts a chunk, and returns it unless it has completed already.
    ///
    /// # Safety
    /// The chunk is as [planned](Self::plan), and its memory is valid until it has been finished.
    pub(crate) unsafe fn start(
        &mut self,
        method: CopyMethod,
        from: Segment,
        to: Segment,
    ) -> Result<Option<Chunk>> {
        // SAFETY: by the caller.
        let chunk = unsafe {
            match (method, &mut self.dma) {
                (CopyMethod::Within, _) => return self.copy_within(from, to).map(|()| None),
                (CopyMethod::Dma, Some(dma)) => Chunk::Dma(dma.start(from, to)?),
                _ if to.kind == MemoryKind::Host => Chunk::Call(self.process.read(address(from), to)?),
                _ => Chunk::Call(self.process.write(from, address(to))?),
            }
        };
        Ok(Some(chunk))
    }

    pub(crate) fn finish(&self, chunk: Chunk) -> Result<()> {
        match chunk {
            Chunk::Call(request) => self.process.wait(request),
            Chunk::Dma(chunk) => self.dma.as_ref().expect("DMA started the chunk").finish(chunk),
        }
    }

    fn copy_within(&self, from: Segment, to: Segment) -> Result<()> {
        if let Some(dma) = &self.dma {
            return dma.engine().copy_on_ve(address(from), address(to), from.len);
        }
        let mut bytes = vec![0; from.len];
        let host = bytes.as_mut_slice().into();
        // SAFETY: each request is waited for while the vector lives.
        unsafe {
            self.process.wait(self.process.read(address(from), host)?)?;
            self.process.wait(self.process.write(host, address(to))?)
        }
    }
}
