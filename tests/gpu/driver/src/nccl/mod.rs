//! A stand-in for NCCL, between threads or processes. It is as strict as the real one, or more:
//!
//! - A communicator must not block. A call leaves it in progress for a while, and using it then is an error.
//! - A kernel runs later, on its stream, and holds that until the other ranks come or it is aborted.
//! - The test is aborted by another order at another rank, by memory or a stream of another GPU, and by
//!   memory that is freed or changed under a kernel.

mod arithmetic;
mod kernel;

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{env, fs, process, thread};

use parking_lot::Mutex;

use self::kernel::{Call, Kernel, Kind};
use crate::context::current;
use crate::count;
use crate::stream::Stream;

type Code = u32;
const SUCCESS: Code = 0;
const SYSTEM_ERROR: Code = 2;
const INVALID_ARGUMENT: Code = 4;
const REMOTE_ERROR: Code = 6;
const IN_PROGRESS: Code = 7;

/// The path of the folder through which the ranks exchange files.
#[repr(C)]
struct UniqueId([u8; 128]);

#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
}

struct Communicator {
    folder: PathBuf,
    rank: usize,
    size: usize,
    gpu: c_int,
    state: AtomicU32,
    is_aborted: AtomicBool,
    /// Launches and kernels that have not ended.
    running: AtomicUsize,
    /// How many messages of each kind it has exchanged.
    turns: Mutex<kernel::Turns>,
}

/// The calls of a group, with their communicator and stream.
type Group = Vec<(*const Communicator, *const Stream, Call)>;

thread_local! {
    static GROUP: RefCell<Option<Group>> = const { RefCell::new(None) };
}

impl Communicator {
    /// Does the rest of a call on a thread of its own, as NCCL does.
    fn finish_later(self: &Arc<Self>, work: impl FnOnce(&Arc<Self>) -> Code + Send + 'static) -> Code {
        let this = self.clone();
        assert_eq!(self.state.swap(IN_PROGRESS, SeqCst), SUCCESS, "the communicator was not ready");
        self.running.fetch_add(1, SeqCst);
        thread::spawn(move || {
            thread::sleep(Duration::from_micros(300));
            let _ = this.state.compare_exchange(IN_PROGRESS, work(&this), SeqCst, SeqCst);
            this.running.fetch_sub(1, SeqCst);
        });
        IN_PROGRESS
    }

    /// Waits for a condition, and returns whether it came true before an abort or an error.
    fn wait_until(&self, is_true: impl Fn() -> bool) -> bool {
        while !is_true() {
            if !self.folder.exists() {
                self.state.store(REMOTE_ERROR, SeqCst);
            }
            if self.is_aborted.load(SeqCst) {
                return false;
            }
            thread::sleep(Duration::from_micros(200));
        }
        true
    }
}

/// Whether the switch of this name is on for this rank. A switch's value is its rank plus one.
fn is_on_at(switch: &str, rank: usize) -> bool {
    count(switch, 0) == rank as i64 + 1
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: &mut c_int) -> Code {
    *version = 23007 + count("later NCCL", 0) as c_int;
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: Code) -> *const c_char {
    match code {
        SYSTEM_ERROR => c"unhandled system error",
        REMOTE_ERROR => c"remote process exited or there was a network error",
        _ => c"invalid argument",
    }
    .as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_: *const Communicator) -> *const c_char {
    c"".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: &mut UniqueId) -> Code {
    let folder = env::temp_dir().join(format!("nccl-{}-{}", process::id(), count("NCCL's ids", 1)));
    let path = folder.as_os_str().as_encoded_bytes();
    id.0.fill(0);
    id.0[..127][..path.len()].copy_from_slice(path);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    handle: &mut *const Communicator,
    size: c_int,
    id: UniqueId,
    rank: c_int,
    config: &Config,
) -> Code {
    if config.magic != 0xcafe_beef || config.size < size_of::<Config>() || !(0..size).contains(&rank) {
        return INVALID_ARGUMENT;
    }
    assert!(config.version >= 21400 && config.blocking == 0, "a call that blocks could not be aborted");
    let communicator = Arc::new(Communicator {
        folder: CStr::from_bytes_until_nul(&id.0).unwrap().to_str().unwrap().into(),
        rank: rank as usize,
        size: size as usize,
        gpu: current().expect("NCCL would take GPU 0"),
        state: AtomicU32::new(SUCCESS),
        is_aborted: AtomicBool::new(false),
        running: AtomicUsize::new(0),
        turns: Mutex::default(),
    });
    count("communicators", 1);
    *handle = Arc::into_raw(communicator.clone());
    fs::create_dir_all(&communicator.folder).unwrap();
    communicator.finish_later(|this| {
        if is_on_at("NCCL fails to start", this.rank) {
            return SYSTEM_ERROR;
        }
        if !is_on_at("NCCL is firewalled", this.rank) {
            let _ = fs::write(this.folder.join(format!("rank-{}", this.rank)), "");
        }
        this.wait_until(|| (0..this.size).all(|rank| this.folder.join(format!("rank-{rank}")).exists()));
        SUCCESS
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(communicator: &Communicator, state: &mut Code) -> Code {
    *state = communicator.state.load(SeqCst);
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommAbort(handle: *const Communicator) -> Code {
    // SAFETY: it is what `ncclCommInitRankConfig` gave.
    let communicator = unsafe { Arc::from_raw(handle) };
    communicator.is_aborted.store(true, SeqCst);
    while communicator.running.load(SeqCst) > 0 {
        thread::sleep(Duration::from_micros(200));
    }
    let _ = fs::remove_dir_all(&communicator.folder);
    count("communicators", -1);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Code {
    assert!(GROUP.replace(Some(Vec::new())).is_none(), "a group was left open");
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Code {
    let group = GROUP.take().expect("no group was started");
    let Some(&(handle, stream, _)) = group.first() else { return SUCCESS };
    assert!(
        group.iter().all(|it| (it.0, it.1) == (handle, stream)),
        "a group has one communicator and stream"
    );
    // SAFETY: both are live, and the communicator's handle keeps its own reference.
    let (communicator, stream) = unsafe {
        Arc::increment_strong_count(handle);
        (Arc::from_raw(handle), Stream::get(stream).expect("the stream is of another context").clone())
    };
    assert_eq!(stream.gpu, communicator.gpu, "the stream is of another GPU");
    count("NCCL's launches", 1);
    let kernel = Kernel::new(communicator.clone(), group.into_iter().map(|it| it.2).collect());
    communicator.finish_later(move |_| {
        // After a fault the kernel is dropped.
        let _ = stream.push(move || kernel.run());
        SUCCESS
    })
}

fn add(handle: *const Communicator, stream: *const Stream, call: Call) -> Code {
    count("NCCL's calls", 1);
    GROUP.with_borrow_mut(|group| {
        group.as_mut().expect("a call is made in a group").push((handle, stream, call))
    });
    SUCCESS
}

macro_rules! calls {
    ($($name:ident($($argument:ident: $type:ty),*) => $call:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type,)* comm: *const Communicator, stream: *const Stream) -> Code {
            let (kind, input, output, count, number, operator, peer): (_, _, _, _, _, _, c_int) = $call;
            add(comm, stream, Call { kind, input, output, count, number, operator, peer: peer as usize })
        }
    )*};
}

calls! {
    ncclAllReduce(from: usize, to: usize, len: usize, of: u32, how: u32)
        => (Kind::AllReduce, from, to, len, of, how, 0);
    ncclReduceScatter(from: usize, to: usize, len: usize, of: u32, how: u32)
        => (Kind::ReduceScatter, from, to, len, of, how, 0);
    ncclReduce(from: usize, to: usize, len: usize, of: u32, how: u32, root: c_int)
        => (Kind::Reduce, from, to, len, of, how, root);
    ncclBroadcast(from: usize, to: usize, len: usize, of: u32, root: c_int)
        => (Kind::Broadcast, from, to, len, of, 0, root);
    ncclAllGather(from: usize, to: usize, len: usize, of: u32) => (Kind::AllGather, from, to, len, of, 0, 0);
    ncclSend(from: usize, len: usize, of: u32, peer: c_int) => (Kind::Send, from, 0, len, of, 0, peer);
    ncclRecv(to: usize, len: usize, of: u32, peer: c_int) => (Kind::Receive, 0, to, len, of, 0, peer);
}
