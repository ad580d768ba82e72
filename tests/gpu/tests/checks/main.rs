//! The checks that hold on any driver. The program needs nothing else, so it can be copied to a machine
//! with a GPU. Where there is no GPU, it takes the stand-in that lies beside it.

mod speed;

use std::sync::mpsc;

use tfwire::api::{MemoryKind, Segment};
use tfwire::{Code, Fetch, Placement};
use tfwire_conformance::{Memory, Rig, conformance, pattern};
use tfwire_cuda::Cuda;
use tfwire_gpu_checks::At::{Gpu, Host};
use tfwire_gpu_checks::{Node, Remote, SIZES, TIMEOUT, Variables, first_gpu};
use tfwire_shm::Shm;

const INLINE: (&str, &str) = ("TFWIRE_INLINE", "96KiB");

conformance!(device cuda, Rig::new(Cuda).accelerator(first_gpu()).large(8 << 20));

#[test]
fn shm_reads_between_gpus_within_a_process() {
    let rig = Rig::new(Shm).reads().accelerator(first_gpu()).device_reads().large(8 << 20);
    tfwire_conformance::cases::reads_go_from_device_to_device(&rig);
}

/// Moves every size to and from a GPU in another process. `is_direct` is for a large one between two GPUs.
fn across_processes(transport: &str, variables: Variables<'_>, is_direct: bool) {
    let (remote, node) = (Remote::new(transport, variables), Node::new(transport, variables));
    let peer = node.endpoint.connect(&remote.ticket);
    for len in SIZES.into_iter().chain([70 << 20]) {
        let expected = if is_direct && len > 96 << 10 { (len, 0) } else { (0, len) };
        assert_eq!(node.pull(&peer, Gpu, Gpu, len), expected);
        assert_eq!(node.pull(&peer, Host, Gpu, len), (0, len));
        assert_eq!(node.pull(&peer, Gpu, Host, len), (0, 0));
    }
}

#[test]
fn tcp_stages() {
    across_processes("tcp", &[INLINE], false);
}

#[test]
fn shm_goes_from_gpu_to_gpu() {
    across_processes("shm", &[INLINE], true);
}

#[test]
fn shm_without_reads_stages() {
    across_processes("shm", &[INLINE, ("TFWIRE_SHM_READS", "0")], false);
}

#[test]
fn a_setting_has_shm_stage() {
    across_processes("shm", &[INLINE, ("TFWIRE_GPU_DIRECT", "0")], false);
}

#[test]
fn checksums_pass_through_the_host() {
    across_processes("shm", &[INLINE, ("TFWIRE_CHECKSUM", "1")], false);
}

#[test]
fn a_tensor_is_placed_once_its_size_is_known() {
    let [server, client] = [(); 2].map(|()| Node::new("shm", &[]));
    let ((place, placements), (done, results)) = (mpsc::channel::<Placement>(), mpsc::channel());
    let fetch = Fetch::new("Gpu 3000001").placed_by(move |placement| place.send(placement).unwrap());
    let peer = client.endpoint.connect(server.endpoint.ticket());
    peer.fetch(fetch, move |result| done.send(result).unwrap()).unwrap();
    let placement = placements.recv_timeout(TIMEOUT).unwrap();
    assert_eq!(placement.meta(), "pattern");
    let target = Memory::on(first_gpu(), &vec![0; placement.size()]);
    // SAFETY: the memory outlives the fetch.
    unsafe { placement.into_memory(target.segment()) };
    assert!(results.recv_timeout(TIMEOUT).unwrap().unwrap().data.is_empty());
    assert!(target.bytes() == pattern(1, 3_000_001));
}

#[test]
fn memory_that_no_gpu_has_is_refused() {
    let (node, on_gpu, on_host) =
        (Node::new("tcp", &[]), Memory::on(first_gpu(), &[0; 64]), Memory::zeroed(64));
    assert_eq!(node.runtime.reaches(on_gpu.segment()), Ok(()));
    for wrong in [
        Segment { len: 1 << 30, ..on_gpu.segment() },
        Segment { kind: MemoryKind::Cuda, ..on_host.segment() },
    ] {
        let error = node.runtime.reaches(wrong).unwrap_err();
        assert!(
            error.code == Code::InvalidArgument && error.message.starts_with("no allocation on a GPU"),
            "{error}"
        );
    }
}
