//! What two links tell each other: offers, the steps of the handshake, keys, signals and headers.

use arrayvec::ArrayVec;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::ports::route::Address;
use crate::settings::{MAX_RAILS, is_mtu};

/// Must be raised with any change to a format in this file, or to the size of a slot or a probe.
const VERSION: u8 = 2;

/// Packet sequence numbers have 24 bits.
pub(crate) const PSN_MASK: u32 = (1 << 24) - 1;
/// The longest [`Signal`].
pub(crate) const MAX_SIGNAL: usize = 128;

/// A region's remote key on each rail.
pub(crate) type RailKeys = ArrayVec<u32, MAX_RAILS>;

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("it is plain data")
}

/// Fails unless the value takes all of `bytes`.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => Some(value),
        _ => None,
    }
}

/// The ports that one side has, best first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Offer {
    /// Whether it would use all at once, and not just the first that works.
    pub is_striped: bool,
    pub ports: ArrayVec<Address, MAX_RAILS>,
}

impl Offer {
    pub(crate) fn encode(&self) -> Vec<u8> {
        encode(&(VERSION, self))
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (VERSION, offer) = decode::<(u8, Self)>(bytes)? else { return None };
        (!offer.ports.is_empty() && offer.ports.iter().all(|port| is_mtu(port.mtu))).then_some(offer)
    }
}

/// For each rail, the indices of its two ports in the dialer's offer and in the listener's.
pub(crate) type Plan = Vec<[u8; 2]>;

/// A step of the [handshake](super::handshake).
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum HandshakeStep {
    Try(Plan, Endpoints),
    Ready(Endpoints),
    Failed(String),
    Accept,
}

/// The queue pairs that one side has created for a plan.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Endpoints {
    /// The first packet sequence number of each queue pair.
    pub psn: u32,
    /// It is on the port of the first rail.
    pub channel: ChannelInfo,
    pub rails: Vec<RailInfo>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ChannelInfo {
    pub pair: u32,
    pub slots: u16,
    pub ring_address: u64,
    pub ring_key: u32,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct RailInfo {
    pub requester: u32,
    pub responder: u32,
    /// Some zeros for a probe to read.
    pub probe_address: u64,
    pub probe_key: u32,
}

/// Exposed memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Key {
    #[serde(with = "postcard::fixint::le")]
    pub address: u64,
    #[serde(with = "postcard::fixint::le")]
    pub len: u64,
    pub regions: Regions,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Regions {
    Whole(RailKeys),
    /// The exposure with this id is registered block by block, and a signal tells of each.
    InBlocks(u64),
}

impl Key {
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        decode::<Self>(bytes).filter(|key| key.address.checked_add(key.len).is_some())
    }

    /// The key to `len` bytes at `offset`, if they are all inside.
    pub(crate) fn narrow(self, offset: u64, len: u64) -> Option<Self> {
        if len > self.len.checked_sub(offset)? {
            return None;
        }
        Some(Self { address: self.address + offset, len, ..self })
    }
}

/// A control message between the two ends of a link. It overtakes ordinary messages.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Signal {
    /// A read or write has failed. Make a new responder for this requester, whose packets start at `psn`.
    Reopen {
        rail: u8,
        requester: u32,
        psn: u32,
    },
    Reopened {
        rail: u8,
        responder: u32,
    },
    /// The sender will use this rail no more.
    Retired {
        rail: u8,
    },
    /// The next block of an exposure ends at this address. Without keys, it and the rest were refused.
    Registered {
        id: u64,
        end: u64,
        keys: Option<RailKeys>,
    },
    Withdrawn {
        id: u64,
    },
}

impl Signal {
    pub(crate) fn encode(&self) -> Vec<u8> {
        encode(self)
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        decode(bytes)
    }
}

/// The immediate data of a send or a write: three bits of kind, twelve of credits and 17 of length.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Header {
    /// A fragment of a message is in the ring. The credits are for the other direction.
    Fragment { len: usize, is_last: bool, credits: u16 },
    /// Credit alone.
    Credit(u16),
    /// A [`Signal`] is in the receive's buffer.
    Signal,
}

impl Header {
    pub(crate) fn encode(self) -> u32 {
        let (kind, credits, len) = match self {
            Self::Fragment { len, is_last, credits } => (1 + u32::from(is_last), credits, len),
            Self::Credit(credits) => (3, credits, 0),
            Self::Signal => (4, 0, 0),
        };
        kind << 29 | u32::from(credits) << 17 | len as u32
    }

    pub(crate) fn decode(word: u32) -> Option<Self> {
        let (kind, credits, len) = (word >> 29, (word >> 17) as u16 & 0xfff, word as usize & 0x1_ffff);
        Some(match kind {
            1 | 2 => Self::Fragment { len, is_last: kind == 2, credits },
            3 => Self::Credit(credits),
            4 => Self::Signal,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ibv::Fabric;

    #[test]
    fn an_offer_is_taken_only_whole_and_sane() {
        let gid = "2001:db8::1".parse().unwrap();
        let address =
            Address { fabric: Fabric::Roce, lid: 1, gid, needs_grh: true, mtu: 512, reads_served: 2 };
        let offer = |ports: &[Address]| Offer { is_striped: true, ports: ports.try_into().unwrap() };
        let bytes = offer(&[address; 2]).encode();
        assert_eq!(Offer::decode(&bytes), Some(offer(&[address; 2])));
        assert!((0..bytes.len()).all(|len| Offer::decode(&bytes[..len]).is_none()));
        for damaged in [
            [&[VERSION + 1], &bytes[1..]].concat(),
            offer(&[]).encode(),
            offer(&[Address { mtu: 0, ..address }]).encode(),
        ] {
            assert_eq!(Offer::decode(&damaged), None);
        }
    }

    #[test]
    fn a_key_narrows_only_within_its_range() {
        let key = Key { address: 1 << 40, len: 5 << 30, regions: Regions::InBlocks(7) };
        assert_eq!(Key::decode(&encode(&key)), Some(key.clone()));
        assert_eq!(Key::decode(&encode(&Key { len: u64::MAX, ..key.clone() })), None);

        let narrowed = |offset, len| key.clone().narrow(offset, len).map(|part| part.address - key.address);
        assert_eq!(narrowed(key.len - 1, 1), Some(key.len - 1));
        assert_eq!([narrowed(key.len, 1), narrowed(u64::MAX, 2), narrowed(2, u64::MAX)], [None; 3]);
    }

    #[test]
    fn headers_and_signals_keep_their_largest_values() {
        for header in [
            Header::Fragment { len: 64 << 10, is_last: false, credits: 4095 },
            Header::Fragment { len: 0, is_last: true, credits: 0 },
            Header::Credit(4095),
            Header::Signal,
        ] {
            assert_eq!(Header::decode(header.encode()), Some(header));
        }
        assert_eq!([0, u32::MAX].map(Header::decode), [None; 2]);

        let signal =
            Signal::Registered { id: u64::MAX, end: u64::MAX, keys: Some([u32::MAX; MAX_RAILS].into()) };
        assert!(signal.encode().len() <= MAX_SIGNAL);
        assert_eq!(Signal::decode(&signal.encode()), Some(signal));
    }
}
