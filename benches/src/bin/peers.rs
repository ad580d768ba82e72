//! One endpoint serves 2 peers and then 64, which all fetch as fast as they can.
//!
//! The peers are endpoints of one other process, so that they cost no more than they must.

use std::error::Error;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use tfwire::{Bytes, Endpoint, Fetch, Options, Peer, Request, Runtime, Settings};

const SIZES: [usize; 3] = [4 << 10, 1 << 20, 16 << 20];
const CROWDS: [usize; 2] = [2, 64];
const TURNS: usize = 3;
const SPELL: Duration = Duration::from_millis(600);

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

fn main() -> Outcome {
    let runtime = Runtime::new(Settings::from_env()?);
    match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [transport, ticket, peers, len] => fetch(&runtime, transport, ticket, peers.parse()?, len.parse()?),
        _ => compare(&runtime),
    }
}

fn open(
    runtime: &Runtime,
    transport: &str,
    serve: impl FnMut(Request) + Send + 'static,
) -> Outcome<Endpoint> {
    Ok(Endpoint::open(runtime, Options::new("node", "127.0.0.1").transport(transport), serve)?)
}

fn compare(runtime: &Runtime) -> Outcome {
    println!("| Transport | Tensor | MB/s to 2 peers | To 64 | Ratio | The server's threads |");
    println!("|---|---|---|---|---|---|");
    for (transport, len) in ["shm", "tcp"].into_iter().flat_map(|it| SIZES.map(|len| (it, len))) {
        let tensor = Bytes::from(vec![7; len]);
        let server = open(runtime, transport, move |request| request.reply("", tensor.clone()))?;
        let (mut speeds, mut threads) = ([[0.0; TURNS]; 2], [0; 2]);
        for (turn, crowd) in (0..TURNS).flat_map(|turn| [(turn, 0), (turn, 1)]) {
            let arguments =
                [transport.into(), server.ticket().to_string(), CROWDS[crowd].to_string(), len.to_string()];
            let peers = Command::new(env::current_exe()?).args(arguments).stdout(Stdio::piped()).spawn()?;
            thread::sleep(2 * SPELL);
            threads[crowd] = threads[crowd].max(fs::read_dir("/proc/self/task")?.count());
            speeds[crowd][turn] = String::from_utf8(peers.wait_with_output()?.stdout)?.trim().parse()?;
        }
        let [few, many] =
            speeds.map(|mut speeds: [f64; TURNS]| (speeds.sort_by(f64::total_cmp), speeds[TURNS / 2]).1);
        let (size, ratio, [first, second]) = (len >> 10, 100.0 * many / few, threads);
        println!("| {transport} | {size} KiB | {few:.0} | {many:.0} | {ratio:.0}% | {first} and {second} |");
    }
    Ok(())
}

/// Prints millions of bytes a second, after a warm-up.
fn fetch(runtime: &Runtime, transport: &str, ticket: &str, peers: usize, len: usize) -> Outcome {
    let endpoints = (0..peers).map(|_| open(runtime, transport, drop)).collect::<Outcome<Vec<_>>>()?;
    let arrived = Arc::new(AtomicU64::new(0));
    for endpoint in &endpoints {
        keep_fetching(endpoint.connect(&ticket.parse()?), len, arrived.clone());
    }
    thread::sleep(2 * SPELL);
    let carried = || runtime.stats()[transport].bytes_received;
    let (before, start) = (carried(), Instant::now());
    thread::sleep(2 * SPELL);
    println!("{}", (carried() - before) as f64 / start.elapsed().as_secs_f64() / 1e6);
    (arrived.load(Relaxed) > 0).then_some(()).ok_or_else(|| "no tensor arrived".into())
}

fn keep_fetching(peer: Peer, len: usize, arrived: Arc<AtomicU64>) {
    let _ = peer.clone().fetch(Fetch::new("tensor"), move |result| {
        if result.is_ok_and(|tensor| tensor.data.len() == len && tensor.data[len - 1] == 7) {
            arrived.fetch_add(1, Relaxed);
            keep_fetching(peer, len, arrived);
        }
    });
}
