//! The data port, and the callers that have not shown the token yet.

use std::collections::BTreeMap;
use std::io;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use mio::net::TcpListener;
use mio::{Interest, Registry, Token};
use subtle::ConstantTimeEq;

use super::Local;
use super::message::Message;
use super::socket::Socket;

pub(super) const TOKEN: Token = Token(usize::MAX - 1);
/// Beyond this the oldest is dropped, so that strangers cannot use up the descriptors.
const MAX_CALLERS: usize = 512;

/// A caller that has shown the token.
pub(super) enum Admitted {
    Peer { socket: Socket, name: String, patience: Duration },
    Link { socket: io::Result<TcpStream>, number: u64 },
}

pub(super) struct Door {
    listener: TcpListener,
    /// With their deadlines, oldest first.
    callers: BTreeMap<Token, (Socket, Instant)>,
}

impl Door {
    pub(super) fn new(listener: std::net::TcpListener, registry: &Registry) -> io::Result<Self> {
        let mut listener = TcpListener::from_std(listener);
        registry.register(&mut listener, TOKEN, Interest::READABLE)?;
        Ok(Self { listener, callers: BTreeMap::new() })
    }

    /// Accepts some callers, and says whether there may be more.
    pub(super) fn accept(&mut self, local: &mut Local, now: Instant) -> bool {
        self.callers.retain(|_, &mut (_, deadline)| now < deadline);
        // Few enough that each is heard before it is the oldest.
        for _ in 0..MAX_CALLERS / 8 {
            let Ok((stream, _)) = self.listener.accept() else { return false };
            let token = local.next_token();
            if let Ok(socket) = Socket::new(stream, &local.registry, token) {
                self.callers.insert(token, (socket, now + local.runtime.settings().connect_timeout));
            }
            if self.callers.len() > MAX_CALLERS {
                self.callers.pop_first();
            }
        }
        true
    }

    /// Hears what a caller has said, if `token` is a caller's.
    pub(super) fn hear(&mut self, token: Token, local: &Local) -> Option<Admitted> {
        let message = self.callers.get_mut(&token)?.0.receive().transpose()?;
        let (mut socket, _) = self.callers.remove(&token)?;
        let is_ours = |shown: &[u8]| bool::from(shown.ct_eq(&local.ticket.token));
        let reason = match message {
            Ok(Message::Hello { token, patience, name }) if is_ours(&token) => {
                return Some(Admitted::Peer { socket, name, patience });
            }
            Ok(Message::Attach { token, socket: number }) if is_ours(&token) => {
                return Some(Admitted::Link { socket: socket.into_stream(&local.registry), number });
            }
            Ok(_) => "the token is not this endpoint's, which may have restarted".to_owned(),
            Err(error) => error.message,
        };
        tracing::debug!("turned away {:?}: {reason}", socket.peer_address().ok());
        socket.send_preamble();
        socket.send(&Message::Goodbye { reason });
        socket.close(&local.registry);
        None
    }
}
