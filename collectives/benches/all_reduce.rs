//! All-reduce without TensorFlow, between endpoints in one process: the bytes that a rank sends beside
//! the least that it can, and the time for each type.

use std::thread;
use std::time::Instant;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tfwire::{Bytes, Options, Result, Runtime, Settings};
use tfwire_collectives::{Collective, DType, Group, Node, Operation, Reduction};

fn main() -> Result<()> {
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

    println!("ranks  hosts  dtype         bytes       time   most sent by a rank / (2(n-1)/n of the tensor)");
    for hosts in [1, 4, 32] {
        measure(32, hosts, DType::F32, 16 << 20, 3)?;
    }
    measure(2, 1, DType::F32, 4, 2000)?;
    for dtype in [DType::F32, DType::F16, DType::BF16, DType::I32] {
        measure(2, 1, dtype, 64 << 20, 30)?;
    }
    Ok(())
}

fn measure(size: usize, hosts: usize, dtype: DType, len: usize, rounds: usize) -> Result<()> {
    let open = |rank: usize| {
        let host = (rank * hosts / size).to_string();
        let runtime = Runtime::new(Settings::from_variables([("TFWIRE_HOST_ID", &*host)])?);
        Ok((Node::open(&runtime, Options::new(format!("rank {rank}"), "127.0.0.1"), drop)?, runtime))
    };
    let nodes = (0..size).map(open).collect::<Result<Vec<_>>>()?;
    let members: Vec<_> = nodes.iter().map(|(node, _)| node.member().clone()).collect();
    let groups = nodes.iter().map(|(node, _)| Group::form(node, "bench", members.clone()));

    let median_seconds = |group: Group| {
        let data = Bytes::from(vec![1; len]);
        let time = |_| {
            let sum = Collective::new("x", Operation::AllReduce(Reduction::Sum));
            let start = Instant::now();
            group.run(sum.tensor(dtype, [len / dtype.size()], data.clone())).map(|_| start.elapsed())
        };
        let mut times = (0..rounds).map(time).collect::<Result<Vec<_>>>()?;
        times.sort();
        Ok(times[rounds / 2])
    };
    let times = thread::scope(|scope| {
        let ranks: Vec<_> = groups.map(|group| scope.spawn(|| median_seconds(group?))).collect();
        ranks.into_iter().map(|rank| rank.join().expect("a rank panicked")).collect::<Result<Vec<_>>>()
    })?;

    let sent = nodes.iter().map(|(_, runtime)| runtime.stats()["shm"].bytes_sent).max().unwrap_or_default();
    let ratio = sent as f64 / (rounds * 2 * (size - 1) * len) as f64 * size as f64;
    println!("{size:5} {hosts:6}  {:9} {len:9} {:10.2?}   {ratio:.4}", dtype.to_string(), times[0]);
    Ok(())
}
