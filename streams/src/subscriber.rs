use std::num::NonZero;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Instant;

use bytes::Bytes;
use tfwire::{Code, Error, Result, Runtime};

use crate::epochs::Cursor;
use crate::formats::decode_for;
use crate::inbox::{Arrival, Limits};
use crate::source::Share;
use crate::stats::Count;
use crate::url::{Pattern, Role, Url, summary};
use crate::{Element, Format, OnError, Signature, Stats, SubscriberOptions, Wait, within};

/// Reads a stream up to its end. Any number of threads may; each element goes to one.
pub struct Subscriber {
    source: Share,
    runtime: Runtime,
    format: Option<Format>,
    on_error: OnError,
    limits: Limits,
    socket_buffer: Option<usize>,
    /// There is none until it has started.
    cursor: OnceLock<Cursor>,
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
                return Err(Code::InvalidArgument.because("producers= is for wire://: ZeroMQ has no end"));
            }
        };
        if options.on_lost == OnError::Skip && !urls.iter().any(|url| url.pattern == Pattern::Wire) {
            return Err(Code::InvalidArgument.because("on_lost= is for wire://: ZeroMQ notices no loss"));
        }
        Ok(Self {
            source: Share::new(runtime, urls, options.shared_as),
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
            cursor: OnceLock::new(),
        })
    }

    /// Listens and connects, unless this or a subscriber that shares its stream has.
    ///
    /// The limits of the one that started last hold for all.
    pub fn start(&self) -> Result<()> {
        self.started().map(drop)
    }

    fn started(&self) -> Result<&Cursor> {
        self.source.origin.check_process()?;
        if self.cursor.get().is_none() {
            self.source.inbox.set_limits(self.limits);
            self.source.open(self.socket_buffer)?;
        }
        Ok(self.cursor.get_or_init(|| self.source.inbox.cursor()))
    }

    /// The next element, or nothing from the end of the stream or of [the epoch](Self::next_epoch) on. It starts, if that is still to do.
    ///
    /// After an error the stream goes on. A bad message is [`Code::DataLoss`] if it is malformed,
    /// [`Code::InvalidArgument`] if it is not what was asked for, and [`Code::ResourceExhausted`] if it is
    /// too large. A producer on `wire://` that has gone without closing is [`Code::Aborted`].
    pub fn recv(&self, signature: Option<&Signature>, wait: &mut Wait) -> Result<Poll<Option<Element>>> {
        let cursor = self.started()?;
        let attempt = |until| {
            while let Poll::Ready(arrival) = self.source.inbox.pop(cursor, until)? {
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
        wait.slice(self.runtime.settings().stream_warn_after, attempt, |time| self.lack(time))
    }

    /// Has the next read be the first of an epoch, as a new subscriber's is.
    ///
    /// If the stream has [epochs](crate::Publisher::end_epoch) and the current one has been begun, the rest of
    /// that is dropped. In any other stream this changes nothing.
    pub fn next_epoch(&self) {
        self.cursor.get().inspect(|cursor| cursor.rewind());
    }

    /// Whether this has read the end of the stream, and not only that of an epoch.
    pub fn has_ended(&self) -> bool {
        !self.source.origin.is_inherited()
            && self.cursor.get().is_some_and(|it| self.source.inbox.has_ended(it))
    }

    /// What all subscribers that share its stream have done.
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
        element.components.iter().try_for_each(|it| it.check_sent().map_err(|cause| it.path.blame(cause)))?;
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

    fn lack(&self, time: &str) -> String {
        let (urls, mut producers) = (summary(&self.source.urls()), self.source.describe());
        if let Some((missing, expected)) = self.source.inbox.missing_producers() {
            producers += &format!(", and {missing} of the {expected} that it expects have yet to come");
        }
        match self.skipped() {
            0 => format!("no data from {urls} {time}: {producers}"),
            skipped => {
                format!("no data from {urls} {time}: {producers}, and {skipped} message(s) were skipped")
            }
        }
    }
}
