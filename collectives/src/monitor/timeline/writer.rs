//! The first rank's side of a timeline: it collects the others' events, and writes them with its own.

use std::time::{Duration, Instant};
use std::{mem, thread};

use tfwire::api::sync::Mutex;
use tfwire::{Peer, Tag};

use super::trace::TraceFile;
use super::{Message, TIMEOUT, send};
use crate::Rank;
use crate::member::enumerate;

/// Further text is dropped until the disk has caught up.
const MOST_QUEUED: usize = 1 << 28;

pub(super) struct Writer {
    /// Gone after a write has failed.
    file: Mutex<Option<TraceFile>>,
    /// From rank 1 on.
    peers: Vec<Peer>,
    tag: Tag,
    received: Mutex<Received>,
}

struct Received {
    text: String,
    has_dropped: bool,
    /// In the order of `peers`.
    progress: Vec<Progress>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Progress {
    Silent,
    Recording,
    Finished,
}

impl Writer {
    pub(super) fn new(file: TraceFile, peers: Vec<Peer>, tag: Tag) -> Self {
        let progress = vec![Progress::Silent; peers.len()];
        let received = Mutex::new(Received { text: String::new(), has_dropped: false, progress });
        Self { file: Mutex::new(Some(file)), peers, tag, received }
    }

    pub(super) fn tell_all(&self, message: &Message) {
        for peer in &self.peers {
            send(peer, self.tag, message);
        }
    }

    /// Only queues, since it runs on the endpoint's thread.
    pub(super) fn receive(&self, from: Rank, text: &str, is_last: bool) {
        let mut received = self.received.lock();
        if received.text.len() < MOST_QUEUED {
            received.text += text
        } else {
            received.has_dropped = true
        }
        if let Some(progress) = received.progress.get_mut(from.wrapping_sub(1)) {
            *progress = if is_last { Progress::Finished } else { Progress::Recording };
        }
    }

    /// Writes this rank's text, and what the others have sent.
    pub(super) fn write(&self, own_text: &str) {
        let text = mem::take(&mut self.received.lock().text) + own_text;
        let mut file = self.file.lock();
        if !text.is_empty()
            && let Some(Err(cause)) = file.as_mut().map(|file| file.append(&text))
        {
            tracing::warn!("the timeline ends here, since it cannot be written: {cause}");
            *file = None;
        }
    }

    pub(super) fn wait_for_first_events(&self) {
        self.wait_for(Progress::Recording);
    }

    /// Waits for the others' last events, and writes them.
    pub(super) fn finish(&self) {
        let late = self.wait_for(Progress::Finished);
        self.write("");
        if !late.is_empty() {
            tracing::warn!("the timeline lacks the last collectives of {}", enumerate(late));
        }
        if self.received.lock().has_dropped {
            tracing::warn!("the timeline lacks collectives that came too fast to write");
        }
    }

    /// Returns the names of the living ranks that have not got so far in time.
    fn wait_for(&self, wanted: Progress) -> Vec<String> {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            let progress = self.received.lock().progress.clone();
            let late =
                self.peers.iter().zip(progress).filter(|(peer, at)| *at < wanted && peer.failure().is_none());
            let late: Vec<_> = late.map(|(peer, _)| peer.name().to_owned()).collect();
            if late.is_empty() || Instant::now() >= deadline {
                return late;
            }
            thread::sleep(Duration::from_millis(1));
        }
    }
}
