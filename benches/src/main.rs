//! One process serves a tensor and another fetches it, again and again, as TensorFlow's tasks do.
//!
//! The two roles are separate commands so that `mpirun` can start them. `transports.sh` runs them.

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use tfwire::{Bytes, Endpoint, Fetch, Options, Request, Runtime, Settings};

const USAGE: &str = "usage: tfwire-bench serve|serve-huge|fetch TRANSPORT TICKET_FILE BYTES ROUNDS
Start both roles with the same arguments, and a file that does not exist yet. The fetcher prints MB/s.
serve keeps its tensor in malloc's memory, as TensorFlow does, and serve-huge on huge pages.";
/// The least of each. tcp finds its number of streams meanwhile.
const WARM_UP: (usize, Duration) = (3, Duration::from_secs(1));
const TIMEOUT: Duration = Duration::from_secs(60);

type Outcome = Result<(), Box<dyn Error>>;

struct Run<'a> {
    runtime: Runtime,
    transport: &'a str,
    ticket: &'a Path,
    len: usize,
    rounds: usize,
}

fn main() -> ExitCode {
    let outcome = run(&env::args().skip(1).collect::<Vec<_>>());
    outcome
        .inspect_err(|error| eprintln!("tfwire-bench: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run(arguments: &[String]) -> Outcome {
    let [role, transport, ticket, len, rounds] = arguments else { return Err(USAGE.into()) };
    let count = |text: &str| {
        text.parse().ok().filter(|&it| it > 0).ok_or(format!("{text:?} is not a whole number above zero"))
    };
    let runtime = Runtime::new(Settings::from_env()?);
    let run = Run { runtime, transport, ticket: Path::new(ticket), len: count(len)?, rounds: count(rounds)? };
    match role.as_str() {
        "serve" => run.serve(contents(run.len).collect()),
        "serve-huge" => {
            let mut buffer = run.runtime.pool().take(run.len)?;
            buffer.iter_mut().zip(contents(run.len)).for_each(|(place, byte)| *place = byte);
            run.serve(Bytes::from_owner(buffer))
        }
        "fetch" => run.fetch(),
        _ => Err(USAGE.into()),
    }
}

/// Every page is written, as a real tensor's are. Untouched ones would all be the kernel's one zero page.
fn contents(len: usize) -> impl Iterator<Item = u8> {
    (0..=250).cycle().take(len)
}

impl Run<'_> {
    fn open(&self, name: &str, handler: impl FnMut(Request) + Send + 'static) -> tfwire::Result<Endpoint> {
        Endpoint::open(&self.runtime, Options::new(name, "127.0.0.1").transport(self.transport), handler)
    }

    fn serve(&self, tensor: Bytes) -> Outcome {
        let (asked, asker) = mpsc::sync_channel(1);
        let endpoint = self.open("server", move |request| {
            let _ = asked.try_send(request.peer().clone());
            request.reply("", tensor.clone());
        })?;
        fs::write(self.ticket, format!("{}\n", endpoint.ticket()))
            .map_err(|cause| format!("{}: {cause}", self.ticket.display()))?;
        let fetcher = asker.recv_timeout(TIMEOUT).map_err(|_| "nobody came to fetch")?;
        while fetcher.failure().is_none() {
            thread::sleep(Duration::from_millis(100));
        }
        Ok(())
    }

    fn fetch(&self) -> Outcome {
        let endpoint = self.open("fetcher", drop)?;
        let peer = endpoint.connect(&self.await_ticket()?.trim().parse()?);
        let fetch = || -> Result<_, Box<dyn Error>> {
            let (done, fetched) = mpsc::channel();
            peer.fetch(Fetch::new("tensor").timeout(TIMEOUT), move |result| _ = done.send(result))?;
            Ok(fetched.recv()??.data)
        };
        let (start, mut warm_up) = (Instant::now(), 0);
        while warm_up < WARM_UP.0 || start.elapsed() < WARM_UP.1 {
            fetch()?;
            warm_up += 1;
        }

        let start = Instant::now();
        (1..self.rounds).try_for_each(|_| fetch().map(drop))?;
        let (last, seconds) = (fetch()?, start.elapsed().as_secs_f64());

        let counted = self.runtime.stats().get(self.transport).map(|stats| stats.bytes_received);
        if !last.iter().copied().eq(contents(self.len)) {
            return Err("the tensor that arrived is not the one expected".into());
        } else if counted != Some(((warm_up + self.rounds) * self.len) as u64) {
            return Err(format!("the bytes were not counted on {}", self.transport).into());
        }
        println!("{:.1}", (self.rounds * self.len) as f64 / seconds / 1e6);
        Ok(())
    }

    fn await_ticket(&self) -> Result<String, String> {
        let deadline = Instant::now() + TIMEOUT;
        while Instant::now() < deadline {
            match fs::read_to_string(self.ticket) {
                Ok(ticket) if ticket.ends_with('\n') => return Ok(ticket),
                _ => thread::sleep(Duration::from_millis(10)),
            }
        }
        Err(format!("no server wrote {}", self.ticket.display()))
    }
}
