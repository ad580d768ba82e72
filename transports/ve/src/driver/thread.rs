//! The thread that makes every call into libveo.
//!
//! Copies take turns, a chunk at a time, so a large one does not delay a small one. The next chunk is started
//! before the previous one is finished, whichever copy it belongs to.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Receiver;

use super::card::{Card, Chunk};
use super::command::{Callback, Command, CopyRequest};
use super::health::{Health, stopped};

pub(crate) struct Driver {
    card: Card,
    health: Arc<Health>,
    /// Each copy with the number of its bytes that have been started.
    waiting: VecDeque<(CopyRequest, usize)>,
    /// The chunks in flight. A copy's last chunk carries its callback.
    started: VecDeque<(Option<Chunk>, Option<Callback>)>,
}

impl Driver {
    pub(crate) fn new(card: Card, health: Arc<Health>) -> Self {
        Self { card, health, waiting: VecDeque::new(), started: VecDeque::new() }
    }

    pub(crate) fn run(mut self, commands: &Receiver<Command>) {
        loop {
            let is_idle = self.waiting.is_empty() && self.started.is_empty();
            let mut next = if is_idle {
                Some(commands.recv().unwrap_or(Command::Stop))
            } else {
                commands.try_recv().ok()
            };
            while let Some(command) = next {
                match command {
                    Command::Copy(copy) => self.waiting.push_back((copy, 0)),
                    Command::Run(work) => work(&self.card),
                    Command::Stop => return self.stop(),
                }
                next = commands.try_recv().ok();
            }
            if self.started.len() < Card::DEPTH
                && let Some((copy, offset)) = self.waiting.pop_front()
            {
                self.start_chunk(copy, offset);
            } else {
                self.finish_chunk();
            }
        }
    }

    fn stop(mut self) {
        let _ = self.health.watch::<()>(Err(stopped()));
        while !self.started.is_empty() {
            self.finish_chunk();
        }
    }

    fn start_chunk(&mut self, copy: CopyRequest, offset: usize) {
        let is_abandoned = copy.abandoned.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed));
        if is_abandoned || self.health.status().is_err() {
            self.started.push_back((None, Some(copy.callback)));
            return;
        }
        let (method, chunk_len) = self.card.plan(copy.from, copy.to);
        let len = chunk_len.min(copy.from.len - offset);
        // SAFETY: it is as planned, and the copy's callback runs only after this chunk has been finished.
        let chunk =
            unsafe { self.card.start(method, copy.from.slice(offset, len), copy.to.slice(offset, len)) };
        let chunk = self.health.watch(chunk).unwrap_or(None);
        if offset + len < copy.from.len {
            self.started.push_back((chunk, None));
            self.waiting.push_back((copy, offset + len));
        } else {
            self.started.push_back((chunk, Some(copy.callback)));
        }
    }

    fn finish_chunk(&mut self) {
        let Some((chunk, callback)) = self.started.pop_front() else { return };
        if let Some(chunk) = chunk {
            let _ = self.health.watch(self.card.finish(chunk));
        }
        if let Some(callback) = callback {
            callback.call(self.health.status());
        }
    }
}
