//! The VE process as its thread sees it: memory, and the way that each piece of a copy takes.

use std::ptr;
use std::rc::Rc;

use tfwire_api::{Error, MemoryKind, Result, Segment};

use crate::Settings;
use crate::aveo::{Library, Process, Request};
use crate::dma::{self, Dma};

/// Long enough for AVEO to overlap its own fragments, and short enough for other copies to get a turn.
const CALL_PIECE: usize = 16 << 20;

pub(crate) struct Card {
    process: Rc<Process>,
    dma: Option<Dma>,
    dma_threshold: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Route {
    /// AVEO's read and write calls.
    Calls,
    Dma,
    /// From the VE's memory to the VE's memory.
    Within,
}

/// A piece that has been started. At most [`Card::DEPTH`] are, and they are finished in order.
pub(crate) enum Piece {
    Call(Request),
    Dma(dma::Piece),
}

impl Card {
    /// A piece for each half of the DMA windows.
    pub(crate) const DEPTH: usize = 2;

    /// Starts the VE process. If DMA was wanted and cannot be had, it also says why not.
    pub(crate) fn open(settings: &Settings) -> Result<(Self, Option<Error>)> {
        let library = Library::load(settings.library.as_deref())?;
        let process = Rc::new(Process::start(library, settings.node, settings.veorun.as_deref())?);
        let dma = (settings.dma_buffer > 0).then(|| Dma::new(&process, settings.dma_buffer)).transpose();
        let obstacle = dma.as_ref().err().cloned();
        Ok((Self { process, dma: dma.unwrap_or(None), dma_threshold: settings.dma_threshold }, obstacle))
    }

    pub(crate) fn process(&self) -> &Process {
        &self.process
    }

    /// The way that a whole copy takes, and the length of its pieces.
    pub(crate) fn plan(&self, from: Segment, to: Segment) -> (Route, usize) {
        match &self.dma {
            _ if from.kind == to.kind => (Route::Within, CALL_PIECE),
            Some(dma) if from.len >= self.dma_threshold => (Route::Dma, dma.piece_len(from.len)),
            _ => (Route::Calls, CALL_PIECE),
        }
    }

    /// Starts a piece, and returns it unless it has ended already.
    ///
    /// # Safety
    /// The piece is as [planned](Self::plan), and its memory is valid until it has been finished.
    pub(crate) unsafe fn start(&mut self, route: Route, from: Segment, to: Segment) -> Result<Option<Piece>> {
        // SAFETY: by the caller.
        let piece = unsafe {
            match (route, &mut self.dma) {
                (Route::Within, _) => return self.copy_within(from, to).map(|()| None),
                (Route::Dma, Some(dma)) => Piece::Dma(dma.start(from, to)?),
                _ if to.kind == MemoryKind::Host => Piece::Call(self.process.read(address(from), to)?),
                _ => Piece::Call(self.process.write(from, address(to))?),
            }
        };
        Ok(Some(piece))
    }

    pub(crate) fn finish(&self, piece: Piece) -> Result<()> {
        match piece {
            Piece::Call(request) => self.process.wait(request),
            Piece::Dma(piece) => self.dma.as_ref().expect("DMA started the piece").finish(piece),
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

pub(crate) fn address(memory: Segment) -> u64 {
    memory.data.addr() as u64
}

pub(crate) fn ve_memory(address: u64, len: usize) -> Segment {
    Segment { data: ptr::without_provenance_mut(address as usize), len, kind: MemoryKind::Ve }
}
