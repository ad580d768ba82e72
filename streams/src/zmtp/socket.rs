//! Listens and connects as ZeroMQ does: either side may start first, and may reconnect.

use std::io::{self, BufReader, ErrorKind, IoSlice, Write};
use std::net::Shutdown;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, path};

use socket2::{SockAddr, Socket, Type};
use tfwire::{Code, Result, descriptors};

use super::codec::{SocketType, handshake};
use crate::net::connections::{Connections, spawn};
use crate::net::dialer::{self, Dialer};
use crate::net::url::Url;

/// The pause after a failed `accept`, in which descriptors may come free.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// A connection after its handshake. A read fails once it has waited for `TFWIRE_PEER_TIMEOUT`.
pub(super) struct Connection<'a> {
    pub(super) url: &'a Url,
    pub(super) input: BufReader<&'a Socket>,
    pub(super) output: Output<'a>,
}

/// Writes without raising SIGPIPE, which a program in C may not have ignored.
#[derive(Clone, Copy)]
pub(super) struct Output<'a>(pub(super) &'a Socket);

impl Write for Output<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.send_with_flags(bytes, libc::MSG_NOSIGNAL)
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let most = slices.len().min(libc::UIO_MAXIOV as usize);
        self.0.send_vectored_with_flags(&slices[..most], libc::MSG_NOSIGNAL)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) struct Service<F> {
    pub(super) kind: SocketType,
    pub(super) url: Url,
    pub(super) connections: Arc<Connections>,
    pub(super) receive_buffer: Option<usize>,
    /// Runs a connection, and returns when it has ended.
    pub(super) serve: F,
}

impl<F: Fn(Connection<'_>) -> io::Result<()> + Send + Sync + 'static> Service<F> {
    /// Listens or keeps connecting until the stream stops, and returns the URL with the port that was picked.
    pub(super) fn open(mut self, dialer: &Arc<Dialer>) -> Result<Url> {
        if !self.url.binds {
            let (url, receive_buffer) = (self.url.clone(), self.receive_buffer);
            dialer.keep_dialing(&url, receive_buffer, move |socket| {
                self.run(socket);
                Ok(())
            })?;
            return Ok(url);
        }
        let cannot = |cause| Code::FailedPrecondition.because(format!("cannot listen: {cause}"));
        let listener = Arc::new(self.listen().map_err(cannot)?);
        let address = listener.local_addr().map_err(cannot)?;
        self.url = self.url.bound_to(address.as_socket().map_or(0, |address| address.port()));
        let (url, connections, thread_listener) =
            (self.url.clone(), self.connections.clone(), listener.clone());
        let file = address.as_pathname().and_then(|file| Some((path::absolute(file).ok()?, inode(file)?)));

        let accepting = spawn(move || Arc::new(self).accept(&thread_listener))?;
        connections.on_stop(move || {
            if let Some((file, _)) = file.filter(|(file, ours)| inode(file) == Some(*ours)) {
                let _ = fs::remove_file(file);
            }
            let _ = listener.shutdown(Shutdown::Both);
            let _ = accepting.join();
        });
        Ok(url)
    }

    fn bind(&self, socket: &Socket, address: &SockAddr) -> io::Result<()> {
        // Remove the socket file of a process that has died. libzmq would remove that of a live one too.
        if let Some(file) = address.as_pathname()
            && fs::symlink_metadata(file).is_ok_and(|it| it.file_type().is_socket())
        {
            let probe = Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?;
            if probe.connect(address).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
                fs::remove_file(file)?;
            }
        }
        socket.set_reuse_address(true)?;
        socket.bind(address)?;
        socket.listen(i32::MAX)
    }

    fn accept(self: Arc<Self>, listener: &Socket) {
        loop {
            let service = self.clone();
            let accepted = descriptors::make_room().and_then(|()| {
                listener.accept().map_err(|cause| Code::Unavailable.because(cause.to_string()))
            });
            if let Err(cause) = accepted.and_then(|(socket, _)| spawn(move || service.run(socket))) {
                self.connections.warn(&self.url, format_args!("cannot accept a connection: {cause}"));
                if !self.connections.pause(ACCEPT_RETRY) {
                    return;
                }
            }
        }
    }

    /// Tries each of the URL's addresses.
    fn listen(&self) -> io::Result<Socket> {
        let addresses = dialer::addresses(&self.url)?;
        let open = |address: &SockAddr| {
            let socket = dialer::open_socket(address, self.receive_buffer)?;
            self.bind(&socket, address).map(|()| socket)
        };
        let (first, others) =
            addresses.split_first().ok_or_else(|| io::Error::other("the name has no address"))?;
        open(first).or_else(|error| others.iter().find_map(|address| open(address).ok()).ok_or(error))
    }

    fn run(&self, socket: Socket) {
        let socket = Arc::new(socket);
        let to_stop = socket.clone();
        let _hook = self.connections.on_stop_scoped(move || _ = to_stop.shutdown(Shutdown::Both));
        let (settings, mut input) = (self.connections.runtime.settings(), BufReader::new(&*socket));
        // Both fail harmlessly on ipc.
        let _ = (socket.set_tcp_nodelay(true), socket.set_keepalive(true));
        let greeted = socket.set_read_timeout(Some(settings.peer_timeout));
        match greeted.and_then(|()| handshake(self.kind, &mut input, &mut Output(&socket))) {
            Ok(()) => {
                let _peer = self.connections.add_peer();
                if let Err(cause) =
                    (self.serve)(Connection { url: &self.url, input, output: Output(&socket) })
                {
                    self.connections.warn(&self.url, format_args!("dropped a connection: {cause}"));
                }
            }
            Err(cause) if cause.kind() == ErrorKind::InvalidData => {
                self.connections.warn(&self.url, format_args!("refused a peer: {cause}"));
            }
            Err(cause) => {
                let problem = format!("a peer did not finish the handshake: {cause}");
                self.connections.record_problem(&self.url, problem);
            }
        }
        // Closing is not enough if a forked child has a copy.
        let _ = socket.shutdown(Shutdown::Both);
    }
}

fn inode(file: &path::Path) -> Option<u64> {
    fs::symlink_metadata(file).ok().map(|it| it.ino())
}
