//! The streams of a connection: further links, which take the bulk data off the main one.
//!
//! The main link keeps all frames, so that none waits behind a chunk. The receiver acknowledges each chunk
//! there. That measures every stream, and lets the others take over from one that breaks or stalls: both
//! sides close it and say in a `Reset` how many chunks they got, and the rest is sent again.
//!
//! Each side decides how many streams it sends on. The dialer opens as many as either wants.

mod scaler;
mod senders;
mod stream;

use std::mem;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use tfwire_api::{Link, Side};

use self::scaler::{Sample, Scaler};
use self::senders::Sender;
pub(crate) use self::senders::Senders;
use self::stream::Stream;
use super::Event;
use super::backlog::Backlog;
use super::frame::Frame;
use super::sink::ChunkSink;
use super::window::Estimate;
use crate::limits::MAX_STREAMS;
use crate::{Error, Result, Settings};

/// Chosen by the dialer, and never used again on that connection.
pub(crate) type StreamId = u64;

/// A chunk that others have overtaken has this long, and four round trips. TCP resends twice in that time.
const OVERTAKEN: Duration = Duration::from_millis(700);
/// The time before a lost stream is replaced. It doubles with each.
const RETRIES: RangeInclusive<Duration> = Duration::from_millis(250)..=Duration::from_secs(64);
/// Short data takes the main link, which needs no acknowledgement, if it occupies that for no longer than
/// this.
const SHORTCUT: Duration = Duration::from_micros(100);
const LONGEST_SHORTCUT: usize = 256 << 10;

pub(super) struct Streams {
    side: Side,
    most: usize,
    largest_window: usize,
    stall_timeout: Duration,
    /// By id.
    streams: Vec<Stream>,
    scaler: Scaler,
    sender: Sender,
    delivered: u64,
    /// When the newest chunk that has been acknowledged was started.
    newest_delivered: Option<Instant>,
    /// What may take the main link, and when that was worked out.
    shortcut: Option<(usize, Instant)>,

    /// How many the listener keeps, as it has last said.
    listener_wants: usize,
    next_id: StreamId,
    opening: usize,
    retry: Option<(Instant, Duration)>,
    /// Streams that the peer reset before they were added here.
    early_resets: Vec<StreamId>,
}

impl Streams {
    pub(super) fn new(side: Side, settings: &Settings, senders: Senders) -> Self {
        let most = *settings.tcp_streams.end();
        let least = settings.tcp_interfaces.len().max(*settings.tcp_streams.start()).max(1).min(most);
        Self {
            side,
            most,
            largest_window: settings.pool_cap / most.max(1),
            stall_timeout: settings.peer_timeout / 4,
            streams: Vec::new(),
            scaler: Scaler::new(least..=most),
            sender: Sender::new(senders),
            delivered: 0,
            newest_delivered: None,
            shortcut: None,
            listener_wants: 0,
            next_id: 0,
            opening: 0,
            retry: None,
            early_resets: Vec::new(),
        }
    }

    /// How many it sends on, and the bytes that must be in flight to keep them busy.
    pub(super) fn capacity(&self) -> (usize, usize) {
        let window = self.estimates().map(|it| it.bytes_in(2 * it.round_trip)).sum();
        (self.in_use().count(), window)
    }

    /// The outcome of opening a stream.
    pub(super) fn add(&mut self, id: StreamId, link: Option<Box<dyn Link>>, now: Instant) {
        self.opening = self.opening.saturating_sub(1);
        let Some(link) = link else { return self.back_off(now) };
        let mut stream = Stream::new(id, link, self.largest_window, self.estimates().next());
        if self.early_resets.contains(&id) {
            self.early_resets.retain(|&other| other != id);
            stream.is_reset_by_peer = true;
            stream.close("the peer closed it");
        } else if self.open().count() >= self.most {
            stream.close("there are as many as TFWIRE_TCP_STREAMS allows");
        }
        self.streams.insert(self.streams.partition_point(|other| other.id < id), stream);
    }

    /// Handles a frame that is about streams.
    pub(super) fn handle(&mut self, id: StreamId, frame: &Frame<&[u8]>) -> Result<()> {
        let stream = self.streams.iter_mut().find(|stream| stream.id == id && !stream.is_reset_by_peer);
        match (frame, stream) {
            (&Frame::Streams { count }, _) if self.side == Side::Dialer => self.listener_wants = count.into(),
            (&Frame::Ack { chunks }, Some(stream)) => stream.report(chunks)?,
            (&Frame::Reset { chunks }, Some(stream)) => {
                stream.report(chunks)?;
                stream.is_reset_by_peer = true;
                stream.close("the peer closed it");
            }
            (Frame::Reset { chunks: 0 }, None) if self.early_resets.len() < MAX_STREAMS => {
                self.early_resets.push(id)
            }
            _ => return Err(Error::violation("it spoke of a stream that is not there")),
        }
        Ok(())
    }

    /// Has `flush` spend the bytes of bulk data that the main link may take now.
    pub(super) fn with_budget<T>(&mut self, now: Instant, flush: impl FnOnce(&mut usize) -> T) -> T {
        if self.in_use().next().is_none() {
            return flush(&mut { usize::MAX });
        }
        let estimate = self.estimates().next();
        let (left, since) = self.shortcut.unwrap_or((0, now));
        let mut budget = estimate.map_or(0, |it| {
            let refilled = left.saturating_add(it.bytes_in(now.saturating_duration_since(since)));
            refilled.min(it.bytes_in(SHORTCUT)).min(LONGEST_SHORTCUT)
        });
        let result = flush(&mut budget);
        self.shortcut = Some((budget, now));
        result
    }

    /// Gives chunks to the streams that have the most room, and says whether there were any.
    pub(super) fn assign(&mut self, backlog: &mut Backlog, now: Instant) -> bool {
        let (count, mut moved) = (self.scaler.count().max(1), false);
        while backlog.front().is_some() {
            let in_use = self.streams.iter_mut().filter(|stream| stream.is_open()).take(count);
            let with_room = in_use.filter_map(|stream| {
                let load = stream.load();
                if load.is_none() {
                    stream.window.note_full();
                }
                Some((load?, stream))
            });
            let Some((_, stream)) = with_room.min_by(|one, other| one.0.total_cmp(&other.0)) else { break };
            let Some(chunk) = backlog.pop(stream.chunk_len(self.sender.count())) else { break };
            stream.send(chunk, now);
            self.sender.set_sending(true);
            moved = true;
        }
        moved
    }

    /// Drives every stream, and says whether anything moved.
    pub(super) fn poll(
        &mut self,
        sink: &mut ChunkSink<'_>,
        frames_received: u64,
        now: Instant,
    ) -> Result<bool> {
        let mut moved = false;
        for stream in &mut self.streams {
            moved |= stream.poll(sink, frames_received)?;
            moved |= stream.reset(sink);
            let delivery = stream.release(now);
            moved |= delivery.bytes > 0;
            self.delivered += delivery.bytes as u64;
            self.newest_delivered = self.newest_delivered.max(delivery.started);
        }
        moved |= self.close_stalled(now) | self.remove_ended(sink, now);
        let are_streams_busy = self.open().any(|stream| stream.waiting_since.is_some());
        self.sender.set_sending(are_streams_busy);
        let sample = Sample {
            now,
            queued: sink.outbox.backlog.added,
            delivered: self.delivered,
            is_main_link_busy: sink.outbox.is_sending_chunks(),
            are_streams_busy,
            senders: self.sender.count(),
            open: self.open().count(),
            round_trip: self.estimates().next().map_or(Duration::ZERO, |it| it.round_trip),
        };
        self.scaler.observe(sample);
        Ok(self.resize(sink, now) | moved)
    }

    /// Says whether the connection may sleep, in which case the streams will wake it.
    pub(super) fn arm(&mut self) -> bool {
        self.streams.iter_mut().all(Stream::arm)
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.open().filter_map(|stream| self.deadline(stream)).min()
    }

    /// Closes the links, and says whether they are quiet.
    pub(super) fn close(&mut self) -> bool {
        self.sender.set_sending(false);
        self.streams.iter_mut().fold(true, |are_quiet, stream| stream.stop() & are_quiet)
    }

    fn open(&self) -> impl Iterator<Item = &Stream> {
        self.streams.iter().filter(|stream| stream.is_open())
    }

    /// One that the peer has opened is used even before this side asks for any.
    fn in_use(&self) -> impl Iterator<Item = &Stream> {
        self.open().take(self.scaler.count().max(1))
    }

    fn estimates(&self) -> impl Iterator<Item = Estimate> {
        self.in_use().filter_map(|stream| stream.window.estimate())
    }

    /// When a stream counts as stalled. Unless others have overtaken it, the peer may only be busy.
    fn deadline(&self, stream: &Stream) -> Option<Instant> {
        let round_trips = stream.window.estimate().map_or(Duration::ZERO, |it| 4 * it.round_trip);
        let is_overtaken = self.open().count() > 1 && self.newest_delivered >= stream.window.oldest();
        let timeout = if is_overtaken { OVERTAKEN } else { self.stall_timeout.max(OVERTAKEN) };
        stream.waiting_since?.checked_add(timeout + round_trips)
    }

    fn close_stalled(&mut self, now: Instant) -> bool {
        let is_stalled =
            |stream: &Stream| stream.is_open() && self.deadline(stream).is_some_and(|it| it <= now);
        let Some(index) = self.streams.iter().position(is_stalled) else { return false };
        self.streams[index].close("it has stalled");
        true
    }

    fn remove_ended(&mut self, sink: &mut ChunkSink<'_>, now: Instant) -> bool {
        let Some(index) = self.streams.iter().position(Stream::has_ended) else { return false };
        let mut stream = self.streams.remove(index);
        let reason = mem::take(&mut stream.close_reason).unwrap_or_default();
        tracing::debug!("stream {} to {} has ended: {reason}", stream.id, sink.fetches.source);
        for chunk in stream.into_lost().rev() {
            sink.outbox.backlog.retry(chunk);
        }
        if self.open().count() < self.wanted() {
            self.back_off(now);
        }
        true
    }

    fn wanted(&self) -> usize {
        self.scaler.kept().max(self.listener_wants).min(self.most)
    }

    /// Failures that come together count as one, and a long time without any starts afresh.
    fn back_off(&mut self, now: Instant) {
        let delay = match self.retry {
            Some((at, _)) if now < at => return,
            Some((at, delay)) if now < at + *RETRIES.end() => (2 * delay).min(*RETRIES.end()),
            _ => *RETRIES.start(),
        };
        self.retry = Some((now + delay, delay));
    }

    /// Asks for the streams that are missing, or closes one too many. Says whether it did either.
    fn resize(&mut self, sink: &mut ChunkSink<'_>, now: Instant) -> bool {
        if self.side == Side::Listener {
            let count = self.scaler.kept();
            let has_changed = mem::replace(&mut self.listener_wants, count) != count;
            if has_changed {
                sink.outbox.push(0, Frame::Streams { count: count as u8 });
            }
            return has_changed;
        }
        let (open, wanted) = (self.open().count(), self.wanted());
        if open + self.opening < wanted && self.retry.is_none_or(|(at, _)| now >= at) {
            sink.fetches.events.push(Event::OpenStream(self.next_id));
            self.next_id += 1;
            self.opening += 1;
            return true;
        }
        match self.streams.iter_mut().rfind(|stream| stream.is_open()) {
            Some(last) if open > wanted && last.is_idle() => last.close("it did not raise the rate"),
            _ => return false,
        }
        true
    }
}
