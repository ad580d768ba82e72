//! The reader's side: the slots of one writer.

use std::collections::HashMap;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::unix::net::UnixDatagram;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use bytes::{Buf, Bytes};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use tfwire::api::fork::Origin;
use tfwire::api::sync::Mutex;
use tfwire::{Code, Peer, Result, Settings, descriptors};

use super::Invitation;
use super::mapping::{FREE, LENT, Mapping, RETIRED};

static FORKS: AtomicU64 = AtomicU64::new(0);

pub(crate) struct Borrower {
    socket: UnixDatagram,
    invitation: Invitation,
    /// By number.
    slots: Mutex<HashMap<u64, io::Result<Arc<Mapping>>>>,
}

/// Gives its slot back when it is dropped.
struct Loan {
    mapping: Arc<Mapping>,
    len: usize,
    origin: Origin,
    forks: u64,
}

impl Borrower {
    /// There is one for a peer on this host, unless what arrives is to be checked against a checksum.
    pub(crate) fn for_peer(peer: &Peer, settings: &Settings) -> Option<Self> {
        if settings.checksum || peer.shared_memory_counters().is_none() {
            return None;
        }
        Self::open()
            .inspect_err(|cause| tracing::info!("tensors from {} are copied: {cause}", peer.name()))
            .ok()
    }

    pub(super) fn open() -> io::Result<Self> {
        count_forks();
        let invitation = Invitation { name: getrandom::u64()?, token: getrandom::u64()? };
        let socket = UnixDatagram::bind_addr(&invitation.address()?)?;
        Ok(Self { socket, invitation, slots: Mutex::default() })
    }

    pub(crate) fn invitation(&self) -> Invitation {
        self.invitation
    }

    /// The first `len` bytes of a slot that the writer has lent.
    pub(crate) fn borrow(&self, number: u64, len: usize) -> Result<Bytes> {
        let mut slots = self.slots.lock();
        if !slots.contains_key(&number) {
            slots.retain(|_, slot| !slot.as_ref().is_ok_and(|it| it.state().load(Acquire) == RETIRED));
            self.receive_all(&mut slots);
        }
        match slots.get(&number) {
            Some(Ok(mapping)) if len <= mapping.capacity() && mapping.state().load(Acquire) == LENT => {
                let (mapping, origin, forks) = (mapping.clone(), Origin::here(), FORKS.load(SeqCst));
                Ok(Bytes::from_owner(Loan { mapping, len, origin, forks }))
            }
            Some(Err(cause)) => {
                Err(Code::ResourceExhausted.because(format!("cannot map an element: {cause}")))
            }
            _ => Err(Code::DataLoss.because("the sender has named shared memory that it has not sent")),
        }
    }

    fn receive_all(&self, slots: &mut HashMap<u64, io::Result<Arc<Mapping>>>) {
        // If it fails, a descriptor below says so.
        let _ = descriptors::make_room();
        loop {
            let (mut label, mut space) =
                ([0; 16], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
            if recvmsg(&self.socket, &mut [IoSliceMut::new(&mut label)], &mut control, flags).is_err() {
                return;
            }
            let file = control.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut files) => files.next(),
                _ => None,
            });
            let mut label = &label[..];
            if label.get_u64_le() == self.invitation.token {
                let file =
                    file.ok_or_else(|| io::Error::other("the process is out of descriptors (ulimit -n)"));
                slots.insert(label.get_u64_le(), file.and_then(|file| Mapping::open(&file)).map(Arc::new));
            }
        }
    }
}

fn count_forks() {
    extern "C" fn count() {
        FORKS.fetch_add(1, SeqCst);
    }
    static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
    if !IS_INSTALLED.swap(true, SeqCst) {
        // SAFETY: the handler only adds to an atomic.
        unsafe { libc::pthread_atfork(Some(count), None, None) };
    }
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the writer leaves the bytes alone while the slot is lent.
        unsafe { slice::from_raw_parts(self.mapping.bytes(self.len).data, self.len) }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        // A child that was forked meanwhile has the tensor too, and cannot say when it is done with it.
        if !self.origin.is_inherited() {
            self.mapping
                .state()
                .store(if FORKS.load(SeqCst) == self.forks { FREE } else { RETIRED }, Release);
        }
    }
}
