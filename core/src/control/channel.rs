//! The bytes on a control socket, with neither socket nor clock: a preamble, and then counted records.
//!
//! ```text
//! Initiation ->             Only a holder of the secret can make one.
//!            <- Response    The same, and it fits that initiation alone. A dialer that is refused gets the
//! reason. sealed     <-> sealed     The messages, under this connection's own keys. So a replayed initiation
//! is useless. ```
//!
//! That is the Noise handshake NNpsk0. A socket for a link sends `Attach` in place of the initiation.

use bytes::BufMut;
use snow::{Builder, HandshakeState, TransportState};
use tfwire_api::{MAX_OFFER, Side};

use super::message::Message;
use crate::codec::{self, COUNT, Reader, put_counted};
use crate::{Code, Error, Result, Secret};

/// The version of both protocols: these messages and the frames on a link.
const VERSION: u16 = 5;
const MAGIC: &[u8; 6] = b"tfwire";
/// What each side sends first. It is the same in every version, so a mismatch can be named.
const PREAMBLE: [u8; 8] = {
    let ([a, b, c, d, e, f], [low, high]) = (*MAGIC, VERSION.to_le_bytes());
    [a, b, c, d, e, f, low, high]
};

const PATTERN: &str = "Noise_NNpsk0_25519_ChaChaPoly_SHA256";
const INITIATE: u8 = 1;
const ATTACH: u8 = 2;
/// What sealing adds to a message.
const TAG: usize = 16;
/// The longest record from a side that is not authenticated.
const MAX_UNSEALED: usize = 256;
const MAX_SEALED: usize = MAX_OFFER + 1024;

pub(super) enum Record {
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
    AwaitingInitiation(Box<HandshakeState>),
    /// With what the dialer says first.
    AwaitingResponse(Box<HandshakeState>, Message),
    Open(Box<TransportState>),
    Refused,
}

/// All that the dialer says on a link's socket. The number is its proof: it was sent sealed, and works once.
pub(super) fn attach(number: u64) -> Vec<u8> {
    let (mut bytes, mut record) = (PREAMBLE.to_vec(), vec![ATTACH]);
    record.put_u64_le(number);
    put_counted(&mut bytes, &record);
    bytes
}

impl Channel {
    /// Starts the handshake, and will send `first` once the listener is authenticated.
    pub(super) fn dialer(secret: &Secret, first: Message) -> Result<Self> {
        let (mut handshake, mut record) = (handshake(Side::Dialer, secret)?, [INITIATE; MAX_UNSEALED]);
        let len = handshake.write_message(&[], &mut record[1..]).map_err(fault)?;
        let mut channel = Self::new(Stage::AwaitingResponse(handshake, first), secret);
        channel.outgoing.extend(PREAMBLE);
        put_counted(&mut channel.outgoing, &record[..=len]);
        Ok(channel)
    }

    /// It sends nothing first, since the socket may be a link's.
    pub(super) fn listener(secret: &Secret) -> Result<Self> {
        Ok(Self::new(Stage::AwaitingInitiation(handshake(Side::Listener, secret)?), secret))
    }

    fn new(stage: Stage, secret: &Secret) -> Self {
        let (incoming, outgoing) = Default::default();
        Self { stage, has_secret: secret.is_set(), has_preamble: false, incoming, outgoing }
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open(_))
    }

    /// Seals a message. Nothing is sent before the other side is authenticated.
    pub(super) fn send(&mut self, message: &Message) {
        if let Stage::Open(keys) = &mut self.stage {
            let plain = codec::encode(message);
            let mut sealed = vec![0; plain.len() + TAG];
            keys.write_message(&plain, &mut sealed).expect("a message is shorter than Noise's limit");
            put_counted(&mut self.outgoing, &sealed);
        }
    }

    /// Tells a dialer why it is refused: unencrypted, if it is not authenticated.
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
    pub(super) fn feed(&mut self, bytes: &[u8]) -> Result<Option<Record>> {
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

    fn read(&mut self, record: &[u8]) -> Result<Option<Record>> {
        if let Stage::Open(keys) = &mut self.stage {
            let mut plain = vec![0; record.len()];
            let changed = |_| Code::Unavailable.because("a control message was changed on its way");
            let len = keys.read_message(record, &mut plain).map_err(changed)?;
            return Ok(Some(Record::Message(codec::decode(&plain[..len])?)));
        }
        match (std::mem::replace(&mut self.stage, Stage::Refused), record) {
            (Stage::AwaitingInitiation(_), [ATTACH, number @ ..]) => {
                return Ok(Some(Record::Attach(Reader(number).u64()?)));
            }
            (Stage::AwaitingInitiation(mut handshake), [INITIATE, initiation @ ..]) => {
                handshake.read_message(initiation, &mut []).map_err(|_| self.unauthenticated())?;
                let mut response = [0; MAX_UNSEALED];
                let len = handshake.write_message(&[], &mut response).map_err(fault)?;
                self.open(*handshake)?;
                self.outgoing.extend(PREAMBLE);
                put_counted(&mut self.outgoing, &response[..len]);
            }
            (Stage::AwaitingResponse(mut handshake, first), response) => {
                handshake.read_message(response, &mut []).map_err(|_| self.unauthenticated())?;
                self.open(*handshake)?;
                self.send(&first);
            }
            _ => return Err(Error::violation("it did not start with a handshake")),
        }
        Ok(None)
    }

    fn open(&mut self, handshake: HandshakeState) -> Result<()> {
        self.stage = Stage::Open(Box::new(handshake.into_transport_mode().map_err(fault)?));
        Ok(())
    }

    fn unauthenticated(&self) -> Error {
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
