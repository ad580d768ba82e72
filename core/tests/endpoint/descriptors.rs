//! A process at its limit on open files.

use std::fs::File;

use tfwire::{Code, Options};

use crate::harness::*;

pub(crate) fn set_limit(soft: u64, hard: u64) {
    // SAFETY: it only reads the limits.
    let status =
        unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: soft, rlim_max: hard }) };
    assert_eq!(status, 0);
}

fn soft_limit() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the result has its place.
    assert_eq!(unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) }, 0);
    limit.rlim_cur
}

/// Opens files until so many descriptors are left.
fn use_all_but(left: usize) -> Vec<File> {
    let mut files: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    files.truncate(files.len() - left);
    files
}

const NAMED: &str = "the process has run out of descriptors: its limit is 200 open files (ulimit -n)";

#[test]
fn the_soft_limit_is_raised_only_when_it_is_about_to_be_reached() {
    alone(|| {
        // Descriptors that were inherited from the tests beside this one would count as near the limit.
        // SAFETY: this process has just started, and nothing in it owns one above 2.
        assert_eq!(unsafe { libc::close_range(3, u32::MAX, 0) }, 0);
        set_limit(128, 4096);
        for transport in ["shm", "tcp"] {
            let [server, client] = [(); 2].map(|()| Node::new(&[("TFWIRE_TRANSPORTS", transport)]));
            check(&client.connect(&server), 1).unwrap();
            assert_eq!(soft_limit(), 128);

            let peers = [(); 100].map(|()| client.connect(&server));
            peers.iter().for_each(|peer| check(peer, 1).unwrap());
            assert!(soft_limit() > 128 && client.carriers() == [transport]);
            drop((server, client));
            set_limit(128, 4096);
        }
    });
}

#[test]
fn a_dialer_at_the_hard_limit_names_it_and_connects_once_there_is_room() {
    alone(|| {
        let remote = Remote::new(&[]);
        let named = || Options::new("near", "127.0.0.1").transport("tcp");
        let client = Node::open(runtime(&[]), named()).unwrap();
        set_limit(200, 200);
        for left in 0..6 {
            let _files = use_all_but(left);
            let error = check(&client.endpoint.connect(&remote.ticket), 1).unwrap_err();
            assert!(
                error.code == Code::ResourceExhausted && error.message.contains(NAMED),
                "{left}: {error}"
            );
            let error = Node::open(client.runtime.clone(), named()).err().unwrap();
            assert!(
                error.code == Code::ResourceExhausted && error.message.contains(NAMED),
                "{left}: {error}"
            );
        }
        check(&client.endpoint.connect(&remote.ticket), 1).unwrap();
    });
}

#[test]
fn a_listener_at_the_hard_limit_tells_its_owner_and_the_caller() {
    let remote = Remote::obeying(&[], |node, _| {
        set_limit(200, 200);
        let request = node.next_parked();
        let files = use_all_but(3);
        request.reply("", "");
        let told = std::sync::OnceLock::new();
        eventually("a caller is turned away", || {
            node.endpoint.check_accepting().is_err_and(|it| told.set(it).is_ok())
        });
        let request = node.next_parked();
        drop(files);
        request.reply("", told.get().unwrap().message.clone());
    });
    let client = Node::new(&[]);
    let standing = client.endpoint.connect(&remote.ticket);
    let ask = || start(&standing, tfwire::Fetch::new("next")).wait().unwrap().data;
    remote.tell("fill up");
    ask();
    let error = check(&client.endpoint.connect(&remote.ticket), 1).unwrap_err();
    assert!(error.message.contains(&format!("at the peer, {NAMED}")), "{error}");
    assert_eq!(String::from_utf8_lossy(&ask()), format!("/job:far cannot accept a connection: {NAMED}"));
    check(&client.endpoint.connect(&remote.ticket), 1).unwrap();
}
