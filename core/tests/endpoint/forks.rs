//! A forked child has the parent's memory and descriptors, and none of its threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use tfwire::{Code, Fetch, Options};

use crate::harness::*;
use crate::paths::{on_every_path, scaled};

on_every_path!(
    children_come_and_go_in_mid_transfer,
    a_child_does_not_hide_its_parents_death,
    children_of_a_busy_process_open_their_own
);

/// Runs `child` in a fork, which exits with 0 if that returns true.
fn fork(child: impl FnOnce() -> bool) -> libc::pid_t {
    // SAFETY: the child never returns into the harness, and glibc's allocator is safe after a fork.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(i32::from(!catch_unwind(AssertUnwindSafe(child)).unwrap_or(false))),
            pid => pid,
        }
    }
}

fn status_of(child: libc::pid_t) -> i32 {
    let mut status = -1;
    // SAFETY: the child is ours.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    status
}

fn children_come_and_go_in_mid_transfer(transport: &str, variables: Variables<'_>) {
    alone(|| {
        let (server, client) = (Node::new(variables), Node::new(variables));
        let peer = client.connect(&server);
        for len in (1..=10).map(|it| scaled(it << 20)) {
            let moving = start(&peer, Fetch::new(len.to_string()));
            let child = fork(|| {
                let refusal = peer.fetch(Fetch::new("1"), drop);
                peer.close();
                client.endpoint.close();
                server.endpoint.close();
                refusal.is_err_and(|error| error.message.contains("fork"))
            });
            assert_eq!(status_of(child), 0);
            assert!(*moving.wait().unwrap().data == tfwire_conformance::pattern(len as u64, len));
        }
        check(&client.connect(&server), 1).unwrap();
        assert_eq!(client.carriers(), [transport]);
    });
}

/// Each child uses its parent's runtime, while the parent's threads are in and out of its locks.
fn children_of_a_busy_process_open_their_own(transport: &str, variables: Variables<'_>) {
    alone(|| {
        let (server, client, is_done) = (Node::new(variables), Node::new(variables), AtomicBool::new(false));
        let peer = client.connect(&server);
        let mut inherited = Some(start(&peer, Fetch::new("300000")).wait().unwrap());
        let mut child = || {
            // SAFETY: it only ends a child that hangs.
            unsafe { libc::alarm(TIMEOUT.as_secs() as _) };
            inherited = None;
            let own = Node::open(client.runtime.clone(), Options::new("child", "localhost"));
            if transport == "ucx" {
                return own.is_err_and(|error| error.message.contains("does not work in a forked child"));
            }
            let own = own.unwrap();
            check(&own.connect(&server), 2 << 20).unwrap();
            own.runtime.stats()[transport].bytes_received == 2 << 20
        };
        let statuses = thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    check(&peer, 70_000).unwrap();
                }
            });
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    drop((client.runtime.pool().take(1000), client.runtime.stats()));
                }
            });
            let statuses: Vec<_> =
                (0..12).map(|_| status_of(fork(&mut child))).take_while(|&it| it == 0).collect();
            is_done.store(true, Relaxed);
            statuses
        });
        assert_eq!(statuses.len(), 12, "a child hung or failed");
    });
}

fn a_child_does_not_hide_its_parents_death(transport: &str, variables: Variables<'_>) {
    let remote = Remote::obeying(variables, |_, _| {
        // SAFETY: the child waits for the test to close its end of the pipe, and the parent ends.
        unsafe {
            fork(|| libc::read(0, [0u8].as_mut_ptr().cast(), 1) == 0);
            libc::raise(libc::SIGKILL);
        }
    });
    let client = Node::new(&[variables, &[("TFWIRE_PEER_TIMEOUT", "1h")]].concat());
    let peer = client.endpoint.connect(&remote.ticket);
    check(&peer, 1).unwrap();
    let (parked, asked) = (start(&peer, Fetch::new("never")), Instant::now());
    remote.tell("fork, and die");
    assert_eq!((parked.wait().unwrap_err().code, peer.transport()), (Code::Unavailable, Some(transport)));
    assert!(asked.elapsed() < Duration::from_secs(5));
    eventually("its port is free", || std::net::TcpListener::bind(remote.ticket.address()).is_ok());
}
