//! Chrome's trace format: events as JSON, and a file of them that is a whole array after every write.

use std::fmt::Write;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde_json::{Value, json};

use crate::Rank;
use crate::collective::Signature;
use crate::monitor::{Time, Timing};

const OPENING: &str = "[";
const CLOSING: &str = "\n]\n";

/// A collective that has ended.
pub(super) struct Event {
    pub(super) signature: Signature,
    pub(super) timing: Timing,
    pub(super) last_rank: String,
    pub(super) error: Option<String>,
}

/// Turns one rank's events into text, each with a comma in front.
pub(super) struct Renderer {
    rank: Rank,
    /// When the last event of each row has ended. Events that overlap need different rows.
    rows: Vec<Time>,
    text: String,
}

impl Renderer {
    pub(super) fn new(rank: Rank, title: &str) -> Self {
        let mut this = Self { rank, rows: Vec::new(), text: String::new() };
        this.push(json!({"ph": "M", "name": "process_name", "pid": rank, "args": {"name": title}}));
        this.push(
            json!({"ph": "M", "name": "process_sort_index", "pid": rank, "args": {"sort_index": rank}}),
        );
        this
    }

    /// `offset` turns this process's time into the common one.
    pub(super) fn add(&mut self, Event { signature, timing, last_rank, error }: Event, offset: i64) {
        let times = [timing.start, timing.all_started, timing.end];
        let [start, all_started, end] = times.map(|time| time.saturating_add_signed(offset));
        let (rank, row) = (self.rank, self.find_row(start, end));
        let slice = |category: &str, name: &str, start: Time, end: Time| json!({"ph": "X", "cat": category, "name": name, "pid": rank, "tid": row, "ts": start, "dur": end - start});

        let mut whole = slice("collective", &signature.name, start, end);
        whole["args"] = json!({"operation": signature.to_string(), "bytes": signature.len()});
        if let Some(error) = error {
            whole["args"]["error"] = error.into();
            return self.push(whole);
        }
        whole["args"]["last_rank"] = last_rank.as_str().into();
        self.push(whole);
        if all_started > start {
            self.push(slice("wait", &format!("waiting for {last_rank}"), start, all_started));
        }
        self.push(slice("transfer", "moving bytes", all_started, end));
    }

    pub(super) fn take_text(&mut self) -> String {
        std::mem::take(&mut self.text)
    }

    /// Returns its thread id. Viewers take one that equals the process id for a main thread, and 0 for none.
    fn find_row(&mut self, start: Time, end: Time) -> usize {
        const FIRST_ID: usize = 100_001;
        if let Some(row) = self.rows.iter().position(|&busy_until| busy_until <= start) {
            self.rows[row] = end;
            return FIRST_ID + row;
        }
        let (rank, id) = (self.rank, FIRST_ID + self.rows.len());
        self.rows.push(end);
        self.push(json!({"ph": "M", "name": "thread_name", "pid": rank, "tid": id, "args": {"name": "collectives"}}));
        id
    }

    fn push(&mut self, event: Value) {
        write!(self.text, ",\n{event}").expect("a string takes any text");
    }
}

pub(crate) struct TraceFile {
    file: File,
    /// Where the closing bracket is.
    end: u64,
}

impl TraceFile {
    pub(super) fn create(path: &Path) -> io::Result<Self> {
        let file = File::create(path)?;
        file.write_all_at([OPENING, CLOSING].concat().as_bytes(), 0)?;
        Ok(Self { file, end: OPENING.len() as u64 })
    }

    /// Adds a [`Renderer`]'s text. One write replaces the closing bracket, so a crash leaves the old or the
    /// new.
    pub(super) fn append(&mut self, text: &str) -> io::Result<()> {
        let is_first = self.end == OPENING.len() as u64;
        let text = if is_first { text.trim_start_matches(',') } else { text };
        if let Err(cause) = self.file.write_all_at([text, CLOSING].concat().as_bytes(), self.end) {
            // The disk may be full, but the old bracket's place is ours.
            self.file.set_len(self.end + CLOSING.len() as u64)?;
            self.file.write_all_at(CLOSING.as_bytes(), self.end)?;
            return Err(cause);
        }
        self.end += text.len() as u64;
        Ok(())
    }
}
