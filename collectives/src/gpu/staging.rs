//! Collectives through pinned host memory. While one piece is exchanged, the next comes down and the last
//! goes up.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tfwire::api::{MemoryKind, Segment};
use tfwire::{Buffer, Result, Runtime};
use tfwire_cuda::{Gpu, GpuEvent, GpuStream};

use super::parts::{Parts, Pause};
use super::{Job, fault};
use crate::collective::Matched;
use crate::network::Header;
use crate::{Collective, Operation, Request};

/// An all-reduce or a broadcast is cut into pieces of this size, if all ranks have it on a GPU.
const PIECE: usize = 4 << 20;
/// No further piece is begun while this much host memory is in use.
const WINDOW: usize = 8 * PIECE;
/// The pool pins no smaller buffer.
const LEAST_PINNED: usize = 128 << 10;

/// Its fields are dropped in this order, so the pieces outlive their copies.
#[derive(Default)]
pub(super) struct Pipeline {
    /// One down and one up for each GPU, so that both of its copy engines work at once.
    streams: BTreeMap<Gpu, [GpuStream; 2]>,
    downloading: VecDeque<(Piece, Option<GpuEvent>)>,
    exchanging: VecDeque<(Piece, Request)>,
    uploading: VecDeque<(Piece, Option<GpuEvent>)>,
    /// The job and the offset of the next piece.
    next: (usize, usize),
    finished_jobs: usize,
    held: usize,
}

struct Piece {
    /// Counted from the first job of the run.
    job: usize,
    offset: usize,
    input: Segment,
    output: Segment,
    is_last: bool,
    buffers: [Buffer; 2],
}

impl Piece {
    fn held(&self) -> usize {
        self.buffers.iter().map(|buffer| buffer.len()).sum()
    }
}

impl Pipeline {
    /// Runs the first `count` of `jobs`, which are ready, and hands each to `finish`.
    ///
    /// After an error, end the group and drop this. Only then is the memory of the other jobs free.
    pub(super) fn run(
        &mut self,
        parts: &mut Parts,
        (jobs, count): (&mut VecDeque<Job>, usize),
        mut finish: impl FnMut(Job),
    ) -> Result<()> {
        (self.next, self.finished_jobs) = ((0, 0), 0);
        let mut pause = Pause::new();
        while self.finished_jobs < count {
            let mut has_moved = false;
            if self.next.0 < count && self.held < WINDOW {
                self.download(parts, &jobs[self.next.0 - self.finished_jobs])?;
                has_moved = true;
            }
            while let Some(piece) = take_copied(&mut self.downloading)? {
                let request = exchange(parts, &jobs[piece.job - self.finished_jobs], &piece);
                self.exchanging.push_back((piece, request));
                has_moved = true;
            }
            while self.exchanging.front().is_some_and(|(_, request)| request.is_complete())
                && let Some((piece, request)) = self.exchanging.pop_front()
            {
                request.take(0)?;
                self.upload(&jobs[piece.job - self.finished_jobs], piece)?;
                has_moved = true;
            }
            while let Some(piece) = take_copied(&mut self.uploading)? {
                self.held -= piece.held();
                if piece.is_last {
                    self.finished_jobs += 1;
                    finish(jobs.pop_front().expect("the piece has its job"));
                }
                has_moved = true;
            }

            if has_moved {
                pause = Pause::new();
            } else if let Some((_, request)) = self.exchanging.front() {
                // The protocol keeps the deadline of this wait.
                let is_copying = !self.downloading.is_empty() || !self.uploading.is_empty();
                request.wait(is_copying.then(|| pause.nap()));
            } else {
                pause.take(parts.settings(), &jobs[0].call.name, "a copy of its GPU")?;
            }
        }
        Ok(())
    }

    /// In a group of one, every result is the input.
    pub(super) fn copy(&mut self, job: &Job) -> Result<Option<GpuEvent>> {
        let (input, output) = (job.memory.input, job.memory.output);
        if job.refusal.is_some() || input == output {
            return Ok(None);
        }
        self.start_copy(job, input, output)
    }

    fn download(&mut self, parts: &Parts, job: &Job) -> Result<()> {
        let (index, offset) = self.next;
        let runtime = &parts.group.node.runtime;
        let is_in_place = job.is_elementwise();
        let is_cut = is_in_place && job.launch.is_on_all_gpus;
        let len = if is_cut { PIECE.min(job.call.len() - offset) } else { job.call.len() };
        let is_last = offset + len == job.call.len();
        self.next = if is_last { (index + 1, 0) } else { (index, offset + len) };

        let buffers = [pinned(runtime, len)?, pinned(runtime, if is_in_place { 0 } else { job.output_len })?];
        let input = buffers[0].segment().slice(0, len);
        let output = if is_in_place { input } else { buffers[1].segment().slice(0, job.output_len) };
        let piece = Piece { job: index, offset, input, output, is_last, buffers };
        self.held += piece.held();
        self.downloading.push_back((piece, None));
        if !matches!(job.call.operation, Operation::Broadcast { .. }) || job.launch.root == parts.group.rank {
            let copied = self.start_copy(job, job.memory.input.slice(offset, len), input)?;
            self.downloading.back_mut().expect("it was just added").1 = copied;
        }
        Ok(())
    }

    fn upload(&mut self, job: &Job, piece: Piece) -> Result<()> {
        let (from, offset) = (piece.output, piece.offset);
        self.uploading.push_back((piece, None));
        if job.refusal.is_none() {
            let copied = self.start_copy(job, from, job.memory.output.slice(offset, from.len))?;
            self.uploading.back_mut().expect("it was just added").1 = copied;
        }
        Ok(())
    }

    /// The host's side belongs to a piece in one of the queues.
    fn start_copy(&mut self, job: &Job, from: Segment, to: Segment) -> Result<Option<GpuEvent>> {
        let Some(gpu) = job.memory.gpu.filter(|_| to.len > 0) else { return Ok(None) };
        let new = || GpuStream::new(gpu).map_err(fault);
        let streams = match self.streams.entry(gpu) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert([new()?, new()?]),
        };
        let stream = &streams[usize::from(to.kind == MemoryKind::Cuda)];
        // SAFETY: the piece and its job are kept until the event is reached, or the stream is dropped.
        unsafe { stream.copy(from, to) }.and_then(|()| stream.mark()).map(Some).map_err(fault)
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        // A transport may still touch their buffers.
        self.exchanging.iter().for_each(|(_, request)| _ = request.wait(None));
    }
}

fn take_copied(queue: &mut VecDeque<(Piece, Option<GpuEvent>)>) -> Result<Option<Piece>> {
    match queue.front() {
        Some((_, Some(event))) if !event.is_reached().map_err(fault)? => Ok(None),
        _ => Ok(queue.pop_front().map(|(piece, _)| piece)),
    }
}

fn pinned(runtime: &Runtime, len: usize) -> Result<Buffer> {
    if len == 0 {
        return Ok(Buffer::default());
    }
    let buffer = runtime.pool().take(len.max(LEAST_PINNED))?;
    // If it cannot be pinned, the log says so and the copies are slower.
    runtime.pin(buffer.segment(), MemoryKind::Cuda);
    Ok(buffer)
}

fn exchange(parts: &mut Parts, job: &Job, piece: &Piece) -> Request {
    let (call, launch) = (&job.call, &job.launch);
    let matched = if launch.is_on_all_gpus {
        parts.next()
    } else {
        // The ranks that have it in host memory run it whole, as the coordinator has told them.
        let header = Header { view: job.view, collective: launch.number, part: 0 };
        Matched { header, absent: launch.absent.clone() }
    };
    let is_whole = piece.input.len == call.len();
    let shape = if is_whole { call.shape.clone() } else { vec![piece.input.len / call.dtype.size()] };
    let part = Collective::new(&call.name, call.operation.clone());
    // SAFETY: the piece is kept, and left alone, until the request has completed.
    let part = unsafe { part.borrowed_tensor(call.dtype, shape, piece.input).into_memory(piece.output) };
    parts.start(part, matched, Some(Duration::ZERO))
}
