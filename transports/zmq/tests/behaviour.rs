//! What the suite does not ask of every transport.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use tfwire_api::{ErrorKind, Provider, Side};
use tfwire_conformance::{End, Memory, Rig, pattern};
use tfwire_zmq::Zmq;

fn port_of(offer: &[u8]) -> u16 {
    u16::from_le_bytes([offer[0], offer[1]])
}

/// Fills every queue on the way to a peer that receives nothing, and returns how many MiB that took.
fn flood(sender: &mut End, message: &Memory) -> usize {
    let ids: Vec<_> = (0..200).map(|_| sender.send(&[message])).collect();
    let timeout = || Instant::now() + Duration::from_millis(500);
    ids.into_iter().take_while(|&id| sender.wait_until(id, timeout()).is_some()).count()
}

#[test]
fn queues_are_bounded_and_a_stalled_sender_still_closes() {
    let (mut sender, _deaf) = Rig::new(Zmq).pair();
    let sent = flood(&mut sender, &Memory::zeroed(1 << 20));
    // ZeroMQ's sixteen, and the kernel's buffers.
    assert!((16..80).contains(&sent), "{sent} MiB went to a peer that receives nothing");
    sender.close();
}

#[test]
fn a_send_is_read_from_the_callers_memory() {
    let (mut sender, mut receiver) = Rig::new(Zmq).pair();
    let message = Memory::zeroed(1 << 20);
    let sent = flood(&mut sender, &message);
    // The next few are in ZeroMQ's queue now. Had they been copied, this would not show in them.
    // SAFETY: the connection is stalled, so nothing reads the memory.
    unsafe { message.segment().data.write_bytes(1, 1 << 20) };
    (0..sent + 4).for_each(|_| drop(receiver.recv_now(1 << 20)));
    assert!(receiver.recv_now(1 << 20).iter().all(|&byte| byte == 1));
}

#[test]
fn a_lost_peer_is_noticed_on_either_side() {
    for lose_dialer in [false, true] {
        let (dialer, listener) = Rig::new(Zmq).pair();
        let (lost, mut left) = if lose_dialer { (dialer, listener) } else { (listener, dialer) };
        let id = left.recv(&[&Memory::zeroed(8)]);
        drop(lost);
        let result = left.wait_until(id, Instant::now() + Duration::from_secs(10));
        assert_eq!(result.expect("the loss goes unnoticed").unwrap_err().kind, ErrorKind::Broken);
    }
}

/// A dialer that has been given `offer`.
fn dial(offer: &[u8]) -> End {
    let acceptor = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let mut dialer = End::new(&*Rig::new(Zmq).open(), Side::Dialer);
    dialer.link.connect(offer, Some(TcpStream::connect(acceptor.local_addr().unwrap()).unwrap())).unwrap();
    dialer
}

fn connects(end: &mut End, timeout: Duration) -> bool {
    let deadline = Instant::now() + timeout;
    while end.link.is_connected() == Ok(false) && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(1));
    }
    end.link.is_connected() == Ok(true)
}

#[test]
fn only_the_holder_of_the_offer_is_served_and_only_once() {
    let (brief, long) = (Duration::from_millis(300), Duration::from_secs(30));
    let transport = Rig::new(Zmq).open();
    let [mut listener, mut neighbour] = [(); 2].map(|()| End::new(&*transport, Side::Listener));
    let offer = listener.link.offer().unwrap();

    let with_the_neighbours_password = [&offer[..2], &neighbour.link.offer().unwrap()[2..]].concat();
    assert!(!connects(&mut dial(&with_the_neighbours_password), brief));
    let anonymous = zmq::Context::new().socket(zmq::PAIR).unwrap();
    anonymous.set_linger(0).unwrap();
    anonymous.connect(&format!("tcp://127.0.0.1:{}", port_of(&offer))).unwrap();
    let _ = anonymous.send("stray", zmq::DONTWAIT);
    assert!(!connects(&mut listener, brief));

    let mut invited = dial(&offer);
    assert!(connects(&mut invited, long) && connects(&mut listener, long));
    assert!(!connects(&mut dial(&offer), brief));
    invited.send_now(&pattern(1, 100));
    assert_eq!(listener.recv_now(100), pattern(1, 100));
}

#[test]
fn a_port_that_refuses_is_unreachable_without_a_deadline() {
    let mut listener = End::new(&*Rig::new(Zmq).open(), Side::Listener);
    let mut offer = listener.link.offer().unwrap();
    *offer.last_mut().unwrap() = b'x';
    let mut dialer = dial(&offer);
    assert!(!connects(&mut dialer, Duration::from_secs(30)));
    assert_eq!(dialer.link.is_connected().unwrap_err().kind, ErrorKind::Unreachable);
}

#[test]
fn a_link_listens_on_the_hosts_address_and_the_pinned_port_alone() {
    // Holding the port on one loopback address keeps it from other tests, and proves the link's choice.
    let held = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let (address, port) = (Ipv4Addr::new(127, 0, 0, 2), held.local_addr().unwrap().port());
    let transport =
        Rig::new(Zmq).address(address.into()).setting("TFWIRE_ZMQ_PORTS", &port.to_string()).open();
    let mut listener = End::new(&*transport, Side::Listener);
    assert_eq!(port_of(&listener.link.offer().unwrap()), port);
    assert!(TcpStream::connect((address, port)).is_ok());

    let error = transport.link(Side::Listener, Waker::noop().clone()).err().unwrap();
    assert!(error.message.contains("TFWIRE_ZMQ_PORTS"), "{error}");
}

#[test]
fn a_bad_setting_is_an_error_that_names_it() {
    for (name, value) in
        [("TFWIRE_ZMQ_PORTS", "9-3"), ("TFWIRE_ZMQ_PORTS", "http"), ("TFWIRE_ZMQ_THREADS", "0")]
    {
        let host = Rig::new(Zmq).setting(name, value).host();
        for error in [Zmq.check(host.clone()).err(), Zmq.open(host).err()].map(Option::unwrap) {
            assert!(error.message.contains(name), "{error}");
        }
    }
}
