//! An endpoint with groups, which share its connections. It routes their messages.

use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use tfwire::api::sync::Mutex;
use tfwire::{Code, Directory, Endpoint, Error, Incoming, Options, Peer, Request, Result, Runtime};

use crate::elastic::{self, Membership};
use crate::group::Shared;
use crate::group::wire::{self, Kind};
use crate::monitor::timeline;
use crate::{Member, Rank};

/// An endpoint that can be a member of groups.
pub struct Node {
    pub(crate) runtime: Runtime,
    directory: Directory,
    member: Member,
    pub(crate) router: Arc<Router>,
}

impl Node {
    /// As [`Endpoint::open`].
    pub fn open(
        runtime: &Runtime,
        options: Options,
        handler: impl FnMut(Request) + Send + 'static,
    ) -> Result<Arc<Self>> {
        let router = Arc::<Router>::default();
        let route = {
            let router = router.clone();
            move |message| router.route(message)
        };
        let endpoint = Endpoint::open_with_messages(runtime, options, handler, route)?;
        let host_name = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let host =
            runtime.settings().host_id.clone().unwrap_or_else(host_name).replace(char::is_whitespace, "_");
        let member =
            Member { ticket: endpoint.ticket().clone(), host, may_share_memory: endpoint.may_share_memory() };
        let (runtime, directory) = (runtime.clone(), Directory::new(endpoint));
        Ok(Arc::new(Self { runtime, directory, member, router }))
    }

    /// The endpoint and its peers, which groups share with any other use.
    pub fn directory(&self) -> &Directory {
        &self.directory
    }

    /// What the other members need to form a group with it.
    pub fn member(&self) -> &Member {
        &self.member
    }

    /// The connection that this node has dialed, or else a new one. One that it has accepted may be ending.
    pub(crate) fn dial(&self, member: &Member) -> Result<Peer> {
        self.directory.introduce(&alias(member), Some(&member.ticket))
    }

    /// Whether a connection that this node has dialed still stands.
    pub(crate) fn has_dialed(&self, member: &Member) -> bool {
        self.directory.find(&alias(member)).is_ok()
    }
}

fn alias(member: &Member) -> String {
    format!("{:?}", member.ticket)
}

/// A node's groups by their channels, including those that are yet to be formed here.
#[derive(Default)]
pub(crate) struct Router(Mutex<FxHashMap<u64, Entry>>);

enum Entry {
    /// The core bounds what can wait here.
    Unformed(Vec<Incoming>),
    Formed(Arc<Shared>),
    /// With this node's rank and the cause, for the ranks that are yet to call.
    Closed(Rank, Error),
    Membership(Weak<Membership>),
}

impl Router {
    /// Claims a channel, which is good for one group ever, and returns the messages that have waited for it.
    pub(crate) fn open(&self, channel: u64, id: &str, group: &Arc<Shared>) -> Result<Vec<Incoming>> {
        let mut groups = self.0.lock();
        let entry = groups.entry(channel).or_insert(Entry::Unformed(Vec::new()));
        let Entry::Unformed(waiting) = entry else {
            return Err(Code::AlreadyExists.because(format!("the group {id:?} has been formed before")));
        };
        let waiting = std::mem::take(waiting);
        *entry = Entry::Formed(group.clone());
        Ok(waiting)
    }

    /// As [`open`](Self::open), for the messages about an elastic job's members.
    pub(crate) fn open_membership(&self, membership: &Arc<Membership>) -> Vec<Incoming> {
        match self.0.lock().insert(elastic::CHANNEL, Entry::Membership(Arc::downgrade(membership))) {
            Some(Entry::Unformed(waiting)) => waiting,
            _ => Vec::new(),
        }
    }

    pub(crate) fn close(&self, channel: u64, rank: Rank, cause: Error) {
        let group = self.0.lock().insert(channel, Entry::Closed(rank, cause));
        // Outside the lock.
        drop(group);
    }

    /// Tells a group of the end of a connection. It holds neither the router nor the group.
    pub(crate) fn watcher(self: &Arc<Self>, channel: u64, rank: Rank) -> impl FnOnce(&Peer) + Send + use<> {
        let router = Arc::downgrade(self);
        move |peer| {
            if let Some(group) = Weak::upgrade(&router).and_then(|router| router.formed(channel)) {
                group.connection_closed(rank, peer);
            }
        }
    }

    fn formed(&self, channel: u64) -> Option<Arc<Shared>> {
        match self.0.lock().get(&channel) {
            Some(Entry::Formed(group)) => Some(group.clone()),
            _ => None,
        }
    }

    fn route(&self, message: Incoming) {
        let mut groups = self.0.lock();
        match groups.entry(wire::channel_of(message.tag)).or_insert(Entry::Unformed(Vec::new())) {
            Entry::Unformed(waiting) => waiting.push(message),
            Entry::Closed(..) if matches!(wire::parse(message.tag).1, Kind::Timeline) => {
                drop(groups);
                timeline::receive(message, None);
            }
            Entry::Closed(rank, cause) => wire::refuse(&message, *rank, cause),
            Entry::Formed(group) => {
                let group = group.clone();
                drop(groups);
                group.receive(message);
            }
            Entry::Membership(membership) => {
                let membership = membership.upgrade();
                drop(groups);
                if let Some(membership) = membership {
                    membership.receive(message);
                }
            }
        }
    }
}
