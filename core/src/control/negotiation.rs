//! How two endpoints agree on a transport. The dialer tries its own in order, best first:
//!
//! ```text
//! Offer        ->
//!              <- Decline, and on to the next; or Answer, and both connect
//! Up, Decline <-> Up, Decline
//! ```
//!
//! After an `Answer` each side sends exactly one result, so the two stay in step whoever gives up.

use std::net::TcpStream;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use tfwire_api::{Capabilities, Link, MAX_OFFER, Side, Transport};

use super::message::Negotiate;
use crate::{Code, Error, Result};

/// A transport that an endpoint would use, or why it cannot.
#[derive(Clone)]
pub(crate) struct Candidate {
    pub(crate) name: String,
    pub(crate) transport: std::result::Result<Arc<dyn Transport>, String>,
}

impl Candidate {
    pub(super) fn allows_streams(&self) -> bool {
        self.transport.as_ref().is_ok_and(|transport| transport.allows_streams())
    }
}

pub(super) enum Action {
    Send(Negotiate),
    /// Open a second socket, announce it by this number, and pass it to `socket_arrived`.
    Dial(u64),
    /// Close a link that will not be used.
    Retire(Box<dyn Link>),
    /// Both sides are connected. `rejected` says why better transports are not used.
    Connected {
        link: Box<dyn Link>,
        transport: String,
        rejected: Vec<String>,
    },
}

/// Why an attempt failed, if it did.
type AttemptResult = std::result::Result<(), String>;

pub(super) struct Negotiation {
    side: Side,
    candidates: Arc<[Candidate]>,
    waker: Waker,
    timeout: Duration,
    /// The dialer has tried this many.
    tried: usize,
    rejected: Vec<String>,
    attempt: Option<Attempt>,
    /// Why no transport can connect at present.
    decline_reason: Option<String>,
    pub(super) actions: Vec<Action>,
}

struct Attempt {
    transport: String,
    needs_socket: bool,
    link: Box<dyn Link>,
    stage: Stage,
    deadline: Instant,
    their_result: Option<AttemptResult>,
}

enum Stage {
    AwaitingAnswer,
    AwaitingSocket { number: u64, offer: Vec<u8> },
    Connecting,
    Reported(AttemptResult),
}

impl Negotiation {
    pub(super) fn new(side: Side, candidates: Arc<[Candidate]>, waker: Waker, timeout: Duration) -> Self {
        Self {
            side,
            candidates,
            waker,
            timeout,
            tried: 0,
            rejected: Vec::new(),
            attempt: None,
            decline_reason: None,
            actions: Vec::new(),
        }
    }

    /// Whether a link is connecting, which only polling reveals.
    pub(super) fn is_connecting(&self) -> bool {
        matches!(self.attempt, Some(Attempt { stage: Stage::Connecting, .. }))
    }

    /// Whether the listener waits for an offer.
    pub(super) fn is_idle(&self) -> bool {
        self.attempt.is_none()
    }

    pub(super) fn awaits_socket(&self, wanted: u64) -> bool {
        matches!(self.attempt, Some(Attempt { stage: Stage::AwaitingSocket { number, .. }, .. }) if number == wanted)
    }

    /// Has the listener decline its attempt, and every offer, for this reason.
    pub(super) fn decline_all(&mut self, reason: Option<String>) {
        if let Some(reason) = &reason {
            self.send_result(Err(reason.clone()));
        }
        self.decline_reason = reason;
    }

    pub(super) fn handle(&mut self, message: Negotiate, now: Instant) -> Result<()> {
        let stage = self.attempt.as_ref().map(|attempt| &attempt.stage);
        match (message, stage) {
            (Negotiate::Offer { transport, offer }, None) if self.side == Side::Listener => {
                if let Err(reason) = self.answer(&transport, offer, now) {
                    self.actions.push(Action::Send(Negotiate::Decline { reason }));
                }
            }
            (Negotiate::Answer { socket, offer }, Some(Stage::AwaitingAnswer)) => self.connect(socket, offer),
            (Negotiate::Decline { reason }, Some(Stage::AwaitingAnswer)) => {
                self.reject(&format!("at the peer, {reason}"))
            }
            (Negotiate::Decline { reason }, Some(_)) => {
                let reason = format!("at the peer, {reason}");
                self.send_result(Err(reason.clone()));
                self.receive_result(Err(reason));
            }
            (Negotiate::Up, Some(stage)) if !matches!(stage, Stage::AwaitingAnswer) => {
                self.receive_result(Ok(()))
            }
            _ => return Err(Error::violation("it sent a control message out of order while connecting")),
        }
        self.conclude();
        Ok(())
    }

    pub(super) fn socket_arrived(&mut self, socket: Result<TcpStream>) {
        let Some(Attempt { link, stage, .. }) = &mut self.attempt else { return };
        let Stage::AwaitingSocket { offer, .. } = std::mem::replace(stage, Stage::Connecting) else { return };
        let socket = socket.map_err(|cause| format!("cannot open a second socket: {cause}"));
        if let Err(reason) =
            socket.and_then(|it| link.connect(&offer, Some(it)).map_err(|error| error.message))
        {
            self.send_result(Err(reason));
        }
    }

    /// Drives the attempt, and starts the dialer's next. It fails when no transport is left.
    pub(super) fn poll(&mut self, now: Instant) -> Result<()> {
        if let Some(Attempt { link, stage: Stage::Connecting, .. }) = &mut self.attempt {
            match link.is_connected() {
                Ok(false) => {}
                Ok(true) if link.capabilities().max_len >= Capabilities::MIN_LEN => self.send_result(Ok(())),
                Ok(true) => self.send_result(Err("its messages are too short for a batch".into())),
                Err(error) => self.send_result(Err(error.message)),
            }
        }
        if let Some(Attempt { stage: Stage::Connecting | Stage::AwaitingSocket { .. }, deadline, .. }) =
            self.attempt
            && now >= deadline
        {
            self.send_result(Err(format!(
                "no connection within {:?} (TFWIRE_CONNECT_TIMEOUT)",
                self.timeout
            )));
        }
        self.conclude();
        while self.side == Side::Dialer && self.attempt.is_none() && !self.is_connected() {
            self.offer_next(now)?;
        }
        Ok(())
    }

    /// Gives up, leaving any link to be retired.
    pub(super) fn abandon(&mut self) {
        self.reject("the session ended");
    }

    fn is_connected(&self) -> bool {
        self.actions.iter().any(|action| matches!(action, Action::Connected { .. }))
    }

    fn offer_next(&mut self, now: Instant) -> Result<()> {
        let Some(candidate) = self.candidates.get(self.tried).cloned() else {
            return Err(Code::FailedPrecondition
                .because(format!("no transport reaches it ({})", self.rejected.join("; "))));
        };
        self.tried += 1;
        match self.begin(&candidate, now) {
            Ok(offer) => {
                self.actions.push(Action::Send(Negotiate::Offer { transport: candidate.name, offer }))
            }
            Err(reason) => self.rejected.push(format!("{}: {reason}", candidate.name)),
        }
        Ok(())
    }

    fn answer(&mut self, transport: &str, their_offer: Vec<u8>, now: Instant) -> AttemptResult {
        if let Some(reason) = &self.decline_reason {
            return Err(reason.clone());
        }
        let candidate = self.candidates.iter().find(|candidate| candidate.name == transport).cloned();
        let candidate = candidate.ok_or_else(|| {
            let names: Vec<_> = self.candidates.iter().map(|candidate| candidate.name.as_str()).collect();
            format!("it is not among the transports in use, {}", names.join(", "))
        })?;
        // Unguessable, so that one peer's socket cannot stand in for another's.
        let socket = getrandom::u64().map_err(|cause| cause.to_string())?;
        let offer = self.begin(&candidate, now)?;
        self.actions.push(Action::Send(Negotiate::Answer { socket, offer }));
        self.connect(socket, their_offer);
        Ok(())
    }

    /// Makes this side's half of a link, and returns its offer.
    fn begin(&mut self, candidate: &Candidate, now: Instant) -> std::result::Result<Vec<u8>, String> {
        let transport = candidate.transport.clone()?;
        let mut link = transport.link(self.side, self.waker.clone()).map_err(|error| error.message)?;
        let offer = match link.offer() {
            Ok(offer) if offer.len() <= MAX_OFFER => offer,
            failed => {
                self.actions.push(Action::Retire(link));
                return Err(failed.map_or_else(|error| error.message, |_| "its offer is too long".into()));
            }
        };
        self.attempt = Some(Attempt {
            transport: candidate.name.clone(),
            needs_socket: transport.needs_socket(),
            link,
            stage: Stage::AwaitingAnswer,
            deadline: now + self.timeout,
            their_result: None,
        });
        Ok(offer)
    }

    fn connect(&mut self, number: u64, offer: Vec<u8>) {
        let Some(attempt) = &mut self.attempt else { return };
        if attempt.needs_socket {
            attempt.stage = Stage::AwaitingSocket { number, offer };
            if self.side == Side::Dialer {
                self.actions.push(Action::Dial(number));
            }
            return;
        }
        attempt.stage = Stage::Connecting;
        if let Err(error) = attempt.link.connect(&offer, None) {
            self.send_result(Err(error.message));
        }
    }

    /// Sends this side's result, unless it has.
    fn send_result(&mut self, result: AttemptResult) {
        let Some(attempt) = self.attempt.as_mut().filter(|it| !matches!(it.stage, Stage::Reported(_))) else {
            return;
        };
        let message = result.clone().map_or_else(|reason| Negotiate::Decline { reason }, |()| Negotiate::Up);
        attempt.stage = Stage::Reported(result);
        self.actions.push(Action::Send(message));
    }

    fn receive_result(&mut self, result: AttemptResult) {
        if let Some(attempt) = &mut self.attempt {
            attempt.their_result = Some(result);
        }
    }

    /// Ends the attempt if both results are in.
    fn conclude(&mut self) {
        let Some(Attempt { stage: Stage::Reported(ours), their_result: Some(theirs), .. }) = &self.attempt
        else {
            return;
        };
        if let Err(reason) = ours.clone().and(theirs.clone()) {
            self.reject(&reason);
        } else if let Some(Attempt { link, transport, .. }) = self.attempt.take() {
            self.actions.push(Action::Connected {
                link,
                transport,
                rejected: std::mem::take(&mut self.rejected),
            });
        }
    }

    fn reject(&mut self, reason: &str) {
        if let Some(Attempt { link, transport, .. }) = self.attempt.take() {
            self.rejected.push(format!("{transport}: {reason}"));
            self.actions.push(Action::Retire(link));
        }
    }
}
