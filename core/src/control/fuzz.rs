//! What must hold for any bytes on a control socket. `core/fuzz` looks for exceptions.

use std::sync::{Arc, LazyLock};
use std::task::Waker;
use std::time::{Duration, Instant};

use tfwire_api::{Provider, Side, Transport};

use super::Candidate;
use super::channel::{Channel, Record};
use super::message::{Message, Negotiate};
use super::negotiation::Negotiation;
use crate::codec::{Reader, decode, encode};
use crate::runtime::EndpointHost;
use crate::{Result, Runtime, Secret, Settings};

/// Feeds `input` to both sides: as from an unauthenticated peer, and then as the counted messages of a peer.
#[cfg_attr(not(fuzzing), expect(unreachable_pub, reason = "it is exported only to the fuzzer"))]
pub fn handshake(input: &[u8]) {
    let secret = Secret::new("unknown to the fuzzer");
    for channel in [Channel::listener(&secret), Channel::dialer(&secret, Message::Heartbeat)] {
        let mut channel = channel.unwrap();
        let said = channel.outgoing.len();
        assert!(
            feed(&mut channel, input).unwrap_or_default().is_empty(),
            "an unauthenticated message was accepted"
        );
        assert!(!channel.is_open() && channel.outgoing.len() == said, "an unauthenticated peer was answered");
    }
    for side in [Side::Dialer, Side::Listener] {
        let _ = negotiate(side, Reader(input));
    }
}

/// Passes bytes on as a socket does, and returns the messages.
fn feed(channel: &mut Channel, mut input: &[u8]) -> Result<Vec<Message>> {
    let mut messages = Vec::new();
    while let Some(bytes @ [_, ..]) = input.split_off(..channel.missing().min(input.len())) {
        match channel.feed(bytes)? {
            Some(Record::Message(message)) => messages.push(message),
            Some(Record::Attach(_)) => break,
            None => {}
        }
    }
    Ok(messages)
}

fn negotiate(side: Side, mut input: Reader<'_>) -> Result<()> {
    static TCP: LazyLock<Arc<dyn Transport>> = LazyLock::new(|| {
        let runtime = Runtime::new(Settings::from_variables::<&str>([]).unwrap());
        tfwire_tcp::Tcp.open(EndpointHost::local(&runtime)).unwrap().into()
    });
    let candidate = |name: &str| Candidate { name: name.into(), transport: Ok(TCP.clone()) };
    let (candidates, mut now) = (["a", "b"].map(candidate).into(), Instant::now());
    let mut negotiation = Negotiation::new(side, candidates, Waker::noop().clone(), Duration::from_secs(3));
    loop {
        now += Duration::from_secs(1);
        negotiation.poll(now)?;
        let message: Negotiate = decode(input.counted()?)?;
        let again: Negotiate = decode(&encode(&message))?;
        assert_eq!(std::mem::discriminant(&again), std::mem::discriminant(&message));
        negotiation.handle(message, now)?;
    }
}

#[cfg(test)]
mod tests {
    use std::mem::take;

    use proptest::prelude::*;

    use super::*;
    use crate::Code;
    use crate::codec::put_counted;

    /// A listener that has received the initiation, that initiation, and the dialer's first sealed message.
    fn handshaken(secret: &Secret) -> (Channel, Vec<u8>, Vec<u8>) {
        let mut dialer = Channel::dialer(secret, Message::Heartbeat).unwrap();
        let (mut listener, initiation) = (Channel::listener(secret).unwrap(), take(&mut dialer.outgoing));
        feed(&mut listener, &initiation).unwrap();
        feed(&mut dialer, &take(&mut listener.outgoing)).unwrap();
        (listener, initiation, dialer.outgoing)
    }

    #[test]
    fn a_recorded_handshake_opens_nothing() {
        let secret = Secret::new("s");
        let (mut listener, initiation, sealed) = handshaken(&secret);
        assert_eq!(feed(&mut listener, &sealed), Ok(vec![Message::Heartbeat]));
        assert!(feed(&mut listener, &sealed).is_err());
        assert!(feed(&mut Channel::listener(&secret).unwrap(), &[initiation, sealed].concat()).is_err());
    }

    #[test]
    fn no_bit_of_a_sealed_message_can_be_changed() {
        for bit in 0..8 * handshaken(&Secret::new("s")).2.len() {
            let (mut listener, _, mut sealed) = handshaken(&Secret::new("s"));
            sealed[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(feed(&mut listener, &sealed).unwrap_or_default(), [], "bit {bit}");
        }
    }

    #[test]
    fn a_listener_that_answers_another_initiation_is_unauthenticated() {
        let secret = Secret::new("s");
        let (mut listener, mut dialer) =
            (Channel::listener(&secret).unwrap(), Channel::dialer(&secret, Message::Heartbeat).unwrap());
        feed(&mut listener, &handshaken(&secret).1).unwrap();
        dialer.outgoing.clear();
        assert_eq!(feed(&mut dialer, &listener.outgoing).unwrap_err().code, Code::Unauthenticated);
        assert!(dialer.outgoing.is_empty());
    }

    proptest! {
        #[test]
        fn garbage_lets_nobody_in(has_preamble: bool, records: Vec<(u8, Vec<u8>)>) {
            let mut input = if has_preamble { b"tfwire\x05\x00".to_vec() } else { Vec::new() };
            records.iter().for_each(|(kind, rest)| put_counted(&mut input, &[&[kind % 5], &rest[..]].concat()));
            handshake(&input);
        }
    }
}
