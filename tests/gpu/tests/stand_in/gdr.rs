//! GPUDirect on Soft-RoCE. `tests/guest/test.sh gdr` runs these.

use std::sync::Arc;

use tfwire::api::{Access, ErrorKind, Provider};
use tfwire_conformance::{Memory, Rig, cases};
use tfwire_gpu_checks::At::{Gpu, Host};
use tfwire_gpu_checks::{alone, count, first_gpu, last_gpu, plug_in};

use crate::pair;

/// The emulated device moves some 30 MB/s.
const LEN: usize = (1 << 20) + 5;

fn rig() -> Rig {
    Rig::new(plug_in("verbs", "gdr")).reads().writes().accelerator(first_gpu()).device_reads().large(LEN)
}

/// What a transport logs when it is opened and is offered a GPU's memory twice, and whether it takes that.
fn report() -> (Vec<String>, bool) {
    let (rig, memory) = (rig(), Memory::on(first_gpu(), &[0; 100]));
    let host = rig.host();
    let transport = plug_in("verbs", "gdr").open(Arc::clone(&host) as _).unwrap();
    let (mut end, _peer) = rig.join(&*transport, &*rig.open());
    let [_, exposed] = [(); 2].map(|()| end.expose(&memory, Access::Read));
    assert!(exposed.as_ref().err().is_none_or(|error| error.kind == ErrorKind::Refused));
    (host.logged().into_iter().filter(|line| line.starts_with("gdr")).collect(), exposed.is_ok())
}

fn goes_directly_by(way: &str) {
    count(way, 1);
    cases::reads_go_from_device_to_device(&rig());
    cases::reads_fetch_exposed_memory(&rig());
    let (server, client, peer) = pair("gdr");
    assert_eq!(client.pull(&peer, Gpu, Gpu, LEN), (LEN, 0));
    assert_eq!(client.pull(&peer, Host, Gpu, LEN), (LEN, 0));
    assert_eq!(client.pull(&peer, Gpu, Host, LEN), (0, 0));
    assert_eq!((server.counts().device_bytes_direct, count("streams", 0)), (2 * LEN as u64, 0));
    let opened = "gdr uses rxe0:1, for the GPUs at 0000:a0:00.0, 0000:a1:00.0".to_owned();
    assert_eq!(report(), (vec![opened, format!("gdr: rxe0 reaches GPU memory directly, by {way}")], true));
    drop((server, client));
    assert_eq!(count("regions", 0), 0);
}

#[test]
#[ignore = "needs the guest"]
fn dma_buf_comes_first() {
    alone(|| {
        count("peer memory", 1);
        goes_directly_by("dma-buf");
        assert_eq!(count("registrations by peer memory", 0), 0);
    });
}

#[test]
#[ignore = "needs the guest"]
fn peer_memory_serves_without_it() {
    alone(|| goes_directly_by("peer memory"));
}

#[test]
#[ignore = "needs the guest"]
fn without_either_it_stages_and_says_why() {
    alone(|| {
        let (server, client, peer) = pair("gdr");
        assert_eq!(client.pull(&peer, Host, Gpu, LEN), (0, LEN));
        assert_eq!(client.counts().bytes_read, LEN as u64);
        assert_eq!(client.pull(&peer, Gpu, Gpu, LEN), (0, LEN));
        assert_eq!(server.counts().device_bytes_staged, LEN as u64);
        let (lines, is_taken) = report();
        assert!(!is_taken && lines.len() == 2 && lines[1].contains("modprobe nvidia-peermem"), "{lines:?}");
    });
}

#[test]
#[ignore = "needs the guest"]
fn plain_verbs_stages() {
    alone(|| {
        count("dma-buf", 1);
        let (_server, client, peer) = pair("verbs");
        assert_eq!(client.pull(&peer, Gpu, Gpu, LEN), (0, LEN));
    });
}

#[test]
#[ignore = "needs the guest"]
fn a_registration_follows_the_allocation_and_not_the_address() {
    alone(|| {
        count("dma-buf", 1);
        let (_server, client, peer) = pair("gdr");
        client.pull(&peer, Host, Host, LEN);
        let addresses = [1, 2, 3, 4].map(|allocations| {
            let target = Memory::on(last_gpu(), &vec![0; LEN]);
            (0..2).for_each(|_| assert_eq!(client.pull_into(&peer, Host, &target), (LEN, 0)));
            assert_eq!(["registrations by dma-buf", "regions"].map(|name| count(name, 0)), [allocations, 1]);
            target.segment().data
        });
        assert!(addresses.windows(2).any(|pair| pair[0] == pair[1]), "no address was used again");
    });
}

#[test]
#[ignore = "needs the guest"]
fn a_task_without_a_gpu_opens_it_too() {
    alone(|| {
        count("no device", 1);
        let rig = Rig::new(plug_in("verbs", "gdr")).reads().writes().large(LEN);
        cases::reads_fetch_exposed_memory(&rig);
        let host = rig.host();
        plug_in("verbs", "gdr").open(Arc::clone(&host) as _).unwrap();
        assert!(
            host.logged()
                .iter()
                .any(|line| line.contains("for host memory only: NVIDIA's driver does not start"))
        );
    });
}
