//! The greeting, the commands and the frames of ZMTP, on any stream of bytes.

use std::io::{self, BufRead, ErrorKind, IoSlice, Read, Write};

use bytes::{Buf, BufMut, Bytes};

const GREETING: usize = 64;
/// The signature and the major version. An older peer sends no more until it has ours.
const GREETING_START: usize = 11;
const MECHANISM: std::ops::Range<usize> = 12..32;

const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;

/// The longest command or subscription that is accepted.
const MAX_SHORT: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SocketType {
    Push,
    Pull,
    Pub,
    Sub,
}

impl SocketType {
    /// Its own name, and the names of the socket types that it may be connected to.
    fn names(self) -> (&'static str, &'static [&'static str]) {
        match self {
            Self::Push => ("PUSH", &["PULL"]),
            Self::Pull => ("PULL", &["PUSH"]),
            Self::Pub => ("PUB", &["SUB", "XSUB"]),
            Self::Sub => ("SUB", &["PUB", "XPUB"]),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    flags: u8,
    pub(super) len: u64,
}

impl Header {
    pub(super) fn read(input: &mut impl Read) -> io::Result<Self> {
        let mut bytes = [0; 9];
        input.read_exact(&mut bytes[..2])?;
        let [flags, short, ..] = bytes;
        if flags & !(MORE | LONG | COMMAND) != 0 {
            return Err(violation(format!("a frame has the flags {flags:#x}")));
        }
        if flags & LONG == 0 {
            return Ok(Self { flags, len: short.into() });
        }
        input.read_exact(&mut bytes[2..])?;
        Ok(Self { flags, len: (&bytes[1..]).get_u64() })
    }

    pub(super) fn has_more(self) -> bool {
        self.flags & MORE != 0
    }

    pub(super) fn is_command(self) -> bool {
        self.flags & COMMAND != 0
    }

    /// Reads the body of a command or a subscription.
    pub(super) fn read_short(self, input: &mut impl Read) -> io::Result<Vec<u8>> {
        if self.len > MAX_SHORT {
            return Err(violation(format!("a command has {} bytes", self.len)));
        }
        let mut body = vec![0; self.len as usize];
        input.read_exact(&mut body).map(|()| body)
    }

    fn encode(self) -> Vec<u8> {
        match u8::try_from(self.len) {
            Ok(len) => vec![self.flags, len],
            Err(_) => [&[self.flags | LONG][..], &self.len.to_be_bytes()].concat(),
        }
    }
}

/// Greets the peer, and checks that its socket is one that a `kind` talks to.
pub(super) fn handshake(kind: SocketType, input: &mut impl Read, output: &mut impl Write) -> io::Result<()> {
    let (mut ours, mut theirs) = ([0; GREETING], [0; GREETING]);
    ours[..16].copy_from_slice(b"\xff\0\0\0\0\0\0\0\x01\x7f\x03\x00NULL");
    output.write_all(&ours)?;
    input.read_exact(&mut theirs[..GREETING_START])?;
    if !matches!(theirs[..GREETING_START], [0xff, .., mark, 3..=255] if mark & 1 == 1) {
        return Err(violation("it does not speak the protocol of ZeroMQ 4"));
    }
    input.read_exact(&mut theirs[GREETING_START..])?;
    if theirs[MECHANISM] != ours[MECHANISM] {
        let mechanism = String::from_utf8_lossy(&theirs[MECHANISM]).replace('\0', "");
        return Err(violation(format!("it wants {mechanism:?} security, which is not supported")));
    }

    let (own, peers) = kind.names();
    let mut properties = b"\x0bSocket-Type".to_vec();
    properties.put_u32(own.len() as u32);
    properties.extend(own.as_bytes());
    write_command(output, "READY", &properties)?;

    let ready = Header::read(input)?.read_short(input)?;
    match command(&ready, "READY").and_then(socket_type).map(String::from_utf8_lossy) {
        Some(peer) if peers.contains(&&*peer) => Ok(()),
        Some(peer) => Err(violation(format!("its socket is a {peer:?}, and a {own} needs a {}", peers[0]))),
        None => Err(violation(format!("it is not ready: {}", ready[..ready.len().min(80)].escape_ascii()))),
    }
}

fn socket_type(mut properties: &[u8]) -> Option<&[u8]> {
    loop {
        let len = properties.try_get_u8().ok()?;
        let name = properties.split_off(..len.into())?;
        let len = properties.try_get_u32().ok()?;
        let value = properties.split_off(..len as usize)?;
        if name.eq_ignore_ascii_case(b"Socket-Type") {
            return Some(value);
        }
    }
}

/// The data of a command, if it has this name.
pub(super) fn command<'a>(body: &'a [u8], name: &str) -> Option<&'a [u8]> {
    body.strip_prefix(&[name.len() as u8])?.strip_prefix(name.as_bytes())
}

fn write_command(output: &mut impl Write, name: &str, data: &[u8]) -> io::Result<()> {
    let header = Header { flags: COMMAND, len: (1 + name.len() + data.len()) as u64 }.encode();
    output.write_all(&[&header[..], &[name.len() as u8], name.as_bytes(), data].concat())
}

/// Answers a command if it is a heartbeat.
pub(super) fn answer_ping(body: &[u8], output: &mut impl Write) -> io::Result<()> {
    match command(body, "PING") {
        Some([_, _, context @ ..]) => write_command(output, "PONG", context),
        _ => Ok(()),
    }
}

pub(super) fn write_message(output: &mut impl Write, frames: &[Bytes]) -> io::Result<()> {
    let header = |(index, frame): (usize, &Bytes)| {
        Header { flags: if index + 1 < frames.len() { MORE } else { 0 }, len: frame.len() as u64 }.encode()
    };
    let headers: Vec<_> = frames.iter().enumerate().map(header).collect();
    let pairs = headers.iter().zip(frames).flat_map(|(header, frame)| [&header[..], frame]);
    let mut slices: Vec<_> = pairs.map(IoSlice::new).collect();
    let mut slices = &mut slices[..];
    while !slices.is_empty() {
        match output.write_vectored(slices) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(written) => IoSlice::advance_slices(&mut slices, written),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Waits for a frame to start, ignoring read timeouts. Returns false if the connection has ended.
pub(super) fn await_frame(input: &mut impl BufRead) -> bool {
    loop {
        match input.fill_buf() {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            filled => return filled.is_ok_and(|bytes| !bytes.is_empty()),
        }
    }
}

pub(super) fn skip(input: &mut impl Read, len: u64) -> io::Result<()> {
    if io::copy(&mut input.take(len), &mut io::sink())? == len {
        Ok(())
    } else {
        Err(ErrorKind::UnexpectedEof.into())
    }
}

fn violation(what: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, what.into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn opening(kind: SocketType) -> Vec<u8> {
        let (mut greeting, mut all) = (Vec::new(), Vec::new());
        handshake(kind, &mut io::empty(), &mut greeting).unwrap_err();
        handshake(kind, &mut &greeting[..], &mut all).unwrap_err();
        all
    }

    #[test]
    fn a_peer_of_the_wrong_kind_is_named() {
        let shake_hands = |theirs: &[u8]| handshake(SocketType::Pull, &mut &theirs[..], &mut io::sink());
        shake_hands(&opening(SocketType::Push)).unwrap();
        let mut curve = opening(SocketType::Push);
        curve[12..17].copy_from_slice(b"CURVE");
        for (theirs, complaint) in [
            (&opening(SocketType::Pub)[..], "its socket is a \"PUB\", and a PULL needs a PUSH"),
            (&curve, "it wants \"CURVE\" security"),
            (b"GET / HTTP/1.1\r\n", "it does not speak"),
        ] {
            assert!(shake_hands(theirs).unwrap_err().to_string().starts_with(complaint), "{complaint}");
        }
    }

    proptest! {
        #[test]
        fn frames_survive_the_wire(frames in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..600), 1..5)) {
            let mut wire = Vec::new();
            write_message(&mut wire, &Vec::from_iter(frames.iter().cloned().map(Bytes::from))).unwrap();
            let mut input = &wire[..];
            for (index, frame) in frames.iter().enumerate() {
                let header = Header::read(&mut input).unwrap();
                prop_assert_eq!(header.has_more(), index + 1 < frames.len());
                prop_assert_eq!(&header.read_short(&mut input).unwrap(), frame);
            }
            prop_assert!(input.is_empty());
        }

        #[test]
        fn a_damaged_handshake_is_refused_or_harmless(at in 0..92usize, byte: u8, cut in 0..92usize) {
            let mut theirs = opening(SocketType::Push);
            prop_assert!(handshake(SocketType::Pull, &mut &theirs[..cut], &mut io::sink()).is_err());
            let is_same = std::mem::replace(&mut theirs[at], byte) == byte;
            let is_checked = at == 0 || MECHANISM.contains(&at) || at >= theirs.len() - 8;
            let outcome = handshake(SocketType::Pull, &mut &theirs[..], &mut io::sink());
            prop_assert!(is_same || !is_checked || outcome.is_err());
        }
    }
}
