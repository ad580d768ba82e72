//! Collectives through pinned host memory. While one chunk is exchanged, the next is copied from the GPU and
//! the last is copied to it.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tfwire::api::{MemoryKind, Segment};
use tfwire::{Buffer, Result, Runtime};
use tfwire_cuda::{Gpu, GpuEvent, GpuStream};

use super::host::{Backoff, HostCollectives};
use super::{Job, fault};
use crate::collective::Matched;
use crate::network::Header;
use crate::{Collective, Operation, Request};

/// An all-reduce or a broadcast is cut into chunks of this size, if all ranks have it on a GPU.
const CHUNK: usize = 4 << 20;
/// No further chunk is begun while this much host memory is in use.
const WINDOW: usize = 8 * CHUNK;
/// The pool pins no smaller buffer.
const LEAST_PINNED: usize = 128 << 10;

/// Its fields are dropped in this order, so the chunks outlive their copies.
#[derive(Default)]
pub(super) struct Pipeline {
    /// One for each direction on each GPU, so that both of its copy engines work at once.
    streams: BTreeMap<Gpu, [GpuStream; 2]>,
    downloading: VecDeque<(StagedChunk, Option<GpuEvent>)>,
    exchanging: VecDeque<(StagedChunk, Request)>,
    uploading: VecDeque<(StagedChunk, Option<GpuEvent>)>,
    /// The job and the offset of the next chunk.
    next: (usize, usize),
    finished_jobs: usize,
    held: usize,
}

struct StagedChunk {
    /// Counted from the first job of the run.
    job: usize,
    offset: usize,
    input: Segment,
    output: Segment,
    is_last: bool,
    buffers: [Buffer; 2],
}

impl StagedChunk {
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
        host: &mut HostCollectives,
        (jobs, count): (&mut VecDeque<Job>, usize),
        mut finish: impl FnMut(Job),
    ) -> Result<()> {
        (self.next, self.finished_jobs) = ((0, 0), 0);
        let mut backoff = Backoff::new();
        while self.finished_jobs < count {
            let mut has_moved = false;
            if self.next.0 < count && self.held < WINDOW {
                self.download(host, &jobs[self.next.0 - self.finished_jobs])?;
                has_moved = true;
            }
            while let Some(chunk) = take_copied(&mut self.downloading)? {
                let request = exchange(host, &jobs[chunk.job - self.finished_jobs], &chunk);
                self.exchanging.push_back((chunk, request));
                has_moved = true;
            }
            while self.exchanging.front().is_some_and(|(_, request)| request.is_complete())
                && let Some((chunk, request)) = self.exchanging.pop_front()
            {
                request.take(0)?;
                self.upload(&jobs[chunk.job - self.finished_jobs], chunk)?;
                has_moved = true;
            }
            while let Some(chunk) = take_copied(&mut self.uploading)? {
                self.held -= chunk.held();
                if chunk.is_last {
                    self.finished_jobs += 1;
                    finish(jobs.pop_front().expect("the chunk has its job"));
                }
                has_moved = true;
            }

            if has_moved {
                backoff = Backoff::new();
            } else if let Some((_, request)) = self.exchanging.front() {
                // The protocol keeps the deadline of this wait.
                let is_copying = !self.downloading.is_empty() || !self.uploading.is_empty();
                request.wait(is_copying.then(|| backoff.next_sleep()));
            } else {
                backoff.wait(host.settings(), &jobs[0].signature.name, "a copy of its GPU")?;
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

    fn download(&mut self, host: &HostCollectives, job: &Job) -> Result<()> {
        let (index, offset) = self.next;
        let runtime = &host.group.node.runtime;
        let is_in_place = job.is_elementwise();
        let is_cut = is_in_place && job.launch.is_on_all_gpus;
        let len = if is_cut { CHUNK.min(job.signature.len() - offset) } else { job.signature.len() };
        let is_last = offset + len == job.signature.len();
        self.next = if is_last { (index + 1, 0) } else { (index, offset + len) };

        let buffers = [pinned(runtime, len)?, pinned(runtime, if is_in_place { 0 } else { job.output_len })?];
        let input = buffers[0].segment().slice(0, len);
        let output = if is_in_place { input } else { buffers[1].segment().slice(0, job.output_len) };
        let chunk = StagedChunk { job: index, offset, input, output, is_last, buffers };
        self.held += chunk.held();
        self.downloading.push_back((chunk, None));
        if !matches!(job.signature.operation, Operation::Broadcast { .. })
            || job.launch.root == host.group.rank
        {
            let copied = self.start_copy(job, job.memory.input.slice(offset, len), input)?;
            self.downloading.back_mut().expect("it was just added").1 = copied;
        }
        Ok(())
    }

    fn upload(&mut self, job: &Job, chunk: StagedChunk) -> Result<()> {
        let (from, offset) = (chunk.output, chunk.offset);
        self.uploading.push_back((chunk, None));
        if job.refusal.is_none() {
            let copied = self.start_copy(job, from, job.memory.output.slice(offset, from.len))?;
            self.uploading.back_mut().expect("it was just added").1 = copied;
        }
        Ok(())
    }

    /// The host's side belongs to a chunk in one of the queues.
    fn start_copy(&mut self, job: &Job, from: Segment, to: Segment) -> Result<Option<GpuEvent>> {
        let Some(gpu) = job.memory.gpu.filter(|_| to.len > 0) else { return Ok(None) };
        let new = || GpuStream::new(gpu).map_err(fault);
        let streams = match self.streams.entry(gpu) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert([new()?, new()?]),
        };
        let stream = &streams[usize::from(to.kind == MemoryKind::Cuda)];
        // SAFETY: the chunk and its job are kept until the event is reached, or the stream is dropped.
        unsafe { stream.copy(from, to) }.and_then(|()| stream.mark()).map(Some).map_err(fault)
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        // A transport may still touch their buffers.
        for (_, request) in &self.exchanging {
            request.wait(None);
        }
    }
}

fn take_copied(queue: &mut VecDeque<(StagedChunk, Option<GpuEvent>)>) -> Result<Option<StagedChunk>> {
    match queue.front() {
        Some((_, Some(event))) if !event.is_reached().map_err(fault)? => Ok(None),
        _ => Ok(queue.pop_front().map(|(chunk, _)| chunk)),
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

fn exchange(host: &mut HostCollectives, job: &Job, chunk: &StagedChunk) -> Request {
    let (signature, launch) = (&job.signature, &job.launch);
    let matched = if launch.is_on_all_gpus {
        host.next()
    } else {
        // The ranks that have it in host memory run it whole, as the coordinator has told them.
        let header = Header { view: job.view, collective: launch.number, message_id: 0 };
        Matched { header, absent: launch.absent.clone() }
    };
    let is_whole = chunk.input.len == signature.len();
    let shape =
        if is_whole { signature.shape.clone() } else { vec![chunk.input.len / signature.dtype.size()] };
    let collective = Collective::new(&signature.name, signature.operation.clone());
    // SAFETY: the chunk is kept, and left alone, until the request has completed.
    let collective =
        unsafe { collective.borrowed_tensor(signature.dtype, shape, chunk.input).into_memory(chunk.output) };
    host.start(collective, matched, Some(Duration::ZERO))
}
