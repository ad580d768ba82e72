//! Exit, kill and fork.

use super::*;

/// The System V segments that a process has made, and that still exist.
fn segments_of(pid: u32) -> usize {
    let table = fs::read_to_string("/proc/sysvipc/shm").unwrap();
    table.lines().filter(|line| line.split_whitespace().nth(4) == Some(&pid.to_string())).count()
}

/// Leaves a large copy under way, on a card that does not answer.
fn get_stuck(folder: &Folder) {
    let (stream, memory) = (stream(), allocate(64 * MIB));
    folder.set("hold");
    write(&stream, vec![0; memory.len], memory).unwrap();
    folder.wait_until_held();
}

#[test]
fn a_killed_process_leaves_no_segment() {
    if let Some(folder) = Folder::of_this_process() {
        get_stuck(&folder);
        return Stream::wait_for_all();
    }
    let (mut command, folder) = Machine::default().command();
    let mut child = command.stdout(process::Stdio::null()).spawn().unwrap();
    folder.wait_until_held();
    let while_alive = segments_of(child.id());
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!((while_alive, segments_of(child.id())), (1, 0));
}

#[test]
fn exit_ends_the_ve_process_in_the_midst_of_copies() {
    let ended = Machine::default().run(|_| {
        let (stream, memory) = (stream(), allocate(64 * MIB));
        (0..1000).try_for_each(|_| stream.fill(memory, [1; 4])).unwrap();
    });
    ended.inspect(|folder| assert_eq!(folder.journal().last().unwrap(), "end"));
}

#[test]
fn exit_gives_up_on_a_card_that_does_not_answer() {
    Machine::default().run(get_stuck).inspect(|folder| assert_eq!(folder.journal().last().unwrap(), "held"));
}

#[test]
fn a_forked_child_is_refused_and_leaves_the_process_alone() {
    // To a sanitizer, the child has leaked all that the other threads held.
    Machine::with_variables(&[("ASAN_OPTIONS", "detect_leaks=0")]).run(|_| {
        let (device, mut status) = (device(), -1);
        // SAFETY: the other threads are idle, so the child inherits no lock.
        unsafe {
            match libc::fork() {
                0 => {
                    libc::exit(i32::from(!device.allocate(1).is_err_and(|it| it.message.contains("forked"))))
                }
                child => libc::waitpid(child, &mut status, 0),
            }
        };
        assert_eq!(status, 0);
        thread::spawn(|| round_trip(MIB)).join().unwrap().unwrap();
    });
}
