//! What two links tell each other: offers, keys, and the word that comes with every send.

use arrayvec::ArrayVec;

use crate::route::Address;
use crate::select::Fabric;
use crate::settings::is_mtu;

/// Changes with any format in this file, and with the size of a slot or a probe.
const VERSION: u8 = 1;
/// A [`Header`] has four bits for the rail.
pub(crate) const MAX_RAILS: usize = 16;
/// Packet sequence numbers have 24 bits.
pub(crate) const PSN_MASK: u32 = (1 << 24) - 1;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Offer {
    /// The first packet sequence number of each queue pair.
    pub psn: u32,
    /// The queue pair for messages, which is on the port of the first rail.
    pub mailbox: u32,
    /// How many fragments may be sent before credit comes back.
    pub window: u16,
    /// At least one.
    pub rails: Vec<RailOffer>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RailOffer {
    pub address: Address,
    pub requester: u32,
    pub responder: u32,
    /// Some zeros to read as a probe.
    pub beacon_address: u64,
    pub beacon_key: u32,
}

impl Offer {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![VERSION, self.rails.len() as u8];
        bytes.extend(self.psn.to_le_bytes());
        bytes.extend(self.mailbox.to_le_bytes());
        bytes.extend(self.window.to_le_bytes());
        for rail in &self.rails {
            let Address { fabric, lid, gid, needs_grh, mtu, reads_served } = rail.address;
            bytes.extend([(fabric == Fabric::Roce).into(), needs_grh.into(), reads_served]);
            bytes.extend(lid.to_le_bytes());
            bytes.extend(gid.octets());
            bytes.extend(mtu.to_le_bytes());
            bytes.extend(rail.requester.to_le_bytes());
            bytes.extend(rail.responder.to_le_bytes());
            bytes.extend(rail.beacon_address.to_le_bytes());
            bytes.extend(rail.beacon_key.to_le_bytes());
        }
        bytes
    }

    pub(crate) fn decode(mut bytes: &[u8]) -> Option<Self> {
        let rest = &mut bytes;
        let [VERSION, rails] = take(rest)? else { return None };
        let offer = Self {
            psn: u32::from_le_bytes(take(rest)?),
            mailbox: u32::from_le_bytes(take(rest)?),
            window: u16::from_le_bytes(take(rest)?),
            rails: (0..rails).map(|_| RailOffer::decode(rest)).collect::<Option<_>>()?,
        };
        (rest.is_empty() && offer.window > 0 && rails > 0).then_some(offer)
    }
}

impl RailOffer {
    fn decode(rest: &mut &[u8]) -> Option<Self> {
        let [is_roce, needs_grh, reads_served] = take(rest)?;
        Some(Self {
            address: Address {
                fabric: if is_roce != 0 { Fabric::Roce } else { Fabric::InfiniBand },
                needs_grh: needs_grh != 0,
                reads_served,
                lid: u16::from_le_bytes(take(rest)?),
                gid: take::<16>(rest)?.into(),
                mtu: take(rest).map(u16::from_le_bytes).filter(|&mtu| is_mtu(mtu))?,
            },
            requester: u32::from_le_bytes(take(rest)?),
            responder: u32::from_le_bytes(take(rest)?),
            beacon_address: u64::from_le_bytes(take(rest)?),
            beacon_key: u32::from_le_bytes(take(rest)?),
        })
    }
}

/// Exposed memory, and its remote key on each rail.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Key {
    pub address: u64,
    pub len: u64,
    pub by_rail: ArrayVec<u32, MAX_RAILS>,
}

impl Key {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let range = [self.address, self.len].into_iter().flat_map(u64::to_le_bytes);
        range.chain(self.by_rail.iter().flat_map(|key| key.to_le_bytes())).collect()
    }

    /// Decodes the key of a link with so many `rails`.
    pub(crate) fn decode(mut bytes: &[u8], rails: usize) -> Option<Self> {
        let rest = &mut bytes;
        let key = Self {
            address: u64::from_le_bytes(take(rest)?),
            len: u64::from_le_bytes(take(rest)?),
            by_rail: (0..rails).map(|_| take(rest).map(u32::from_le_bytes)).collect::<Option<_>>()?,
        };
        (rest.is_empty() && key.address.checked_add(key.len).is_some()).then_some(key)
    }

    /// The key to `len` bytes at `offset`, if they are all inside.
    pub(crate) fn narrow(self, offset: u64, len: u64) -> Option<Self> {
        if len > self.len.checked_sub(offset)? {
            return None;
        }
        Some(Self { address: self.address + offset, len, by_rail: self.by_rail })
    }
}

/// The immediate data of a send: four bits of kind, four of rail and 24 of value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Header {
    /// A part of a message, and credit for the other direction.
    Fragment {
        is_last: bool,
        credits: u16,
    },
    /// Credit alone.
    Credit(u16),
    Signal(Signal),
}

/// The two steps that mend a rail after a failed read or write.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Signal {
    /// Reset your responder, and expect my packets from this number on.
    Reopen {
        rail: u8,
        psn: u32,
    },
    Reopened {
        rail: u8,
    },
}

impl Header {
    pub(crate) fn encode(self) -> u32 {
        let (kind, rail, value) = match self {
            Self::Fragment { is_last: false, credits } => (1, 0, credits.into()),
            Self::Fragment { is_last: true, credits } => (2, 0, credits.into()),
            Self::Credit(credits) => (3, 0, credits.into()),
            Self::Signal(Signal::Reopen { rail, psn }) => (4, rail, psn),
            Self::Signal(Signal::Reopened { rail }) => (5, rail, 0),
        };
        kind << 28 | u32::from(rail) << 24 | value
    }

    pub(crate) fn decode(word: u32) -> Option<Self> {
        let (kind, rail, value) = (word >> 28, (word >> 24) as u8 & 0xf, word & PSN_MASK);
        Some(match kind {
            1 | 2 => Self::Fragment { is_last: kind == 2, credits: value.try_into().ok()? },
            3 => Self::Credit(value.try_into().ok()?),
            4 => Self::Signal(Signal::Reopen { rail, psn: value }),
            5 => Self::Signal(Signal::Reopened { rail }),
            _ => return None,
        })
    }
}

fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
    let (taken, left) = rest.split_first_chunk()?;
    *rest = left;
    Some(*taken)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offer_is_taken_only_whole_and_sane() {
        let gid = "2001:db8::1".parse().unwrap();
        let address =
            Address { fabric: Fabric::Roce, lid: 1, gid, needs_grh: true, mtu: 512, reads_served: 2 };
        let rail = RailOffer { address, requester: 3, responder: 4, beacon_address: 5 << 40, beacon_key: 6 };
        let offer = Offer { psn: 7, mailbox: 8, window: 9, rails: vec![rail; 2] };
        let bytes = offer.encode();
        assert_eq!(Offer::decode(&bytes).as_ref(), Some(&offer));
        assert!((0..bytes.len()).all(|len| Offer::decode(&bytes[..len]).is_none()));

        let odd_mtu = RailOffer { address: Address { mtu: 0, ..address }, ..rail };
        for damaged in [
            [&[VERSION + 1], &bytes[1..]].concat(),
            Offer { window: 0, ..offer.clone() }.encode(),
            Offer { rails: vec![], ..offer }.encode(),
            Offer { rails: vec![odd_mtu], ..offer }.encode(),
        ] {
            assert_eq!(Offer::decode(&damaged), None);
        }
    }

    #[test]
    fn a_key_narrows_only_within_its_range() {
        let key = Key { address: 1 << 40, len: 5 << 30, by_rail: [1, 2].into_iter().collect() };
        let decoded = [1, 2, 3].map(|rails| Key::decode(&key.encode(), rails));
        assert_eq!(decoded, [None, Some(key.clone()), None]);
        assert_eq!(Key::decode(&Key { len: u64::MAX, ..key.clone() }.encode(), 2), None);

        let narrowed = |offset, len| key.clone().narrow(offset, len).map(|part| part.address - key.address);
        assert_eq!(narrowed(key.len - 1, 1), Some(key.len - 1));
        assert_eq!([narrowed(key.len, 1), narrowed(u64::MAX, 2), narrowed(2, u64::MAX)], [None; 3]);
    }

    #[test]
    fn headers_keep_their_largest_values() {
        let rail = MAX_RAILS as u8 - 1;
        for header in [
            Header::Fragment { is_last: false, credits: u16::MAX },
            Header::Fragment { is_last: true, credits: 0 },
            Header::Credit(u16::MAX),
            Header::Signal(Signal::Reopen { rail, psn: PSN_MASK }),
            Header::Signal(Signal::Reopened { rail }),
        ] {
            assert_eq!(Header::decode(header.encode()), Some(header));
        }
        assert_eq!([0, u32::MAX].map(Header::decode), [None; 2]);
    }
}
