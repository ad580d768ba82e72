//! Who gets which element, how much waits where, and how a stream ends.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;

use tfwire::Code;
use tfwire_streams::*;

use crate::harness::*;

const WIRE: &str = "wire://127.0.0.1:0";
const SIZES: [usize; 5] = [0, 100, 40_000, 3 << 20, 7];

/// A reader's URL, its publisher's scheme, and what carries the bytes.
const PATHS: [(&str, &str, &str); 3] =
    [(WIRE, "wire", "shm"), (WIRE, "wire", "tcp"), ("zpull://127.0.0.1:0", "zpush", "zmtp")];

fn over(carrier: &str) -> tfwire::Runtime {
    runtime(&[("TFWIRE_TRANSPORTS", if carrier == "tcp" { "tcp" } else { "shm" })])
}

fn other_side(reader: &Subscriber, scheme: &str) -> String {
    format!("{scheme}://{}", reader.urls()[0].split_once("://").unwrap().1)
}

#[test]
fn elements_of_any_size_arrive_in_order() {
    for (url, scheme, carrier) in PATHS {
        let runtime = over(carrier);
        let reader = subscriber(&runtime, url, r#", "buffer_bytes": 1000000"#);
        let publisher = publisher(&runtime, &other_side(&reader, scheme), "");
        thread::scope(|scope| {
            scope.spawn(|| {
                (0..200).for_each(|n| send(&publisher, n, SIZES[n as usize % 5], PATIENCE).unwrap());
                close(&publisher);
            });
            (0..200).for_each(|n| assert_eq!(next(&reader, PATIENCE), Ok(Some(n))));
        });
        assert_eq!(carriers(&runtime), [carrier]);
    }
}

#[test]
fn many_publishers_give_each_element_to_one_of_many_readers() {
    for readers_listen in [true, false] {
        let (runtime, ports) = (runtime(&[]), |urls: Vec<String>| {
            let ports = Vec::from_iter(urls.iter().map(|url| url.rsplit_once(':').unwrap().1));
            format!("wire://127.0.0.1:{{{}}}", ports.join(","))
        });
        let small = r#", "buffer_bytes": 4000000"#;
        let (readers, publishers): ([_; 3], [_; 3]) = if readers_listen {
            let readers =
                [(); 3].map(|()| subscriber(&runtime, WIRE, &format!(r#"{small}, "producers": 3"#)));
            let urls = ports(readers.iter().flat_map(Subscriber::urls).collect());
            (readers, [(); 3].map(|()| publisher(&runtime, &urls, "")))
        } else {
            let publishers = [(); 3].map(|()| publisher(&runtime, WIRE, r#", "bind": true, "readers": 3"#));
            let urls = ports(publishers.iter().flat_map(Publisher::urls).collect());
            ([(); 3].map(|()| subscriber(&runtime, &urls, &format!(r#"{small}, "bind": false"#))), publishers)
        };
        let shares = thread::scope(|scope| {
            for (first, publisher) in (0..).step_by(150).zip(&publishers) {
                scope.spawn(move || {
                    (first..first + 150)
                        .for_each(|n| send(publisher, n, SIZES[n as usize % 5], PATIENCE).unwrap());
                    close(publisher);
                });
            }
            readers.each_ref().map(|reader| scope.spawn(|| to_the_end(reader))).map(|it| it.join().unwrap())
        });
        for (share, source) in shares.iter().flat_map(|share| (0..3).map(move |source| (share, source))) {
            assert!(share.iter().filter(|&n| n / 150 == source).is_sorted());
        }
        let mut all = shares.concat();
        all.sort_unstable();
        assert_eq!(all, Vec::from_iter(0..450));
    }
}

#[test]
fn fast_publishers_and_a_stalled_reader_stay_under_their_caps() {
    const LEN: usize = (1 << 20) - 4096;
    for (url, scheme, carrier) in PATHS {
        let (here, there) = (over(carrier), [(); 3].map(|()| over(carrier)));
        let reader = subscriber(&here, url, r#", "buffer_bytes": 8388608"#);
        let open = |runtime| publisher(runtime, &other_side(&reader, scheme), r#", "buffer_bytes": 4194304"#);
        let (publishers, mut sent) = (there.each_ref().map(open), 0);
        for (publisher, runtime) in publishers.iter().zip(&there) {
            let refusal = loop {
                match send(publisher, sent, LEN, BRIEFLY) {
                    Ok(()) if sent < 200 => sent += 1,
                    outcome => break outcome.unwrap_err(),
                }
            };
            assert_eq!(refusal.code, Code::DeadlineExceeded, "{refusal}");
            assert!(runtime.pool().stats().tensors <= 4 << 20);
        }
        let held = || here.pool().stats().tensors + ((reader.stats().shared as usize) << 20);
        eventually("the reader is full", || held() >= 8 << 20);
        assert!(held() < (8 << 20) + 8192, "{}", held());

        let mut numbers = Vec::from_iter((0..sent).map(|_| next(&reader, PATIENCE).unwrap().unwrap()));
        numbers.sort_unstable();
        assert_eq!(numbers, Vec::from_iter(0..sent));
    }
}

#[test]
fn a_stalled_reader_holds_up_neither_the_others_nor_the_end() {
    let runtime = runtime(&[]);
    let publisher = publisher(&runtime, WIRE, r#", "bind": true, "readers": 2"#);
    let stalled = subscriber(&runtime, &publisher.urls()[0], r#", "bind": false, "buffer_elements": 2"#);
    (0..50).for_each(|n| send(&publisher, n, 1000, PATIENCE).unwrap());
    eventually("the first has its fill", || runtime.stats()["shm"].bytes_received > 2000);
    let busy = subscriber(&runtime, &publisher.urls()[0], r#", "bind": false"#);
    close(&publisher);
    assert_eq!((to_the_end(&stalled), to_the_end(&busy)), (vec![0, 1], Vec::from_iter(2..50)));
}

#[test]
fn a_publisher_that_goes_without_closing_is_an_error_after_its_elements() {
    let runtime = runtime(&[]);
    let reader = subscriber(&runtime, WIRE, r#", "on_error": "skip""#);
    let first = publisher(&runtime, &reader.urls()[0], "");
    send(&first, 1, 1 << 20, PATIENCE).unwrap();
    wait(PATIENCE, |it| first.flush(it)).unwrap();
    drop(first);
    assert_eq!(next(&reader, PATIENCE), Ok(Some(1)));
    let loss = next(&reader, PATIENCE).unwrap_err();
    assert!(loss.code == Code::Aborted && loss.message.contains(&reader.urls()[0]), "{loss}");

    assert_eq!(next(&reader, BRIEFLY).unwrap_err().code, Code::DeadlineExceeded);
    let second = publisher(&runtime, &reader.urls()[0], "");
    send(&second, 2, 0, PATIENCE).unwrap();
    close(&second);
    assert_eq!((to_the_end(&reader), next(&reader, PATIENCE)), (vec![2], Ok(None)));
}

#[test]
fn a_publisher_waits_for_its_reader_to_come_back_but_not_for_ever() {
    let (runtime, impatient) = (runtime(&[]), runtime(&[("TFWIRE_CONNECT_TIMEOUT", "1s")]));
    let reader = subscriber(&runtime, WIRE, "");
    let (url, publisher) = (reader.urls().remove(0), publisher(&impatient, &reader.urls()[0], ""));
    send(&publisher, 1, 0, PATIENCE).unwrap();
    assert_eq!(next(&reader, PATIENCE), Ok(Some(1)));
    drop(reader);

    send(&publisher, 2, 0, PATIENCE).unwrap();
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
fn a_message_over_the_limit_takes_no_memory_and_the_stream_goes_on() {
    for (url, scheme, carrier) in PATHS {
        let (here, there) = (over(carrier), over(carrier));
        let reader = subscriber(&here, url, r#", "max_message_bytes": 100000"#);
        let publisher = publisher(&there, &other_side(&reader, scheme), "");
        [(1, 10), (2, 8 << 20), (3, 10)]
            .into_iter()
            .for_each(|(n, len)| send(&publisher, n, len, PATIENCE).unwrap());
        assert_eq!(next(&reader, PATIENCE), Ok(Some(1)));
        let refusal = next(&reader, PATIENCE).unwrap_err();
        assert!(
            refusal.code == Code::ResourceExhausted && refusal.message.contains("limit is 100000"),
            "{refusal}"
        );
        assert_eq!(next(&reader, PATIENCE), Ok(Some(3)));
        assert!(here.pool().stats().idle < 1 << 20);
    }
}

#[test]
fn subscribers_that_share_a_stream_lose_nothing_between_them() {
    let (runtime, shared) = (runtime(&[]), r#", "shared_as": "one dataset""#);
    let keeper = subscriber(&runtime, WIRE, shared);
    for epoch in [0, 10] {
        let publisher = publisher(&runtime, &keeper.urls()[0], "");
        (epoch..epoch + 3).for_each(|n| send(&publisher, n, 0, PATIENCE).unwrap());
        close(&publisher);
    }
    assert_eq!(next(&subscriber(&runtime, WIRE, shared), PATIENCE), Ok(Some(0)));
    assert_eq!(to_the_end(&subscriber(&runtime, WIRE, shared)), [1, 2]);
    assert_eq!(next(&keeper, PATIENCE), Ok(None));
    assert_eq!(to_the_end(&subscriber(&runtime, WIRE, shared)), [10, 11, 12]);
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
    send(&publisher, 1, 1000, PATIENCE).unwrap();
    assert_eq!(next(&reader, PATIENCE), Ok(Some(1)));
}

#[test]
fn only_those_that_know_the_secret_publish_or_read() {
    let knowing = |secret| runtime(&[("TFWIRE_SECRET", secret)]);
    let reader = subscriber(&knowing("ours"), WIRE, "");
    let listening = publisher(&knowing("ours"), WIRE, r#", "bind": true"#);
    send(&listening, 1, 10, PATIENCE).unwrap();
    for secret in ["theirs", ""] {
        let is_refused = |error: tfwire::Error| error.message.contains("TFWIRE_SECRET");
        let writer = publisher(&knowing(secret), &reader.urls()[0], "");
        send(&writer, 666, 10, PATIENCE).unwrap();
        eventually("it is refused", || is_refused(wait(BRIEFLY, |it| writer.flush(it)).unwrap_err()));
        let thief = subscriber(&knowing(secret), &listening.urls()[0], r#", "bind": false"#);
        eventually("it is refused", || is_refused(next(&thief, BRIEFLY).unwrap_err()));
    }
    let writer = publisher(&knowing("ours"), &reader.urls()[0], "");
    send(&writer, 2, 10, PATIENCE).unwrap();
    assert_eq!(next(&reader, PATIENCE), Ok(Some(2)));
    let friend = subscriber(&knowing("ours"), &listening.urls()[0], r#", "bind": false"#);
    assert_eq!(next(&friend, PATIENCE), Ok(Some(1)));
}

#[test]
fn sixty_four_publishers_do_not_push_a_slow_reader_over_its_cap() {
    const CAP: usize = 4 << 20;
    for carrier in ["shm", "tcp"] {
        let (near, far) = (over(carrier), over(carrier));
        let reader = subscriber(&near, WIRE, &format!(r#", "buffer_bytes": {CAP}, "producers": 64"#));
        let (url, mut most, mut count) = (&reader.urls()[0], 0, 0);
        thread::scope(|scope| {
            for number in 0..64 {
                let writer = publisher(&far, url, "");
                scope.spawn(move || {
                    (0..4).for_each(|_| send(&writer, number, 500_000, PATIENCE).unwrap());
                    close(&writer);
                });
            }
            while next(&reader, PATIENCE).unwrap().is_some() {
                thread::sleep(std::time::Duration::from_millis(3));
                (most, count) = (most.max(near.pool().stats().tensors), count + 1);
            }
        });
        // The pool rounds a size up by at most a quarter.
        assert!((1..=CAP * 5 / 4).contains(&most), "{most} bytes");
        assert_eq!((count, carriers(&near)), (256, vec![carrier.to_owned()]));
    }
}
