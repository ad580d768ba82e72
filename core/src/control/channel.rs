//! The bytes on a control socket, with neither socket nor clock: a preamble, and then counted records.
//!
//! ```text
//! Knock  ->            Only a holder of the secret can make one.
//!        <- Echo       Nor this, which is good for that knock alone. A stranger is told why not instead.
//! sealed <-> sealed    The messages, under keys of this connection's own. So a replayed knock is useless.
//! ```
//!
//! That is the Noise handshake NNpsk0. A socket for a link says `Attach` in place of the knock.

use bytes::BufMut;
use snow::{Builder, HandshakeState, TransportState};
use tfwire_api::{MAX_OFFER, Side};

use super::message::Message;
use crate::codec::{COUNT, Reader, put_counted};
use crate::{Code, Error, Result, Secret};

/// The version of both protocols: these messages and the frames on a link.
const VERSION: u16 = 4;
const MAGIC: &[u8; 6] = b"tfwire";
/// What each side sends first. It is the same in every version, so a mismatch can be named.
const PREAMBLE: [u8; 8] = {
    let ([a, b, c, d, e, f], [low, high]) = (*MAGIC, VERSION.to_le_bytes());
    [a, b, c, d, e, f, low, high]
};

const PATTERN: &str = "Noise_NNpsk0_25519_ChaChaPoly_SHA256";
const KNOCK: u8 = 1;
const ATTACH: u8 = 2;
/// What sealing adds to a message.
const TAG: usize = 16;
/// The longest record from a side that has proved nothing.
const MAX_UNSEALED: usize = 256;
const MAX_SEALED: usize = MAX_OFFER + 1024;

pub(super) enum Heard {
    Message(Message),
    /// This socket is for the link that an `Answer` numbered so.
    Attach(u64),
}

pub(super) struct Channel {
    stage: Stage,
    has_secret: bool,
    has_preamble: bool,
    incoming: Vec<u8>,
    /// For the caller to send and drain.
    pub(super) outgoing: Vec<u8>,
}

enum Stage {
    AwaitingKnock(Box<HandshakeState>),
    /// With what the dialer says first.
    Knocked(Box<HandshakeState>, Message),
    Open(Box<TransportState>),
    Refused,
}

/// All that the dialer says on a link's socket. The number is its proof: it was sent sealed, and works once.
pub(super) fn attach(number: u64) -> Vec<u8> {
    let (mut greeting, mut record) = (PREAMBLE.to_vec(), vec![ATTACH]);
    record.put_u64_le(number);
    put_counted(&mut greeting, &record);
    greeting
}

impl Channel {
    /// Knocks, and will send `first` once the listener has proved itself.
    pub(super) fn dialer(secret: &Secret, first: Message) -> Result<Self> {
        let (mut handshake, mut record) = (handshake(Side::Dialer, secret)?, [KNOCK; MAX_UNSEALED]);
        let len = handshake.write_message(&[], &mut record[1..]).map_err(fault)?;
        let mut channel = Self::new(Stage::Knocked(handshake, first), secret);
        channel.outgoing.extend(PREAMBLE);
        put_counted(&mut channel.outgoing, &record[..=len]);
        Ok(channel)
    }

    /// It says nothing unasked, since the socket may be a link's.
    pub(super) fn listener(secret: &Secret) -> Result<Self> {
        Ok(Self::new(Stage::AwaitingKnock(handshake(Side::Listener, secret)?), secret))
    }

    fn new(stage: Stage, secret: &Secret) -> Self {
        let (incoming, outgoing) = Default::default();
        Self { stage, has_secret: secret.is_set(), has_preamble: false, incoming, outgoing }
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open(_))
    }

    /// Seals a message. Before the other side has proved itself, nothing is said to it.
    pub(super) fn send(&mut self, message: &Message) {
        if let Stage::Open(keys) = &mut self.stage {
            let plain = message.encode();
            let mut sealed = vec![0; plain.len() + TAG];
            keys.write_message(&plain, &mut sealed).expect("a message is shorter than Noise's limit");
            put_counted(&mut self.outgoing, &sealed);
        }
    }

    /// Tells a caller why it is turned away: in clear, if it has proved nothing.
    pub(super) fn refuse(&mut self, reason: String) {
        if self.is_open() {
            return self.send(&Message::Goodbye { reason });
        }
        self.outgoing.extend(PREAMBLE);
        put_counted(&mut self.outgoing, &reason.as_bytes()[..reason.len().min(MAX_UNSEALED)]);
    }

    /// How many bytes it takes to complete the preamble, the count or the record. It is never zero.
    pub(super) fn missing(&self) -> usize {
        let whole = if self.has_preamble { COUNT + self.count().unwrap_or(0) } else { PREAMBLE.len() };
        whole - self.incoming.len()
    }

    /// Takes at most the [`missing`](Self::missing) bytes. An error is the end.
    pub(super) fn hear(&mut self, bytes: &[u8]) -> Result<Option<Heard>> {
        self.incoming.extend(bytes);
        if !self.has_preamble {
            self.has_preamble = is_whole_preamble(&self.incoming)?;
            if self.has_preamble {
                self.incoming.clear();
            }
            return Ok(None);
        }
        let Some(len) = self.count() else { return Ok(None) };
        if len > if self.is_open() { MAX_SEALED } else { MAX_UNSEALED } {
            return Err(Error::violation(format!("a control message of {len} bytes")));
        }
        if self.incoming.len() < COUNT + len {
            return Ok(None);
        }
        let incoming = std::mem::take(&mut self.incoming);
        self.read(&incoming[COUNT..])
    }

    fn count(&self) -> Option<usize> {
        self.incoming.first_chunk().map(|&count| u32::from_le_bytes(count) as usize)
    }

    fn read(&mut self, record: &[u8]) -> Result<Option<Heard>> {
        if let Stage::Open(keys) = &mut self.stage {
            let mut plain = vec![0; record.len()];
            let changed = |_| Code::Unavailable.because("a control message was changed on its way");
            let len = keys.read_message(record, &mut plain).map_err(changed)?;
            return Ok(Some(Heard::Message(Message::decode(&plain[..len])?)));
        }
        match (std::mem::replace(&mut self.stage, Stage::Refused), record) {
            (Stage::AwaitingKnock(_), [ATTACH, number @ ..]) => {
                return Ok(Some(Heard::Attach(Reader(number).u64()?)));
            }
            (Stage::AwaitingKnock(mut handshake), [KNOCK, knock @ ..]) => {
                handshake.read_message(knock, &mut []).map_err(|_| self.stranger())?;
                let mut echo = [0; MAX_UNSEALED];
                let len = handshake.write_message(&[], &mut echo).map_err(fault)?;
                self.open(*handshake)?;
                self.outgoing.extend(PREAMBLE);
                put_counted(&mut self.outgoing, &echo[..len]);
            }
            (Stage::Knocked(mut handshake, first), echo) => {
                handshake.read_message(echo, &mut []).map_err(|_| self.stranger())?;
                self.open(*handshake)?;
                self.send(&first);
            }
            _ => return Err(Error::violation("it did not knock")),
        }
        Ok(None)
    }

    fn open(&mut self, handshake: HandshakeState) -> Result<()> {
        self.stage = Stage::Open(Box::new(handshake.into_transport_mode().map_err(fault)?));
        Ok(())
    }

    fn stranger(&self) -> Error {
        Code::Unauthenticated.because(match self.has_secret {
            true => "it does not know this process's TFWIRE_SECRET, so it may belong to another job",
            false => "it has a TFWIRE_SECRET, and this process has none",
        })
    }
}

fn handshake(side: Side, secret: &Secret) -> Result<Box<HandshakeState>> {
    let build = || {
        let builder = Builder::new(PATTERN.parse()?).prologue(&PREAMBLE)?.psk(0, &secret.key)?;
        if side == Side::Dialer { builder.build_initiator() } else { builder.build_responder() }
    };
    build().map(Box::new).map_err(fault)
}

fn fault(cause: snow::Error) -> Error {
    Code::Internal.because(format!("the handshake failed: {cause}"))
}

/// It fails at the first wrong byte, so that garbage is not waited for.
fn is_whole_preamble(bytes: &[u8]) -> Result<bool> {
    let problem = match bytes.strip_prefix(MAGIC) {
        None if !MAGIC.starts_with(bytes) => "it does not speak tfwire's wire protocol".to_owned(),
        Some(&[low, high]) => match u16::from_le_bytes([low, high]) {
            VERSION => return Ok(true),
            other => {
                format!(
                    "it speaks version {other} of tfwire's wire protocol, and this side version {VERSION}"
                )
            }
        },
        _ => return Ok(false),
    };
    Err(Code::FailedPrecondition.because(problem))
}
