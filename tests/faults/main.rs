//! The seeded fault run: `cargo test --workspace --test faults -- [--faults N] [--seed S] [--timeout T] [PATH…]`.
//!
//! On each path three processes fetch from each other, reduce together and stream in a ring, and check
//! every byte. A director harms one of them at a time, and checks what the others report, and when.
//! The seed fixes the faults, the victims and the sizes, though not the timing.

mod director;
mod fault;
mod network;
mod node;
mod process;
mod script;
mod traffic;

use std::time::Duration;
use std::{env, thread};

use crate::director::Director;

/// How the processes of one cluster reach each other.
struct Path {
    name: &'static str,
    transport: &'static str,
    /// Each in a network namespace of its own, or else all on the loopback device.
    is_apart: bool,
    variables: &'static [(&'static str, &'static str)],
}

#[rustfmt::skip]
const PATHS: &[Path] = &[
    Path { name: "loopback/shm", transport: "shm", is_apart: false, variables: &[] },
    Path { name: "loopback/shm-rings", transport: "shm", is_apart: false, variables: &[("TFWIRE_SHM_READS", "0")] },
    Path { name: "loopback/tcp", transport: "tcp", is_apart: false, variables: &[] },
    Path { name: "loopback/ucx", transport: "ucx", is_apart: false, variables: &[("UCX_NET_DEVICES", "lo")] },
    Path { name: "namespaces/tcp", transport: "tcp", is_apart: true, variables: &[] },
    Path { name: "namespaces/tls", transport: "tcp", is_apart: true, variables: &[("TFWIRE_TCP_TLS", "1")] },
    Path { name: "namespaces/zmq", transport: "zmq", is_apart: true, variables: &[] },
    Path { name: "namespaces/ucx", transport: "ucx", is_apart: true, variables: &[("UCX_TLS", "tcp"), ("UCX_NET_DEVICES", "eth0")] },
];

fn main() {
    if let Ok(role) = env::var(node::ROLE) {
        return node::run(serde_json::from_str(&role).unwrap());
    }
    let (mut faults, mut seed, mut timeout, mut names) = (5 * PATHS.len() as u64, 1, 3, Vec::new());
    let mut arguments = env::args().skip(1);
    while let Some(argument) = arguments.next() {
        let setting = match &*argument {
            "--faults" => &mut faults,
            "--seed" => &mut seed,
            "--timeout" => &mut timeout,
            _ => {
                names.extend((!argument.starts_with('-')).then_some(argument));
                continue;
            }
        };
        *setting = arguments.next().and_then(|it| it.parse().ok()).expect("a whole number after the option");
    }
    let is_wanted = |path: &Path| names.is_empty() || names.iter().any(|name| path.name.contains(name));
    let paths: Vec<_> = (0..).zip(PATHS).filter(|(_, path)| is_wanted(path)).collect();
    if paths.is_empty() {
        return;
    }

    network::enter_sandbox();
    let (share, timeout) = (faults.div_ceil(paths.len() as u64), Duration::from_secs(timeout));
    // All at once, since most of the time goes on waiting for timeouts.
    thread::scope(|scope| {
        for &(number, path) in &paths {
            let run =
                move || println!("{}: {}", path.name, Director::new(path, number, seed, timeout).run(share));
            thread::Builder::new()
                .name(format!("{}, seed {seed}", path.name))
                .spawn_scoped(scope, run)
                .unwrap();
        }
    });
    println!("{} faults with seed {seed}: no hang, wrong byte, leak or abort", share * paths.len() as u64);
}
