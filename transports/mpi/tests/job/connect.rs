//! The core's handshake, reduced to what a test needs.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use tfwire_api::{Result, Side, Transport};
use tfwire_conformance::End;

pub(crate) fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "{what} never happens");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Connects to the process that comes to the same `place`, a file name, from the other side.
pub(crate) fn connect(transport: &dyn Transport, place: &Path, side: Side) -> Result<End> {
    let [mut control, socket] = if side == Side::Listener {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        fs::write(place, format!("{}\n", listener.local_addr().unwrap())).unwrap();
        [(); 2].map(|()| listener.accept().unwrap().0)
    } else {
        let address =
            eventually("listening", || fs::read_to_string(place).ok().filter(|it| it.ends_with('\n')));
        [(); 2].map(|()| TcpStream::connect(address.trim()).unwrap())
    };
    socket.set_nodelay(true).unwrap();
    socket.set_nonblocking(true).unwrap();

    let mut end = End::new(transport, side);
    control.write_all(&end.link.offer()?).unwrap();
    let mut offer = Vec::new();
    BufReader::new(control).read_until(b'\n', &mut offer).unwrap();
    end.link.connect(&offer, Some(socket))?;
    eventually("connecting", || end.link.is_connected().map(|it| it.then_some(())).transpose())?;
    Ok(end)
}
