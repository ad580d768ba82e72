use std::num::NonZero;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Instant;

use bytes::Bytes;
use tfwire::{Code, Error, Result, Runtime};

use crate::errors::within;
use crate::formats::decode_for;
use crate::inbox::{Arrival, Limits, ReadPosition};
use crate::net::connections::check_process;
use crate::net::url::{Pattern, Role, Url, summary};
use crate::source::SourceHandle;
use crate::stats::Count;
use crate::{Element, Format, OnError, Signature, Stats, SubscriberOptions, Wait};

/// Reads a stream up to its end. Any number of threads may; each element goes to one.
pub struct Subscriber {
    source: SourceHandle,
    runtime: Runtime,
    format: Option<Format>,
    on_error: OnError,
    limits: Limits,
    socket_buffer: Option<usize>,
    /// Unset until it has started.
    position: OnceLock<ReadPosition>,
}

impl Subscriber {
    /// Checks the options. No socket is opened until [`start`](Self::start).
    pub fn new(runtime: &Runtime, options: SubscriberOptions) -> Result<Self> {
        let urls = Url::parse_all(&options.urls, Role::Reader, options.bind)?;
        let is_wire = urls.iter().all(|url| url.pattern == Pattern::Wire);
        if is_wire && options.format.is_some_and(|format| format != Format::Wire) {
            return Err(Code::InvalidArgument.because("wire:// has its own format, and takes no other"));
        }
        let producers = match options.producers {
            None if is_wire => urls.len(),
            None => usize::MAX,
            Some(producers) if is_wire => producers.get(),
            Some(_) => {
                return Err(
                    Code::InvalidArgument.because("producers= is for wire://: a ZeroMQ stream never ends")
                );
            }
        };
        if options.on_lost == OnError::Skip && !urls.iter().any(|url| url.pattern == Pattern::Wire) {
            return Err(
                Code::InvalidArgument.because("on_lost= is for wire://: ZeroMQ does not report lost peers")
            );
        }
        Ok(Self {
            source: SourceHandle::new(runtime, urls, options.shared_as),
            runtime: runtime.clone(),
            format: options.format,
            on_error: options.on_error,
            limits: Limits {
                bytes: options.buffer_bytes.get(),
                messages: options.buffer_elements.get(),
                message_bytes: options.max_message_bytes.get(),
                producers,
                skips_lost: options.on_lost == OnError::Skip,
            },
            socket_buffer: options.socket_buffer_bytes.map(NonZero::get),
            position: OnceLock::new(),
        })
    }

    /// Listens and connects, unless this subscriber or one that shares its stream has already done so.
    ///
    /// The limits of the subscriber that started last apply to all that share the stream.
    pub fn start(&self) -> Result<()> {
        self.started().map(drop)
    }

    fn started(&self) -> Result<&ReadPosition> {
        check_process(self.source.origin)?;
        if self.position.get().is_none() {
            self.source.inbox.set_limits(self.limits);
            self.source.open(self.socket_buffer)?;
        }
        Ok(self.position.get_or_init(|| self.source.inbox.position()))
    }

    /// The next element, or `None` once the stream or [the epoch](Self::next_epoch) has ended. Starts the
    /// subscriber if necessary.
    ///
    /// After an error the stream goes on. A bad message is [`Code::DataLoss`] if it is malformed,
    /// [`Code::InvalidArgument`] if it is not what was asked for, and [`Code::ResourceExhausted`] if it is
    /// too large. A producer on `wire://` that has gone without closing is [`Code::Aborted`].
    pub fn recv(&self, signature: Option<&Signature>, wait: &mut Wait) -> Result<Poll<Option<Element>>> {
        let position = self.started()?;
        let attempt = |until| {
            while let Poll::Ready(arrival) = self.source.inbox.pop(position, until)? {
                let (url, frames) = match arrival {
                    Arrival::Message { url, frames } => (url, frames),
                    Arrival::Lost(cause) => return Err(cause),
                    Arrival::EpochEnd | Arrival::End => return Ok(Poll::Ready(None)),
                };
                match frames.and_then(|frames| self.read(&frames, signature)) {
                    Ok(element) => {
                        self.source.inbox.counters.add(Count::Elements, 1);
                        return Ok(Poll::Ready(Some(element)));
                    }
                    Err(cause) => self.reject(within(url, cause))?,
                }
                if Instant::now() >= until {
                    break;
                }
            }
            Ok(Poll::Pending)
        };
        wait.slice(self.runtime.settings().stream_warn_after, attempt, |time| self.describe_wait(time))
    }

    /// Makes the next read the first of an epoch, as it is for a new subscriber.
    ///
    /// If the stream has [epochs](crate::Publisher::end_epoch) and part of the current one has been read, the
    /// rest of it is dropped. In any other stream this changes nothing.
    pub fn next_epoch(&self) {
        if let Some(position) = self.position.get() {
            position.rewind();
        }
    }

    /// Whether this has read the end of the stream, and not only that of an epoch.
    pub fn has_ended(&self) -> bool {
        !self.source.origin.is_inherited()
            && self.position.get().is_some_and(|it| self.source.inbox.has_ended(it))
    }

    /// The counters of all subscribers that share this stream.
    pub fn stats(&self) -> Stats {
        self.source.inbox.counters.snapshot()
    }

    /// How many bad messages of this stream have been skipped.
    pub fn skipped(&self) -> u64 {
        self.source.skipped.load(Relaxed)
    }

    /// The URLs, expanded. Once it has started, a port of 0 is the one that the system picked.
    pub fn urls(&self) -> Vec<String> {
        self.source.urls().iter().map(Url::to_string).collect()
    }

    /// Frees the addresses, drops what has not been read, and fails every read of the stream.
    pub fn close(&self) {
        if !self.source.origin.is_inherited() {
            self.source.close();
        }
    }

    fn read(&self, frames: &[Bytes], signature: Option<&Signature>) -> Result<Element> {
        let pool = self.runtime.pool();
        let (format, mut element) =
            decode_for(signature, frames, self.format, self.limits.message_bytes, pool)?;
        if let Some(signature) = signature {
            signature.apply(&mut element, pool).map_err(|cause| within(format, cause))?;
        }
        element
            .components
            .iter()
            .try_for_each(|it| it.check_sent().map_err(|cause| it.path.annotate(cause)))?;
        Ok(element)
    }

    fn reject(&self, cause: Error) -> Result<()> {
        if self.on_error == OnError::Raise {
            return Err(cause);
        }
        let skipped = self.source.skipped.fetch_add(1, Relaxed) + 1;
        if skipped == 10u64.pow(skipped.ilog10()) {
            tracing::warn!("skipped {skipped} bad message(s), the last from {cause}");
        }
        Ok(())
    }

    fn describe_wait(&self, time: &str) -> String {
        let (urls, mut producers) = (summary(&self.source.urls()), self.source.describe());
        if let Some((missing, expected)) = self.source.inbox.missing_producers() {
            producers += &format!(", and {missing} of the {expected} that it expects have not connected");
        }
        match self.skipped() {
            0 => format!("no data from {urls} {time}: {producers}"),
            skipped => {
                format!("no data from {urls} {time}: {producers}, and {skipped} message(s) were skipped")
            }
        }
    }
}
