//! Scenarios with real ranks. `test.sh` launches each as `job SCENARIO FOLDER`, with an empty folder.

mod connect;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, process, slice, thread};

use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Source};
use tfwire_api::{ErrorKind, Provider, Side};
use tfwire_conformance::{End, Memory, Rig, pattern};
use tfwire_mpi::Mpi;

use crate::connect::{connect, eventually};

fn main() {
    let [_, scenario, folder] = env::args().collect::<Vec<_>>().try_into().expect("a scenario and a folder");
    let folder = PathBuf::from(folder);
    match &*scenario {
        "every_size_crosses" => every_size_crosses(&folder),
        "more_than_2_gib_crosses" => more_than_2_gib_crosses(&folder),
        "all_pairs_connect_at_once" => all_pairs_connect_at_once(&folder),
        "a_sleeping_rank_is_woken" => a_sleeping_rank_is_woken(&folder),
        "closing_frees_both_sides" => closing_frees_both_sides(&folder),
        "exit_with_operations_pending" => exit_with_operations_pending(&folder),
        "a_failing_rank_ends_the_job" => a_failing_rank_ends_the_job(&folder),
        "the_program_owns_mpi" => the_program_owns_mpi(&folder),
        "a_wildcard_receive_takes_nothing" => a_wildcard_receive_takes_nothing(&folder),
        "a_low_thread_level_is_refused" => a_low_thread_level_is_refused(),
        "a_late_rank_is_an_error_not_a_hang" => a_late_rank_is_an_error_not_a_hang(&folder),
        "listen_to_another_job" => another_job_is_unreachable(&folder, Side::Listener),
        "dial_another_job" => another_job_is_unreachable(&folder, Side::Dialer),
        _ => panic!("no scenario {scenario}"),
    }
}

fn rank() -> u64 {
    let rank = env::var("OMPI_COMM_WORLD_RANK").or_else(|_| env::var("PMI_RANK"));
    rank.expect("a launcher").parse().unwrap()
}

fn link_to(peer: u64, folder: &Path) -> End {
    let place = folder.join(format!("{}-{}", rank().min(peer), rank().max(peer)));
    let side = if rank() < peer { Side::Listener } else { Side::Dialer };
    connect(&*Rig::new(Mpi).open(), &place, side).unwrap()
}

/// Sends and receives `len` bytes at once.
fn exchange(end: &mut End, peer: u64, len: usize) {
    let target = Memory::zeroed(len);
    for id in [end.send(&[&Memory::new(pattern(rank(), len))]), end.recv(&[&target])] {
        assert_eq!(end.wait(id), Ok(len));
    }
    assert!(target.bytes() == pattern(peer, len), "{len} bytes differ");
}

/// Drives the link as the core's engine does, for as long as the process lives.
fn leave_running(mut end: End) {
    end.recv(&[&Memory::zeroed(8)]);
    thread::spawn(move || {
        while end.idle() {}
        end.close();
    });
}

fn every_size_crosses(folder: &Path) {
    Mpi.check(Rig::new(Mpi).host()).unwrap();
    assert!(!mpi::environment::is_initialized(), "checking left a trace");
    let mut end = link_to(1 - rank(), folder);
    for len in (0..=25).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]) {
        exchange(&mut end, 1 - rank(), len);
    }
}

fn more_than_2_gib_crosses(folder: &Path) {
    let mut end = link_to(1 - rank(), folder);
    let len = end.link.capabilities().max_len;
    // Pages that are only read take no memory, so the sender marks just both ends of each chunk.
    let memory = Memory::zeroed(len);
    // SAFETY: it is used only between operations.
    let bytes = || unsafe { slice::from_raw_parts_mut(memory.segment().data, len) };
    for mark in 1..=((2 << 30) / len + 1) as u8 {
        if rank() == 0 {
            (bytes()[0], bytes()[len - 1]) = (mark, mark);
        }
        let id = if rank() == 0 { end.send(&[&memory]) } else { end.recv(&[&memory]) };
        assert_eq!(end.wait(id), Ok(len));
        assert_eq!((bytes()[0], bytes()[len - 1]), (mark, mark));
    }
}

fn all_pairs_connect_at_once(folder: &Path) {
    thread::scope(|scope| {
        for peer in (0..4).filter(|&peer| peer != rank()) {
            scope.spawn(move || exchange(&mut link_to(peer, folder), peer, 1 << 20));
        }
    });
}

fn a_sleeping_rank_is_woken(folder: &Path) {
    let mut end = link_to(1 - rank(), folder);
    if rank() == 0 {
        thread::sleep(Duration::from_millis(500));
        return end.send_now(b"wake");
    }
    let id = end.recv(&[&Memory::zeroed(4)]);
    let (until, mut turns) = (Instant::now() + Duration::from_millis(200), 0);
    while let Some(left) = until.checked_duration_since(Instant::now()) {
        end.turn(left).unwrap();
        turns += 1;
    }
    assert!(turns < 10, "an idle link was polled {turns} times");
    assert_eq!(end.wait(id), Ok(4));
}

fn closing_frees_both_sides(folder: &Path) {
    let mut end = link_to(1 - rank(), folder);
    for len in [10, 100_000, 8 << 20] {
        end.send(&[&Memory::zeroed(len)]);
    }
    end.turn(Duration::ZERO).unwrap();
    thread::sleep(Duration::from_millis(200 * rank()));
    end.close();

    let again = folder.join("again");
    std::fs::create_dir_all(&again).unwrap();
    exchange(&mut link_to(1 - rank(), &again), 1 - rank(), 1000);
}

fn exit_with_operations_pending(folder: &Path) {
    let mut end = link_to(1 - rank(), folder);
    exchange(&mut end, 1 - rank(), 1000);
    if rank() == 0 {
        // The other rank never receives these.
        for len in [10, 8 << 20] {
            end.send(&[&Memory::zeroed(len)]);
        }
        leave_running(end);
    } else {
        std::mem::forget(end);
    }
    thread::sleep(Duration::from_millis(100 + 200 * rank()));
}

fn a_failing_rank_ends_the_job(folder: &Path) {
    let mut end = link_to(1 - rank(), folder);
    exchange(&mut end, 1 - rank(), 1000);
    if rank() == 1 {
        process::exit(7);
    }
    thread::sleep(Duration::from_secs(600));
}

fn the_program_owns_mpi(folder: &Path) {
    let (universe, _) = mpi::initialize_with_threading(Threading::Multiple).unwrap();
    let (world, mut end) = (universe.world(), link_to(1 - rank(), folder));
    let sent = end.send(&[&Memory::new(b"mine".to_vec())]);
    let mut sum = 0;
    world.all_reduce_into(&(rank() + 1), &mut sum, SystemOperation::sum());
    assert_eq!(sum, 3u64);
    assert!(world.any_process().immediate_probe().is_none(), "a message leaked to MPI_COMM_WORLD");
    assert_eq!((end.recv_now(4), end.wait(sent)), (b"mine".to_vec(), Ok(4)));
    assert_eq!(world.size(), 2);

    let pending = end.recv(&[&Memory::zeroed(8)]);
    let engine = thread::spawn(move || {
        eventually("an error", || end.wait_until(pending, Instant::now() + Duration::from_millis(1)))
    });
    drop(universe);
    assert_eq!(engine.join().unwrap().unwrap_err().kind, ErrorKind::Broken);
    assert!(Mpi.open(Rig::new(Mpi).host()).err().unwrap().message.contains("finalised"));
}

/// It is posted before the ranks connect, and must get the program's own message.
fn a_wildcard_receive_takes_nothing(folder: &Path) {
    let (universe, _) = mpi::initialize_with_threading(Threading::Multiple).unwrap();
    let (world, mut received) = (universe.world(), [0u8; 64]);
    mpi::request::scope(|scope| {
        let wildcard = world.any_process().immediate_receive_into(scope, &mut received[..]);
        let mut end = link_to(1 - rank(), folder);
        exchange(&mut end, 1 - rank(), 1000);
        world.process_at_rank(1 - world.rank()).send_with_tag(&b"mine"[..], 5);
        assert_eq!(wildcard.wait().tag(), 5);
    });
    assert!(received.starts_with(b"mine"));
}

fn a_low_thread_level_is_refused() {
    let _universe = mpi::initialize_with_threading(Threading::Funneled).unwrap();
    let host = Rig::new(Mpi).host();
    for error in [Mpi.check(host.clone()).err(), Mpi.open(host).err()].map(Option::unwrap) {
        assert!(error.message.contains("MPI_THREAD_MULTIPLE"), "{error}");
    }
}

fn a_late_rank_is_an_error_not_a_hang(folder: &Path) {
    let gave_up = folder.join("gave-up");
    if rank() == 0 {
        let error = Mpi.open(Rig::new(Mpi).setting("TFWIRE_MPI_INIT_TIMEOUT", "1").host()).err().unwrap();
        assert!(error.message.contains("every rank"), "{error}");
        std::fs::write(&gave_up, "").unwrap();
    }
    eventually("giving up", || gave_up.exists().then_some(()));
    exchange(&mut link_to(1 - rank(), folder), 1 - rank(), 1000);
}

fn another_job_is_unreachable(folder: &Path, side: Side) {
    let error = connect(&*Rig::new(Mpi).open(), &folder.join("place"), side).err().unwrap();
    assert_eq!(error.kind, ErrorKind::Unreachable);
    assert!(error.message.contains("another MPI job"), "{error}");
}
