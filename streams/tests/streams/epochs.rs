//! Several producers and several readers, over several epochs.

use std::thread;
use std::time::Duration;

use tfwire::{Code, Runtime};
use tfwire_streams::*;

use crate::harness::*;

const ANYWHERE: &str = "wire://127.0.0.1:0";
const LEN: usize = 40_000;

fn send_epoch(publisher: &Publisher, numbers: impl IntoIterator<Item = u32>) {
    numbers.into_iter().for_each(|number| send(publisher, number, LEN, TIMEOUT).unwrap());
    publisher.end_epoch().unwrap();
}

fn read_epoch(reader: &Subscriber) -> Vec<u32> {
    reader.next_epoch();
    let mut numbers = to_the_end(reader);
    numbers.sort_unstable();
    numbers
}

fn pair(runtime: &Runtime, options: &str) -> (Subscriber, Publisher, Publisher) {
    let reader = subscriber(runtime, ANYWHERE, &format!(r#", "producers": 2{options}"#));
    let [first, second] = [(); 2].map(|()| publisher(runtime, &reader.urls()[0], ""));
    (reader, first, second)
}

#[test]
fn an_epoch_waits_for_the_slow_producer_and_holds_nothing_of_the_next() {
    for transport in ["shm", "tcp"] {
        let runtime = runtime(&[("TFWIRE_TRANSPORTS", transport)]);
        let (reader, quick, slow) = pair(&runtime, "");
        (0..3).for_each(|epoch| send_epoch(&quick, [10 * epoch, 10 * epoch + 1]));
        for epoch in 0..3 {
            reader.next_epoch();
            assert_eq!(
                [(); 2].map(|()| next(&reader, TIMEOUT).unwrap()),
                [0, 1].map(|it| Some(10 * epoch + it))
            );
            assert_eq!(next(&reader, BRIEFLY).unwrap_err().code, Code::DeadlineExceeded);
            send_epoch(&slow, [10 * epoch + 2]);
            assert_eq!(to_the_end(&reader), [10 * epoch + 2]);
        }
        assert!(!reader.has_ended() && reader.stats().starved_seconds > 0.5);
        [quick, slow].iter().for_each(close);
        assert!(read_epoch(&reader).is_empty() && reader.has_ended());
        assert_eq!((reader.stats().epochs, carriers(&runtime)), (3, vec![transport.to_owned()]));
    }
}

#[test]
fn a_quick_producer_runs_ahead_only_as_far_as_its_buffer() {
    let runtime = runtime(&[]);
    let reader = subscriber(&runtime, ANYWHERE, r#", "producers": 2"#);
    let quick = publisher(&runtime, &reader.urls()[0], r#", "buffer_bytes": 130000"#);
    send_epoch(&quick, []);
    let sent = (0..100).take_while(|&number| send(&quick, number, LEN, BRIEFLY).is_ok()).count();
    assert_eq!(sent, 3);
    assert!(quick.stats().blocked_seconds > 0.2);

    let slow = publisher(&runtime, &reader.urls()[0], "");
    send_epoch(&slow, [7]);
    assert_eq!(read_epoch(&reader), [7]);
    send_epoch(&quick, []);
    send_epoch(&slow, []);
    assert_eq!(read_epoch(&reader), [0, 1, 2]);
    assert!(reader.stats().blocked_seconds > 0.2);
}

#[test]
fn what_was_left_unread_is_dropped_and_counted() {
    let (reader, first, second) = pair(&runtime(&[]), "");
    for epoch in [0, 10] {
        send_epoch(&first, epoch..epoch + 3);
        send_epoch(&second, epoch + 3..epoch + 5);
    }
    assert!(next(&reader, TIMEOUT).unwrap().unwrap() < 5);
    // Only with `epochs` would it know at once.
    wait(TIMEOUT, |it| first.flush(it)).unwrap();
    assert_eq!(read_epoch(&reader), [10, 11, 12, 13, 14]);
    assert_eq!(reader.stats().dropped, 4);
}

#[test]
fn a_lost_producer_is_an_error_and_its_successor_joins_the_current_epoch() {
    let runtime = runtime(&[]);
    let (reader, stays, dies) = pair(&runtime, "");
    send_epoch(&stays, [0]);
    send_epoch(&dies, [1]);
    assert_eq!(read_epoch(&reader), [0, 1]);
    drop(dies);
    reader.next_epoch();
    assert_eq!(next(&reader, TIMEOUT).unwrap_err().code, Code::Aborted);
    send_epoch(&stays, [10]);
    let successor = publisher(&runtime, &reader.urls()[0], "");
    send_epoch(&successor, [11]);
    assert_eq!(read_epoch(&reader), [10, 11]);
}

#[test]
fn with_skip_the_epochs_and_the_stream_end_without_a_lost_producer() {
    let (reader, stays, dies) = pair(&runtime(&[]), r#", "on_lost": "skip""#);
    send(&dies, 1, LEN, TIMEOUT).unwrap();
    assert_eq!(next(&reader, TIMEOUT).unwrap(), Some(1));
    send_epoch(&stays, [0]);
    send_epoch(&stays, [10]);
    drop(dies);
    assert_eq!(to_the_end(&reader), [0]);
    assert_eq!(read_epoch(&reader), [10]);
    close(&stays);
    assert!(read_epoch(&reader).is_empty() && reader.has_ended());
    assert_eq!(reader.stats().lost_producers, 1);
}

#[test]
fn equal_shares_differ_by_one_at_most_whatever_each_producer_sends() {
    const COUNTS: [[u32; 4]; 4] = [[1, 1, 1, 1], [7, 0, 2, 13], [0, 0, 0, 0], [40, 31, 22, 1]];
    let runtime = runtime(&[]);
    let readers =
        [(); 3].map(|()| subscriber(&runtime, ANYWHERE, r#", "producers": 4, "buffer_bytes": 100000"#));
    let mut urls: Vec<_> = readers.iter().flat_map(Subscriber::urls).collect();
    let numbers = |epoch: usize, producer: usize| {
        (0..COUNTS[epoch][producer]).map(move |index| (1000 * epoch + 100 * producer) as u32 + index)
    };
    thread::scope(|scope| {
        for producer in 0..4 {
            urls.rotate_left(1);
            let sender = publisher(
                &runtime,
                &urls.join(r#"", ""#),
                r#", "equal_shares": true, "buffer_bytes": 90000"#,
            );
            scope.spawn(move || {
                (0..COUNTS.len()).for_each(|epoch| send_epoch(&sender, numbers(epoch, producer)));
                close(&sender);
            });
        }
        // In step, as synchronous trainers read.
        for epoch in 0..COUNTS.len() {
            readers.iter().for_each(Subscriber::next_epoch);
            let mut read = Vec::<u32>::new();
            loop {
                let step: Vec<_> = readers.iter().filter_map(|it| next(it, TIMEOUT).unwrap()).collect();
                read.extend(&step);
                if step.len() < readers.len() {
                    break;
                }
            }
            assert!(readers.iter().all(|it| next(it, TIMEOUT).unwrap().is_none()));
            read.sort_unstable();
            assert_eq!(read, (0..4).flat_map(|producer| numbers(epoch, producer)).collect::<Vec<u32>>());
        }
    });
}

#[test]
fn readers_without_equal_shares_each_see_the_end_of_every_epoch() {
    let runtime = runtime(&[]);
    let sender = publisher(&runtime, ANYWHERE, r#", "bind": true, "readers": 3"#);
    let readers = [(); 3].map(|()| subscriber(&runtime, &sender.urls()[0], r#", "bind": false"#));
    for epoch in [0, 100, 200] {
        send_epoch(&sender, epoch..epoch + 20);
        let mut read: Vec<_> = readers.iter().flat_map(read_epoch).collect();
        read.sort_unstable();
        assert_eq!(read, Vec::from_iter(epoch..epoch + 20));
    }
}

#[test]
fn a_restarted_reader_finds_a_quick_and_a_slow_producer_in_one_epoch() {
    let runtime = runtime(&[]);
    let (reader, quick, slow) = pair(&runtime, "");
    let url = reader.urls().remove(0);
    send_epoch(&quick, [0]);
    send_epoch(&quick, [10]);
    assert_eq!(next(&reader, TIMEOUT).unwrap(), Some(0));
    assert_eq!(next(&reader, BRIEFLY).unwrap_err().code, Code::DeadlineExceeded);
    drop(reader);

    let reader = subscriber(&runtime, &url, r#", "producers": 2"#);
    assert_eq!(next(&reader, BRIEFLY).unwrap_err().code, Code::DeadlineExceeded);
    send_epoch(&slow, [1]);
    send_epoch(&slow, [11]);
    assert_eq!((read_epoch(&reader), read_epoch(&reader)), (vec![1], vec![10, 11]));
}

#[test]
fn a_reader_that_comes_later_joins_the_epoch_of_the_others() {
    let runtime = runtime(&[]);
    let [quick, slow] = [(); 2].map(|()| publisher(&runtime, ANYWHERE, r#", "bind": true"#));
    let urls = [quick.urls(), slow.urls()].concat().join(r#"", ""#);
    let first = subscriber(&runtime, &urls, r#", "bind": false"#);
    send_epoch(&quick, [0]);
    assert_eq!(next(&first, TIMEOUT).unwrap(), Some(0));
    let later = subscriber(&runtime, &urls, r#", "bind": false"#);
    assert_eq!(next(&later, Some(Duration::from_secs(1))).unwrap_err().code, Code::DeadlineExceeded);
    send_epoch(&slow, []);
    assert!(to_the_end(&first).is_empty() && to_the_end(&later).is_empty());
}

#[test]
fn a_wait_says_how_many_producers_have_yet_to_come() {
    let runtime = runtime(&[]);
    let reader = subscriber(&runtime, ANYWHERE, r#", "producers": 3"#);
    close(&publisher(&runtime, &reader.urls()[0], ""));
    let complaint = next(&reader, BRIEFLY).unwrap_err().message;
    assert!(complaint.contains("2 of the 3 that it expects have not connected"), "{complaint}");
}
