//! Who is let in, and what can be seen or changed on the way.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use tfwire::{Code, Fetch, Options};
use tfwire_conformance::pattern;

use crate::harness::*;
use crate::paths::on_every_path;
use crate::wiretap::Wiretap;

const SECRET: &str = "correct horse battery staple";
const PLAIN: Variables<'_> = &[("TFWIRE_TRANSPORTS", "tcp"), ("TFWIRE_SECRET", SECRET)];
const TLS: (&str, &str) = ("TFWIRE_TCP_TLS", "1");
const CHECKSUM: (&str, &str) = ("TFWIRE_CHECKSUM", "1");

on_every_path!(a_ticket_is_useless_without_the_secret);

fn a_ticket_is_useless_without_the_secret(transport: &str, variables: Variables<'_>) {
    let knowing = |secret| Node::new(&[variables, &[("TFWIRE_SECRET", secret), CHECKSUM]].concat());
    let (server, friend) = (knowing(SECRET), knowing(SECRET));
    // TLS does not start without a secret.
    for stranger in [knowing("another job's"), Node::new(&[])] {
        for (from, to) in [(&stranger, &server), (&server, &stranger)] {
            let error = start(&from.connect(to), Fetch::new("w")).wait().unwrap_err();
            assert!(
                error.code == Code::Unauthenticated && error.message.contains("TFWIRE_SECRET"),
                "{error}"
            );
            assert_eq!(to.drop_parked(), 0);
        }
    }
    let peer = friend.connect(&server);
    [0, 100, 1 << 20].into_iter().for_each(|len| check(&peer, len).unwrap());
    assert_eq!(friend.carriers(), [transport]);
}

#[test]
fn other_jobs_get_one_warning_between_them() {
    let (server, stranger) = (logged("guarded", PLAIN), Node::new(&[]));
    (0..3).for_each(|_| _ = check(&stranger.connect(&server), 1).unwrap_err());
    let warnings = lines_about("guarded refused a connection from 127.0.0.1:");
    assert!(warnings.len() == 1 && warnings[0].contains("another job"), "{warnings:?}");
}

#[test]
fn garbage_and_silence_are_turned_away_and_delay_nobody() {
    let long_timeout = [("TFWIRE_CONNECT_TIMEOUT", "1h")];
    let (server, client) = (Node::new(&long_timeout), Node::new(&[]));
    let call = || TcpStream::connect(server.endpoint.local_address()).unwrap();
    let answer_to = |mut stranger: TcpStream| {
        let mut answer = Vec::new();
        stranger.set_read_timeout(Some(TIMEOUT)).unwrap();
        // What it has sent beyond the first wrong byte resets the connection.
        let ending = stranger.read_to_end(&mut answer).map_err(|error| error.kind());
        assert!(matches!(ending, Ok(_) | Err(ErrorKind::ConnectionReset)), "{ending:?}");
        String::from_utf8_lossy(&answer).into_owned()
    };
    let silent: Vec<_> = (0..50).map(|_| call()).collect();
    for (greeting, expected) in [
        (&b"GET / HTTP/1.1\r\n\r\n"[..], "does not speak tfwire's wire protocol"),
        (b"?", "does not speak tfwire's wire protocol"),
        (b"tfwire\x63\x00", "version 99 of tfwire's wire protocol, and this side version 5"),
        (b"tfwire\x05\x00\x01\x01\x00\x00", "a control message of 257 bytes"),
        (b"tfwire\x05\x00\x01\x00\x00\x00\x07", "it did not start with a handshake"),
        (b"tfwire\x05\x00\x02\x00\x00\x00\x01\x01", "TFWIRE_SECRET"),
    ] {
        let mut stranger = call();
        stranger.write_all(greeting).unwrap();
        let answer = answer_to(stranger);
        assert!(answer.contains(expected), "{answer:?}");
    }
    check(&client.connect(&server), 1).unwrap();
    silent.into_iter().for_each(|stranger| assert_eq!(answer_to(stranger), ""));
}

#[test]
fn a_crowd_of_silent_callers_takes_few_descriptors_and_keeps_no_peer_out() {
    alone(|| {
        let (remote, client) = (Remote::new(PLAIN), Node::new(PLAIN));
        let standing = client.endpoint.connect(&remote.ticket);
        check(&standing, 1).unwrap();
        let _crowd: Vec<_> = (0..600).map(|_| TcpStream::connect(remote.ticket.address()).unwrap()).collect();
        check(&client.endpoint.connect(&remote.ticket), 1).unwrap();
        check(&standing, 1).unwrap();
        assert!(remote.descriptors() < 560);
    });
}

#[test]
fn secret_and_token_never_travel_in_clear_and_under_tls_no_tensor_does() {
    for (variables, is_readable) in [(PLAIN.to_vec(), true), ([PLAIN, &[TLS]].concat(), false)] {
        let (server, client) = (Node::new(&variables), Node::new(&variables));
        let tap = Wiretap::before(&server, None);
        check(&client.endpoint.connect(&tap.ticket), 123_456).unwrap();
        let token = hex::decode(tap.ticket.to_string().split('/').nth(4).unwrap()).unwrap();
        assert!(!tap.has_seen(SECRET.as_bytes()) && !tap.has_seen(&token) && !tap.has_seen(b"node"));
        assert_eq!([tap.has_seen(b"123456"), tap.has_seen(&pattern(123_456, 64))], [is_readable; 2]);
        assert_eq!(server.runtime.settings().variable("TFWIRE_SECRET"), Some("(hidden)"));
    }
}

#[test]
fn a_bit_that_flips_on_the_way_is_found_by_a_checksum_and_by_tls() {
    let damaged = |ours: Variables<'_>, theirs: Variables<'_>| {
        let (server, client) = (Node::new(&[PLAIN, theirs].concat()), Node::new(&[PLAIN, ours].concat()));
        let peer = client.endpoint.connect(&Wiretap::before(&server, Some(500_000)).ticket);
        (check(&peer, 1 << 20).unwrap_err(), check(&peer, 1 << 20))
    };
    // Only the receiver needs the setting.
    let (error, next) = damaged(&[CHECKSUM], &[]);
    assert_eq!((error.code, next), (Code::DataLoss, Ok(())));
    assert!(
        error.message.starts_with(r#"cannot fetch "1048576" from node over tcp: it was damaged"#),
        "{error}"
    );
    let (error, next) = damaged(&[TLS], &[TLS]);
    assert!(error.message.contains("TLS: cannot decrypt") && next.is_err(), "{error}");
}

#[test]
fn tls_is_for_both_sides_and_needs_the_secret() {
    let open = |variables: Variables<'_>| {
        Node::open(runtime(variables), Options::new("node", "127.0.0.1").transport("tcp"))
    };
    assert!(open(&[TLS]).err().unwrap().message.contains("TFWIRE_TCP_TLS needs TFWIRE_SECRET"));
    let (plain, encrypting) = (open(PLAIN).unwrap(), open(&[PLAIN, &[TLS]].concat()).unwrap());
    for peer in [plain.connect(&encrypting), encrypting.connect(&plain)] {
        let error = check(&peer, 1).unwrap_err();
        assert!(error.message.contains("only one side has TFWIRE_TCP_TLS"), "{error}");
    }
}
