//! The real UCX and MPI, as Debian builds them and as if they had been built for CUDA.

use tfwire_conformance::{Rig, cases};
use tfwire_gpu_checks::At::{Gpu, Host};
use tfwire_gpu_checks::{Node, alone_under, count, first_gpu, plug_in};

use crate::{LARGE, capture_log, pair};

const ON_LOOPBACK: &str = "UCX_NET_DEVICES=lo";
const MPIRUN: &[&str] = &[
    ON_LOOPBACK,
    "OMPI_MCA_btl_tcp_if_include=lo",
    "OMPI_MCA_oob_tcp_if_include=lo",
    "mpirun.openmpi",
    "--allow-run-as-root",
    "--bind-to",
    "none",
    "-n",
    "1",
];

fn takes_device_pointers(name: &str) {
    count("aware libraries", 1);
    count("one GPU", 1);
    let rig = Rig::new(plug_in(name, name)).accelerator(first_gpu()).device_messages().large(LARGE);
    cases::messages_leave_and_land_in_device_memory(&rig);
    let ((server, client, peer), before) = (pair(name), count("bytes through libraries", 0));
    assert_eq!(client.pull(&peer, Gpu, Gpu, LARGE), (LARGE, 0));
    assert_eq!(client.pull(&peer, Host, Gpu, LARGE), (LARGE, 0));
    assert_eq!(count("bytes through libraries", 0) - before, 3 * LARGE as i64);
    assert_eq!((server.counts().device_bytes_direct, count("streams", 0)), (LARGE as u64, 0));
}

fn is_given_host_memory(name: &str) {
    let (server, client, peer) = pair(name);
    assert_eq!(client.pull(&peer, Gpu, Gpu, LARGE), (0, LARGE));
    assert_eq!(server.counts().device_bytes_staged, LARGE as u64);
}

#[test]
fn a_ucx_that_knows_cuda_takes_device_pointers() {
    alone_under(&[ON_LOOPBACK], || takes_device_pointers("ucx"));
}

#[test]
fn any_other_ucx_is_given_host_memory() {
    alone_under(&[ON_LOOPBACK], || is_given_host_memory("ucx"));
}

#[test]
fn a_process_with_two_gpus_gives_no_library_their_memory() {
    alone_under(MPIRUN, || {
        count("aware libraries", 1);
        ["ucx", "mpi"].into_iter().for_each(is_given_host_memory);
    });
}

#[test]
fn an_mpi_that_knows_cuda_takes_device_pointers() {
    alone_under(MPIRUN, || takes_device_pointers("mpi"));
}

#[test]
fn any_other_mpi_is_given_host_memory() {
    alone_under(MPIRUN, || is_given_host_memory("mpi"));
}

/// Both libraries say that they know CUDA. Without a probe, they would fault on the GPU's addresses.
fn fail_the_probe(switch: &str, allocator: &str) {
    let log = capture_log();
    ["aware libraries", "one GPU", switch].into_iter().for_each(|switch| _ = count(switch, 1));
    for name in ["ucx", "mpi"] {
        (0..2).for_each(|_| is_given_host_memory(name));
        let why =
            format!("it failed a probe: with 1024 bytes from {allocator}: the bytes did not reach the GPU");
        let line = format!("{} has GPU memory staged through the host: {why}", name.to_uppercase());
        assert_eq!(log().matches(&line).count(), 1, "{}", log());
    }
}

#[test]
fn a_library_whose_cuda_support_is_off_fails_the_probe() {
    alone_under(MPIRUN, || fail_the_probe("CUDA support is off", "cuMemAlloc"));
}

#[test]
fn a_library_that_does_not_know_the_new_allocator_fails_the_probe() {
    alone_under(MPIRUN, || fail_the_probe("libraries predate cuMemCreate", "cuMemCreate"));
}

#[test]
fn a_setting_keeps_gpu_memory_from_the_libraries() {
    alone_under(MPIRUN, || {
        ["aware libraries", "one GPU"].into_iter().for_each(|switch| _ = count(switch, 1));
        for name in ["ucx", "mpi"] {
            let [server, client] = [(); 2].map(|()| Node::new(name, &[("TFWIRE_GPU_DIRECT", "0")]));
            let peer = client.endpoint.connect(server.endpoint.ticket());
            assert_eq!(client.pull(&peer, Gpu, Gpu, LARGE), (0, LARGE));
        }
        assert_eq!(count("bytes through libraries", 0), 0);
    });
}
