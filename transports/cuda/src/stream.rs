//! Copies in flight, on streams of our own.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr;
use std::task::Waker;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUevent_flags, CUresult, CUstream_flags};
use tfwire_api::{Completion, ErrorKind, MemoryKind, OpId, Result, Segment, Wait};

use crate::Gpu;
use crate::allocation::address;
use crate::driver::check;

/// For this long a copy's event is polled, because a callback would stall the stream. A chunk takes less.
const SPIN: Duration = Duration::from_millis(1);

/// A CUDA stream for each GPU and direction, so that both of a GPU's copy engines work at once.
///
/// Each copy holds a `T`, such as its registration, until it has ended.
pub(crate) struct CopyStreams<T> {
    streams: Vec<Stream<T>>,
    waker: Waker,
    refused: Vec<Completion>,
}

struct Stream<T> {
    gpu: Gpu,
    destination: MemoryKind,
    raw: sys::CUstream,
    copies: VecDeque<PendingCopy<T>>,
    spare_events: Vec<sys::CUevent>,
    last_moved: Instant,
}

// SAFETY: the driver's handles belong to no thread.
unsafe impl<T: Send> Send for Stream<T> {}

struct PendingCopy<T> {
    id: OpId,
    len: usize,
    /// Recorded after the copy.
    event: sys::CUevent,
    /// Whether a callback has been added after the event.
    wakes: bool,
    _held: T,
}

impl<T> CopyStreams<T> {
    pub(crate) fn new(waker: Waker) -> Self {
        Self { streams: Vec::new(), waker, refused: Vec::new() }
    }

    /// Has `progress` report that a copy was not started.
    pub(crate) fn refuse(&mut self, id: OpId, why: tfwire_api::Error) {
        self.refused.push(Completion { id, result: Err(ErrorKind::Refused.because(why.message)) });
    }

    /// # Safety
    /// Both segments are equally long, and valid until the copy is reported or the streams are quiet.
    pub(crate) unsafe fn copy(
        &mut self,
        id: OpId,
        gpu: Gpu,
        from: Segment,
        to: Segment,
        held: T,
    ) -> Result<()> {
        let _entered = gpu.enter()?;
        let index = self.streams.iter().position(|it| (it.gpu, it.destination) == (gpu, to.kind));
        let index = index.unwrap_or(self.streams.len());
        if index == self.streams.len() {
            self.streams.push(Stream::new(gpu, to.kind)?);
        }
        let stream = &mut self.streams[index];
        let event = stream.event()?;
        // SAFETY: by the caller. With unified addressing, the driver tells the direction.
        let started = unsafe { sys::cuMemcpyAsync(address(to), address(from), to.len, stream.raw) };
        if let Err(why) = check(started, ErrorKind::Refused, "starting a copy") {
            stream.spare_events.push(event);
            self.refuse(id, why);
            return Ok(());
        }
        stream.copies.push_back(PendingCopy { id, len: to.len, event, wakes: false, _held: held });
        stream.last_moved = Instant::now();
        // SAFETY: both are this context's.
        check(unsafe { sys::cuEventRecord(event, stream.raw) }, ErrorKind::Broken, "recording an event")
    }

    pub(crate) fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<bool> {
        let before = completions.len();
        completions.append(&mut self.refused);
        for stream in self.busy() {
            stream.take_completed(completions)?;
        }
        Ok(completions.len() > before)
    }

    pub(crate) fn arm(&mut self) -> Result<Wait> {
        let (waker, mut may_sleep) = (self.waker.clone(), self.refused.is_empty());
        for stream in self.busy() {
            if stream.last_moved.elapsed() < SPIN {
                may_sleep = false;
            } else {
                may_sleep &= stream.will_wake(&waker)?;
            }
        }
        Ok(if may_sleep { Wait::Waker } else { Wait::Ready })
    }

    /// Returns whether all copies have ended. None can be cancelled.
    pub(crate) fn close(&mut self) -> bool {
        self.streams.retain(Stream::is_running);
        self.streams.is_empty()
    }

    fn busy(&mut self) -> impl Iterator<Item = &mut Stream<T>> {
        self.streams.iter_mut().filter(|stream| !stream.copies.is_empty())
    }
}

impl<T> Stream<T> {
    /// The GPU's context is current.
    fn new(gpu: Gpu, destination: MemoryKind) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the output pointer is valid.
        let made = unsafe { sys::cuStreamCreate(&mut raw, CUstream_flags::CU_STREAM_NON_BLOCKING as u32) };
        check(made, ErrorKind::Broken, "creating a stream")?;
        let (copies, spare_events) = Default::default();
        Ok(Self { gpu, destination, raw, copies, spare_events, last_moved: Instant::now() })
    }

    /// The GPU's context is current.
    fn event(&mut self) -> Result<sys::CUevent> {
        if let Some(event) = self.spare_events.pop() {
            return Ok(event);
        }
        let mut event = ptr::null_mut();
        // SAFETY: the output pointer is valid.
        let made = unsafe { sys::cuEventCreate(&mut event, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32) };
        check(made, ErrorKind::Broken, "creating an event").map(|()| event)
    }

    fn take_completed(&mut self, completions: &mut Vec<Completion>) -> Result<()> {
        let _entered = self.gpu.enter()?;
        while self.is_first_done()?
            && let Some(PendingCopy { id, len, event, .. }) = self.copies.pop_front()
        {
            self.spare_events.push(event);
            self.last_moved = Instant::now();
            completions.push(Completion { id, result: Ok(len) });
        }
        Ok(())
    }

    /// An error is the context's, and stays until the process ends.
    fn is_first_done(&self) -> Result<bool> {
        // SAFETY: the event lives until `drop`.
        match self.copies.front().map(|copy| unsafe { sys::cuEventQuery(copy.event) }) {
            None | Some(CUresult::CUDA_ERROR_NOT_READY) => Ok(false),
            Some(result) => check(result, ErrorKind::Broken, "the GPU has failed").map(|()| true),
        }
    }

    /// Ensures that a callback follows the last copy. Returns whether the first copy is still running.
    fn will_wake(&mut self, waker: &Waker) -> Result<bool> {
        unsafe extern "C" fn wake(_: sys::CUstream, _: CUresult, waker: *mut c_void) {
            // SAFETY: it is the box below, and each callback runs once.
            unsafe { Box::from_raw(waker.cast::<Waker>()) }.wake();
        }
        let _entered = self.gpu.enter()?;
        if let Some(last) = self.copies.back_mut().filter(|last| !last.wakes) {
            let waker = Box::into_raw(Box::new(waker.clone()));
            // SAFETY: the callback calls no function of the driver. Unlike a host function, it also runs
            // after the GPU has failed.
            let added = unsafe { sys::cuStreamAddCallback(self.raw, Some(wake), waker.cast(), 0) };
            if added != CUresult::CUDA_SUCCESS {
                // SAFETY: the driver has not taken it.
                drop(unsafe { Box::from_raw(waker) });
            }
            check(added, ErrorKind::Broken, "the GPU has failed")?;
            last.wakes = true;
        }
        Ok(!self.is_first_done()?)
    }

    /// A context that has failed runs nothing.
    fn is_running(&self) -> bool {
        // SAFETY: the stream lives until `drop`.
        self.gpu
            .enter()
            .is_ok_and(|_entered| unsafe { sys::cuStreamQuery(self.raw) } == CUresult::CUDA_ERROR_NOT_READY)
    }
}

impl<T> Drop for Stream<T> {
    fn drop(&mut self) {
        let Ok(_entered) = self.gpu.enter() else { return };
        // SAFETY: all are this stream's. It is idle unless its link was dropped without being closed.
        unsafe {
            sys::cuStreamSynchronize(self.raw);
            for event in self.copies.iter().map(|copy| copy.event).chain(self.spare_events.drain(..)) {
                sys::cuEventDestroy_v2(event);
            }
            sys::cuStreamDestroy_v2(self.raw);
        }
    }
}
