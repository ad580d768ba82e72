//! Opening sockets. Looking up a name can block for long, so each dial has a short-lived thread.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::Command;
use super::channel::attach;
use super::interfaces::dial_from;
use super::socket::lost;
use crate::address::dial;
use crate::mailbox::Mailbox;
use crate::{Code, Peer, Result, Ticket, descriptors};

#[derive(Clone)]
pub(crate) struct Dialer {
    pub(crate) control: Arc<Mailbox<Command>>,
    pub(crate) timeout: Duration,
}

impl Dialer {
    /// Opens the control socket to a peer.
    pub(crate) fn dial(&self, peer: Peer, ticket: Ticket) {
        self.open(peer, ticket, true);
    }

    /// As `dial`, for the second and last attempt.
    pub(super) fn dial_again(&self, peer: Peer, ticket: Ticket) {
        self.open(peer, ticket, false);
    }

    fn open(&self, peer: Peer, ticket: Ticket, is_first: bool) {
        let (address, timeout) = ((ticket.host.clone(), ticket.port), self.timeout);
        let report = move |socket| Command::Dialed { peer, ticket, socket, is_first };
        self.spawn(move || dial(address, timeout), report);
    }

    /// Opens the socket for a link, perhaps from one of this machine's addresses.
    pub(super) fn attach(&self, source: Option<IpAddr>, address: io::Result<SocketAddr>, number: u64) {
        let timeout = self.timeout;
        let open = move || {
            let mut socket = match source {
                Some(source) => dial_from(source, address?, timeout)?,
                None => dial(address?, timeout)?,
            };
            socket.write_all(&attach(number))?;
            Ok(socket)
        };
        self.spawn(open, move |socket| Command::Attached { number, socket });
    }

    fn spawn(
        &self,
        open: impl FnOnce() -> io::Result<TcpStream> + Send + 'static,
        report: impl FnOnce(Result<TcpStream>) -> Command + Clone + Send + 'static,
    ) {
        let connect = move || {
            descriptors::make_room()?;
            // Other threads may have taken the room since.
            let socket = open().map_err(|cause| descriptors::make_room().err().unwrap_or(lost(cause)))?;
            socket.set_nodelay(true).and(socket.set_nonblocking(true)).map_err(lost)?;
            Ok(socket)
        };
        let (control, report_failure) = (self.control.clone(), report.clone());
        let work = move || control.notify(report(connect()));
        if let Err(cause) = thread::Builder::new().name("tfwire-dial".into()).spawn(work) {
            let cause = Code::ResourceExhausted.because(format!("cannot start a thread: {cause}"));
            self.control.notify(report_failure(Err(cause)));
        }
    }
}
