//! Tagged messages. The sender starts a message, whereas the receiver starts a fetch.

use bytes::Bytes;
use tfwire_api::Segment;

use super::Command;
use crate::proto::{self, Offered};
use crate::unwind::contain;
use crate::{Buffer, Data, Fetch, Fetched, Peer, Result, Tag, lend};

pub(crate) type OnSent = Box<dyn FnOnce() + Send>;

/// A message from a peer, for [`Endpoint::open_with_messages`](crate::Endpoint::open_with_messages).
#[non_exhaustive]
pub struct Incoming {
    /// Who sent it. It can be sent to in turn.
    pub peer: Peer,
    /// As the sender gave it.
    pub tag: Tag,
    /// Keep it for as long as need be. It holds up no other message.
    pub body: Body,
}

/// The contents of a message.
pub enum Body {
    /// They came with it.
    Data(Data),
    /// They are still with the sender: they are long, or this side holds too many of its messages.
    Offer(Offer),
}

/// A message that moves once it is accepted. Dropping it declines it.
pub struct Offer {
    peer: Peer,
    tag: Tag,
    /// Gone once it is accepted.
    offered: Option<Offered>,
}

impl Offer {
    pub(crate) fn new(peer: Peer, tag: Tag, offered: Offered) -> Self {
        Self { peer, tag, offered: Some(offered) }
    }

    /// Who has it.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// How many bytes the message has.
    pub fn size(&self) -> usize {
        self.offered.as_ref().map_or(0, |offered| offered.len)
    }

    /// Receives it into a buffer from the pool. `done` is called as for [`Peer::fetch`].
    pub fn receive(self, done: impl FnOnce(Result<Buffer>) + Send + 'static) -> Result<()> {
        self.accept(Fetch::new(OFFER_KEY), Box::new(|result| done(result.map(|Fetched { data, .. }| data))))
    }

    /// Receives it into `memory`, which must have its size. `done` is called as for [`Peer::fetch`].
    ///
    /// # Safety
    /// As for [`Fetch::into_memory`].
    pub unsafe fn receive_into(
        self,
        memory: Segment,
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Result<()> {
        // SAFETY: by the caller.
        self.accept(
            unsafe { Fetch::new(OFFER_KEY).into_memory(memory) },
            Box::new(|result| done(result.map(drop))),
        )
    }

    fn accept(mut self, fetch: Fetch, done: proto::Done) -> Result<()> {
        let offered = self.offered.take().expect("it is accepted once");
        self.peer.submit(Command::Accept { peer: self.peer.clone(), tag: self.tag, offered, fetch, done })
    }
}

/// An offered message has no key, so errors show this one.
const OFFER_KEY: &str = "a message";

impl Drop for Offer {
    fn drop(&mut self) {
        if let Some(offered) = &self.offered {
            self.peer.engine().notify(Command::Decline { peer: self.peer.id(), id: offered.id });
        }
    }
}

impl Peer {
    /// Sends a message, without waiting to be asked. Messages may overtake each other.
    ///
    /// Unless this returns an error, `data` is dropped and then `sent` is called, exactly once and as a
    /// fetch's callback is. By then the message will arrive even if this process exits, or else it has been
    /// declined or the peer is lost.
    pub fn send(&self, tag: Tag, data: impl Into<Bytes>, sent: impl FnOnce() + Send + 'static) -> Result<()> {
        self.submit(Command::Send { peer: self.clone(), tag, data: data.into(), sent: Box::new(sent) })
    }
}

/// The same bytes, which have the engine call `sent` once the connection has dropped them.
pub(crate) fn with_completion(peer: Peer, data: Bytes, sent: OnSent) -> Bytes {
    lend(data, SendCompletion { peer, sent: Some(sent) })
}

struct SendCompletion {
    peer: Peer,
    sent: Option<OnSent>,
}

impl Drop for SendCompletion {
    fn drop(&mut self) {
        // As a command, so that it does not run in the middle of the connection's step.
        if let Some(sent) = self.sent.take()
            && let Err(Command::Sent(sent)) = self.peer.engine().send(Command::Sent(sent))
        {
            contain(sent);
        }
    }
}
