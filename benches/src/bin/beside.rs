//! Times a 4-byte all-reduce between two ranks, while the same group reduces 64 MiB again and again.
//!
//! `beside RANK FOLDER`, once for each rank, with an empty folder. `link.sh` runs them.

use std::error::Error;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use tfwire::{Bytes, Options, Runtime, Settings};
use tfwire_collectives::{Collective, DType, Group, Member, Node, Operation, Reduction};

const BULK: usize = 64 << 20;
const WARM_UP: usize = 200;
const SAMPLES: usize = 2000;
const GAP: Duration = Duration::from_millis(1);

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

fn main() -> Outcome<()> {
    let [_, rank, folder] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: beside RANK FOLDER".into());
    };
    let runtime = Runtime::new(Settings::from_env()?);
    let node = Node::open(&runtime, Options::new(rank, "127.0.0.1").transport("tcp"), drop)?;
    fs::write(Path::new(folder).join(rank), format!("{}\n", node.member()))?;
    let members = ["0", "1"].iter().map(|rank| await_member(&Path::new(folder).join(rank)));
    let group = Group::form(&node, "beside", members.collect::<Outcome<_>>()?)?;

    let is_over = AtomicBool::new(false);
    let (times, speed) = thread::scope(|scope| {
        let bulk = scope.spawn(|| reduce_until(&group, &is_over));
        let times = time_small(&group);
        is_over.store(true, Relaxed);
        (times, bulk.join().expect("it does not panic"))
    });
    let (times, speed) = (times?, speed?);
    if group.rank() == 0 {
        let percentile = |share: usize| times[times.len() * share / 100].as_secs_f64() * 1e3;
        println!(
            "median {:.2} ms, 99th percentile {:.2} ms, beside {speed:.1} MB/s",
            percentile(50),
            percentile(99)
        );
    }
    Ok(())
}

fn sum(name: &str, data: Bytes) -> Collective {
    Collective::new(name, Operation::AllReduce(Reduction::Sum)).tensor(DType::U8, [data.len()], data)
}

/// Sorted.
fn time_small(group: &Group) -> Outcome<Vec<Duration>> {
    let mut times = Vec::new();
    for _ in 0..WARM_UP + SAMPLES {
        thread::sleep(GAP);
        let start = Instant::now();
        group.run(sum("small", Bytes::from_static(&[1; 4])))?;
        times.push(start.elapsed());
    }
    times.drain(..WARM_UP);
    times.sort();
    Ok(times)
}

/// Returns MB/s.
fn reduce_until(group: &Group, is_over: &AtomicBool) -> Outcome<f64> {
    let (tensor, start, mut rounds) = (Bytes::from(vec![1; BULK]), Instant::now(), 0);
    // The ranks must agree on the last round.
    while group.run(sum("over", vec![u8::from(is_over.load(Relaxed))].into()))?.data[0] < 2 {
        group.run(sum("bulk", tensor.clone()))?;
        rounds += 1;
    }
    Ok((rounds * BULK) as f64 / start.elapsed().as_secs_f64() / 1e6)
}

fn await_member(file: &Path) -> Outcome<Member> {
    let deadline = Instant::now() + Duration::from_secs(60);
    while Instant::now() < deadline {
        match fs::read_to_string(file) {
            Ok(member) if member.ends_with('\n') => return Ok(member.trim().parse()?),
            _ => thread::sleep(Duration::from_millis(10)),
        }
    }
    Err(format!("no rank wrote {}", file.display()).into())
}
