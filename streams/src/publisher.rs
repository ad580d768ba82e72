use std::num::NonZero;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Instant;

use tfwire::{Code, Result, Runtime};

use crate::errors::within;
use crate::net::connections::Connections;
use crate::net::dialer::Dialer;
use crate::net::url::{Pattern, Role, Url, summary};
use crate::outbox::{Budget, MessageMemory, Outgoing, Sink};
use crate::stats::{Count, Counters};
use crate::{Array, Format, PublisherOptions, Reserved, Stats, Wait, wire, zmtp};

/// Sends elements to the readers of a stream. Any number of threads may.
///
/// Dropping it without [`close`](Self::close) drops what has not left, and on `wire://` gives its
/// readers an error.
pub struct Publisher {
    urls: Vec<Url>,
    format: Format,
    budget: Arc<Budget>,
    counters: Arc<Counters>,
    sink: Arc<dyn Sink>,
    connections: Arc<Connections>,
}

impl Publisher {
    /// Listens, or starts to connect. The readers may start later.
    pub fn open(runtime: &Runtime, options: PublisherOptions) -> Result<Self> {
        let urls = Url::parse_all(&options.urls, Role::Publisher, options.bind)?;
        let (first, cap) = (&urls[0], options.buffer_bytes.get());
        let refuse = |why: &str| Err(Code::InvalidArgument.because(why));
        if let Some(other) =
            urls.iter().find(|url| (url.pattern, &url.topic) != (first.pattern, &first.topic))
        {
            return refuse(&format!(
                "{first} and {other} differ in socket type or topic, so each needs its own publisher"
            ));
        }
        let is_wire = first.pattern == Pattern::Wire;
        let format = options.format.unwrap_or(if is_wire { Format::Wire } else { Format::Tenbin });
        let readers = options.readers.map_or(urls.len(), NonZero::get);
        let counters = Arc::<Counters>::default();
        let (sink, cap): (Arc<dyn Sink>, _) = match first.pattern {
            Pattern::Wire if format != Format::Wire => {
                return refuse("wire:// has its own format, and takes no other");
            }
            Pattern::Wire => (Arc::new(wire::Dispatcher::new(readers, &options, counters.clone())), cap),
            _ if options.readers.is_some() => {
                return refuse("readers= is for wire://: a ZeroMQ stream never ends");
            }
            _ if options.equal_shares || options.epochs => {
                return refuse("equal_shares= and epochs= are for wire://");
            }
            Pattern::Pipeline => (Arc::new(zmtp::Sender::pipeline()), cap),
            // A broadcast never waits: the limit applies to each subscriber, which misses the messages that
            // exceed it.
            Pattern::Broadcast => (Arc::new(zmtp::Sender::broadcast(&first.topic, cap)), usize::MAX),
        };

        let connections = Connections::new(runtime);
        let dialer = Dialer::new(&connections);
        let open = |url: &Url| sink.clone().open(url, &dialer).map_err(|cause| within(url, cause));
        let urls = match urls.iter().map(open).collect() {
            Ok(urls) => urls,
            Err(cause) => {
                connections.stop();
                return Err(cause);
            }
        };
        Ok(Self { urls, format, budget: Budget::new(cap, counters.clone()), counters, sink, connections })
    }

    /// Waits for room, and queues a copy of the arrays as one element. After an error nothing was queued.
    ///
    /// A wait without a timeout fails with [`Code::Unavailable`] once every reader on `wire://` has
    /// been gone for `TFWIRE_CONNECT_TIMEOUT`. So does one in [`flush`](Self::flush) or `close`.
    pub fn send(&self, arrays: &[Array<'_>], wait: &mut Wait) -> Result<Poll<()>> {
        if let Some(blank) = arrays.iter().find(|array| array.is_blank()) {
            return Err(blank.refuse("a blank array can only be passed to reserve()"));
        }
        match self.write(arrays, wait)? {
            Poll::Ready(mut reserved) => {
                self.push(&mut reserved);
                Ok(Poll::Ready(()))
            }
            Poll::Pending => Ok(Poll::Pending),
        }
    }

    /// As [`send`](Self::send), for an element whose [blank](Array::blank) arrays are then filled in place.
    ///
    /// It is sent when it is [committed](Self::commit), and holds its room in the buffer until then. If the
    /// reader is on this host, nothing copies those arrays.
    pub fn reserve(&self, arrays: &[Array<'_>], wait: &mut Wait) -> Result<Poll<Reserved>> {
        let mut progress = self.write(arrays, wait)?;
        if let Poll::Ready(Reserved { outgoing: Some(outgoing), .. }) = &mut progress {
            outgoing.reservation.start_filling();
        }
        Ok(progress)
    }

    /// Waits for room, and writes all of a message but its blank arrays.
    fn write(&self, arrays: &[Array<'_>], wait: &mut Wait) -> Result<Poll<Reserved>> {
        let encoder = self.format.lay_out(arrays)?;
        let (len, limit) = (encoder.len(), self.connections.runtime.settings().max_tensor);
        if len > limit && arrays.iter().any(Array::is_blank) {
            let problem = format!("cannot reserve {len} bytes: TFWIRE_MAX_TENSOR is {limit}");
            return Err(Code::ResourceExhausted.because(problem));
        }
        self.waiting(wait, "no room to send to", |until| {
            let Poll::Ready(reservation) = self.budget.reserve(encoder.len(), until)? else {
                return Ok(Poll::Pending);
            };
            let (reader, slot) = self.sink.clone().shared_memory(encoder.len()).unzip();
            let mut memory = match slot.flatten() {
                Some(slot) => MessageMemory::Shared(slot),
                None => MessageMemory::Private(self.connections.runtime.pool().take(encoder.len())?),
            };
            encoder.write(memory.as_mut());
            let memory = Arc::new(memory);
            let outgoing = Outgoing { memory: memory.clone(), frames: encoder.frames(), reader, reservation };
            Ok(Poll::Ready(Reserved { memory, items: encoder.items(arrays), outgoing: Some(outgoing) }))
        })
    }

    /// Queues an element that this publisher has [reserved](Self::reserve). Its arrays must not change again.
    pub fn commit(&self, reserved: &mut Reserved) -> Result<()> {
        self.connections.check_process()?;
        let Some(outgoing) = reserved.outgoing.as_mut().filter(|it| it.reservation.belongs_to(&self.budget))
        else {
            let problem = "the element was already committed or abandoned, or belongs to another publisher";
            return Err(Code::InvalidArgument.because(problem));
        };
        if let Err(cause) = outgoing.reservation.commit() {
            reserved.abandon();
            return Err(cause);
        }
        self.push(reserved);
        Ok(())
    }

    fn push(&self, reserved: &mut Reserved) {
        if let Some(outgoing) = reserved.outgoing.take() {
            self.counters.add(Count::Elements, 1);
            self.sink.clone().push(outgoing);
        }
    }

    /// Ends the current epoch for this publisher, without waiting. Only `wire://` has epochs.
    ///
    /// A reader's epoch ends when all its publishers have called this. Until then the reader takes nothing
    /// more from this publisher, whose further elements wait in its buffer.
    pub fn end_epoch(&self) -> Result<()> {
        self.connections.check_process()?;
        self.budget.check_open()?;
        self.sink.clone().end_epoch()?;
        self.counters.add(Count::Epochs, 1);
        Ok(())
    }

    /// This publisher's counters.
    pub fn stats(&self) -> Stats {
        self.counters.snapshot()
    }

    /// Waits until every element has been sent: to a reader on `wire://`, and otherwise to the kernel.
    pub fn flush(&self, wait: &mut Wait) -> Result<Poll<()>> {
        self.waiting(wait, "cannot flush", |until| Ok(self.drain(until)))
    }

    /// Refuses further elements, waits until the readers have the last, and ends the stream.
    ///
    /// After an error it may be called again.
    pub fn close(&self, wait: &mut Wait) -> Result<Poll<()>> {
        let attempt = |until| {
            self.budget.close();
            if !self.connections.is_stopped() {
                if self.urls[0].pattern != Pattern::Broadcast {
                    ready!(self.drain(until));
                }
                if !self.sink.clone().finish(until) {
                    return Poll::Pending;
                }
                self.connections.stop();
            }
            Poll::Ready(())
        };
        self.waiting(wait, "cannot close", |until| Ok(attempt(until)))
    }

    /// Disconnects at once, as dropping does, and returns how many elements were not sent.
    pub fn abort(&self) -> usize {
        if self.connections.is_inherited() || self.connections.is_stopped() {
            return 0;
        }
        self.budget.close();
        let unsent = self.budget.drain(Instant::now());
        self.connections.stop();
        unsent
    }

    /// The URLs, expanded. A port of 0 is the one that the system picked.
    pub fn urls(&self) -> Vec<String> {
        self.urls.iter().map(Url::to_string).collect()
    }

    fn drain(&self, until: Instant) -> Poll<()> {
        if self.connections.is_stopped() || self.budget.drain(until) == 0 {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    fn waiting<T>(
        &self,
        wait: &mut Wait,
        problem: &str,
        attempt: impl FnOnce(Instant) -> Result<Poll<T>>,
    ) -> Result<Poll<T>> {
        self.connections.check_process()?;
        let settings = self.connections.runtime.settings();
        let describe_wait = |time: &str| {
            let (readers, unsent) = (self.connections.describe("reader"), self.budget.drain(Instant::now()));
            format!(
                "{problem} {} {time}: {readers}, and {unsent} element(s) have not been sent",
                summary(&self.urls)
            )
        };
        let progress = wait.slice(settings.stream_warn_after, attempt, describe_wait)?;
        let timeout = settings.connect_timeout;
        if progress.is_pending()
            && wait.timeout.is_none()
            && self.urls[0].pattern == Pattern::Wire
            && self.connections.time_without_peers().is_some_and(|time| time.min(wait.waited) >= timeout)
        {
            let time = format!("for {timeout:?} after the last reader left (TFWIRE_CONNECT_TIMEOUT)");
            return Err(Code::Unavailable.because(describe_wait(&time)));
        }
        Ok(progress)
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        self.abort();
    }
}
