//! The flows of one round at one node, each on a thread that checks every byte.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use fastrand::Rng;
use tfwire::api::Segment;
use tfwire::{Code, Fetch, Fetched, Peer, Request, Result};
use tfwire_collectives::{Collective, DType, Group, Operation, Reduction};
use tfwire_conformance::{Memory, pattern};
use tfwire_streams::{Array, Publisher, Subscriber, wait};

use crate::messages::{Flow, NODES, Report};
use crate::node::report;

/// Between steps, outside a burst: several clusters share the cores.
const STEP_INTERVAL: Duration = Duration::from_millis(100);
const BURST: Duration = Duration::from_millis(50);
const BULK: usize = 5 << 20;

pub(crate) struct Traffic {
    seed: u64,
    pace: Arc<Pace>,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct Pace {
    is_over: AtomicBool,
    reports_wanted: AtomicU32,
    burst_until: Mutex<Option<Instant>>,
}

/// Answers "SEED LENGTH".
pub(crate) fn serve(incarnation: u64, request: Request) {
    let (seed, len) = str::from_utf8(request.key()).unwrap().split_once(' ').unwrap();
    let tensor = contents(incarnation, seed.parse().unwrap(), len.parse().unwrap());
    request.reply(incarnation.to_string(), tensor);
}

pub(crate) fn fetch_now(peer: &Peer, fetch: Fetch, cancel_after: Option<Duration>) -> Result<Fetched> {
    let (sender, receiver) = mpsc::channel();
    let id = peer.fetch(fetch, move |result| sender.send(result).unwrap())?;
    if let Some(time) = cancel_after {
        thread::sleep(time);
        peer.cancel(id);
    }
    receiver.recv().expect("a fetch was dropped without completing")
}

/// Different for each incarnation of the sender.
fn contents(incarnation: u64, number: u64, len: usize) -> Vec<u8> {
    pattern(incarnation << 12 | (number & 0xfff), len)
}

/// Inline, in one chunk, or now and then in two.
fn size(random: &mut Rng) -> usize {
    random.usize(..3 << 20) >> [0, 2, 4, 5, 6, 8, 12, 20][random.usize(..8)]
}

/// Back to back, so that on one host a fault finds the others spinning in the arena.
fn count_in_place(group: &Group) -> Result<()> {
    for _ in 0..16 {
        let mut count = [1u8];
        let memory = Segment::from(&mut count[..]);
        let sum = Collective::new("count", Operation::AllReduce(Reduction::Sum));
        // SAFETY: the memory outlives the wait.
        group.run(unsafe { sum.borrowed_tensor(DType::U8, [1], memory).into_memory(memory) })?;
        assert_eq!(count, [NODES as u8], "a wrong byte was reduced");
    }
    Ok(())
}

/// Each rank sends all to the next, by an all-to-all, whose counts travel with the data.
fn pass_round(group: &Group, number: u64, len: usize) -> Result<()> {
    let (rank, mut splits) = (group.rank(), vec![0; NODES]);
    splits[(rank + 1) % NODES] = len as i64;
    let pass = Collective::new("pass", Operation::AllToAll { splits: Some(splits) });
    let passed = group.run(pass.tensor(DType::U8, [len], contents(rank as u64, number, len)))?;
    let sender = (rank + NODES - 1) % NODES;
    assert!(*passed.data == contents(sender as u64, number, len), "a wrong byte was passed on");
    Ok(())
}

impl Traffic {
    pub(crate) fn new(seed: u64) -> Self {
        Self { seed, pace: Arc::default(), threads: Vec::new() }
    }

    pub(crate) fn fetch(&mut self, index: usize, incarnation: u64, peer: Peer, starts_with_bulk: bool) {
        self.spawn(Some(Flow::FetchesFrom(index)), move |number, random| {
            let len = if starts_with_bulk && number == 0 { BULK } else { size(random) };
            let (mut fetch, memory) =
                (Fetch::new(format!("{number} {len}")), random.bool().then(|| Memory::zeroed(len)));
            if let Some(memory) = &memory {
                // SAFETY: the memory outlives the wait.
                fetch = unsafe { fetch.into_memory(memory.segment()) };
            }
            let cancel_after = (random.u32(..4) == 0).then(|| Duration::from_micros(random.u64(..1000)));
            let Fetched { meta, data } = match fetch_now(&peer, fetch, cancel_after) {
                Err(error) if error.code == Code::Cancelled && cancel_after.is_some() => return Ok(false),
                result => result?,
            };
            let arrived = memory.map_or_else(|| data.to_vec(), |memory| memory.bytes());
            assert!(
                meta == incarnation.to_string() && arrived == contents(incarnation, number, len),
                "a wrong byte was fetched"
            );
            Ok(true)
        });
    }

    pub(crate) fn reduce(&mut self, group: Arc<Group>) {
        self.spawn(Some(Flow::Reductions), move |number, random| {
            let len = size(random) / 16;
            let multiple = |factor: usize| {
                let value = |index: usize| ((index + number as usize) * factor) as i32;
                bytemuck::cast_slice::<_, u8>(&(0..len).map(value).collect::<Vec<_>>()).to_vec()
            };
            let sum = Collective::new("sum", Operation::AllReduce(Reduction::Sum));
            let total = group.run(sum.tensor(DType::I32, [len], multiple(1 << group.rank())))?;
            assert!(*total.data == multiple((1 << NODES) - 1), "a wrong byte was reduced");
            count_in_place(&group)?;
            pass_round(&group, number, size(random) / 16)?;
            Ok(true)
        });
    }

    pub(crate) fn publish(&mut self, incarnation: u64, publisher: Publisher) {
        let mut sent = 0;
        self.spawn(None, move |_, random| {
            let bytes = contents(incarnation, sent, 8 + size(random));
            let shape = [bytes.len()];
            let arrays = [Array::new(0.into(), "uint8", &shape, &bytes)?];
            // With no reader, the elements soon fill its buffer.
            sent += u64::from(wait(Some(Duration::ZERO), |it| publisher.send(&arrays, it)).is_ok());
            Ok(true)
        });
    }

    pub(crate) fn read(&mut self, incarnation: u64, reader: Subscriber) {
        let mut received = 0;
        self.spawn(Some(Flow::Stream), move |_, _| {
            let before = received;
            loop {
                let element = match wait(Some(Duration::ZERO), |it| reader.recv(None, it)) {
                    Err(error) if error.code == Code::DeadlineExceeded => return Ok(received > before),
                    element => element?.expect("no publisher closes"),
                };
                let bytes = &element.components[0].data;
                assert!(
                    *bytes == contents(incarnation, received, bytes.len().max(8)),
                    "a wrong byte was streamed"
                );
                received += 1;
            }
        });
    }

    pub(crate) fn report_flows(&self) {
        self.pace.reports_wanted.fetch_add(1, Relaxed);
    }

    pub(crate) fn burst(&self) {
        *self.pace.burst_until.lock().unwrap() = Some(Instant::now() + BURST);
        self.threads.iter().for_each(|it| it.thread().unpark());
    }

    /// It hangs if any operation does.
    pub(crate) fn end(self) {
        self.pace.is_over.store(true, Relaxed);
        self.burst();
        self.threads.into_iter().for_each(|it| it.join().unwrap());
    }

    /// Repeats a step, which says whether it has received anything, until it fails or the round ends.
    fn spawn(
        &mut self,
        flow: Option<Flow>,
        mut step: impl FnMut(u64, &mut Rng) -> Result<bool> + Send + 'static,
    ) {
        // The same at every node, since a reduction's sizes must agree.
        let (pace, mut random) =
            (self.pace.clone(), Rng::with_seed(self.seed << 8 | self.threads.len() as u64));
        self.threads.push(thread::spawn(move || {
            let mut reports = 0;
            for number in (0..).take_while(|_| !pace.is_over.load(Relaxed)) {
                let is_wanted = reports <= pace.reports_wanted.load(Relaxed);
                match (step(number, &mut random), flow) {
                    (Ok(true), Some(flow)) if is_wanted => {
                        reports += 1;
                        report(&Report::Up(flow));
                    }
                    (Ok(_), _) => {}
                    (Err(error), flow) => {
                        assert_ne!(error.code, Code::DataLoss, "{error}");
                        report(&Report::Down(flow.expect("publishing does not fail"), error.message));
                        // What it holds stays open, so that others see the fault and not this end.
                        while !pace.is_over.load(Relaxed) {
                            thread::park();
                        }
                    }
                }
                if pace.burst_until.lock().unwrap().is_none_or(|until| Instant::now() > until) {
                    thread::park_timeout(STEP_INTERVAL);
                }
            }
        }));
    }
}
