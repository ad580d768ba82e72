//! Posted sends and receives. UCX finishes them in any order; they leave here in the order of posting.

use std::collections::VecDeque;
use std::ffi::c_void;

use tfwire_api::{Completion, ErrorKind, MemoryKind, OpId, Result, Segment};
use tfwire_ucx_sys::*;

use crate::connection::{Endpoint, Flush};
use crate::worker::{Request, Worker};

/// A message's memory, as UCX wants it described. The list must outlive the request.
enum Buffer {
    Contiguous(Segment),
    Scattered(Box<[ucp_dt_iov_t]>),
}

// SAFETY: like a `Segment`, it is only addresses and lengths.
unsafe impl Send for Buffer {}

impl Buffer {
    fn new(segments: &[Segment]) -> Self {
        let vector = |segment: &Segment| ucp_dt_iov_t { buffer: segment.data.cast(), length: segment.len };
        match segments {
            [] => Self::Contiguous(Segment::from(&[][..])),
            [only] => Self::Contiguous(*only),
            _ => Self::Scattered(segments.iter().map(vector).collect()),
        }
    }

    fn describe(&self, flags: u32) -> (*mut c_void, usize, ucp_request_param_t) {
        let mut params = ucp_request_param_t {
            // Naming the memory type spares UCX from asking every accelerator's driver.
            op_attr_mask: flags | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
            memory_type: match self {
                Self::Contiguous(Segment { kind: MemoryKind::Cuda, .. }) => UCS_MEMORY_TYPE_CUDA,
                _ => UCS_MEMORY_TYPE_HOST,
            },
            ..Default::default()
        };
        match self {
            Self::Contiguous(segment) => (segment.data.cast(), segment.len, params),
            Self::Scattered(list) => {
                params.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
                params.datatype = UCP_DATATYPE_IOV.into();
                (list.as_ptr().cast_mut().cast(), list.len(), params)
            }
        }
    }
}

struct Sending {
    id: OpId,
    len: usize,
    request: Option<Request>,
    _buffer: Buffer,
}

/// UCX completes a send once it has a copy, which may need more progress to be transmitted. So a send
/// completes here only after a flush, and one flush covers all the sends that were done when it began.
#[derive(Default)]
pub(crate) struct Sends {
    queue: VecDeque<Sending>,
    flush: Option<Request>,
    flushing: usize,
    completed: u64,
}

impl Sends {
    /// # Safety
    /// The memory stays valid until the send completes or the worker is gone.
    pub(crate) unsafe fn post(
        &mut self,
        endpoint: &Endpoint,
        tag: u64,
        id: OpId,
        from: &[Segment],
    ) -> Result<()> {
        let buffer = Buffer::new(from);
        let (data, count, params) = buffer.describe(0);
        // SAFETY: the caller vouches for the memory, and the queue keeps the list.
        let request = unsafe {
            Request::new(
                ucp_tag_send_nbx(endpoint.handle(), data, count, tag, &params),
                ErrorKind::Broken,
                "sending",
            )?
        };
        let len = from.iter().map(|segment| segment.len).sum();
        self.queue.push_back(Sending { id, len, request, _buffer: buffer });
        Ok(())
    }

    pub(crate) fn reap(
        &mut self,
        endpoint: &Endpoint,
        flush: Flush,
        completions: &mut Vec<Completion>,
    ) -> Result<()> {
        let succeeded = |request: &Option<Request>| {
            request.as_ref().map_or(Ok(true), |request| request.poll(ErrorKind::Broken, "sending"))
        };
        while succeeded(&self.flush)? {
            let flushed = self.queue.drain(..self.flushing);
            completions.extend(flushed.map(|send| Completion { id: send.id, result: Ok(send.len) }));
            self.completed += self.flushing as u64;
            self.flush = None;
            self.flushing = 0;

            while self.queue.get(self.flushing).map_or(Ok(false), |send| succeeded(&send.request))? {
                self.flushing += 1;
            }
            if self.flushing == 0 {
                break;
            }
            self.flush = endpoint.flush(flush, ErrorKind::Broken)?;
        }
        Ok(())
    }

    /// The number of the first message whose memory the peer may yet read.
    pub(crate) fn first_unread(&self) -> Option<u64> {
        let is_read = |send: &Sending| send.request.as_ref().is_none_or(Request::has_succeeded);
        self.queue.iter().position(|send| !is_read(send)).map(|index| self.completed + index as u64)
    }

    pub(crate) fn requests(&self) -> impl Iterator<Item = &Request> {
        self.queue.iter().filter_map(|send| send.request.as_ref()).chain(&self.flush)
    }
}

struct Receiving {
    id: OpId,
    request: Request,
    _buffer: Buffer,
}

#[derive(Default)]
pub(crate) struct Receives {
    queue: VecDeque<Receiving>,
    completed: u64,
}

impl Receives {
    /// # Safety
    /// The memory stays valid until the receive completes or the worker is gone.
    pub(crate) unsafe fn post(
        &mut self,
        worker: &Worker,
        tag: u64,
        id: OpId,
        into: &[Segment],
    ) -> Result<()> {
        let buffer = Buffer::new(into);
        let (data, count, params) = buffer.describe(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
        // SAFETY: the caller vouches for the memory, and the queue keeps the list.
        let request = unsafe {
            let returned = ucp_tag_recv_nbx(worker.handle(), data, count, tag, u64::MAX, &params);
            Request::new(returned, ErrorKind::Broken, "receiving")?
        };
        let request =
            request.ok_or_else(|| ErrorKind::Broken.because("UCX returned no request for a receive"))?;
        self.queue.push_back(Receiving { id, request, _buffer: buffer });
        Ok(())
    }

    /// Completes the messages that have arrived. `confirm` is given each one's number, and may reject it.
    pub(crate) fn reap(
        &mut self,
        completions: &mut Vec<Completion>,
        mut confirm: impl FnMut(u64) -> Result<()>,
    ) -> Result<()> {
        while let Some(receive) = self.queue.front() {
            let Some(len) = receive.request.poll_receive()? else { break };
            confirm(self.completed)?;
            completions.push(Completion { id: receive.id, result: Ok(len) });
            self.queue.pop_front();
            self.completed += 1;
        }
        Ok(())
    }

    pub(crate) fn requests(&self) -> impl Iterator<Item = &Request> {
        self.queue.iter().map(|receive| &receive.request)
    }
}
