//! A link's place in the engine's epoll.

use std::io;
use std::os::fd::RawFd;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use crate::peer::PeerId;

#[derive(Default)]
pub(super) struct Watch(Option<RawFd>);

impl Watch {
    /// Has `fd` wake the peer's connection. It registers anew each time, which makes epoll report a
    /// descriptor that is ready already.
    pub(super) fn set(
        &mut self,
        registry: &Registry,
        peer: PeerId,
        fd: RawFd,
        readable: bool,
        writable: bool,
    ) -> io::Result<()> {
        let interest = match (readable, writable) {
            (true, true) => Interest::READABLE | Interest::WRITABLE,
            (false, true) => Interest::WRITABLE,
            (_, false) => Interest::READABLE,
        };
        match self.0.replace(fd) {
            Some(_) => registry.reregister(&mut SourceFd(&fd), Token(peer), interest),
            None => registry.register(&mut SourceFd(&fd), Token(peer), interest),
        }
    }

    /// Closing the descriptor is not enough if a forked child has a copy.
    pub(super) fn clear(&mut self, registry: &Registry) {
        if let Some(fd) = self.0.take() {
            let _ = registry.deregister(&mut SourceFd(&fd));
        }
    }
}
