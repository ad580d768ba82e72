//! Both ends of a link on one thread, over memory whose pages a test can replace.

use std::collections::HashMap;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{slice, thread};

use rustix::mm::{Advice, madvise};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use tfwire_api::{Access, Exposed, Host, Link, Op, OpId, Provider, Result, Segment, Side, Transport};
use tfwire_conformance::{Rig, TestHost, pattern};
use tfwire_verbs::Verbs;

pub(crate) const MIB: usize = 1 << 20;

/// Asks until there is an answer.
pub(crate) fn eventually<T>(mut ask: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(answer) = ask() {
            return answer;
        }
        assert!(Instant::now() < deadline, "the link hangs");
        thread::sleep(Duration::from_micros(200));
    }
}

/// Gives up root's exemption for this thread. A device refuses calls under other credentials than
/// it was opened with, so this comes first, and only once.
fn become_subject_to_memlock() {
    let mut sets = capabilities(None).unwrap();
    if sets.effective.contains(CapabilitySet::IPC_LOCK) {
        sets.effective.remove(CapabilitySet::IPC_LOCK);
        set_capabilities(None, sets).unwrap();
    }
}

/// An endpoint, as far as a transport can tell.
pub(crate) struct Node {
    pub host: Arc<TestHost>,
    pub transport: Box<dyn Transport>,
}

impl Node {
    /// Opens the transport with `NAME=VALUE` settings. Unless they say otherwise, it exposes any size.
    pub(crate) fn try_new(settings: &[&str]) -> Result<Self> {
        become_subject_to_memlock();
        let pairs = settings.iter().map(|setting| setting.split_once('=').unwrap());
        let rig = Rig::new(Verbs).setting("TFWIRE_VERBS_COPY_LIMIT", "0");
        let host = pairs.fold(rig, |rig, (name, value)| rig.setting(name, value)).host();
        Ok(Self { transport: Verbs.open(host.clone())?, host })
    }

    pub(crate) fn new(settings: &[&str]) -> Self {
        Self::try_new(settings).unwrap()
    }

    pub(crate) fn link(&self, side: Side) -> Result<Box<dyn Link>> {
        self.transport.link(side, Waker::noop().clone())
    }

    /// Zeros that this node may cache a registration of.
    pub(crate) fn pooled(&self, len: usize) -> Pages {
        Pages(self.host.allocate(len).unwrap())
    }

    pub(crate) fn logged(&self, words: &str) -> Vec<String> {
        self.host.logged().into_iter().filter(|line| line.contains(words)).collect()
    }
}

/// Whole pages that are never freed, so no link can outlive them.
#[derive(Clone, Copy)]
pub(crate) struct Pages(pub Segment);

impl Pages {
    /// Zeros that no node's pool knows.
    pub(crate) fn borrowed(len: usize) -> Self {
        Self(Rig::new(Verbs).host().allocate(len).unwrap())
    }

    pub(crate) fn filled(self, seed: u64) -> Self {
        // SAFETY: the pages are alive, and tests fill them only between operations.
        unsafe { self.0.data.copy_from(pattern(seed, self.0.len).as_ptr(), self.0.len) };
        self
    }

    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        Self(self.0.slice(offset, len))
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the pages are alive, and tests look only between operations.
        unsafe { slice::from_raw_parts(self.0.data, self.0.len) }
    }

    pub(crate) fn is_zero(self) -> bool {
        self.bytes().iter().all(|&byte| byte == 0)
    }

    /// Puts new, zero pages at the same address, as freeing and allocating again can.
    pub(crate) fn replace(self) {
        // SAFETY: the pages are private, and nothing refers to what they hold.
        unsafe { madvise(self.0.data.cast(), self.0.len, Advice::LinuxDontNeed) }.unwrap();
    }
}

/// A link from a `user`, who reads and writes, to the `owner` of the memory.
pub(crate) struct Pair {
    pub user: Box<dyn Link>,
    pub owner: Box<dyn Link>,
    posted: OpId,
    completed: HashMap<OpId, Result<usize>>,
}

impl Pair {
    /// The user dials.
    pub(crate) fn try_new(user: &Node, owner: &Node) -> Result<Self> {
        let mut pair = Self::unconnected(user, owner)?;
        pair.connect()?;
        Ok(pair)
    }

    pub(crate) fn new(user: &Node, owner: &Node) -> Self {
        Self::try_new(user, owner).unwrap()
    }

    /// Each end has the other's offer and its socket, and has not been driven.
    pub(crate) fn unconnected(user: &Node, owner: &Node) -> Result<Self> {
        let (mut user, mut owner) = (user.link(Side::Dialer)?, owner.link(Side::Listener)?);
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let sockets =
            [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0];
        let [dialed, accepted] = sockets.map(|socket| socket.set_nonblocking(true).ok().and(Some(socket)));
        user.connect(&owner.offer()?, dialed)?;
        owner.connect(&user.offer()?, accepted)?;
        Ok(Self { user, owner, posted: 0, completed: HashMap::new() })
    }

    pub(crate) fn connect(&mut self) -> Result<()> {
        let mut step = || Ok(self.user.is_connected()? & self.owner.is_connected()?);
        eventually(|| step().map(|is_connected| is_connected.then_some(())).transpose())
    }

    /// Between two nodes with the same settings.
    pub(crate) fn with(settings: &[&str]) -> Self {
        Self::new(&Node::new(settings), &Node::new(settings))
    }

    pub(crate) fn expose(&mut self, pages: Pages, access: Access) -> Result<Exposed> {
        // SAFETY: pages are never freed.
        unsafe { self.owner.expose(pages.0, access) }
    }

    /// Posts at the user's end.
    pub(crate) fn post(&mut self, op: Op<'_>) -> OpId {
        self.posted += 1;
        // SAFETY: the memory is `Pages`, which are never freed.
        unsafe { self.user.post(self.posted, op) }.unwrap();
        self.posted
    }

    /// Makes progress once at each end, neither of which may break.
    pub(crate) fn turn(&mut self) {
        let mut completions = Vec::new();
        self.user.progress(&mut completions).unwrap();
        self.owner.progress(&mut completions).unwrap();
        for completion in completions {
            assert!(self.completed.insert(completion.id, completion.result).is_none(), "completed twice");
        }
    }

    pub(crate) fn wait(&mut self, id: OpId) -> Result<usize> {
        eventually(|| {
            self.turn();
            self.completed.get(&id).cloned()
        })
    }

    pub(crate) fn read(&mut self, into: Pages, key: &[u8]) -> Result<usize> {
        let id = self.post(Op::Read { into: into.0, key, offset: 0 });
        self.wait(id)
    }

    pub(crate) fn write(&mut self, from: Pages, key: &[u8]) -> Result<usize> {
        let id = self.post(Op::Write { from: from.0, key, offset: 0 });
        self.wait(id)
    }

    /// Moves a tensor as the core does, and checks it.
    #[track_caller]
    pub(crate) fn pull(&mut self, source: Pages, target: Pages) {
        let exposed = self.expose(source, Access::Read).unwrap();
        assert_eq!(self.read(target, &exposed.key), Ok(source.0.len));
        self.owner.withdraw(exposed.id);
        assert!(target.bytes() == source.bytes(), "the tensor differs");
    }

    #[track_caller]
    pub(crate) fn assert_reads_work(&mut self, len: usize) {
        self.pull(Pages::borrowed(len).filled(self.posted), Pages::borrowed(len));
    }

    #[track_caller]
    pub(crate) fn assert_messages_work(&mut self, len: usize) {
        let (source, target) = (Pages::borrowed(len).filled(self.posted), Pages::borrowed(len));
        self.posted += 1;
        // SAFETY: pages are never freed.
        unsafe { self.owner.post(self.posted, Op::Send(&[source.0])) }.unwrap();
        let id = self.post(Op::Recv(&[target.0]));
        assert_eq!(self.wait(id), Ok(len));
        assert!(target.bytes() == source.bytes(), "the message differs");
    }
}
