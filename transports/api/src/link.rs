use std::net::TcpStream;
use std::os::fd::RawFd;
use std::time::Duration;

use crate::{ErrorKind, MemoryKinds, Result, Segment};

/// The longest [`Link::offer`], in bytes.
pub const MAX_OFFER: usize = 32 << 10;
/// The longest [`Exposed::key`], in bytes.
pub const MAX_KEY: usize = 1 << 10;

/// An ordered, reliable channel of messages to one peer, and perhaps a way into its memory.
///
/// # Life
/// 1. The core carries each side's [`offer`](Self::offer) to the other's [`connect`](Self::connect),
///    over a socket that it has authenticated, and calls [`is_connected`](Self::is_connected) until
///    both sides say yes.
/// 2. It [`post`](Self::post)s operations and calls [`progress`](Self::progress). When nothing has
///    moved for some microseconds, it calls [`arm`](Self::arm) and sleeps.
/// 3. At any point, and after the first error, it calls [`close`](Self::close), and from then on
///    nothing else, until the link is quiet. Then it drops the link.
///
/// No method blocks. A link keeps no failed state and fails no operation: it returns its error, and
/// the core fails whatever is outstanding. Nor need it notice a dead peer; the core does.
pub trait Link: Send {
    /// What the other side needs to connect: at most [`MAX_OFFER`] bytes.
    fn offer(&mut self) -> Result<Vec<u8>>;

    /// Starts to connect to the end that made `offer`, or says why it is out of reach.
    ///
    /// `socket` is there if the transport [needs one](crate::Transport::needs_socket). It is
    /// connected, non-blocking and without Nagle's delay, and carries nothing else.
    fn connect(&mut self, offer: &[u8], socket: Option<TcpStream>) -> Result<()>;

    /// Drives the connection on, and says whether it stands. The core sets the deadline.
    fn is_connected(&mut self) -> Result<bool> {
        Ok(true)
    }

    /// What this link can do, as probed against this peer. Valid once it is connected.
    fn capabilities(&self) -> Capabilities;

    /// Queues an operation, to be reported once under `id`. A link queues any number of them.
    ///
    /// # Safety
    /// The operation keeps to the link's [`Capabilities`]. Its memory stays valid, and is left
    /// alone, until it completes or [`close`](Self::close) returns true.
    unsafe fn post(&mut self, id: OpId, op: Op<'_>) -> Result<()>;

    /// Does a bounded amount of work, about a millisecond at most, and says whether anything moved.
    ///
    /// Completions count even if an error follows them. Sends complete in the order of posting, and
    /// so do receives.
    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<bool>;

    /// Prepares for the core to sleep, and says what must end that sleep.
    fn arm(&mut self) -> Result<Wait>;

    /// Lets this peer, and no other, reach `memory` one-sidedly.
    ///
    /// After a [`Refused`](ErrorKind::Refused) the core sends the bytes as messages instead.
    ///
    /// # Safety
    /// `memory` stays valid until it is [withdrawn](Self::withdraw) or the link is quiet.
    unsafe fn expose(&mut self, _memory: Segment, _access: Access) -> Result<Exposed> {
        Err(ErrorKind::Refused.because("this transport has no one-sided operations"))
    }

    /// Ends an [`expose`](Self::expose). Once it returns, the peer cannot change that memory.
    ///
    /// A read may still see the memory afterwards, so the core has every read confirmed.
    fn withdraw(&mut self, _id: u64) {}

    /// Abandons all operations, and says whether the link is quiet: whether nothing, be it a device,
    /// a library or a thread, will touch posted or exposed memory again.
    fn close(&mut self) -> bool;
}

/// What a link can do. The core chunks and stages around whatever is missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Capabilities {
    /// The most bytes in one operation. It is at least [`Capabilities::MIN_LEN`].
    pub max_len: usize,
    /// The memory that messages can leave from and land in. Between endpoints it includes the host's.
    /// Any other kind is a message's only segment.
    pub messages: MemoryKinds,
    /// The memory that [`Op::Read`] can land in, and beside the host's, that may be [exposed](Link::expose).
    pub read: MemoryKinds,
    /// The memory that [`Op::Write`] can leave from.
    pub write: MemoryKinds,
}

impl Capabilities {
    /// The size of message that every link carries.
    pub const MIN_LEN: usize = 128 << 10;

    /// Messages of any size in host memory, and nothing more.
    pub const MESSAGES: Self = Self {
        max_len: usize::MAX,
        messages: MemoryKinds::HOST,
        read: MemoryKinds::NONE,
        write: MemoryKinds::NONE,
    };
}

/// The core's name for a posted operation, unique among those outstanding on a link.
pub type OpId = u64;

/// An operation on a link. Lists hold at most [`MAX_SEGMENTS`](crate::MAX_SEGMENTS) segments.
#[derive(Clone, Copy, Debug)]
pub enum Op<'a> {
    /// Sends one message, which may be empty. It may wait until the peer posts its receive.
    ///
    /// Once it has completed, the peer can receive the message even if this side closes at once, and
    /// even if the peer's own sends fail from then on. On the core's socket it is enough that the kernel
    /// has it: the core keeps that socket open until the peer has acknowledged it.
    Send(&'a [Segment]),
    /// Receives the next message. One that does not fit breaks the link.
    Recv(&'a [Segment]),
    /// Copies from memory that the peer has exposed.
    Read {
        /// Where the bytes land.
        into: Segment,
        /// The peer's [`Exposed::key`].
        key: &'a [u8],
        /// Where they start in the exposed memory.
        offset: u64,
    },
    /// Copies to memory that the peer has exposed, and completes when the bytes are there.
    Write {
        /// The bytes.
        from: Segment,
        /// The peer's [`Exposed::key`].
        key: &'a [u8],
        /// Where they land in the exposed memory.
        offset: u64,
    },
}

/// The end of an operation: the link has let go of its memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Completion {
    /// As it was posted.
    pub id: OpId,
    /// The bytes moved. Only a read or a write fails here, and only if the link is still good.
    pub result: Result<usize>,
}

/// What the core sleeps on. The link's waker ends any sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// Nothing: there is work already.
    Ready,
    /// The waker alone.
    Waker,
    /// A descriptor that is this link's own and stays open until the link is dropped.
    Descriptor {
        /// The same at every call.
        fd: RawFd,
        /// Wake when it can be read.
        readable: bool,
        /// Wake when it can be written.
        writable: bool,
    },
    /// The clock, for a library that can only be polled. It is rounded up to milliseconds.
    Interval(Duration),
}

impl Wait {
    /// Sleeps until `fd` can be read.
    pub const fn readable(fd: RawFd) -> Self {
        Self::Descriptor { fd, readable: true, writable: false }
    }
}

/// What the peer may do with exposed memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Access {
    /// [`Op::Read`].
    Read = 0,
    /// [`Op::Write`].
    Write = 1,
}

/// Memory that the peer can reach.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exposed {
    /// For [`Link::withdraw`].
    pub id: u64,
    /// For the peer: from 1 to [`MAX_KEY`] bytes.
    pub key: Vec<u8>,
}
