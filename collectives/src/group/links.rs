//! The real [`Network`]: a connection to each rank that this one talks to, and the arena within a host.
//!
//! Of two ranks the lower one dials, so a pair has one connection. The higher one keeps what it has to send
//! until then, which costs nothing, since no collective ends before both have started it.

use std::collections::{BTreeMap, VecDeque};
use std::panic::catch_unwind;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tfwire::api::Segment;
use tfwire::{Body, Bytes, Code, Counters, Data, Error, Offer, Peer, Result};

use super::shared::{Shared, panicked};
use super::wire::{self, Kind, Ordered};
use crate::arena::{Arena, Record, RingAddress, RingReader, RingWriter};
use crate::monitor::{self, Time};
use crate::network::control::Control;
use crate::network::{Header, LastStart, Message, Network, Sending, Token};
use crate::reduce::Fold;
use crate::{Member, Node, Rank};

/// A rank dials the coordinator itself if that has not dialed by then, in case it has died.
fn coordinator_timeout(ranks: usize) -> Duration {
    Duration::from_secs(1) + Duration::from_millis(100) * ranks as u32
}

/// If both ranks have dialed, the end of one connection may be seen before the first message on the other.
const OTHER_CONNECTIONS_LAG: Duration = Duration::from_millis(250);
/// How long the other may then take to end. It cannot go on alone, since messages may have been lost.
const OTHER_CONNECTIONS_END: Duration = Duration::from_secs(2);

/// A shorter fold takes less time than waking a helper does.
const SHORTEST_OFFLOADED: usize = 256 << 10;

pub(super) struct Links {
    node: Arc<Node>,
    group: Weak<Shared>,
    channel: u64,
    rank: Rank,
    members: Arc<[Member]>,
    formed: Instant,
    /// Each is made when it is first needed, since a rank of a large group talks to few others.
    links: FxHashMap<Rank, Link>,
    /// Once the group has ended, the other rank may never dial.
    dials_all: bool,
    /// Whether the host has cores to spare for each of its ranks.
    may_offload: bool,
    /// Ranks of which one connection has ended while another may not have, and when they count as lost.
    pub(super) suspects: Vec<(Rank, Instant, Error)>,

    arena: Option<Arena>,
    pub(super) readers: Vec<(Rank, RingReader, Counters)>,

    /// Sends and fetches of data that the endpoint has not ended.
    pub(super) transfers: usize,
    /// Ordered messages that have yet to leave, for ranks that are known to be there.
    pub(super) ordered_in_flight: usize,
    /// What the protocol is to be told once its current call has returned.
    pub(super) events: VecDeque<Event>,
}

pub(super) enum Event {
    Sent(Token),
    Lost(Rank, Error),
}

#[derive(Default)]
struct Link {
    /// All is sent on the first. There is a second only if both ranks have dialed.
    connections: Vec<Peer>,
    closed: usize,
    /// Until there is a connection.
    queued: Vec<(Kind, Bytes, Option<Token>)>,
    has_answered: bool,
    ordered_sent: u64,
    ordered_received: u64,
    /// Those that have overtaken an earlier one.
    early: BTreeMap<u64, Ordered>,
    writer: Option<(RingWriter, Counters)>,
}

pub(super) enum Received {
    Arena(Record),
    Data(Data),
    /// Boxed, since it is rare, and every sequence has room for some of these.
    Offer(Box<Offer>),
}

impl From<Body> for Received {
    fn from(body: Body) -> Self {
        match body {
            Body::Data(data) => Self::Data(data),
            Body::Offer(offer) => Self::Offer(Box::new(offer)),
        }
    }
}

impl Message for Received {
    fn len(&self) -> usize {
        match self {
            Self::Offer(offer) => offer.size(),
            _ => self.bytes().map_or(0, <[u8]>::len),
        }
    }

    fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Arena(record) => Some(record),
            Self::Data(data) => Some(data),
            Self::Offer(_) => None,
        }
    }
}

impl Links {
    pub(super) fn new(
        node: Arc<Node>,
        group: Weak<Shared>,
        (channel, rank): (u64, Rank),
        members: Arc<[Member]>,
        arena: Option<Arena>,
    ) -> Self {
        let neighbours = members.iter().filter(|member| member.host == members[rank].host).count();
        Self {
            may_offload: node.runtime.settings().helpers > neighbours,
            node,
            group,
            channel,
            rank,
            members,
            formed: Instant::now(),
            links: FxHashMap::default(),
            dials_all: false,
            suspects: Vec::new(),
            arena,
            readers: Vec::new(),
            transfers: 0,
            ordered_in_flight: 0,
            events: VecDeque::new(),
        }
    }

    /// Records that a rank has sent something on this connection.
    pub(super) fn learn_connection(&mut self, rank: Rank, peer: &Peer) {
        if self.links.get(&rank).is_some_and(|link| link.has_answered && link.connections.contains(peer)) {
            return;
        }
        let was_known = std::mem::replace(&mut self.link(rank).has_answered, true);
        if !self.link(rank).connections.contains(peer) {
            self.adopt(rank, peer.clone());
        }
        if !was_known {
            for (_, deadline, _) in self.suspects.iter_mut().filter(|it| it.0 == rank) {
                *deadline += OTHER_CONNECTIONS_END;
            }
            self.offer_ring(rank, peer);
        }
    }

    /// The messages that are in order now that this one has come.
    pub(super) fn put_in_order(&mut self, rank: Rank, number: u64, ordered: Ordered) -> Vec<Ordered> {
        let link = self.link(rank);
        if number >= link.ordered_received {
            link.early.insert(number, ordered);
        }
        let mut in_order = Vec::new();
        while let Some(ordered) = link.early.remove(&link.ordered_received) {
            link.ordered_received += 1;
            in_order.push(ordered);
        }
        in_order
    }

    pub(super) fn open_writer(&mut self, rank: Rank, address: &RingAddress) {
        let link = self.link(rank);
        let Some(counters) = link.connections.iter().find_map(Peer::shared_memory_counters).cloned() else {
            return;
        };
        match address.open() {
            Ok(writer) => link.writer = Some((writer, counters)),
            Err(cause) => tracing::info!(
                "cannot map the arena of {} ({cause}), so small collectives take some microseconds more",
                self.members[rank].ticket.name()
            ),
        }
    }

    pub(super) fn connection_closed(&mut self, rank: Rank, peer: &Peer) {
        let link = self.link(rank);
        link.closed += 1;
        let lag = match (link.closed < link.connections.len(), link.has_answered) {
            (true, _) => OTHER_CONNECTIONS_END,
            (false, false) => OTHER_CONNECTIONS_LAG,
            (false, true) => {
                self.suspects.retain(|(suspect, ..)| *suspect != rank);
                return self.events.push_back(Event::Lost(rank, self.cause_of_loss(peer)));
            }
        };
        self.suspects.push((rank, Instant::now() + lag, self.cause_of_loss(peer)));
    }

    pub(super) fn tick(&mut self, now: Instant) {
        let lost: Vec<_> = self.suspects.extract_if(.., |(_, deadline, _)| now >= *deadline).collect();
        for (rank, _, cause) in lost {
            self.disconnect(rank);
            self.events.push_back(Event::Lost(rank, cause));
        }
        let is_unconnected = self.links.get(&0).is_some_and(|link| link.connections.is_empty());
        if is_unconnected && now - self.formed >= coordinator_timeout(self.members.len()) {
            self.dial(0);
        }
    }

    /// Connects to every rank that has been waited for, since the group has ended.
    pub(super) fn dial_all(&mut self) {
        if !std::mem::replace(&mut self.dials_all, true) {
            for rank in self.contacts() {
                if self.link(rank).connections.is_empty() {
                    self.dial(rank);
                }
            }
        }
    }

    /// Lets go of the connections and the arena.
    pub(super) fn close(&mut self) {
        (self.links, self.suspects, self.readers, self.arena) = Default::default();
    }

    pub(super) fn send_ordered(&mut self, to: Rank, ordered: &Ordered) {
        self.connect(to);
        let link = self.link(to);
        let kind = Kind::Ordered(link.ordered_sent);
        link.ordered_sent += 1;
        self.transmit(to, kind, ordered.encode(), None);
    }

    /// Why a connection has ended, in words that other ranks can pass on.
    pub(super) fn cause_of_loss(&self, peer: &Peer) -> Error {
        let (own_name, name) = (self.members[self.rank].ticket.name(), peer.name());
        let failure =
            peer.failure().cloned().unwrap_or_else(|| Code::Aborted.because("the endpoint is closed"));
        match failure.code {
            Code::ResourceExhausted => {
                failure.code.because(format!("{own_name} cannot reach {name}: {failure}"))
            }
            Code::NoRoute => Code::Unavailable.because(format!("{name} cannot be reached: {failure}")),
            // This side ended the connection, so the peer is not to blame.
            Code::Aborted => Code::Unavailable.because(format!("lost {own_name}: {failure}")),
            _ => failure.code.because(format!("lost {name}: {failure}")),
        }
    }

    fn link(&mut self, rank: Rank) -> &mut Link {
        self.links.entry(rank).or_insert_with(|| Link {
            queued: vec![(Kind::Ordered(0), Ordered::Hello.encode(), None)],
            ordered_sent: 1,
            ..Link::default()
        })
    }

    /// The one that all is sent on.
    fn connection(&self, rank: Rank) -> Option<&Peer> {
        self.links.get(&rank)?.connections.first()
    }

    fn dial(&mut self, rank: Rank) {
        match self.node.dial(&self.members[rank]) {
            Ok(peer) => self.adopt(rank, peer),
            Err(cause) => self.events.push_back(Event::Lost(rank, cause)),
        }
    }

    fn adopt(&mut self, rank: Rank, peer: Peer) {
        let link = self.link(rank);
        link.connections.push(peer.clone());
        for (kind, data, token) in std::mem::take(&mut link.queued) {
            self.transmit(rank, kind, data, token);
        }
        if peer.on_close(self.node.router.watcher(self.channel, rank)).is_err() {
            self.connection_closed(rank, &peer);
        }
    }

    /// Gives a rank of this host a ring in the arena, if their connection is one of shared memory too.
    fn offer_ring(&mut self, rank: Rank, peer: &Peer) {
        let is_neighbour = |member: &&Member| member.host == self.members[self.rank].host;
        let (Some(arena), Some(counters)) = (&self.arena, peer.shared_memory_counters()) else { return };
        if !is_neighbour(&&self.members[rank]) {
            return;
        }
        match arena.open_ring(self.members[..rank].iter().filter(is_neighbour).count()) {
            Ok((reader, address)) => {
                self.readers.push((rank, reader, counters.clone()));
                self.send_ordered(rank, &Ordered::Arena(address));
            }
            Err(cause) => tracing::info!("no memory for an arena with {}: {cause}", peer.name()),
        }
    }

    /// Hands a message to the endpoint, or keeps it until there is a connection.
    fn transmit(&mut self, to: Rank, kind: Kind, data: Bytes, token: Option<Token>) {
        let (tag, group) = (wire::tag(self.channel, self.rank, kind), self.group.clone());
        let link = self.link(to);
        let Some(peer) = link.connections.first() else { return link.queued.push((kind, data, token)) };
        let is_counted = token.is_none() && link.has_answered;
        let sent = move || {
            if let Some(group) = group.upgrade().filter(|_| token.is_some() || is_counted) {
                group.sent(token);
            }
        };
        match (peer.send(tag, data, sent), token) {
            (Ok(()), Some(_)) => self.transfers += 1,
            (Ok(()), None) => self.ordered_in_flight += usize::from(is_counted),
            (Err(_), token) => self.events.extend(token.map(Event::Sent)),
        }
    }
}

impl Network for Links {
    type Message = Received;

    fn now(&self) -> Time {
        monitor::now()
    }

    fn connect(&mut self, rank: Rank) {
        if self.links.contains_key(&rank) {
            return;
        }
        self.link(rank);
        if self.rank < rank || self.dials_all {
            self.dial(rank);
        }
    }

    fn contacts(&self) -> Vec<Rank> {
        self.links.keys().copied().collect()
    }

    unsafe fn send(
        &mut self,
        to: Rank,
        header: Header,
        last_start: LastStart,
        data: Segment,
        token: Token,
    ) -> Sending {
        // SAFETY: by the caller. The endpoint drops it before it says that the send has ended.
        let data = unsafe { data.as_bytes() };
        if let Some((writer, counters)) = &mut self.link(to).writer
            && writer.write(header, last_start, data)
        {
            counters.sent(data.len() as u64);
            return Sending::Done;
        }
        self.transmit(to, Kind::Data(header, last_start), Bytes::from_static(data), Some(token));
        if self.link(to).writer.is_some() { Sending::Diverted } else { Sending::Pending }
    }

    unsafe fn fetch(&mut self, message: Received, into: Segment, token: Token) -> Result<()> {
        let Received::Offer(offer) = message else {
            return Err(Code::Internal.because("a message was fetched twice"));
        };
        let (group, peer) = (self.group.clone(), offer.peer().clone());
        let done = {
            let peer = peer.clone();
            move |result| {
                if let Some(group) = group.upgrade() {
                    group.fetched(token, &peer, result);
                }
            }
        };
        // SAFETY: by the caller.
        unsafe { offer.receive_into(into, done) }.map_err(|_| self.cause_of_loss(&peer))?;
        self.transfers += 1;
        Ok(())
    }

    fn window(&self, to: Rank) -> usize {
        self.connection(to).map_or(0, Peer::window)
    }

    unsafe fn offload(&mut self, fold: Fold, peers: &[Rank], token: Token) -> bool {
        // A connection has several streams only where one did not fill the link.
        let is_busy = |&rank: &Rank| self.connection(rank).is_some_and(|peer| peer.streams() > 1);
        if !self.may_offload || fold.to.len < SHORTEST_OFFLOADED || !peers.iter().any(is_busy) {
            return false;
        }
        // It holds the group, and so the fold's memory.
        let Some(group) = self.group.upgrade() else { return false };
        self.node.runtime.try_spawn(move || {
            // SAFETY: by the caller.
            let result = catch_unwind(|| unsafe { fold.run() }).map_err(|_| panicked());
            group.with(|state| state.protocol.fetched(token, result));
        })
    }

    fn send_control(&mut self, to: Rank, control: Control) {
        self.send_ordered(to, &Ordered::Control(control));
    }

    fn disconnect(&mut self, rank: Rank) {
        self.link(rank).connections.iter().for_each(Peer::close);
    }
}
