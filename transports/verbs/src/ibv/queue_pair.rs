use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem, thread};

use rustix::io::Errno;
use tfwire_api::Segment;
use tfwire_verbs_sys::{ibv_qp_attr_mask as Mask, *};

use super::completion::{CompletionQueue, RawQueue};
use super::memory::{Domain, Region};
use super::route::Route;
use super::status::{checked, created};

/// Sends up to this size travel in the work request, which saves the device a trip to memory.
const INLINE: u32 = 220;
/// A send that finds no receive is repeated for ever...
const RNR_RETRY_FOREVER: u8 = 7;
/// ...every 0.64 ms.
const RNR_TIMER: u8 = 12;
const HOP_LIMIT: u8 = 255;
/// On RoCE, connecting times out if the peer's MAC address is not found within a second, as happens when a
/// large job starts. It is tried this often, with this pause.
pub(crate) const SETUP_TRIES: u32 = 5;
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// What a queue pair is for.
#[derive(Clone, Copy)]
pub(crate) enum PairRole {
    /// Sends and receives, up to `depth` of each, and writes to the peer's ring.
    Messages { depth: u32 },
    /// Issues up to `depth` reads and writes.
    Requester { depth: u32 },
    /// Serves the peer's reads and writes.
    Responder,
}

/// A request for the send queue. Each names a region, and a segment inside it.
pub(crate) enum WorkRequest<'a> {
    Send {
        from: (&'a Region, Segment),
        immediate: u32,
    },
    Read {
        into: (&'a Region, Segment),
        address: u64,
        key: u32,
    },
    /// With an immediate, it completes a receive at the peer.
    Write {
        from: (&'a Region, Segment),
        address: u64,
        key: u32,
        immediate: Option<u32>,
    },
}

/// A reliable, connected queue pair.
pub(crate) struct QueuePair {
    /// `None` once it is destroyed.
    raw: Option<NonNull<ibv_qp>>,
    number: u32,
    inline: usize,
    role: PairRole,
    port: u8,
    partition: u16,
    _owners: (Arc<Domain>, Arc<RawQueue>),
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// A queue pair on `port` that takes receives, and is not connected yet.
    pub(crate) fn new(
        domain: &Arc<Domain>,
        completions: &CompletionQueue,
        role: PairRole,
        port: u8,
        partition: u16,
    ) -> io::Result<Self> {
        let (max_send_wr, max_recv_wr, inline) = match role {
            PairRole::Messages { depth } => (depth, depth, INLINE),
            PairRole::Requester { depth } => (depth, 1, 0),
            PairRole::Responder => (1, 1, 0),
        };
        let create = |max_inline_data| {
            let mut wanted = ibv_qp_init_attr {
                qp_context: ptr::null_mut(),
                send_cq: completions.handle.raw.as_ptr(),
                recv_cq: completions.handle.raw.as_ptr(),
                srq: ptr::null_mut(),
                cap: ibv_qp_cap {
                    max_send_wr,
                    max_recv_wr,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data,
                },
                qp_type: ibv_qp_type::IBV_QPT_RC,
                // Each request sets its own signalled flag. With `sq_sig_all`, mlx5 has the CPU store the
                // result of a small read, which crashes at a GPU's address.
                sq_sig_all: 0,
            };
            // SAFETY: the domain and the completion queue are alive.
            created(unsafe { ibv_create_qp(domain.raw(), &mut wanted) }).map(|raw| (raw, max_inline_data))
        };
        // No verb tells how much a device can inline.
        let (raw, inline) = create(inline).or_else(|_| create(inline / 4)).or_else(|_| create(0))?;
        let mut pair = Self {
            raw: Some(raw),
            // SAFETY: it has just been made.
            number: unsafe { raw.as_ref() }.qp_num,
            inline: inline as usize,
            role,
            port,
            partition,
            _owners: (domain.clone(), completions.handle.clone()),
        };
        pair.initialise()?;
        Ok(pair)
    }

    pub(crate) fn number(&self) -> u32 {
        self.number
    }

    /// Connects to queue pair `peer`. The packets of each direction are numbered from a given start.
    /// It may block for a second in each of its `tries`.
    pub(crate) fn connect(
        &mut self,
        route: &Route,
        peer: u32,
        (our_psn, their_psn): (u32, u32),
        tries: u32,
    ) -> io::Result<()> {
        let receiving = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        let describe_path = |it: &mut ibv_qp_attr| {
            it.path_mtu = route.mtu.ilog2() - 7;
            it.dest_qp_num = peer;
            it.rq_psn = their_psn;
            it.max_dest_rd_atomic = route.reads_served;
            it.min_rnr_timer = RNR_TIMER;
            it.ah_attr.port_num = self.port;
            it.ah_attr.dlid = route.lid;
            it.ah_attr.sl = route.service_level;
            if let Some(global) = route.global {
                it.ah_attr.is_global = 1;
                it.ah_attr.grh = ibv_global_route {
                    dgid: ibv_gid { raw: global.destination.octets() },
                    flow_label: 0,
                    sgid_index: global.source_index,
                    hop_limit: HOP_LIMIT,
                    traffic_class: global.traffic_class,
                };
            }
        };
        for tried in 1.. {
            match self.transition(ibv_qp_state::IBV_QPS_RTR, receiving, describe_path) {
                Err(error) if error.kind() == io::ErrorKind::TimedOut && tried < tries => {
                    thread::sleep(RETRY_PAUSE)
                }
                Err(error) => return Err(error),
                Ok(()) => break,
            }
        }
        let sending = Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.transition(ibv_qp_state::IBV_QPS_RTS, sending, |it| {
            it.sq_psn = our_psn;
            it.timeout = route.timeout;
            it.retry_cnt = route.retries;
            it.rnr_retry = RNR_RETRY_FOREVER;
            it.max_rd_atomic = route.reads_issued;
        })
    }

    /// Destroys the queue pair. Returns whether that succeeded, so that the device no longer accesses its
    /// memory.
    pub(crate) fn destroy(&mut self) -> bool {
        let Some(raw) = self.raw else { return true };
        // SAFETY: it is alive, and is forgotten below once it is not.
        let outcome = checked(unsafe { ibv_destroy_qp(raw.as_ptr()) });
        // EIO means that the device was unplugged, and the kernel has destroyed all its objects.
        if outcome.err().is_none_or(|error| Errno::from_io_error(&error) == Some(Errno::IO)) {
            self.raw = None;
        }
        self.raw.is_none()
    }

    /// # Safety
    /// The region lives and the memory is left alone until the request is done or dropped.
    pub(crate) unsafe fn post(&mut self, tag: u64, work: WorkRequest<'_>) -> io::Result<()> {
        // SAFETY: zeros are valid in this plain struct.
        let mut request: ibv_send_wr = unsafe { mem::zeroed() };
        let (region, memory) = match work {
            WorkRequest::Send { from, immediate } => {
                request.opcode = ibv_wr_opcode::IBV_WR_SEND_WITH_IMM;
                request.__bindgen_anon_1.imm_data = immediate.to_be();
                from
            }
            WorkRequest::Read { into, address, key } => {
                request.opcode = ibv_wr_opcode::IBV_WR_RDMA_READ;
                request.wr.rdma.remote_addr = address;
                request.wr.rdma.rkey = key;
                into
            }
            WorkRequest::Write { from, address, key, immediate } => {
                request.opcode = match immediate {
                    Some(_) => ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM,
                    None => ibv_wr_opcode::IBV_WR_RDMA_WRITE,
                };
                request.__bindgen_anon_1.imm_data = immediate.unwrap_or(0).to_be();
                request.wr.rdma.remote_addr = address;
                request.wr.rdma.rkey = key;
                from
            }
        };
        let mut entry = region.entry(memory);
        request.wr_id = tag;
        request.send_flags = ibv_send_flags::IBV_SEND_SIGNALED.0;
        if (1..=self.inline).contains(&memory.len) {
            request.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
        }
        request.sg_list = &mut entry;
        // Some devices take an entry of length 0 to mean 2 GiB.
        request.num_sge = (memory.len > 0).into();
        // SAFETY: the call copies the request; the caller vouches for the memory.
        checked(unsafe { ibv_post_send(self.raw()?, &mut request, &mut ptr::null_mut()) })
    }

    /// # Safety
    /// As for [`post`](Self::post).
    pub(crate) unsafe fn post_receive(&mut self, tag: u64, region: &Region, into: Segment) -> io::Result<()> {
        let mut entry = region.entry(into);
        let mut request = ibv_recv_wr { wr_id: tag, next: ptr::null_mut(), sg_list: &mut entry, num_sge: 1 };
        // SAFETY: the call copies the request; the caller vouches for the memory.
        checked(unsafe { ibv_post_recv(self.raw()?, &mut request, &mut ptr::null_mut()) })
    }

    fn initialise(&mut self) -> io::Result<()> {
        let fields = Mask::IBV_QP_PORT | Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_ACCESS_FLAGS;
        self.transition(ibv_qp_state::IBV_QPS_INIT, fields, |it| {
            it.port_num = self.port;
            it.pkey_index = self.partition;
            use ibv_access_flags as Flag;
            it.qp_access_flags = match self.role {
                PairRole::Messages { .. } => Flag::IBV_ACCESS_REMOTE_WRITE.0,
                PairRole::Requester { .. } => 0,
                PairRole::Responder => (Flag::IBV_ACCESS_REMOTE_READ | Flag::IBV_ACCESS_REMOTE_WRITE).0,
            };
        })
    }

    fn transition(
        &self,
        state: ibv_qp_state::Type,
        fields: Mask,
        fill: impl FnOnce(&mut ibv_qp_attr),
    ) -> io::Result<()> {
        // SAFETY: zeros are valid in this plain struct.
        let mut attributes: ibv_qp_attr = unsafe { mem::zeroed() };
        attributes.qp_state = state;
        fill(&mut attributes);
        // SAFETY: the queue pair is alive.
        checked(unsafe {
            ibv_modify_qp(self.raw()?, &mut attributes, (fields | Mask::IBV_QP_STATE).0 as i32)
        })
    }

    fn raw(&self) -> io::Result<*mut ibv_qp> {
        self.raw.map(NonNull::as_ptr).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.destroy();
    }
}
