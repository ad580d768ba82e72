//! Who may read a task under Yama. It changes a setting of the kernel, so it runs in the guest:
//! tests/guest/test.sh yama

use std::io::{self, BufRead};
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::{env, fs, thread, time::Duration};

use tfwire_conformance::Rig;
use tfwire_shm::Shm;

const SCOPE: &str = "/proc/sys/kernel/yama/ptrace_scope";
const CAP_SYS_PTRACE: libc::c_ulong = 19;

/// Runs a line of bash in which `task` opens a link, and `reader` says whether it can read the task that is
/// piped to it.
fn may_read(line: &str) -> bool {
    let program = env::current_exe().unwrap().display().to_string();
    let role = |name| {
        format!(
            "{name}() {{ ROLE={name} exec {program} --ignored --nocapture play_a_role; }}; export -f {name}"
        )
    };
    let mut command = Command::new("bash");
    command.args(["-c", &format!("{}; {}; {line}", role("task"), role("reader"))]);
    // SAFETY: it makes one system call. Root would otherwise read anything.
    unsafe { command.pre_exec(|| Ok(_ = libc::prctl(libc::PR_CAPBSET_DROP, CAP_SYS_PTRACE, 0, 0, 0))) };
    let output = String::from_utf8(command.output().unwrap().stdout).unwrap();
    let outcome = output.lines().find_map(|line| line.strip_prefix("outcome "));
    outcome.unwrap_or_else(|| panic!("{line}: {output}")).parse().unwrap()
}

#[test]
#[ignore = "needs the guest"]
fn the_tasks_of_one_launcher_read_each_other_and_nobody_else_does() {
    assert!(env::var_os("TFWIRE_TEST_EMULATED").is_some(), "this is not the guest");
    let before = fs::read(SCOPE).unwrap();
    fs::write(SCOPE, "1").unwrap();
    for (line, expected) in [
        ("task | reader", false),
        ("export TFWIRE_LAUNCHER_PID=$$; task | reader", true),
        ("ln -sf /bin/bash /tmp/mpirun.openmpi; /tmp/mpirun.openmpi -c 'task | reader'", true),
        // A reader outside the job, and a variable that names the reader's own launcher.
        ("bash -c '(TFWIRE_LAUNCHER_PID=$$ task); :' | reader", false),
        ("mkfifo /tmp/pipe; reader < /tmp/pipe & (TFWIRE_LAUNCHER_PID=$! task > /tmp/pipe); wait", false),
    ] {
        assert_eq!(may_read(line), expected, "{line}");
    }
    fs::write(SCOPE, before).unwrap();
}

#[test]
#[ignore = "the test above runs it"]
fn play_a_role() {
    match env::var("ROLE").as_deref() {
        Ok("task") => {
            let launcher = env::var("TFWIRE_LAUNCHER_PID").unwrap_or_default();
            let _ends = Rig::new(Shm).setting("TFWIRE_LAUNCHER_PID", &launcher).pair();
            // Until the reader has gone.
            while io::Write::write_all(&mut io::stdout(), format!("\ntask {}\n", process::id()).as_bytes())
                .is_ok()
            {
                thread::sleep(Duration::from_millis(20));
            }
            process::exit(0);
        }
        Ok("reader") => {
            let mut lines = io::stdin().lock().lines().map(Result::unwrap);
            let id = lines.find_map(|line| line.strip_prefix("task ").map(str::to_owned)).unwrap();
            // The kernel applies the same check as to `process_vm_readv`.
            println!("\noutcome {}", fs::File::open(format!("/proc/{id}/mem")).is_ok());
        }
        _ => {}
    }
}
