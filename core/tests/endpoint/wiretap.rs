//! A relay in front of a data port, which records what passes and can damage it.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use tfwire::Ticket;
use tfwire::api::sync::Mutex;

use crate::harness::{Node, with_port};

/// For one connection over tcp, which is two sockets.
pub(crate) struct Wiretap {
    pub(crate) ticket: Ticket,
    recordings: Arc<Mutex<[Vec<u8>; 4]>>,
}

impl Wiretap {
    /// It flips a bit of the byte at `damage` in any stream that is so long.
    pub(crate) fn before(node: &Node, damage: Option<usize>) -> Self {
        let (listener, target) = (TcpListener::bind("127.0.0.1:0").unwrap(), node.endpoint.local_address());
        let ticket = with_port(node.endpoint.ticket(), listener.local_addr().unwrap().port());
        let tap = Self { ticket, recordings: Arc::default() };
        let recordings = tap.recordings.clone();
        thread::spawn(move || {
            for (first, near) in [0, 2].into_iter().zip(listener.incoming().flatten()) {
                let ends = [near, TcpStream::connect(target).unwrap()].map(Arc::new);
                for side in 0..2 {
                    let (from, to, recordings) =
                        (ends[side].clone(), ends[1 - side].clone(), recordings.clone());
                    thread::spawn(move || {
                        relay(&from, &to, |bytes| {
                            let recording = &mut recordings.lock()[first + side];
                            let at = damage.and_then(|at| at.checked_sub(recording.len()));
                            at.and_then(|at| bytes.get_mut(at)).into_iter().for_each(|byte| *byte ^= 1);
                            recording.extend(&*bytes);
                        })
                    });
                }
            }
        });
        tap
    }

    pub(crate) fn has_seen(&self, wanted: &[u8]) -> bool {
        self.recordings.lock().iter().any(|recording| recording.windows(wanted.len()).any(|it| it == wanted))
    }
}

fn relay(mut from: &TcpStream, mut to: &TcpStream, tamper: impl Fn(&mut [u8])) {
    let mut bytes = [0; 1 << 16];
    while let Ok(len @ 1..) = from.read(&mut bytes) {
        tamper(&mut bytes[..len]);
        let _ = to.write_all(&bytes[..len]);
    }
    let _ = to.shutdown(Shutdown::Write);
}
