//! Streams and events. The switch "hold" stops every stream, and "fault" is an error that stays.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::time::Duration;
use std::{ptr, thread};

use cudarc::driver::sys::CUresult::{self, *};
use cudarc::driver::sys::CUstream_flags;
use parking_lot::Mutex;

use crate::context::{IS_IN_CALLBACK, current};
use crate::memory::{Range, find};
use crate::{Outcome, count, driver, is_on, outcome, require};

static IN_USE: Mutex<Vec<Arc<Range>>> = Mutex::new(Vec::new());
/// Each GPU's legacy default stream.
static DEFAULT_STREAMS: [OnceLock<Stream>; 2] = [OnceLock::new(), OnceLock::new()];

/// The GPU of each stream, and the count of its unfinished work.
static ALL: Mutex<Vec<(c_int, Weak<AtomicUsize>)>> = Mutex::new(Vec::new());

/// A range that a copy or a kernel will touch.
pub(crate) struct InUse(Arc<Range>);

impl InUse {
    pub(crate) fn new(range: Arc<Range>) -> Self {
        IN_USE.lock().push(range.clone());
        Self(range)
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        let mut in_use = IN_USE.lock();
        let index = in_use.iter().position(|it| Arc::ptr_eq(it, &self.0));
        in_use.swap_remove(index.expect("`new` has put it there"));
    }
}

pub(crate) fn is_in_use(range: &Arc<Range>) -> bool {
    IN_USE.lock().iter().any(|it| Arc::ptr_eq(it, range))
}

type Work = Box<dyn FnOnce() + Send>;

#[derive(Clone)]
pub(crate) struct Stream {
    pub(crate) gpu: c_int,
    queue: mpsc::Sender<Work>,
    unfinished: Arc<AtomicUsize>,
}

pub(crate) struct Event {
    gpu: c_int,
    /// Of its latest recording.
    unreached: Mutex<Arc<AtomicUsize>>,
}

fn health() -> Outcome {
    require(!is_on("fault"), CUDA_ERROR_ILLEGAL_ADDRESS)
}

fn has_ended(unfinished: &AtomicUsize) -> Outcome {
    health().and(require(unfinished.load(SeqCst) == 0, CUDA_ERROR_NOT_READY))
}

fn wait_for(unfinished: &AtomicUsize) {
    while unfinished.load(SeqCst) > 0 {
        thread::sleep(Duration::from_micros(50));
    }
}

impl Stream {
    fn new(gpu: c_int) -> Self {
        let ((queue, works), unfinished) = (mpsc::channel::<Work>(), Arc::new(AtomicUsize::new(0)));
        let stream = Self { gpu, queue, unfinished: unfinished.clone() };
        ALL.lock().push((gpu, Arc::downgrade(&unfinished)));
        thread::spawn(move || {
            for work in works {
                thread::sleep(Duration::from_micros(20));
                while is_on("hold") && !is_on("fault") {
                    thread::sleep(Duration::from_millis(1));
                }
                work();
                unfinished.fetch_sub(1, SeqCst);
            }
        });
        stream
    }

    /// As [`get`](Self::get), for a call that an application may make on the default stream.
    unsafe fn get_or_default<'a>(handle: *const Self) -> Outcome<&'a Self> {
        if handle.addr() > 1 {
            // SAFETY: by the caller.
            return unsafe { Self::get(handle) };
        }
        current().map(|gpu| DEFAULT_STREAMS[gpu as usize].get_or_init(|| Self::new(gpu)))
    }

    /// # Safety
    /// `handle` is null, or a stream that has not been destroyed.
    pub(crate) unsafe fn get<'a>(handle: *const Self) -> Outcome<&'a Self> {
        // SAFETY: by the caller.
        let stream =
            unsafe { handle.as_ref() }.expect("the default stream would wait for all of TensorFlow's");
        require(current()? == stream.gpu, CUDA_ERROR_INVALID_HANDLE).map(|()| stream)
    }

    pub(crate) fn push(&self, work: impl FnOnce() + Send + 'static) -> Outcome {
        health()?;
        self.unfinished.fetch_add(1, SeqCst);
        self.queue.send(Box::new(work)).map_err(|_| CUDA_ERROR_UNKNOWN)
    }
}

driver! {
    fn cuStreamCreate(handle: *mut *mut Stream, flags: u32) {
        assert_eq!(flags, CUstream_flags::CU_STREAM_NON_BLOCKING as u32, "it would wait for the default stream");
        handle.write(Box::into_raw(Box::new(Stream::new(current()?))));
        count("streams", 1);
        Ok(())
    }

    fn cuStreamCreateWithPriority(handle: *mut *mut Stream, flags: u32, _priority: c_int) {
        outcome(cuStreamCreate(handle, flags))
    }

    fn cuStreamDestroy_v2(handle: *mut Stream) {
        Stream::get(handle)?;
        drop(Box::from_raw(handle));
        count("streams", -1);
        Ok(())
    }

    fn cuStreamQuery(handle: *const Stream) {
        let stream = Stream::get(handle)?;
        if is_on("fault") {
            // Nothing runs in a context that has failed, so the thread only has its queue to drop.
            cuStreamSynchronize(handle);
        }
        has_ended(&stream.unfinished)
    }

    fn cuStreamSynchronize(handle: *const Stream) {
        wait_for(&Stream::get(handle)?.unfinished);
        health()
    }

    fn cuCtxSynchronize() {
        let gpu = current()?;
        let streams = ALL.lock().clone().into_iter().filter(|it| it.0 == gpu);
        streams.filter_map(|it| it.1.upgrade()).for_each(|unfinished| wait_for(&unfinished));
        health()
    }

    fn cuStreamAddCallback(
        handle: *const Stream,
        callback: unsafe extern "C" fn(*const c_void, CUresult, *mut c_void),
        data: *mut c_void,
        _flags: u32,
    ) {
        let data = data.expose_provenance();
        count("callbacks", 1);
        Stream::get(handle)?.push(move || {
            IS_IN_CALLBACK.set(true);
            callback(ptr::null(), health().err().unwrap_or(CUDA_SUCCESS), ptr::with_exposed_provenance_mut(data));
            IS_IN_CALLBACK.set(false);
        })
    }

    fn cuMemcpyAsync(to: u64, from: u64, len: usize, handle: *const Stream) {
        let (stream, ends) = (Stream::get(handle)?, [from, to].map(|it| (it as usize, find(it as usize))));
        health()?;
        let locate = |(address, range): &(usize, Option<Arc<Range>>)| {
            range.as_ref().map_or(Ok(*address), |range| range.backing(*address, len).map(<*mut u8>::expose_provenance))
        };
        let (from, to) = (locate(&ends[0])?, locate(&ends[1])?);
        let known: Vec<_> = ends.into_iter().filter_map(|(_, range)| range).collect();
        let kind = match known.iter().filter(|range| range.is_on_gpu()).count() {
            0 => panic!("neither end of a copy is on a GPU"),
            1 if known.len() == 1 => "pageable bytes",
            1 => "pinned bytes",
            _ => "bytes between GPUs",
        };
        count(kind, len as i64);
        let may_use = |range: &Arc<Range>| range.access.load(SeqCst) & 1 << stream.gpu != 0;
        assert!(known.iter().all(may_use), "the stream's GPU has no access to a mapping");
        let (in_use, copies): (Vec<_>, _) = (known.into_iter().map(InUse::new).collect(), count("copies", 1));
        count("most copies at once", (copies - count("most copies at once", 0)).max(0));
        stream.push(move || {
            if health().is_ok() {
                ptr::with_exposed_provenance_mut::<u8>(to).copy_from(ptr::with_exposed_provenance(from), len);
            }
            drop(in_use);
            count("copies", -1);
        })
    }

    fn cuEventCreate(handle: *mut *mut Event, _flags: u32) {
        handle.write(Box::into_raw(Box::new(Event { gpu: current()?, unreached: Mutex::default() })));
        count("events", 1);
        Ok(())
    }

    fn cuEventDestroy_v2(handle: *mut Event) {
        drop(Box::from_raw(handle));
        count("events", -1);
        Ok(())
    }

    fn cuEventRecord(event: &Event, handle: *const Stream) {
        let (stream, unreached) = (Stream::get_or_default(handle)?, Arc::new(AtomicUsize::new(1)));
        require(event.gpu == stream.gpu, CUDA_ERROR_INVALID_HANDLE)?;
        *event.unreached.lock() = unreached.clone();
        stream.push(move || _ = unreached.fetch_sub(1, SeqCst))
    }

    fn cuEventQuery(event: &Event) {
        has_ended(&event.unreached.lock())
    }

    fn cuEventSynchronize(event: &Event) {
        let unreached = event.unreached.lock().clone();
        wait_for(&unreached);
        health()
    }

    fn cuStreamWaitEvent(handle: *const Stream, event: &Event, _flags: u32) {
        let unreached = event.unreached.lock().clone();
        Stream::get(handle)?.push(move || wait_for(&unreached))
    }
}
