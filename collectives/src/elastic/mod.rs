//! The membership of an elastic job: its [protocol], joined to a node's connections and to the clock.

mod arbiter;
mod protocol;

use std::collections::HashMap;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tfwire::api::sync::{Condvar, Mutex};
use tfwire::{Body, Code, Error, Incoming, Peer, Result, Settings};

pub(crate) use self::arbiter::Arbiter;
use self::protocol::{Action, Envelope, Protocol, Role, WaitReason};
pub(crate) use self::protocol::{Config, Intent};
use crate::member::enumerate;
use crate::{Member, Node};

/// Its members are [`Member`]s as text.
pub(crate) type Generation = protocol::Generation<String>;

/// No group's id hashes to it, in practice.
pub(crate) const CHANNEL: u64 = 0;

/// How often a thread that waits looks at the timers and at the arbiter's decisions.
const TICK: Duration = Duration::from_millis(5);
/// How long a process that leaves waits for its last messages to go out. One of them may be the decision.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(2);
const FIRST_REMINDER: Duration = Duration::from_secs(2);
const REMINDERS: Duration = Duration::from_secs(20);

pub(crate) struct Membership {
    node: Arc<Node>,
    this: Weak<Self>,
    min_ranks: usize,
    timeout: Duration,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    protocol: Protocol<String>,
    arbiter: Option<(Arbiter, Receiver<Generation>)>,
    /// The connection that each process is sent to on, with the time when it was first used.
    connections: HashMap<String, (Peer, Instant)>,
    /// Messages that have yet to leave this process.
    unsent: usize,
    /// It ends any wait.
    failure: Option<Error>,
}

impl Membership {
    pub(crate) fn start(
        node: &Arc<Node>,
        settings: &Settings,
        config: Config,
        generation: Generation,
        arbiter: Option<(Arbiter, Receiver<Generation>)>,
    ) -> Arc<Self> {
        let protocol = Protocol::new(node.member().to_string(), config, generation, Instant::now());
        let this = Arc::new_cyclic(|this| Self {
            node: node.clone(),
            this: this.clone(),
            min_ranks: config.min_ranks,
            timeout: settings.elastic_timeout,
            state: Mutex::new(State {
                protocol,
                arbiter,
                connections: HashMap::new(),
                unsent: 0,
                failure: None,
            }),
            changed: Condvar::new(),
        });
        for message in node.router.open_membership(&this) {
            this.receive(message);
        }
        this
    }

    /// The latest that this process knows of.
    pub(crate) fn generation(&self) -> Generation {
        self.state.lock().protocol.generation().clone()
    }

    pub(crate) fn has_newcomers(&self) -> bool {
        self.state.lock().protocol.has_newcomers()
    }

    /// Waits for a generation with enough members. There is none if this process has left, as it intended.
    ///
    /// The loss of the members in `lost` has ended the group. The timeout counts from `since`.
    pub(crate) fn next(&self, intent: Intent, lost: &[Member], since: Instant) -> Result<Option<Generation>> {
        // Another rank may have reported the loss. If this process has a connection of its own, that decides.
        let suspects = lost.iter().filter(|member| !self.node.has_dialed(member));
        let mut suspects: Vec<String> = suspects.map(Member::to_string).collect();
        let mut lost: Vec<String> = lost.iter().map(Member::to_string).collect();
        let mut remind_at = since + FIRST_REMINDER;
        let mut state = self.state.lock();
        let mut has_asked = false;
        loop {
            let now = Instant::now();
            self.tick(&mut state, now);
            let State { protocol, failure, .. } = &mut *state;
            match (protocol.role(), failure) {
                (Role::Removed, _) if intent.leaves => return Ok(None),
                (Role::Removed, _) => return Err(removed(protocol)),
                (_, Some(failure)) => return Err(failure.clone()),
                _ if protocol.is_waiting() => {}
                _ if has_asked && !intent.leaves && protocol.generation().members.len() >= self.min_ranks => {
                    return Ok(Some(protocol.generation().clone()));
                }
                _ => {
                    protocol.start_waiting(
                        intent,
                        std::mem::take(&mut lost),
                        std::mem::take(&mut suspects),
                        now,
                    );
                    has_asked = true;
                    continue;
                }
            }
            if now - since >= self.timeout {
                let wait_reason = self.describe(protocol);
                let problem =
                    format!("gave up after {:?} (TFWIRE_ELASTIC_TIMEOUT): {wait_reason}", self.timeout);
                return Err(Code::DeadlineExceeded.because(problem));
            }
            if now >= remind_at {
                remind_at = now + REMINDERS;
                tracing::warn!("waiting for the next group: {}", self.describe(protocol));
            }
            self.changed.wait_until(&mut state, now + TICK);
        }
    }

    /// Ends any wait, and the connection to the arbiter. The node may be closed once it returns.
    pub(crate) fn close(&self) {
        let mut state = self.state.lock();
        state.failure.get_or_insert(Code::Cancelled.because("this process has left its job"));
        if let Some((arbiter, _)) = state.arbiter.take() {
            arbiter.close();
        }
        self.changed.wait_while_for(&mut state, |state| state.unsent > 0, DELIVERY_TIMEOUT);
    }

    pub(crate) fn receive(&self, Incoming { peer, body, .. }: Incoming) {
        match body {
            Body::Data(data) => self.handle(&peer, &data),
            Body::Offer(offer) => {
                let this = self.this.clone();
                // It fails only with the connection, and every request is repeated.
                let _ = offer.receive(move |data| {
                    if let (Some(this), Ok(data)) = (this.upgrade(), data) {
                        this.handle(&peer, &data);
                    }
                });
            }
        }
    }

    fn handle(&self, peer: &Peer, bytes: &[u8]) {
        let Ok(envelope) = postcard::from_bytes::<Envelope<String>>(bytes) else {
            return tracing::warn!("{} has sent a garbled message about the job's members", peer.name());
        };
        let mut state = self.state.lock();
        let from = envelope.from.clone();
        let is_watched = state.connection(&from).is_some() || self.watch(&mut state, &from, peer.clone());
        state.protocol.handle(envelope);
        if !is_watched {
            state.protocol.lost(&from);
        }
        self.perform_actions(&mut state);
        self.changed.notify_all();
    }

    fn tick(&self, state: &mut State, now: Instant) {
        while let Some(generation) = state.arbiter.as_ref().and_then(|(_, decided)| decided.try_recv().ok()) {
            state.protocol.learn(generation);
        }
        // The kernel of a frozen process accepts a connection, which has no heartbeat until it is set up.
        let timeout = self.node.runtime.settings().peer_timeout;
        for (peer, since) in state.connections.values() {
            if peer.transport().is_none() && now - *since >= timeout {
                peer.close();
            }
        }
        state.protocol.tick(now);
        self.perform_actions(state);
    }

    fn perform_actions(&self, state: &mut State) {
        loop {
            let actions = state.protocol.take_actions();
            if actions.is_empty() {
                return;
            }
            for action in actions {
                match action {
                    Action::Send(to, envelope) => {
                        if self.send(state, &to, &envelope).is_none() {
                            state.protocol.lost(&to);
                        }
                    }
                    Action::Propose { generation, voters } => {
                        let Some((arbiter, _)) = &state.arbiter else { continue };
                        if let Err(cause) = arbiter.propose(&generation, &voters) {
                            state.failure = Some(cause);
                        }
                    }
                }
            }
        }
    }

    /// Gives nothing if the process cannot be reached.
    fn send(&self, state: &mut State, to: &str, envelope: &Envelope<String>) -> Option<()> {
        if state.connection(to).is_none() {
            let peer = self.node.dial(&to.parse().ok()?).ok()?;
            self.watch(state, to, peer);
        }
        let bytes = postcard::to_stdvec(envelope).expect("it is plain data");
        let this = self.this.clone();
        let sent = move || {
            if let Some(this) = this.upgrade() {
                this.state.lock().unsent -= 1;
                this.changed.notify_all();
            }
        };
        state.connection(to)?.send([CHANNEL, 0, 0, 0, 0], bytes, sent).ok()?;
        state.unsent += 1;
        Some(())
    }

    /// Says whether the connection still stands.
    fn watch(&self, state: &mut State, process: &str, peer: Peer) -> bool {
        let (this, lost) = (self.this.clone(), process.to_owned());
        let watching = peer.on_close(move |peer| {
            if let Some(this) = this.upgrade() {
                this.connection_closed(&lost, peer);
            }
        });
        if watching.is_ok() {
            state.connections.insert(process.to_owned(), (peer, Instant::now()));
        }
        watching.is_ok()
    }

    fn connection_closed(&self, process: &String, peer: &Peer) {
        let mut state = self.state.lock();
        if state.connections.get(process).is_some_and(|(known, _)| known == peer) {
            state.connections.remove(process);
        }
        state.protocol.lost(process);
        self.perform_actions(&mut state);
        self.changed.notify_all();
    }

    fn describe(&self, protocol: &Protocol<String>) -> String {
        match (protocol.wait_reason(), protocol.role()) {
            (WaitReason::Awaited(_), Role::Newcomer) => {
                "the members let a newcomer in at their next commit".into()
            }
            (WaitReason::NoQuorum(_), Role::Newcomer) => "no member of the job can be reached".into(),
            (WaitReason::Awaited(members), _) => format!("there is no answer yet from {}", names(&members)),
            (WaitReason::NoQuorum(members), _) => format!(
                "{} cannot be reached, and without a majority the others go on only once every task is back",
                names(&members)
            ),
            (WaitReason::TooFew(count), _) => {
                format!(
                    "the job is down to {count} of at least {} ranks (--min-np, TFWIRE_MIN_RANKS)",
                    self.min_ranks
                )
            }
            (WaitReason::NoState, _) => {
                "only newcomers are left, and they have not got the job's state".into()
            }
        }
    }
}

impl State {
    fn connection(&self, process: &str) -> Option<&Peer> {
        self.connections.get(process).map(|(peer, _)| peer).filter(|peer| peer.failure().is_none())
    }
}

/// As errors and the log call them. A member's own text holds its token.
pub(crate) fn names(members: &[String]) -> String {
    let members = members.iter().filter_map(|member| member.parse::<Member>().ok());
    enumerate(members.map(|member| member.ticket.name().to_owned()).collect())
}

fn removed(protocol: &Protocol<String>) -> Error {
    if let WaitReason::NoQuorum(members) = protocol.wait_reason() {
        let problem =
            format!("cannot join the job, which may have ended: {} cannot be reached", names(&members));
        return Code::Unavailable.because(problem);
    }
    Code::FailedPrecondition.because(format!(
        "the job has gone on without this process, from step {}: it was frozen or cut off for too long, or \
         the ranks with the job's state have left. Start it again to have it join as a newcomer",
        protocol.generation().step
    ))
}
