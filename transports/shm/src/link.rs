use std::net::TcpStream;
use std::sync::Arc;
use std::task::Waker;

use tfwire_api::stream::Framed;
use tfwire_api::{
    Access, Capabilities, Completion, Context, ErrorKind, Exposed, Host, Level, Link, MemoryKind,
    MemoryKinds, Op, OpId, Result, Segment, Wait,
};
use tfwire_cuda::ipc;

use crate::channel::RingStream;
use crate::handshake::{Handshake, Offer};
use crate::reader::{self, HostReader};
use crate::remote::Process;

const SHARING: &str = "cannot share memory";

pub(crate) struct ShmLink {
    host: Arc<dyn Host>,
    waker: Waker,
    reads_allowed: bool,
    handshake: Handshake,
    /// The peer's offer, until its memory has been probed.
    offer: Option<Offer>,
    channel: Option<RingStream>,
    messages: Framed,
    reader: Option<HostReader>,
    takes_gpu_memory: bool,
    gpu_reader: ipc::Reader,
    gpu_exporter: ipc::Exporter,
}

impl ShmLink {
    pub(crate) fn new(host: Arc<dyn Host>, waker: Waker, handshake: Handshake, reads_allowed: bool) -> Self {
        let (messages, gpu_reader) = (Framed::default(), ipc::Reader::new(waker.clone()));
        Self {
            takes_gpu_memory: reads_allowed && tfwire_cuda::may_move_directly(&*host),
            host,
            waker,
            reads_allowed,
            handshake,
            offer: None,
            channel: None,
            messages,
            reader: None,
            gpu_reader,
            gpu_exporter: ipc::Exporter::default(),
        }
    }

    fn probe_reads(&self, channel: &RingStream, offer: &Offer) -> Option<HostReader> {
        match Process::probe(&channel.doorbell, offer) {
            Ok(process) => Some(HostReader::new(self.host.clone(), process, self.waker.clone())),
            Err(cause) => {
                let notice =
                    format!("shm cannot read a peer's memory ({cause}), so large tensors take two copies");
                self.host.log(Level::Info, &notice);
                None
            }
        }
    }
}

fn connected(channel: &mut Option<RingStream>) -> Result<&mut RingStream> {
    channel.as_mut().ok_or_else(|| ErrorKind::Broken.because("the link is not connected"))
}

impl Link for ShmLink {
    fn offer(&mut self) -> Result<Vec<u8>> {
        Ok(self.handshake.offer())
    }

    fn connect(&mut self, offer: &[u8], _socket: Option<TcpStream>) -> Result<()> {
        let (offer, channel) = self.handshake.start(offer).context(ErrorKind::Unreachable, SHARING)?;
        self.offer = Some(offer);
        self.channel = channel;
        Ok(())
    }

    fn is_connected(&mut self) -> Result<bool> {
        if self.channel.is_none() {
            self.channel = self.handshake.poll().context(ErrorKind::Unreachable, SHARING)?;
        }
        let Some(channel) = &self.channel else { return Ok(false) };
        if let Some(offer) = self.offer.take().filter(|_| self.reads_allowed) {
            self.reader = self.probe_reads(channel, &offer);
        }
        Ok(true)
    }

    fn capabilities(&self) -> Capabilities {
        // No writes: a frozen writer could wake up after its target has been reused.
        let read = if self.reader.is_some() { MemoryKinds::HOST } else { MemoryKinds::NONE };
        let read = if self.takes_gpu_memory { read.with(MemoryKind::Cuda) } else { read };
        Capabilities { read, ..Capabilities::MESSAGES }
    }

    unsafe fn post(&mut self, id: OpId, op: Op<'_>) -> Result<()> {
        // SAFETY: the caller's promise is the same, and `close` ends every kind of operation.
        unsafe {
            match (op, &self.reader) {
                (Op::Read { into, key, offset }, _)
                    if into.kind == MemoryKind::Cuda || key.len() == ipc::KEY_LEN =>
                {
                    if self.gpu_reader.lacks_descriptor(key) {
                        // The descriptor was sent before the key, so it is in the socket.
                        connected(&mut self.channel)?
                            .read_doorbell(&mut |it| self.gpu_reader.take_descriptor(it));
                    }
                    self.gpu_reader.post(id, into, key, offset)
                }
                (Op::Read { into, key, offset }, Some(reader)) => reader.post(id, into, key, offset),
                _ => self.messages.post(id, op),
            }
        }
    }

    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<bool> {
        let messaged = self.messages.progress(connected(&mut self.channel)?, completions)?;
        let read = self.reader.as_ref().is_some_and(|reader| reader.progress(completions));
        let read_on_gpu = self.gpu_reader.progress(completions)?;
        Ok(messaged || read || read_on_gpu)
    }

    fn arm(&mut self) -> Result<Wait> {
        if self.messages.is_ready()
            || self.reader.as_ref().is_some_and(HostReader::is_ready)
            || !self.gpu_reader.arm()?
        {
            return Ok(Wait::Ready);
        }
        let (sending, receiving) = (self.messages.is_sending(), self.messages.is_receiving());
        connected(&mut self.channel)?.arm(sending, receiving, &mut |it| self.gpu_reader.take_descriptor(it))
    }

    unsafe fn expose(&mut self, memory: Segment, access: Access) -> Result<Exposed> {
        // Only the peer can tell whether it is able to use the key.
        let key = match (access, memory.kind) {
            (Access::Read, MemoryKind::Host) => reader::key(memory),
            (Access::Read, MemoryKind::Cuda) => {
                let channel = connected(&mut self.channel)?;
                self.gpu_exporter.key(memory, |descriptor| channel.send_descriptor(descriptor))?
            }
            _ => return Err(ErrorKind::Refused.because("shm only reads, and only host and CUDA memory")),
        };
        Ok(Exposed { id: 0, key })
    }

    fn close(&mut self) -> bool {
        self.messages = Framed::default();
        let is_host_quiet = self.reader.as_ref().is_none_or(HostReader::close);
        let is_gpu_quiet = self.gpu_reader.close();
        is_host_quiet && is_gpu_quiet
    }
}
