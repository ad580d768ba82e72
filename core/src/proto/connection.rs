use std::mem;
use std::time::Instant;

use bytes::Bytes;
use tfwire_api::{Completion, Link, Op, Segment, Side, Wait};

use super::fetches::{Fetches, Source};
use super::frame::{Frame, RequestId};
use super::messages::Messages;
use super::outbox::Outbox;
use super::replies::Replies;
use super::sink::{ChunkSink, Target};
use super::stager::{CopyPurpose, OpenDevice, Stager};
use super::streams::{Senders, Streams};
use super::{BATCH, Done, Event, Fetch, Offered, Reply, StreamId, Tag, op};
use crate::codec::{self, Reader};
use crate::{Buffer, Counters, Error, Pool, Result, Settings};

/// Both halves of the protocol with one peer.
///
/// Fetches queue until a link is [attached](Self::attach). Call [`poll`](Self::poll) for as long as
/// it says that something moved, and take the [`events`](Self::events) after every call. Once it has
/// [failed](Self::fail), call [`close`](Self::close) until that returns true, and only then drop it:
/// it owns the memory that the link may still touch.
pub(crate) struct Connection {
    link: Option<Box<dyn Link>>,
    /// There are none on a transport that would gain nothing by them.
    streams: Option<Streams>,
    failure: Option<Error>,
    fetches: Fetches,
    replies: Replies,
    messages: Messages,
    outbox: Outbox,
    stager: Stager,
    /// False once closing has got as far as the stager.
    may_finish_uploads: bool,
    /// What the one posted receive is for.
    receiving: Option<Receiving>,
    /// Since the connection's start, without those that announce chunks.
    frames_received: u64,
    completions: Vec<Completion>,
    pool: Pool,
}

enum Receiving {
    Batch(Buffer),
    Chunk(Target),
}

impl Connection {
    pub(crate) fn new(
        peer: &str,
        settings: &Settings,
        pool: &Pool,
        devices: OpenDevice,
        now: Instant,
    ) -> Self {
        let mut outbox = Outbox::new(settings.chunk);
        if settings.checksum {
            outbox.push(0, Frame::Verify);
        }
        Self {
            link: None,
            streams: None,
            failure: None,
            fetches: Fetches::new(peer.to_owned(), settings, pool.clone(), now),
            replies: Replies::new(settings),
            messages: Messages::new(settings),
            outbox,
            stager: Stager::new(devices, pool.clone()),
            may_finish_uploads: true,
            receiving: None,
            frames_received: 0,
            completions: Vec::new(),
            pool: pool.clone(),
        }
    }

    pub(crate) fn attach(&mut self, link: Box<dyn Link>, transport: &str, counters: Counters) {
        self.link = Some(link);
        self.fetches.source += &format!(" over {transport}");
        let Self { fetches, replies, messages, stager, .. } = self;
        for counting in
            [&mut fetches.counters, &mut replies.counters, &mut messages.counters, &mut stager.counters]
        {
            counting.clone_from(&counters);
        }
    }

    /// Lets it ask for streams, once it has bulk data.
    pub(crate) fn allow_streams(&mut self, side: Side, settings: &Settings, senders: Senders) {
        self.streams = Some(Streams::new(side, settings, senders));
    }

    /// Takes a stream that either side has asked for. Without a link, opening it has failed.
    pub(crate) fn add_stream(&mut self, id: StreamId, link: Option<Box<dyn Link>>, now: Instant) {
        if let Some(streams) = self.streams.as_mut().filter(|_| self.failure.is_none()) {
            streams.add(id, link, now);
        }
    }

    /// How many streams it sends on, and the bytes that must be in flight to keep them busy.
    pub(crate) fn stream_capacity(&self) -> Option<(usize, usize)> {
        self.streams.as_ref().map(Streams::capacity)
    }

    pub(crate) fn fetch(&mut self, id: RequestId, fetch: Fetch, done: Done) {
        let memory = fetch.borrowed;
        self.fetches.start(id, fetch, done, &mut self.outbox);
        self.admit(id, memory);
    }

    /// `data` is dropped once it has gone, or with the connection.
    pub(crate) fn send(&mut self, tag: Tag, data: Bytes) {
        self.messages.send(tag, data);
    }

    /// Answers an [`Event::Offer`] with a fetch.
    pub(crate) fn accept(&mut self, tag: Tag, offered: &Offered, fetch: Fetch, done: Done) -> Result<()> {
        let memory = fetch.borrowed;
        self.fetches.start_offered(tag, offered, fetch, done);
        self.admit(offered.id, memory);
        self.fetches.take_offer(offered, &mut self.outbox)
    }

    pub(crate) fn decline(&mut self, offer: RequestId) {
        self.outbox.push(offer, Frame::Cancel);
    }

    pub(crate) fn cancel(&mut self, id: RequestId, cause: Error) {
        self.fetches.abort(id, cause, &mut self.outbox);
    }

    /// Answers an [`Event::Described`].
    pub(crate) fn place(&mut self, id: RequestId, memory: Option<Segment>) -> Result<()> {
        self.admit(id, memory);
        self.fetches.place(id, memory, &mut self.outbox)
    }

    /// Fails a fetch that cannot land in `memory`.
    fn admit(&mut self, id: RequestId, memory: Option<Segment>) {
        let admitted = self.failure.clone().map_or(Ok(()), Err);
        if let Err(cause) = admitted.and_then(|()| memory.map_or(Ok(()), |it| self.stager.admit(it))) {
            self.cancel(id, cause);
        }
    }

    pub(crate) fn reply(&mut self, id: RequestId, reply: Result<Reply>) -> Result<()> {
        let (Some(link), None) = (&mut self.link, &self.failure) else { return Ok(()) };
        match reply.and_then(|reply| self.stager.admit(reply.data.segment()).map(|()| reply)) {
            Ok(reply) if self.replies.needs_whole_on_host(id, &reply) => {
                // SAFETY: the reply owns its memory.
                unsafe { self.stager.download(reply.data.segment(), CopyPurpose::Reply(id, reply)) }
            }
            reply => self.replies.reply(id, reply, &mut **link, &mut self.outbox),
        }
    }

    /// Takes one step, and says whether anything moved. After an error, [`fail`](Self::fail) it.
    pub(crate) fn poll(&mut self, now: Instant) -> Result<bool> {
        self.fetches.tick(now, &mut self.outbox);
        if self.link.is_none() || self.failure.is_some() {
            return Ok(false);
        }
        let mut moved = self.post(now)?;
        let mut progress = self.progress()?;
        if progress.is_ok() && self.poll_streams(now)? {
            moved = true;
            // An acknowledgement leaves at once: this may be a driver's last turn.
            if self.outbox.has_frames() && self.flush(now)? {
                progress = self.progress()?;
            }
        }
        Ok(self.stage()? | progress? | moved)
    }

    /// Drives the main link. The inner error is the link's, which counts only after its completions.
    fn progress(&mut self) -> Result<tfwire_api::Result<bool>> {
        let mut completions = mem::take(&mut self.completions);
        let progress = link(&mut self.link).progress(&mut completions);
        let has_completions = !completions.is_empty();
        completions.drain(..).try_for_each(|completion| self.complete(completion))?;
        self.completions = completions;
        Ok(progress.map(|moved| moved || has_completions))
    }

    fn poll_streams(&mut self, now: Instant) -> Result<bool> {
        let Self { streams: Some(streams), fetches, messages, outbox, pool, .. } = self else {
            return Ok(false);
        };
        streams.poll(&mut ChunkSink { fetches, messages, outbox, pool }, self.frames_received, now)
    }

    /// Starts the copies to a device that are due, passes on those that have ended, and says whether any had.
    fn stage(&mut self) -> Result<bool> {
        for (buffer, place, upload) in self.fetches.uploads.drain(..) {
            // SAFETY: the fetch stays pending until the upload has ended, or the stager is quiet.
            unsafe { self.stager.upload(buffer, place, CopyPurpose::Upload(upload)) }?;
        }
        let ended = self.stager.poll()?;
        let moved = !ended.is_empty();
        for (purpose, copy) in ended {
            match purpose {
                CopyPurpose::Reply(id, reply) => {
                    self.reply(id, copy.map(|copy| Reply { data: reply.data.copied_to(copy), ..reply }))?
                }
                CopyPurpose::Chunk(..) if self.failure.is_some() => {}
                // The protocol has no way to fail a tensor in mid-flight.
                CopyPurpose::Chunk(chunk) => self.outbox.backlog.downloaded(chunk, copy?),
                CopyPurpose::Upload(upload) => {
                    self.fetches.uploaded(upload, copy.map(drop), &mut self.outbox)
                }
            }
        }
        Ok(moved)
    }

    /// What to sleep on, after a `poll` in which nothing moved.
    pub(crate) fn arm(&mut self) -> Result<Wait> {
        if !self.stager.arm()? || !self.streams.as_mut().is_none_or(Streams::arm) {
            return Ok(Wait::Ready);
        }
        Ok(self.link.as_mut().map_or(Ok(Wait::Waker), |link| link.arm())?)
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        let of_streams = self.streams.as_ref().and_then(Streams::next_deadline);
        self.fetches.next_deadline().into_iter().chain(of_streams).min()
    }

    pub(crate) fn events(&mut self) -> impl Iterator<Item = Event> {
        self.fetches.events.drain(..)
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Fails all that waits on the peer, now and from now on. The first cause sticks.
    pub(crate) fn fail(&mut self, cause: Error) {
        let failure = self.failure.get_or_insert(cause);
        self.fetches.abort_all(failure, false, &mut self.outbox);
    }

    /// Closes the links of a failed connection, and says whether they are quiet.
    pub(crate) fn close(&mut self) -> bool {
        let Some(failure) = self.failure.clone() else { return false };
        self.link.take_if(|link| link.close());
        let are_links_quiet = self.streams.as_mut().is_none_or(Streams::close) && self.link.is_none();
        // A sender may exit as soon as its last byte has left, which is before a device has it.
        self.may_finish_uploads = self.may_finish_uploads
            && self.fetches.waits_for_a_device()
            && self.stage().is_ok()
            && self.stager.is_copying();
        if self.may_finish_uploads || !self.stager.close() || !are_links_quiet {
            return false;
        }
        self.fetches.abort_all(&failure, true, &mut self.outbox);
        true
    }

    fn post(&mut self, now: Instant) -> Result<bool> {
        if self.receiving.is_none() {
            let buffer = self.pool.stage(BATCH)?;
            self.post_receive(buffer.segment(), Receiving::Batch(buffer))?;
        }
        let link = link(&mut self.link);
        self.messages.flush(&mut self.replies, link, &mut self.outbox)?;
        let mut moved = self.fetches.ask(link, &mut self.outbox)? | self.flush(now)?;
        if let Some(streams) = &mut self.streams {
            moved |= streams.assign(&mut self.outbox.backlog, now);
        }
        self.outbox.backlog.stage_ahead(&mut self.stager)?;
        Ok(moved)
    }

    fn flush(&mut self, now: Instant) -> Result<bool> {
        let mut flush = |budget: &mut usize| self.outbox.flush(link(&mut self.link), &self.pool, budget);
        match &mut self.streams {
            Some(streams) => streams.with_budget(now, flush),
            None => flush(&mut { usize::MAX }),
        }
    }

    fn sink(&mut self) -> ChunkSink<'_> {
        let Self { fetches, messages, outbox, pool, .. } = self;
        ChunkSink { fetches, messages, outbox, pool }
    }

    fn post_receive(&mut self, memory: Segment, receiving: Receiving) -> Result<()> {
        self.receiving = Some(receiving);
        // SAFETY: `receiving` or the fetch keeps the memory until this completes, or the link is quiet.
        Ok(unsafe { link(&mut self.link).post(op::id(op::RECV, 0), Op::Recv(&[memory])) }?)
    }

    fn complete(&mut self, Completion { id, result }: Completion) -> Result<()> {
        match op::kind(id) {
            op::RECV => self.received(result?),
            op::SEND => result.map_err(Error::from).and_then(|_| self.outbox.sent(id)),
            _ => self.fetches.read_ended(Completion { id, result }, link(&mut self.link), &mut self.outbox),
        }
    }

    fn received(&mut self, len: usize) -> Result<()> {
        match self.receiving.take() {
            Some(Receiving::Batch(buffer)) if len <= BATCH => self.handle_batch(Reader(&buffer[..len])),
            Some(Receiving::Chunk(target)) => self.sink().filled(target, len),
            _ => Err(Error::violation(format!("a message has the wrong length, {len} bytes"))),
        }
    }

    fn handle_batch(&mut self, mut batch: Reader<'_>) -> Result<()> {
        while !batch.0.is_empty() {
            match Frame::decode(&mut batch)? {
                (id, Frame::Chunk { offset, len }) if batch.0.is_empty() => {
                    let takes = link(&mut self.link).capabilities().messages;
                    let target = self.sink().open(id, offset, len, takes)?;
                    self.post_receive(target.memory, Receiving::Chunk(target))?;
                }
                (id, frame) => {
                    self.frames_received += 1;
                    self.handle_frame(id, frame)?;
                }
            }
        }
        Ok(())
    }

    fn handle_frame(&mut self, id: RequestId, frame: Frame<&[u8]>) -> Result<()> {
        let Self { fetches, replies, messages, outbox, pool, .. } = self;
        let link = link(&mut self.link);
        match frame {
            Frame::Request { key, may_push } => {
                fetches.events.extend(replies.requested(id, key, may_push, outbox)?)
            }
            Frame::Cancel => replies.cancel(id, link, outbox),
            Frame::Pull { offset, len } => replies.pull(id, offset, len, link, outbox)?,
            Frame::Confirm => replies.confirm(id, link, outbox)?,
            Frame::Verify => replies.sends_checksums = true,
            Frame::Checksum { sum } => fetches.expect_checksum(id, sum)?,
            Frame::Inline { meta, data } => fetches.inline(id, meta, data, outbox)?,
            Frame::Describe { meta, len, is_pushed, remote_key } => {
                let source = if is_pushed { Source::Pushed } else { Source::Held(remote_key) };
                fetches.describe(id, meta, len, source, outbox)?
            }
            Frame::Fail { error } => fetches.refused(id, codec::decode(error)?)?,
            Frame::Chunk { .. } => return Err(Error::violation("it announced a chunk in mid-batch")),
            Frame::Confirmed => fetches.confirmed(id)?,
            Frame::Credit { bytes } => messages.add_credit(bytes),
            Frame::Message { tag, checksum, data } => {
                fetches.events.push(messages.inline(tag, checksum, data, pool)?)
            }
            Frame::Push { tag, checksum, len } => messages.pushed(id, tag, checksum, len)?,
            Frame::Offer { tag, checksum, len, lacks_credit, remote_key } => {
                let offered = messages.offered(id, len, checksum, remote_key)?;
                if lacks_credit {
                    messages.note_shortage(offered.len);
                }
                fetches.events.push(Event::Offer { tag, offered });
            }
            Frame::Streams { .. } | Frame::Ack { .. } | Frame::Reset { .. } => {
                let streams = self.streams.as_mut();
                streams
                    .ok_or_else(|| Error::violation("this transport has no streams"))?
                    .handle(id, &frame)?
            }
        }
        Ok(())
    }
}

fn link(link: &mut Option<Box<dyn Link>>) -> &mut dyn Link {
    link.as_deref_mut().expect("only a connection with a link is polled")
}
