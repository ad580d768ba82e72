//! A peer in another process: the test binary runs itself again, for the same test.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{self, Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use tfwire_api::Side;

use crate::end::{End, TIMEOUT};
use crate::rig::{Rig, await_connection, for_link};

const PARENT: &str = "TFWIRE_CONFORMANCE_PARENT";

/// Kills the process when dropped.
struct ChildGuard(Child);

impl Drop for ChildGuard {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Runs `there` in another process and `here` in this one, which gets a function that kills it.
pub(crate) fn across(
    rig: &Rig,
    there: fn(&Rig, &mut End),
    here: impl FnOnce(&mut End, Box<dyn FnOnce() + '_>),
) {
    if !rig.separate_processes {
        return across_threads(rig, there, here);
    }
    if let Ok(parent) = env::var(PARENT) {
        let mut end = connect(rig, Side::Dialer, || TcpStream::connect(&parent).unwrap());
        there(rig, &mut end);
        let deadline = Instant::now() + TIMEOUT;
        while Instant::now() < deadline && end.idle() {}
        process::exit(0);
    }
    let listener = TcpListener::bind((rig.address, 0)).unwrap();
    let peer = ChildGuard(rerun(PARENT, &listener.local_addr().unwrap().to_string()).spawn().unwrap());
    let mut end = connect(rig, Side::Listener, || accept(&listener));
    here(&mut end, Box::new(|| drop(peer)));
}

fn across_threads(rig: &Rig, there: fn(&Rig, &mut End), here: impl FnOnce(&mut End, Box<dyn FnOnce() + '_>)) {
    let (mut far, mut near) = rig.pair();
    let (stop, stopped) = std::sync::mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            there(rig, &mut far);
            let running = || stopped.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty);
            while running() && far.idle() {}
        });
        here(&mut near, Box::new(|| drop(stop)));
        near.close();
    });
}

/// Runs `test` in a process of its own, where no other test opens or closes anything.
pub(crate) fn alone(rig: &Rig, test: impl FnOnce()) {
    const ALONE: &str = "TFWIRE_CONFORMANCE_ALONE";
    if env::var_os(ALONE).is_some() || !rig.separate_processes {
        return test();
    }
    assert!(rerun(ALONE, "1").status().unwrap().success(), "the test failed in its own process");
}

/// The command that runs the current test again, with one more variable.
fn rerun(variable: &str, value: &str) -> Command {
    let test = thread::current().name().expect("the harness names the thread after the test").to_owned();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", &test, "--nocapture"]).env(variable, value).stdout(Stdio::null());
    command
}

fn accept(listener: &TcpListener) -> TcpStream {
    listener.set_nonblocking(true).unwrap();
    let deadline = Instant::now() + TIMEOUT;
    loop {
        match listener.accept() {
            Ok((socket, _)) => return socket,
            Err(error) => assert!(Instant::now() < deadline, "the other process never came: {error}"),
        }
        thread::sleep(Duration::from_millis(2));
    }
}

/// Exchanges offers over a socket from `socket`, and connects.
fn connect(rig: &Rig, side: Side, socket: impl Fn() -> TcpStream) -> End {
    let transport = rig.open();
    let mut end = End::new(&*transport, side);
    let mut control = socket();
    let offer = end.link.offer().unwrap();
    control.write_all(&[&offer.len().to_ne_bytes()[..], &offer].concat()).unwrap();
    let mut len = 0usize.to_ne_bytes();
    control.read_exact(&mut len).unwrap();
    let mut theirs = vec![0; usize::from_ne_bytes(len)];
    control.read_exact(&mut theirs).unwrap();

    end.link
        .connect(&theirs, transport.needs_socket().then(|| for_link(socket())))
        .expect("the offer is taken");
    await_connection(&mut [&mut end]);
    // As in the core, nothing is posted until both sides are connected.
    control.write_all(&[1]).unwrap();
    control.read_exact(&mut [0]).unwrap();
    end
}
