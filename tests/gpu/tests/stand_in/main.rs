//! The checks that need the stand-in: its counts, its faults, and the libraries that it plays.

mod collectives;
mod gdr;
mod libraries;

use std::io::{Read, Seek};
use std::time::Duration;
use std::{env, fs, process};

use tfwire::api::{MemoryKind, Provider};
use tfwire::{Code, Runtime, Settings};
use tfwire_conformance::{Memory, Rig};
use tfwire_cuda::Cuda;
use tfwire_gpu_checks::At::{Gpu, Host};
use tfwire_gpu_checks::{
    Node, OLD_ALLOCATOR, Remote, TIMEOUT, alone, alone_under, count, eventually, first_gpu,
};

const LARGE: usize = 6 << 20;

fn pair(transport: &str) -> (Node, Node, tfwire::Peer) {
    let [server, client] = [(); 2].map(|()| Node::new(transport, &[]));
    let peer = client.endpoint.connect(server.endpoint.ticket());
    (server, client, peer)
}

/// Gives a function that reads what the process has logged since.
fn capture_log() -> impl Fn() -> String {
    let path = env::temp_dir().join(format!("tfwire-test-log-{}", process::id()));
    let (written, read) = (fs::File::create(&path).unwrap(), fs::File::open(&path).unwrap());
    fs::remove_file(path).unwrap();
    tracing_subscriber::fmt().with_writer(written).init();
    move || {
        let mut text = String::new();
        (&read).rewind().and_then(|()| (&read).read_to_string(&mut text)).unwrap();
        text
    }
}

#[test]
fn staging_is_pinned_and_leaves_nothing_behind() {
    alone(|| {
        let (server, client, peer) = pair("tcp");
        (0..3).for_each(|_| assert_eq!(client.pull(&peer, Gpu, Gpu, LARGE), (0, LARGE)));
        assert_eq!(["pinned bytes", "pageable bytes"].map(|name| count(name, 0)), [6 * LARGE as i64, 0]);
        client.runtime.pool().trim(Duration::ZERO);
        server.runtime.pool().trim(Duration::ZERO);
        eventually(|| count("pins", 0) <= 2);
        drop((server, client));
        assert_eq!(["pins", "streams", "events"].map(|name| count(name, 0)), [0; 3]);
    });
}

#[test]
fn a_received_tensor_is_pinned_where_it_lies_until_the_pool_frees_it() {
    alone(|| {
        let runtime = Runtime::new(Settings::from_env().unwrap());
        let (pin, tensor) =
            (|memory| runtime.pin(memory, MemoryKind::Cuda), runtime.pool().take(LARGE).unwrap());
        assert!(!pin(tensor.segment()), "no GPU is in use yet");
        first_gpu();
        assert!(pin(tensor.segment().slice(64, 100)) && pin(tensor.segment()));
        assert!(!pin(Memory::zeroed(LARGE).segment()));
        assert_eq!(count("pins", 0), 1);
        drop(tensor);
        runtime.pool().trim(Duration::ZERO);
        assert_eq!(count("pins", 0), 0);
    });
}

#[test]
fn memory_that_cannot_be_pinned_still_serves() {
    alone(|| {
        count("no pinning", 1);
        let (_server, client, peer) = pair("tcp");
        client.pull(&peer, Gpu, Gpu, LARGE);
        assert_eq!(count("pageable bytes", 0), 2 * LARGE as i64);
    });
}

#[test]
fn host_tensors_never_start_the_driver() {
    alone(|| {
        let runtime = Runtime::new(Settings::from_env().unwrap());
        let open = || {
            tfwire::Endpoint::open(&runtime, tfwire::Options::new("node", "127.0.0.1"), |request| {
                request.reply("", vec![1; LARGE])
            })
        };
        let ([server, client], (done, results)) =
            ([open().unwrap(), open().unwrap()], std::sync::mpsc::channel());
        let peer = client.connect(server.ticket());
        peer.fetch(tfwire::Fetch::new("w"), move |result| done.send(result).unwrap()).unwrap();
        assert_eq!(results.recv_timeout(TIMEOUT).unwrap().unwrap().data.len(), LARGE);
        assert_eq!((peer.transport(), count("initialised", 0)), (Some("shm"), 0));
    });
}

#[test]
fn a_driver_without_a_gpu_says_so() {
    alone(|| {
        count("no device", 1);
        let problem = Cuda.check(Rig::new(Cuda).host()).unwrap_err().message;
        assert_eq!(problem, "NVIDIA's driver does not start: CUDA_ERROR_NO_DEVICE");
    });
}

#[test]
fn a_slow_gpu_lets_the_engine_sleep_and_holds_up_no_host_tensor() {
    alone(|| {
        let ((_server, client, peer), target) = (pair("tcp"), Memory::on(first_gpu(), &[0; 100]));
        count("hold", 1);
        let (id, result) = Node::start(&peer, Host, &target);
        eventually(|| count("callbacks", 0) == 1);
        peer.cancel(id);
        client.pull(&peer, Host, Host, LARGE);
        assert!(result.try_recv().is_err(), "the GPU may still write");
        count("hold", -1);
        assert_eq!(result.recv_timeout(TIMEOUT).unwrap().unwrap_err().code, Code::Cancelled);
    });
}

#[test]
fn a_gpu_that_fails_under_a_sleeping_engine_fails_the_fetch() {
    alone(|| {
        let ((_server, _client, peer), target) = (pair("tcp"), Memory::on(first_gpu(), &vec![0; LARGE]));
        count("hold", 1);
        let (_, result) = Node::start(&peer, Host, &target);
        eventually(|| count("callbacks", 0) > 0);
        count("fault", 1);
        let error = result.recv_timeout(TIMEOUT).unwrap().unwrap_err();
        assert!(
            error.code == Code::Internal && error.message.contains("CUDA_ERROR_ILLEGAL_ADDRESS"),
            "{error}"
        );
    });
}

fn opens_once_and_keeps_few() {
    let (remote, node) = (Remote::new("shm", &[]), Node::new("shm", &[]));
    let peer = node.endpoint.connect(&remote.ticket);
    (0..3).for_each(|_| assert_eq!(node.pull(&peer, Gpu, Gpu, LARGE), (LARGE, 0)));
    assert_eq!(["attempts to open", "bytes between GPUs"].map(|name| count(name, 0)), [1, 3 * LARGE as i64]);
    (200_000..200_040).for_each(|len| assert_eq!(node.pull(&peer, Gpu, Gpu, len), (len, 0)));
    assert_eq!(count("open handles", 0), 16);
    assert_eq!(node.pull(&peer, Gpu, Gpu, LARGE), (LARGE, 0), "one that was closed is opened again");
    drop(remote);
    eventually(|| count("open handles", 0) == 0);
    assert_eq!(count("references to physical memory", 0), 0);
}

#[test]
fn a_peers_allocation_is_opened_once_and_few_stay_open() {
    alone(opens_once_and_keeps_few);
}

#[test]
fn memory_from_the_old_allocator_is_opened_by_its_ipc_handle() {
    alone_under(&[OLD_ALLOCATOR], opens_once_and_keeps_few);
}

#[test]
fn gpus_that_do_not_reach_each_other_stage_and_say_so_once() {
    alone(|| {
        let (remote, node, log) = (Remote::new("shm", &[]), Node::new("shm", &[]), capture_log());
        count("no peer access", 1);
        let peer = node.endpoint.connect(&remote.ticket);
        (0..2).for_each(|_| assert_eq!(node.pull(&peer, Gpu, Gpu, LARGE), (0, LARGE)));
        assert_eq!((count("attempts to open", 0), node.counts().fallbacks), (1, 1));
        assert_eq!(
            log().matches("is staged through the host: giving this GPU access").count(),
            1,
            "{}",
            log()
        );
    });
}

#[test]
fn memory_that_cannot_be_shared_is_staged_and_its_sender_says_so_once() {
    alone(|| {
        let ((_server, client, peer), log) = (pair("shm"), capture_log());
        count("unshareable memory", 1);
        (0..2).for_each(|more| assert_eq!(client.pull(&peer, Gpu, Gpu, LARGE + more), (0, LARGE + more)));
        assert_eq!(log().matches("is staged through the host: the memory was not created to").count(), 1);
    });
}
