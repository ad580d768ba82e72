use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tfwire::{Pool, Result, Runtime, Settings};
use tfwire_streams::*;

/// How long anything may take before it counts as a hang.
pub(crate) const TIMEOUT: Option<Duration> = Some(Duration::from_secs(60));
/// For a wait that is expected to come to nothing.
pub(crate) const BRIEFLY: Option<Duration> = Some(Duration::from_millis(300));

pub(crate) fn runtime(variables: &[(&str, &str)]) -> Runtime {
    Runtime::new(Settings::from_variables(variables.iter().copied()).unwrap())
}

pub(crate) fn pool() -> Pool {
    Pool::new(1 << 20)
}

pub(crate) fn read(frames: &[Bytes], format: Option<Format>) -> Result<Element> {
    Ok(decode(frames, format, 1 << 20, &pool())?.1)
}

/// `options` is JSON's fields, each after a comma.
pub(crate) fn subscriber(runtime: &Runtime, url: &str, options: &str) -> Subscriber {
    let subscriber = Subscriber::new(runtime, format!(r#"{{"urls": ["{url}"]{options}}}"#).parse().unwrap());
    subscriber.inspect(|subscriber| subscriber.start().unwrap()).unwrap()
}

pub(crate) fn publisher(runtime: &Runtime, url: &str, options: &str) -> Publisher {
    Publisher::open(runtime, format!(r#"{{"urls": ["{url}"]{options}}}"#).parse().unwrap()).unwrap()
}

/// Sends a number, and `len` bytes that depend on it.
pub(crate) fn send(publisher: &Publisher, number: u32, len: usize, timeout: Option<Duration>) -> Result<()> {
    let (label, filling, shape) = (number.to_le_bytes(), vec![number as u8; len], [len]);
    let arrays =
        [Array::new(0.into(), "uint32", &[], &label)?, Array::new(1.into(), "uint8", &shape, &filling)?];
    wait(timeout, |it| publisher.send(&arrays, it))
}

pub(crate) fn close(publisher: &Publisher) {
    wait(TIMEOUT, |it| publisher.close(it)).unwrap();
}

/// The number of the next element, which is checked to be whole.
pub(crate) fn next(subscriber: &Subscriber, timeout: Option<Duration>) -> Result<Option<u32>> {
    Ok(wait(timeout, |it| subscriber.recv(None, it))?.map(|element| {
        let number = u32::from_le_bytes(element.components[0].data[..].try_into().unwrap());
        assert!(element.components[1].data.iter().all(|&byte| byte == number as u8), "{number} is torn");
        number
    }))
}

pub(crate) fn to_the_end(subscriber: &Subscriber) -> Vec<u32> {
    std::iter::from_fn(|| next(subscriber, TIMEOUT).unwrap()).collect()
}

/// The transports that have delivered bytes.
pub(crate) fn carriers(runtime: &Runtime) -> Vec<String> {
    runtime.stats().into_iter().filter(|(_, it)| it.bytes_received > 0).map(|(name, _)| name).collect()
}

pub(crate) fn eventually(what: &str, holds: impl Fn() -> bool) {
    let deadline = Instant::now() + TIMEOUT.unwrap();
    while !holds() {
        assert!(Instant::now() < deadline, "it never happens that {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

pub(crate) const WIRE: &str = "wire://127.0.0.1:0";
pub(crate) const SIZES: [usize; 5] = [0, 100, 40_000, 3 << 20, 7];

/// A reader's URL, its publisher's scheme, and what carries the bytes.
pub(crate) const PATHS: [(&str, &str, &str); 3] =
    [(WIRE, "wire", "shm"), (WIRE, "wire", "tcp"), ("zpull://127.0.0.1:0", "zpush", "zmtp")];

pub(crate) fn over(carrier: &str) -> tfwire::Runtime {
    runtime(&[("TFWIRE_TRANSPORTS", if carrier == "tcp" { "tcp" } else { "shm" })])
}

pub(crate) fn other_side(reader: &Subscriber, scheme: &str) -> String {
    format!("{scheme}://{}", reader.urls()[0].split_once("://").unwrap().1)
}
