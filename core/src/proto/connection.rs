use std::mem;
use std::time::Instant;

use bytes::Bytes;
use tfwire_api::{Completion, Link, Op, Wait};

use super::fetches::{Fetches, Part};
use super::frame::{Frame, RequestId};
use super::outbox::Outbox;
use super::replies::Replies;
use super::{BATCH, Done, Event, Fetch, Reply, op};
use crate::codec::Reader;
use crate::{Buffer, Code, Counters, Error, Pool, Result, Settings};

/// Both halves of the protocol with one peer.
///
/// Fetches queue until a link is [attached](Self::attach). Call [`poll`](Self::poll) for as long as
/// it says that something moved, and take the [`events`](Self::events) after every call. Once it has
/// [failed](Self::fail), call [`close`](Self::close) until that returns true, and only then drop it:
/// it owns the memory that the link may still touch.
pub(crate) struct Connection {
    link: Option<Box<dyn Link>>,
    failure: Option<Error>,
    fetches: Fetches,
    replies: Replies,
    outbox: Outbox,
    /// What the one posted receive is for.
    receiving: Option<Receiving>,
    completions: Vec<Completion>,
    pool: Pool,
}

enum Receiving {
    Batch(Buffer),
    Chunk(Part),
    /// A chunk of a fetch that has failed since it was pulled.
    Unwanted {
        _scratch: Buffer,
    },
}

impl Connection {
    pub(crate) fn new(peer: &str, settings: &Settings, pool: &Pool) -> Self {
        let mut outbox = Outbox::default();
        if settings.checksum {
            outbox.push(0, Frame::Verify);
        }
        Self {
            link: None,
            failure: None,
            fetches: Fetches::new(peer.to_owned(), settings, pool.clone()),
            replies: Replies::new(settings),
            outbox,
            receiving: None,
            completions: Vec::new(),
            pool: pool.clone(),
        }
    }

    pub(crate) fn attach(&mut self, link: Box<dyn Link>, transport: &str, counters: Counters) {
        self.link = Some(link);
        self.fetches.source += &format!(" over {transport}");
        (self.fetches.counters, self.replies.counters) = (counters.clone(), counters);
    }

    pub(crate) fn fetch(&mut self, id: RequestId, fetch: Fetch, done: Done) {
        self.fetches.start(id, fetch, done, &mut self.outbox);
        if let Some(failure) = self.failure.clone() {
            self.cancel(id, failure);
        }
    }

    pub(crate) fn cancel(&mut self, id: RequestId, cause: Error) {
        self.fetches.abort(id, cause, &mut self.outbox);
    }

    pub(crate) fn reply(&mut self, id: RequestId, reply: Result<Reply>) -> Result<()> {
        match (&mut self.link, &self.failure) {
            (Some(link), None) => self.replies.reply(id, reply, &mut **link, &mut self.outbox),
            _ => Ok(()),
        }
    }

    /// Takes one step, and says whether anything moved. After an error, [`fail`](Self::fail) it.
    pub(crate) fn poll(&mut self, now: Instant) -> Result<bool> {
        self.fetches.expire(now, &mut self.outbox);
        if self.link.is_none() || self.failure.is_some() {
            return Ok(false);
        }
        let mut moved = self.post()?;
        let mut completions = mem::take(&mut self.completions);
        let progress = link(&mut self.link).progress(&mut completions);
        moved |= !completions.is_empty();
        completions.drain(..).try_for_each(|completion| self.complete(completion))?;
        self.completions = completions;
        Ok(progress? || moved)
    }

    /// What to sleep on, after a `poll` in which nothing moved.
    pub(crate) fn arm(&mut self) -> Result<Wait> {
        Ok(self.link.as_mut().map_or(Ok(Wait::Waker), |link| link.arm())?)
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.fetches.next_deadline()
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

    /// Closes the link of a failed connection, and says whether it is quiet.
    pub(crate) fn close(&mut self) -> bool {
        let Some(failure) = &self.failure else { return false };
        if self.link.as_mut().is_some_and(|link| !link.close()) {
            return false;
        }
        self.link = None;
        self.fetches.abort_all(failure, true, &mut self.outbox);
        true
    }

    fn post(&mut self) -> Result<bool> {
        if self.receiving.is_none() {
            self.receive(None)?;
        }
        let link = link(&mut self.link);
        Ok(self.fetches.ask(link, &mut self.outbox)? | self.outbox.flush(link, &self.pool)?)
    }

    /// Posts the receive for the chunk that was announced, or else for a batch.
    fn receive(&mut self, announced: Option<RequestId>) -> Result<()> {
        let (memory, receiving) = match announced.map(|id| self.fetches.announced(id)).transpose()? {
            None => self.pool.stage(BATCH).map(|buffer| (buffer.segment(), Receiving::Batch(buffer)))?,
            Some((part, Some(memory))) => (memory, Receiving::Chunk(part)),
            Some((part, None)) => {
                let scratch = self.pool.stage(part.len)?;
                (scratch.segment(), Receiving::Unwanted { _scratch: scratch })
            }
        };
        self.receiving = Some(receiving);
        // SAFETY: `receiving` or the fetch keeps the memory until this completes, or the link is quiet.
        Ok(unsafe { link(&mut self.link).post(op::id(op::RECV, 0), Op::Recv(&[memory])) }?)
    }

    fn complete(&mut self, Completion { id, result }: Completion) -> Result<()> {
        match op::kind(id) {
            op::RECV => self.received(result?),
            op::SEND => result.map_err(Error::from).and_then(|_| self.outbox.sent(id)),
            _ => self.fetches.read_ended(id, result, &mut self.outbox),
        }
    }

    fn received(&mut self, len: usize) -> Result<()> {
        match self.receiving.take() {
            Some(Receiving::Batch(buffer)) if len <= BATCH => {
                return self.handle_batch(Reader(&buffer[..len]));
            }
            Some(Receiving::Chunk(part)) if len == part.len => {
                self.fetches.landed(part, false, &mut self.outbox)
            }
            Some(Receiving::Unwanted { .. }) => {}
            _ => return Err(Error::violation(format!("a message has the wrong length, {len} bytes"))),
        }
        Ok(())
    }

    fn handle_batch(&mut self, mut batch: Reader<'_>) -> Result<()> {
        let Self { fetches, replies, outbox, .. } = self;
        let link = link(&mut self.link);
        while !batch.0.is_empty() {
            let (id, frame) = Frame::decode(&mut batch)?;
            match frame {
                Frame::Request { key } => fetches.events.extend(replies.requested(id, key, outbox)?),
                Frame::Cancel => drop(replies.release(id, link)),
                Frame::Pull { offset, len } => replies.pull(id, offset, len, link, outbox)?,
                Frame::Confirm => replies.confirm(id, link, outbox)?,
                Frame::Verify => replies.sends_checksums = true,
                Frame::Checksum { sum } => fetches.expect_checksum(id, sum)?,
                Frame::Inline { meta, data } => fetches.inline(id, meta, data, outbox)?,
                Frame::Describe { meta, len, remote_key } => {
                    fetches.describe(id, meta, len, remote_key, outbox)?
                }
                Frame::Fail { code, message, details } => {
                    let cause = Code::from_grpc(code.into()).because(String::from_utf8_lossy(message));
                    fetches.refused(id, Error { details: Bytes::copy_from_slice(details), ..cause })?;
                }
                Frame::Confirmed => fetches.confirmed(id)?,
                Frame::Chunk if batch.0.is_empty() => return self.receive(Some(id)),
                Frame::Chunk => return Err(Error::violation("it announced a chunk in mid-batch")),
            }
        }
        Ok(())
    }
}

fn link(link: &mut Option<Box<dyn Link>>) -> &mut dyn Link {
    link.as_deref_mut().expect("only a connection with a link is polled")
}
