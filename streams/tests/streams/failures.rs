//! Peers that are lost, frozen, mismatched or not authorised.

use std::io::{Read, Write};
use std::net::TcpStream;

use tfwire::Code;
use tfwire_streams::*;

use crate::harness::*;

#[test]
fn a_publisher_that_goes_without_closing_is_an_error_after_its_elements() {
    let runtime = runtime(&[]);
    let reader = subscriber(&runtime, WIRE, r#", "on_error": "skip""#);
    let first = publisher(&runtime, &reader.urls()[0], "");
    send(&first, 1, 1 << 20, TIMEOUT).unwrap();
    wait(TIMEOUT, |it| first.flush(it)).unwrap();
    drop(first);
    assert_eq!(next(&reader, TIMEOUT), Ok(Some(1)));
    let loss = next(&reader, TIMEOUT).unwrap_err();
    assert!(loss.code == Code::Aborted && loss.message.contains(&reader.urls()[0]), "{loss}");

    assert_eq!(next(&reader, BRIEFLY).unwrap_err().code, Code::DeadlineExceeded);
    let second = publisher(&runtime, &reader.urls()[0], "");
    send(&second, 2, 0, TIMEOUT).unwrap();
    close(&second);
    assert_eq!((to_the_end(&reader), next(&reader, TIMEOUT)), (vec![2], Ok(None)));
}

#[test]
fn a_publisher_waits_for_its_reader_to_come_back_but_not_for_ever() {
    let (runtime, short_timeout) = (runtime(&[]), runtime(&[("TFWIRE_CONNECT_TIMEOUT", "1s")]));
    let reader = subscriber(&runtime, WIRE, "");
    let (url, publisher) = (reader.urls().remove(0), publisher(&short_timeout, &reader.urls()[0], ""));
    send(&publisher, 1, 0, TIMEOUT).unwrap();
    assert_eq!(next(&reader, TIMEOUT), Ok(Some(1)));
    drop(reader);

    send(&publisher, 2, 0, TIMEOUT).unwrap();
    let refusal = wait(None, |it| publisher.close(it)).unwrap_err();
    assert!(
        refusal.code == Code::Unavailable && refusal.message.contains("1 element(s) have not been sent"),
        "{refusal}"
    );
    let reader = subscriber(&runtime, &url, "");
    close(&publisher);
    assert_eq!(to_the_end(&reader), [2]);
}

#[test]
fn two_sides_that_do_not_fit_are_told_why() {
    let runtime = runtime(&[]);
    let (wire, zmq) = (subscriber(&runtime, WIRE, ""), subscriber(&runtime, "zpull://127.0.0.1:0", ""));
    for (url, complaint) in [
        (wire.urls().remove(0), "both sides are readers"),
        (other_side(&zmq, "wire"), "does not speak tfwire's wire protocol"),
        (other_side(&wire, "zrpull"), "does not speak the protocol of ZeroMQ"),
        (other_side(&zmq, "zsub"), "its socket is a \"PULL\", and a SUB needs a PUB"),
    ] {
        let lost = subscriber(&runtime, &url, r#", "bind": false"#);
        eventually(complaint, || next(&lost, BRIEFLY).unwrap_err().message.contains(complaint));
    }
}

#[test]
fn a_sender_that_freezes_in_mid_message_gives_its_room_back() {
    let runtime = runtime(&[("TFWIRE_PEER_TIMEOUT", "1s")]);
    let reader = subscriber(&runtime, "tcp://127.0.0.1:0", r#", "buffer_bytes": 1000000"#);
    let mut frozen = TcpStream::connect(&reader.urls()[0]["tcp://".len()..]).unwrap();
    let mut greeting = [0; 64];
    frozen.read_exact(&mut greeting).unwrap();
    let ready = b"\x04\x1a\x05READY\x0bSocket-Type\0\0\0\x04PUSH";
    frozen
        .write_all(&[&greeting[..], ready, b"\x02", &1_000_000u64.to_be_bytes(), b"half"].concat())
        .unwrap();
    eventually("it has the room", || runtime.pool().stats().tensors >= 1_000_000);

    let publisher = publisher(&runtime, &reader.urls()[0], "");
    send(&publisher, 1, 1000, TIMEOUT).unwrap();
    assert_eq!(next(&reader, TIMEOUT), Ok(Some(1)));
}

#[test]
fn only_those_that_know_the_secret_publish_or_read() {
    let knowing = |secret| runtime(&[("TFWIRE_SECRET", secret)]);
    let reader = subscriber(&knowing("ours"), WIRE, "");
    let listening = publisher(&knowing("ours"), WIRE, r#", "bind": true"#);
    send(&listening, 1, 10, TIMEOUT).unwrap();
    for secret in ["theirs", ""] {
        let is_refused = |error: tfwire::Error| error.message.contains("TFWIRE_SECRET");
        let writer = publisher(&knowing(secret), &reader.urls()[0], "");
        send(&writer, 666, 10, TIMEOUT).unwrap();
        eventually("it is refused", || is_refused(wait(BRIEFLY, |it| writer.flush(it)).unwrap_err()));
        let thief = subscriber(&knowing(secret), &listening.urls()[0], r#", "bind": false"#);
        eventually("it is refused", || is_refused(next(&thief, BRIEFLY).unwrap_err()));
    }
    let writer = publisher(&knowing("ours"), &reader.urls()[0], "");
    send(&writer, 2, 10, TIMEOUT).unwrap();
    assert_eq!(next(&reader, TIMEOUT), Ok(Some(2)));
    let friend = subscriber(&knowing("ours"), &listening.urls()[0], r#", "bind": false"#);
    assert_eq!(next(&friend, TIMEOUT), Ok(Some(1)));
}
