//! Authenticates a connection by the password in the link's offer.
//!
//! ZeroMQ consults a handler about every handshake (RFC 27, ZAP) before it attaches the connection to a
//! socket. So another process can neither send anything nor occupy the one connection that a PAIR socket has.

use std::collections::BTreeSet;
use std::thread;

use tfwire_api::fork::PerProcess;
use tfwire_api::sync::Mutex;
use tfwire_api::{Context, ErrorKind, Result};
use zmq::Socket;

/// The passwords that have been offered and not yet used.
static UNUSED: PerProcess<Mutex<BTreeSet<String>>> = PerProcess::new();

/// A password that admits one connection to one socket. Dropping it revokes it.
pub(crate) struct OneTimePassword(String);

impl OneTimePassword {
    /// The length of a password.
    pub(crate) const LEN: usize = 32;

    /// Makes `socket`, which is not bound yet, ask for a new password.
    pub(crate) fn require(socket: &Socket) -> Result<Self> {
        let mut random = [0; Self::LEN / 2];
        getrandom::fill(&mut random).context(ErrorKind::Unusable, "drawing a password")?;
        let password = format!("{:032x}", u128::from_ne_bytes(random));
        // The ZAP domain never leaves the process. It tells `admits` which password the socket expects.
        let demanded = socket.set_plain_server(true).and_then(|()| socket.set_zap_domain(&password));
        demanded.context(ErrorKind::Unusable, "requiring a password")?;
        UNUSED.get().lock().insert(password.clone());
        Ok(Self(password))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

impl Drop for OneTimePassword {
    fn drop(&mut self) {
        UNUSED.get().lock().remove(&self.0);
    }
}

/// Answers the context's ZAP requests on `handler`, a REP socket, from a thread that otherwise sleeps.
pub(crate) fn start_handler(handler: Socket) -> Result<()> {
    handler.bind("inproc://zeromq.zap.01").context(ErrorKind::Unusable, "installing the ZAP handler")?;
    let serve = move || while matches!(handle_request(&handler), Ok(()) | Err(zmq::Error::EINTR)) {};
    let spawned = thread::Builder::new().name("tfwire-zmq-gate".into()).spawn(serve);
    spawned.map(drop).context(ErrorKind::Unusable, "starting a thread")
}

fn handle_request(handler: &Socket) -> zmq::Result<()> {
    let request = handler.recv_multipart(0)?;
    let id = request.get(1).map_or(&[][..], Vec::as_slice);
    let status = if admits(&request) { b"200" } else { b"400" };
    // Unlike a receive, a reply cannot be abandoned half-way.
    for (index, frame) in [b"1.0", id, status, b"", b"", b""].into_iter().enumerate() {
        while let Err(error) = handler.send(frame, if index < 5 { zmq::SNDMORE } else { 0 }) {
            if error != zmq::Error::EINTR {
                return Err(error);
            }
        }
    }
    Ok(())
}

fn admits(request: &[Vec<u8>]) -> bool {
    let [_version, _id, domain, _address, _identity, _mechanism, _user, password] = request else {
        return false;
    };
    let difference =
        domain.iter().zip(password).fold(0, |difference, (ours, theirs)| difference | (ours ^ theirs));
    if domain.len() != password.len() || difference != 0 {
        return false;
    }
    UNUSED.get().lock().remove(&*String::from_utf8_lossy(domain))
}
