//! What two endpoints say on their control socket, once each has proved itself.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::BufMut;

use crate::Error;
use crate::codec::{Reader, put_counted};
use crate::proto::StreamId;
use crate::ticket::Token;

type Result<T, E = Error> = std::result::Result<T, E>;

const STREAM: u8 = 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Message {
    /// Opens a session. `patience` is how long the sender goes without a heartbeat.
    Hello {
        token: Token,
        patience: Duration,
        name: String,
    },
    Welcome {
        incarnation: u64,
        patience: Duration,
    },
    Offer {
        transport: String,
        offer: Vec<u8>,
    },
    /// A link that needs a socket gets the one that is attached with this number.
    Answer {
        socket: u64,
        offer: Vec<u8>,
    },
    /// The sender's half of the link is connected.
    Up,
    /// The sender gives up on the transport that is being tried.
    Decline {
        reason: String,
    },
    Heartbeat,
    /// The sender ends the session.
    Goodbye {
        reason: String,
    },
    /// Where the listener wants its streams to be dialed.
    Interfaces(Vec<SocketAddr>),
    /// A step in negotiating the link of a stream.
    Stream(StreamId, Box<Message>),
}

impl Message {
    pub(super) fn encode(&self) -> Vec<u8> {
        let micros = |time: &Duration| time.as_micros() as u64;
        let (kind, number, counted): (u8, u64, &[&[u8]]) = match self {
            Self::Hello { token, patience, name } => (1, micros(patience), &[token, name.as_bytes()]),
            Self::Welcome { incarnation, patience } => (2, micros(patience), &[&incarnation.to_le_bytes()]),
            Self::Offer { transport, offer } => (3, 0, &[transport.as_bytes(), offer]),
            Self::Answer { socket, offer } => (4, *socket, &[offer]),
            Self::Up => (5, 0, &[]),
            Self::Decline { reason } => (6, 0, &[clipped(reason)]),
            Self::Heartbeat => (7, 0, &[]),
            Self::Goodbye { reason } => (8, 0, &[clipped(reason)]),
            Self::Interfaces(addresses) => {
                (9, 0, &[&addresses.iter().map(|it| format!("{it} ")).collect::<String>().into_bytes()])
            }
            Self::Stream(id, message) => (STREAM, *id, &[&message.encode()]),
        };
        let mut body = vec![kind];
        body.put_u64_le(number);
        counted.iter().for_each(|field| put_counted(&mut body, field));
        body
    }

    pub(super) fn decode(body: &[u8]) -> Result<Self> {
        let mut body = Reader(body);
        let (kind, number) = (body.u8()?, body.u64()?);
        let patience = Duration::from_micros(number);
        let token = |body: &mut Reader<'_>| body.counted()?.try_into().map_err(Error::violation);
        Ok(match kind {
            1 => Self::Hello { token: token(&mut body)?, patience, name: body.text()? },
            2 => Self::Welcome { incarnation: Reader(body.counted()?).u64()?, patience },
            3 => Self::Offer { transport: body.text()?, offer: body.counted()?.to_vec() },
            4 => Self::Answer { socket: number, offer: body.counted()?.to_vec() },
            5 => Self::Up,
            6 => Self::Decline { reason: body.text()? },
            7 => Self::Heartbeat,
            8 => Self::Goodbye { reason: body.text()? },
            9 => {
                let addresses = body.text()?.split_whitespace().map(str::parse).collect::<Result<_, _>>();
                Self::Interfaces(addresses.map_err(Error::violation)?)
            }
            STREAM => match body.counted()? {
                [STREAM, ..] => return Err(Error::violation("a stream within a stream")),
                inner => Self::Stream(number, Box::new(Self::decode(inner)?)),
            },
            _ => return Err(Error::violation(format!("a control message of kind {kind}"))),
        })
    }
}

fn clipped(reason: &str) -> &[u8] {
    &reason.as_bytes()[..reason.len().min(8 << 10)]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn messages_survive_the_wire(token: Token, number: u32, text: String, offer: Vec<u8>) {
            let (patience, number) = (Duration::from_micros(number.into()), u64::from(number) << 20);
            for message in [
                Message::Hello { token, patience, name: text.clone() },
                Message::Welcome { incarnation: number, patience },
                Message::Offer { transport: text.clone(), offer: offer.clone() },
                Message::Answer { socket: number, offer },
                Message::Up,
                Message::Decline { reason: text.clone() },
                Message::Heartbeat,
                Message::Interfaces(vec!["192.0.2.1:7".parse().unwrap(), "[::1]:8".parse().unwrap()]),
                Message::Stream(number, Box::new(Message::Decline { reason: text.clone() })),
                Message::Goodbye { reason: text },
            ] {
                let body = &message.encode();
                prop_assert_eq!(Message::decode(body), Ok(message));
                prop_assert!((0..body.len()).all(|len| Message::decode(&body[..len]).is_err()));
            }
        }
    }
}
