//! Queues of work that run in order, as TensorFlow expects of a device.

use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Weak};
use std::thread;

use tfwire_api::sync::{Condvar, Mutex};
use tfwire_api::{Context, ErrorKind, MemoryKind, Result, Segment};

use crate::device::Device;

/// How much of a pattern is kept on the host at once. It is a multiple of the pattern's length.
const FILL_CHUNK: usize = 4 << 20;

static STREAMS: Mutex<Vec<Weak<Progress>>> = Mutex::new(Vec::new());

type Task = Box<dyn FnOnce() + Send>;

/// Copies and callbacks that run one after the other, on a thread of the stream's own.
///
/// Queued work still runs after the stream is dropped. It also runs after a fault of the card, but the copies
/// then do nothing. So after waiting for a copy, check [`Device::status`].
pub struct Stream {
    device: &'static Device,
    queue: Sender<Task>,
    progress: Arc<Progress>,
}

#[derive(Default)]
struct Progress {
    counts: Mutex<Counts>,
    advanced: Condvar,
}

#[derive(Default)]
struct Counts {
    queued: u64,
    done: u64,
}

/// A point in a stream. The default is one that has been reached.
#[derive(Clone, Default)]
pub struct Event(Option<(Arc<Progress>, u64)>);

impl Stream {
    /// An empty stream.
    pub fn new(device: &'static Device) -> Result<Self> {
        let ((queue, queued), progress) = (mpsc::channel::<Task>(), Arc::new(Progress::default()));
        let shared = progress.clone();
        let serve = move || {
            for work in queued {
                work();
                shared.counts.lock().done += 1;
                shared.advanced.notify_all();
            }
        };
        let spawned = thread::Builder::new().name("tfwire-ve-queue".into()).spawn(serve);
        spawned.context(ErrorKind::Unusable, "cannot start a thread for a stream")?;
        let mut streams = STREAMS.lock();
        streams.retain(|stream| stream.strong_count() > 0);
        streams.push(Arc::downgrade(&progress));
        Ok(Self { device, queue, progress })
    }

    /// Queues a copy to the VE, from it, or within it.
    ///
    /// # Safety
    /// A segment of the host's is valid, and is left alone, until the stream has passed the copy.
    pub unsafe fn copy(&self, from: Segment, to: Segment) -> Result<()> {
        let device = self.device;
        if from.len != to.len || [from.kind, to.kind] == [MemoryKind::Host; 2] {
            return Err(ErrorKind::Refused
                .because("a copy needs equally long segments, at least one of them on the VE"));
        }
        if from.len == 0 {
            return device.status();
        }
        for memory in [from, to] {
            if memory.kind != MemoryKind::Host {
                device.admit(memory)?;
            }
        }
        device.status()?;
        // SAFETY: by the caller and the checks above. A failure stays in the device's status.
        self.then(move || _ = unsafe { device.copy(from, to) });
        Ok(())
    }

    /// Queues filling `memory` with `pattern`, of which the last may be cut short.
    pub fn fill(&self, memory: Segment, pattern: [u8; 4]) -> Result<()> {
        let device = self.device;
        if memory.len == 0 {
            return device.status();
        }
        device.admit(memory)?;
        device.status()?;
        self.then(move || {
            let bytes = pattern.repeat(memory.len.min(FILL_CHUNK).div_ceil(pattern.len()));
            for offset in (0..memory.len).step_by(FILL_CHUNK) {
                let len = FILL_CHUNK.min(memory.len - offset);
                // SAFETY: the memory was admitted, and the vector outlives the copy.
                let _ = unsafe { device.copy(bytes[..len].into(), memory.slice(offset, len)) };
            }
        });
        Ok(())
    }

    /// Queues a callback, which holds up this stream alone. It must not panic.
    pub fn then(&self, work: impl FnOnce() + Send + 'static) {
        // Under the lock, so that an event counts only what is ahead of it.
        let mut counts = self.progress.counts.lock();
        if self.queue.send(Box::new(work)).is_ok() {
            counts.queued += 1;
        }
    }

    /// The end of what has been queued so far.
    pub fn record(&self) -> Event {
        Event::at_end_of(self.progress.clone())
    }

    /// Has all that is queued from now on wait for `event`.
    pub fn wait_for(&self, event: Event) {
        if !event.is_reached() {
            self.then(move || event.wait());
        }
    }

    /// Waits for what has been queued so far on every stream.
    pub fn wait_for_all() {
        let ends: Vec<_> = STREAMS.lock().iter().filter_map(Weak::upgrade).map(Event::at_end_of).collect();
        for end in ends {
            end.wait();
        }
    }
}

impl Event {
    fn at_end_of(progress: Arc<Progress>) -> Self {
        let queued = progress.counts.lock().queued;
        Self(Some((progress, queued)))
    }

    /// Whether all that was queued before it has run.
    pub fn is_reached(&self) -> bool {
        self.0.as_ref().is_none_or(|(progress, count)| progress.counts.lock().done >= *count)
    }

    /// Blocks until it is reached.
    pub fn wait(&self) {
        if let Some((progress, count)) = &self.0 {
            progress.advanced.wait_while(&mut progress.counts.lock(), |counts| counts.done < *count);
        }
    }
}
