//! The thread that makes every call into libveo.
//!
//! Copies take turns, a piece at a time, so a large one holds up no small one. The next piece is
//! started before the last is finished, whichever copy it belongs to.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, OnceLock};

use tfwire_api::{Error, ErrorKind, Result, Segment};

use crate::card::{Card, Piece};

pub(crate) enum Order {
    Copy(Copy),
    Run(Box<dyn FnOnce(&Card) + Send>),
    /// Fail what is waiting, and end the VE process.
    Stop,
}

/// Whoever makes one keeps its memory valid until it is reported.
pub(crate) struct Copy {
    pub(crate) from: Segment,
    pub(crate) to: Segment,
    /// Once that is set, no further piece is started, and the report says nothing about the bytes.
    pub(crate) abandoned: Option<Arc<AtomicBool>>,
    pub(crate) report: Report,
}

/// Says once how a copy ended, even if it is dropped on its way to a thread that has stopped.
pub(crate) struct Report(Option<Box<dyn FnOnce(Result<()>) + Send>>);

impl Report {
    pub(crate) fn new(report: impl FnOnce(Result<()>) + Send + 'static) -> Self {
        Self(Some(Box::new(report)))
    }

    pub(crate) fn send(mut self, result: Result<()>) {
        self.deliver(result);
    }

    fn deliver(&mut self, result: Result<()>) {
        if let Some(report) = self.0.take() {
            report(result);
        }
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        if self.0.is_some() {
            self.deliver(Err(stopped()));
        }
    }
}

/// The first fault. Nobody knows what the VE's memory holds after one, so all later work fails with it.
#[derive(Default)]
pub(crate) struct Health(OnceLock<Error>);

impl Health {
    pub(crate) fn status(&self) -> Result<()> {
        self.0.get().map_or(Ok(()), |fault| Err(fault.clone()))
    }

    pub(crate) fn watch<T>(&self, result: Result<T>) -> Result<T> {
        let fault = |cause| ErrorKind::Broken.because(format!("the Vector Engine is out of use: {cause}"));
        result.map_err(|cause| self.0.get_or_init(|| fault(cause)).clone())
    }
}

pub(crate) fn stopped() -> Error {
    ErrorKind::Broken.because("the VE process has been ended")
}

pub(crate) struct Driver {
    card: Card,
    health: Arc<Health>,
    /// Each with the bytes of it that have been started.
    waiting: VecDeque<(Copy, usize)>,
    /// A copy's report follows its last piece.
    started: VecDeque<(Option<Piece>, Option<Report>)>,
}

impl Driver {
    pub(crate) fn new(card: Card, health: Arc<Health>) -> Self {
        Self { card, health, waiting: VecDeque::new(), started: VecDeque::new() }
    }

    pub(crate) fn run(mut self, orders: &Receiver<Order>) {
        loop {
            let is_idle = self.waiting.is_empty() && self.started.is_empty();
            for order in
                is_idle.then(|| orders.recv().unwrap_or(Order::Stop)).into_iter().chain(orders.try_iter())
            {
                match order {
                    Order::Copy(copy) => self.waiting.push_back((copy, 0)),
                    Order::Run(work) => work(&self.card),
                    Order::Stop => return self.stop(),
                }
            }
            if self.started.len() == Card::DEPTH || !self.start_piece() {
                self.finish_piece();
            }
        }
    }

    fn stop(mut self) {
        let _ = self.health.watch::<()>(Err(stopped()));
        while self.finish_piece() {}
    }

    fn start_piece(&mut self) -> bool {
        let Some((copy, offset)) = self.waiting.pop_front() else { return false };
        let is_abandoned = copy.abandoned.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed));
        if is_abandoned || self.health.status().is_err() {
            self.started.push_back((None, Some(copy.report)));
            return true;
        }
        let (route, piece_len) = self.card.plan(copy.from, copy.to);
        let len = piece_len.min(copy.from.len - offset);
        // SAFETY: it is as planned, and the copy is reported only after this piece has been finished.
        let piece =
            unsafe { self.card.start(route, copy.from.slice(offset, len), copy.to.slice(offset, len)) };
        let piece = self.health.watch(piece).unwrap_or(None);
        if offset + len < copy.from.len {
            self.started.push_back((piece, None));
            self.waiting.push_back((copy, offset + len));
        } else {
            self.started.push_back((piece, Some(copy.report)));
        }
        true
    }

    fn finish_piece(&mut self) -> bool {
        let Some((piece, report)) = self.started.pop_front() else { return false };
        if let Some(piece) = piece {
            let _ = self.health.watch(self.card.finish(piece));
        }
        if let Some(report) = report {
            report.send(self.health.status());
        }
        true
    }
}
