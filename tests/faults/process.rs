//! A node, as the director holds it.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::Sender;
use std::thread;
use std::time::Instant;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use crate::node::ROLE;
use crate::script::{Order, Report, Role, say};

/// Who said what, and when. No report is the end of the process.
pub(crate) type News = (u64, Option<Report>, Instant);

/// It is killed when dropped.
pub(crate) struct Process {
    child: Child,
    pub(crate) life: u64,
    pub(crate) was_killed: bool,
}

impl Process {
    pub(crate) fn start(command: &mut Command, role: &Role, news: Sender<News>) -> Self {
        command.env(ROLE, serde_json::to_string(role).unwrap());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (output, life) = (BufReader::new(child.stdout.take().unwrap()), role.life);
        thread::spawn(move || {
            let reports =
                output.lines().map_while(Result::ok).filter_map(|line| serde_json::from_str(&line).ok());
            reports.map(Some).chain([None]).for_each(|report| _ = news.send((life, report, Instant::now())));
        });
        Self { child, life, was_killed: false }
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn tell(&self, order: &Order) {
        // If it has died, the news says so.
        let _ = say(self.child.stdin.as_ref().unwrap(), order);
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub(crate) fn kill(&mut self) {
        self.was_killed = true;
        self.signal(Signal::KILL);
    }

    /// For one whose output has ended.
    pub(crate) fn cause_of_death(&self) -> String {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let status = waitid(WaitId::Pid(Pid::from_child(&self.child)), options).unwrap().unwrap();
        match status.terminating_signal() {
            Some(number) => format!("signal {number}"),
            None => format!("exit code {}", status.exit_status().unwrap_or_default()),
        }
    }

    /// Prints where each of its threads is, if there is a gdb.
    pub(crate) fn print_stacks(&self) {
        let arguments = ["-batch", "-ex", "thread apply all backtrace", "-p", &self.id().to_string()];
        let _ = Command::new("gdb").args(arguments).stdin(Stdio::null()).status();
    }

    /// Once this returns, its port is free.
    pub(crate) fn bury(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.bury();
    }
}
