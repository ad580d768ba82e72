//! A task's connection to `tfwire run`, which records the generations of an elastic job.
//!
//! It carries lines of JSON, by way of the launcher's agent on this host.

use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use serde::{Deserialize, Serialize};
use tfwire::{Code, Error, Result};

use super::Generation;
use crate::Member;

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Request<'a> {
    Hello { member: String },
    Propose { generation: &'a Generation, voters: &'a [String] },
}

#[derive(Deserialize)]
struct Announcement {
    generation: Generation,
}

pub(crate) struct Arbiter {
    socket: UnixStream,
}

impl Arbiter {
    /// Introduces this process. The receiver gets the latest generation, and then each new one.
    pub(crate) fn connect(name: &str, own: &Member) -> Result<(Self, Receiver<Generation>)> {
        let socket =
            SocketAddr::from_abstract_name(name).and_then(|address| UnixStream::connect_addr(&address));
        let this = Self { socket: socket.map_err(unreachable)? };
        this.send(&Request::Hello { member: own.to_string() })?;

        let lines = BufReader::new(this.socket.try_clone().map_err(unreachable)?).lines();
        let (sender, generations) = mpsc::channel();
        let read = move || {
            for line in lines.map_while(io::Result::ok) {
                if let Ok(Announcement { generation }) = serde_json::from_str(&line) {
                    let _ = sender.send(generation);
                }
            }
        };
        thread::Builder::new().name("tfwire-launcher".into()).spawn(read).map_err(unreachable)?;
        Ok((this, generations))
    }

    pub(super) fn propose(&self, generation: &Generation, voters: &[String]) -> Result<()> {
        self.send(&Request::Propose { generation, voters })
    }

    /// Ends the reading thread.
    pub(super) fn close(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    fn send(&self, request: &Request<'_>) -> Result<()> {
        let line = serde_json::to_string(request).expect("it is plain data") + "\n";
        (&self.socket).write_all(line.as_bytes()).map_err(unreachable)
    }
}

fn unreachable(cause: io::Error) -> Error {
    Code::FailedPrecondition.because(format!("cannot reach the launcher of this elastic job: {cause}"))
}
