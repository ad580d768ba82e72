//! The seeded fault run: `cargo test --workspace --test faults -- [--faults N] [--seed S] [--timeout T] [PATH…]`.
//!
//! On each path three processes fetch from each other, reduce together and stream in a ring, and check
//! every byte. A driver injects a fault into one of them at a time, and checks what the others report, and when.
//! The seed fixes the faults, the victims and the sizes, though not the timing.
//! A `PATH` picks the paths that have it in their name. tests/guest/faults.sh runs those of verbs.

mod driver;
mod fault;
mod messages;
mod network;
mod node;
mod options;
mod paths;
mod process;
mod traffic;

use std::process::ExitCode;
use std::{env, thread};

use crate::driver::Driver;
use crate::options::Options;

fn main() -> ExitCode {
    if let Ok(config) = env::var(node::CONFIG_VARIABLE) {
        node::run(serde_json::from_str(&config).unwrap());
        return ExitCode::SUCCESS;
    }
    // For a runner that lists the tests first. This program has none by name.
    if env::args().any(|it| it == "--list") {
        return ExitCode::SUCCESS;
    }
    match Options::parse(env::args().skip(1)) {
        Ok(options) => run(options),
        Err(problem) => {
            eprintln!("the fault run: {problem}");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}

fn run(Options { faults, seed, timeout, paths }: Options) {
    // The guest has no way out, and its RDMA devices work only in its first namespace.
    if !paths::is_guest() {
        network::enter_sandbox();
    }
    let share = faults.div_ceil(paths.len() as u64);
    // All at once, since most of the time goes on waiting for timeouts. The guest is too slow for that.
    let at_once = if paths::is_guest() { 1 } else { paths.len() };
    for batch in paths.chunks(at_once) {
        thread::scope(|scope| {
            for &(number, path) in batch {
                let run = move || {
                    println!("{}: {}", path.name, Driver::new(path, number, seed, timeout).run(share))
                };
                thread::Builder::new()
                    .name(format!("{}, seed {seed}", path.name))
                    .spawn_scoped(scope, run)
                    .unwrap();
            }
        });
    }
    println!("{} faults with seed {seed}: no hang, wrong byte, leak or abort", share * paths.len() as u64);
}
