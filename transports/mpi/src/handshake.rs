//! How two ranks connect: the offer, and the communicator of the pair.
//!
//! Duplicating `MPI_COMM_WORLD` would need every rank, at the same point among the program's own
//! collectives. `MPI_Comm_create_group` needs only the two, but blocks, so it gets a thread.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, OnceLock};
use std::{mem, thread};

use mpi::ffi;
use tfwire_api::sync::Mutex;
use tfwire_api::{Context, ErrorKind, Result};

use crate::request::PairCommunicator;
use crate::runtime::{Runtime, check, enter};

/// The address of one end of a link.
#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub(crate) rank: i32,
    /// The tag of messages to this end. Its handshake uses the next tag. No other link of the process ever
    /// has either, so the stray messages of a closed link reach nobody.
    pub(crate) tag: i32,
    /// Random. Getting it back through MPI proves that the rank is the one behind the socket.
    pub(crate) secret: u64,
}

impl Address {
    pub(crate) fn new(runtime: &Runtime) -> Result<Self> {
        static NEXT_TAG: AtomicI64 = AtomicI64::new(0);
        let tag =
            i32::try_from(NEXT_TAG.fetch_add(2, Ordering::Relaxed)).ok().filter(|&tag| tag < runtime.max_tag);
        Ok(Self {
            rank: runtime.rank,
            tag: tag.ok_or_else(|| ErrorKind::Unusable.because("this process has used up MPI's tags"))?,
            secret: getrandom::u64().context(ErrorKind::Unusable, "drawing a secret")?,
        })
    }

    pub(crate) fn to_offer(self, runtime: &Runtime) -> Vec<u8> {
        let (Self { rank, tag, secret }, Runtime { size, job, .. }) = (self, runtime);
        format!("{rank} {tag} {secret} {size} {job}\n").into_bytes()
    }

    pub(crate) fn from_offer(offer: &[u8], runtime: &Runtime) -> Result<Self> {
        let parse = || {
            let mut words = str::from_utf8(offer).ok()?.strip_suffix('\n')?.splitn(5, ' ');
            let (rank, tag) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
            let (secret, size) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
            (0..size).contains(&rank).then_some((Self { rank, tag, secret }, size, words.next()?))
        };
        match parse() {
            Some((_, size, job)) if (size, job) != (runtime.size, &runtime.job) => {
                Err(ErrorKind::Unreachable
                    .because("the peer belongs to another MPI job: start every task with the same mpirun"))
            }
            Some((address, ..)) if (0..runtime.max_tag).contains(&address.tag) => Ok(address),
            _ => Err(ErrorKind::Unreachable.because("the peer's offer is damaged")),
        }
    }
}

/// The communicator shared with `rank`, once it has been created. The first call starts to create it, and the
/// other rank must be about to do the same.
pub(crate) fn pair_with(runtime: &'static Runtime, rank: i32) -> Result<Option<PairCommunicator>> {
    static PAIRS: Mutex<BTreeMap<i32, Arc<OnceLock<Result<PairCommunicator>>>>> = Mutex::new(BTreeMap::new());

    let mut pairs = PAIRS.lock();
    if let Some(pair) = pairs.get(&rank) {
        return pair.get().cloned().transpose();
    }
    let pair = Arc::new(OnceLock::new());
    let made = pair.clone();
    let builder = thread::Builder::new().name("tfwire-mpi-pair".into());
    builder
        .spawn(move || drop(made.set(create(runtime, rank))))
        .context(ErrorKind::Unusable, "starting a thread")?;
    pairs.insert(rank, pair);
    Ok(None)
}

fn create(runtime: &Runtime, rank: i32) -> Result<PairCommunicator> {
    let _guard = enter()?;
    let members = [runtime.rank.min(rank), runtime.rank.max(rank)];
    let count = if rank == runtime.rank { 1 } else { 2 };
    // The tag differs between the pairs of one rank, and avoids the small tags that programs tend to use.
    let tag = runtime.max_tag - (members[0] + members[1]) % runtime.max_tag;
    let checked =
        |code| check(code, ErrorKind::Unreachable, &format!("making a communicator with rank {rank}"));
    // SAFETY: MPI runs, both ranks are in its world, and each handle is written before it is used.
    unsafe {
        let (mut world, mut group, mut communicator) =
            (ffi::RSMPI_GROUP_NULL, ffi::RSMPI_GROUP_NULL, ffi::RSMPI_COMM_NULL);
        checked(ffi::MPI_Comm_group(ffi::RSMPI_COMM_WORLD, &mut world))?;
        checked(ffi::MPI_Group_incl(world, count, members.as_ptr(), &mut group))?;
        let created = create_from_world(group, tag, &mut communicator);
        ffi::MPI_Group_free(&mut group);
        ffi::MPI_Group_free(&mut world);
        checked(created)?;
        checked(ffi::MPI_Comm_set_errhandler(communicator, ffi::RSMPI_ERRORS_RETURN))?;
        Ok(PairCommunicator { communicator, peer: i32::from(rank > runtime.rank) })
    }
}

/// `MPI_Comm_create_group`, in such a way that the program's own receives cannot intercept it.
///
/// Open MPI sends that call's messages on the parent communicator under the caller's tag, where a receive
/// with `MPI_ANY_TAG` takes them. No such receive matches a negative tag, which only the function behind the
/// call accepts.
///
/// # Safety
/// MPI runs, and this rank is in `group`.
unsafe fn create_from_world(group: ffi::MPI_Group, tag: c_int, created: &mut ffi::MPI_Comm) -> c_int {
    type Create = unsafe extern "C" fn(ffi::MPI_Comm, ffi::MPI_Group, c_int, *mut ffi::MPI_Comm) -> c_int;
    // SAFETY: the function has that type wherever it exists, and the caller vouches for the rest.
    unsafe {
        let open_mpi = libc::dlsym(libc::RTLD_DEFAULT, c"ompi_comm_create_group".as_ptr());
        match mem::transmute::<*mut c_void, Option<Create>>(open_mpi) {
            Some(create) => match create(ffi::RSMPI_COMM_WORLD, group, -tag, created) {
                0 => 0,
                // The internal function's error codes are not MPI's.
                _ => ffi::MPI_ERR_INTERN as c_int,
            },
            None => ffi::MPI_Comm_create_group(ffi::RSMPI_COMM_WORLD, group, tag, created),
        }
    }
}
