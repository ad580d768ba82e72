//! Sending and receiving between the ranks of a group, made of the endpoint's fetches.
//!
//! Only a wait on a rank that has gone is a failure. A rank that leaves after its last collective
//! thus spoils nothing for those that are still finishing theirs.

use std::fmt;
use std::pin::pin;
use std::sync::{Arc, OnceLock};

use futures::channel::oneshot;
use futures::future::{Either, FutureExt, Shared, select};
use tfwire::{Bytes, Code, Error, Fetch, FetchId, Peer, Pool, Request, Result};

use crate::patch::Patch;
use crate::{Member, Node, Rank, switchboard, task};

/// What a message between two ranks is.
#[derive(Clone, Copy)]
pub(crate) enum Topic {
    Letters,
    /// Never answered: it fails when the rank goes.
    Farewell,
    Data {
        batch: u64,
        part: usize,
    },
}

impl fmt::Display for Topic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Letters => f.write_str("letters"),
            Self::Farewell => f.write_str("farewell"),
            Self::Data { batch, part } => write!(f, "{batch}.{part}"),
        }
    }
}

pub(crate) struct Wires {
    node: Arc<Node>,
    id: String,
    pub(crate) rank: Rank,
    pub(crate) members: Vec<Member>,
    /// Each is made when it is first needed, since a rank of a large group talks to few others.
    contacts: Vec<OnceLock<Result<Contact>>>,
}

struct Contact {
    peer: Peer,
    gone: Shared<oneshot::Receiver<Error>>,
}

impl Wires {
    pub(crate) fn new(node: Arc<Node>, id: &str, rank: Rank, members: Vec<Member>) -> Result<Self> {
        node.switchboard.form(id)?;
        let contacts = members.iter().map(|_| OnceLock::new()).collect();
        Ok(Self { node, id: id.to_owned(), rank, members, contacts })
    }

    pub(crate) fn pool(&self) -> &Pool {
        self.node.runtime.pool()
    }

    /// Fills `patch` with what a rank gives.
    pub(crate) async fn take_into(&self, from: Rank, topic: Topic, patch: Patch) -> Result<Patch> {
        self.fetch(from, |peer, done| patch.fetch(peer, self.key(self.rank, topic), |it| drop(done.send(it))))
            .await
    }

    /// What a rank gives, of whatever size.
    pub(crate) async fn take(&self, from: Rank, topic: Topic) -> Result<Bytes> {
        let fetch = Fetch::new(self.key(self.rank, topic));
        let fetched = self.fetch(from, |peer, done| peer.fetch(fetch, |it| drop(done.send(it)))).await?;
        Ok(Bytes::from_owner(fetched.data))
    }

    /// Ends once the rank has the data, so that this process is then free to exit.
    pub(crate) async fn give(&self, to: Rank, topic: Topic, data: Bytes) -> Result<()> {
        let (receipt, released) = oneshot::channel::<()>();
        self.request(to, topic).await?.reply(Bytes::new(), holding(data, receipt));
        let _ = released.await;
        Ok(())
    }

    /// Waits for a rank to ask, for as long as it still may.
    pub(crate) async fn request(&self, from: Rank, topic: Topic) -> Result<Request> {
        let gone = self.contact(from)?.gone.clone();
        match select(pin!(self.node.switchboard.request(self.key(from, topic))), gone).await {
            Either::Left((request, _)) => request,
            Either::Right((cause, _)) => Err(cause.unwrap_or_else(|_| dropped())),
        }
    }

    /// Tells every rank that waits on this one, or ever will, why it is in vain.
    pub(crate) fn close(&self, cause: Error) {
        self.node.switchboard.close(&self.id, cause);
    }

    async fn fetch<T>(
        &self,
        from: Rank,
        start: impl FnOnce(&Peer, oneshot::Sender<Result<T>>) -> Result<FetchId>,
    ) -> Result<T> {
        let (peer, (done, result)) = (&self.contact(from)?.peer, oneshot::channel());
        let mut cancel = CancelOnDrop(Some((peer, start(peer, done)?)));
        let result = result.await.unwrap_or_else(|_| Err(dropped()));
        cancel.0 = None;
        result.map_err(|error| first_cause(self.own_name(), peer, error))
    }

    fn contact(&self, rank: Rank) -> Result<&Contact> {
        let connect = || {
            let ticket = &self.members[rank].ticket;
            let peer = self.node.directory.introduce(&format!("{ticket:?}"), Some(ticket))?;
            let ((went, gone), watched, own_name) =
                (oneshot::channel(), peer.clone(), self.own_name().to_owned());
            peer.fetch(Fetch::new(self.key(self.rank, Topic::Farewell)), move |result| {
                task::deferring(|| {
                    _ = result.map_err(|error| went.send(first_cause(&own_name, &watched, error)))
                });
            })?;
            Ok(Contact { peer, gone: gone.shared() })
        };
        self.contacts[rank].get_or_init(connect).as_ref().map_err(Error::clone)
    }

    fn own_name(&self) -> &str {
        self.members[self.rank].ticket.name()
    }

    fn key(&self, asker: Rank, topic: Topic) -> Bytes {
        switchboard::key(&self.id, format_args!("{asker} {topic}"))
    }
}

/// The same bytes, which keep `receipt` for as long as anyone needs them.
pub(crate) fn holding(data: Bytes, receipt: impl Send + 'static) -> Bytes {
    struct Holding<T>(Option<(Bytes, T)>);
    impl<T> Drop for Holding<T> {
        fn drop(&mut self) {
            task::deferring(|| self.0 = None);
        }
    }
    impl<T> AsRef<[u8]> for Holding<T> {
        fn as_ref(&self) -> &[u8] {
            self.0.as_ref().map_or(&[], |(data, _)| data)
        }
    }
    Bytes::from_owner(Holding(Some((data, receipt))))
}

struct CancelOnDrop<'a>(Option<(&'a Peer, FetchId)>);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        self.0.inspect(|(peer, fetch)| peer.cancel(*fetch));
    }
}

/// A failed fetch's cause, without the key, which means nothing to the group's user.
fn first_cause(own_name: &str, peer: &Peer, error: Error) -> Error {
    match peer.failure() {
        _ if !error.details.is_empty() => error.code.because(String::from_utf8_lossy(&error.details)),
        Some(failure) if failure.code == Code::ResourceExhausted => {
            failure.code.because(format!("{own_name} cannot reach {}: {failure}", peer.name()))
        }
        Some(failure) if failure.code == Code::NoRoute => {
            Code::Unavailable.because(format!("{} cannot be reached: {failure}", peer.name()))
        }
        // This side ended the connection. The other ranks may hear this, and must not blame the peer.
        Some(failure) if failure.code == Code::Aborted => {
            Code::Unavailable.because(format!("lost {own_name}: {failure}"))
        }
        Some(failure) => failure.code.because(format!("lost {}: {failure}", peer.name())),
        None => error,
    }
}

fn dropped() -> Error {
    Code::Aborted.because("the endpoint is closed")
}
