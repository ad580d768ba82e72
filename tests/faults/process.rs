//! A node, as the driver holds it.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::Sender;
use std::thread;
use std::time::Instant;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use crate::messages::{Instruction, NodeConfig, Report, send_line};
use crate::node::CONFIG_VARIABLE;

/// A node's incarnation, its report and the time. No report is the end of the process.
pub(crate) type Event = (u64, Option<Report>, Instant);

/// It is killed when dropped.
pub(crate) struct Process {
    child: Child,
    pub(crate) incarnation: u64,
    pub(crate) was_killed: bool,
}

impl Process {
    pub(crate) fn start(command: &mut Command, config: &NodeConfig, events: Sender<Event>) -> Self {
        command.env(CONFIG_VARIABLE, serde_json::to_string(config).unwrap());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (output, incarnation) = (BufReader::new(child.stdout.take().unwrap()), config.incarnation);
        thread::spawn(move || {
            let reports =
                output.lines().map_while(Result::ok).filter_map(|line| serde_json::from_str(&line).ok());
            reports
                .map(Some)
                .chain([None])
                .for_each(|report| _ = events.send((incarnation, report, Instant::now())));
        });
        Self { child, incarnation, was_killed: false }
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn send(&self, instruction: &Instruction) {
        // If it has died, the end of its output says so.
        let _ = send_line(self.child.stdin.as_ref().unwrap(), instruction);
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
    pub(crate) fn reap(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.reap();
    }
}
