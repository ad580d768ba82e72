//! Settings, fall-backs, faults, streams and the end of the process, on the stand-in.

mod ending;
mod faults;
mod opening;
mod settings;
#[path = "../standin/mod.rs"]
mod standin;
mod streams;

use std::collections::HashMap;
use std::sync::mpsc;
use std::{fs, process, thread};

use tfwire_api::{Access, ErrorKind, Provider, Result, Segment, Side};
use tfwire_conformance::{Accelerator, End, Memory, Rig, pattern};
use tfwire_ve::{Device, Settings, Stream, Ve};

use crate::standin::{Backdoor, Folder, Machine, device, open};

const MIB: usize = 1 << 20;
/// The DMA that tries the engine out.
const PROBE: usize = 12;

fn stream() -> Stream {
    Stream::new(device()).unwrap()
}

fn allocate(len: usize) -> Segment {
    device().allocate(len).unwrap().unwrap()
}

/// Queues a write.
fn write(stream: &Stream, mut bytes: Vec<u8>, to: Segment) -> Result<()> {
    // SAFETY: the stream keeps the bytes until it is past the copy.
    let queued = unsafe { stream.copy(bytes.as_mut_slice().into(), to) };
    stream.then(move || drop(bytes));
    queued
}

fn read(stream: &Stream, from: Segment) -> Result<Vec<u8>> {
    let mut bytes = vec![0; from.len];
    // SAFETY: the vector outlives the wait.
    unsafe { stream.copy(from, bytes.as_mut_slice().into()) }?;
    stream.record().wait();
    device().status().map(|()| bytes)
}

fn round_trip(len: usize) -> Result<()> {
    let (stream, memory, bytes) = (stream(), allocate(len), pattern(len as u64, len));
    // SAFETY: the vector outlives the wait.
    unsafe { stream.copy(bytes.as_slice().into(), memory) }?;
    stream.record().wait();
    assert!(read(&stream, memory)? == bytes, "{len} bytes came back changed");
    device().free(memory.data)
}
