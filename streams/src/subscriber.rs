use std::num::NonZero;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Instant;

use bytes::Bytes;
use tfwire::{Code, Error, Result, Runtime};

use crate::inbox::{Arrival, Limits};
use crate::source::Share;
use crate::url::{Pattern, Role, Url, summary};
use crate::{Element, Format, OnError, Signature, SubscriberOptions, Wait, decode, within};

/// Reads a stream up to its end. Any number of threads may; each element goes to one.
pub struct Subscriber {
    source: Share,
    runtime: Runtime,
    format: Option<Format>,
    on_error: OnError,
    limits: Limits,
    socket_buffer: Option<usize>,
    /// How many times the source had ended when this started.
    epoch: OnceLock<u64>,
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
            },
            socket_buffer: options.socket_buffer_bytes.map(NonZero::get),
            epoch: OnceLock::new(),
        })
    }

    /// Listens and connects, unless this or a subscriber that shares its stream has.
    ///
    /// The limits of the one that started last hold for all.
    pub fn start(&self) -> Result<()> {
        self.started().map(drop)
    }

    fn started(&self) -> Result<u64> {
        self.source.origin.check_process()?;
        if self.epoch.get().is_none() {
            self.source.inbox.set_limits(self.limits);
            self.source.open(self.socket_buffer)?;
        }
        Ok(*self.epoch.get_or_init(|| self.source.inbox.epoch()))
    }

    /// The next element, or nothing from the end of the stream on. It starts, if that is still to do.
    ///
    /// After an error the stream goes on. A bad message is [`Code::DataLoss`] if it is malformed,
    /// [`Code::InvalidArgument`] if it is not what was asked for, and [`Code::ResourceExhausted`] if it is
    /// too large. A producer on `wire://` that has gone without closing is [`Code::Aborted`].
    pub fn recv(&self, signature: Option<&Signature>, wait: &mut Wait) -> Result<Poll<Option<Element>>> {
        let epoch = self.started()?;
        let attempt = |until| {
            while let Poll::Ready(arrival) = self.source.inbox.pop(epoch, until)? {
                let (url, frames) = match arrival {
                    Arrival::Message { url, frames } => (url, frames),
                    Arrival::Lost(cause) => return Err(cause),
                    Arrival::End => return Ok(Poll::Ready(None)),
                };
                match frames.and_then(|frames| self.read(&frames, signature)) {
                    Ok(element) => return Ok(Poll::Ready(Some(element))),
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
        let (format, mut element) = decode(frames, self.format, self.limits.message_bytes, pool)?;
        if let Some(signature) = signature {
            signature.apply(&mut element, pool).map_err(|cause| within(format, cause))?;
        }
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
        let (urls, producers) = (summary(&self.source.urls()), self.source.describe());
        match self.skipped() {
            0 => format!("no data from {urls} {time}: {producers}"),
            skipped => {
                format!("no data from {urls} {time}: {producers}, and {skipped} message(s) were skipped")
            }
        }
    }
}
