use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use tfwire_api::plugin::{Plugin, PluginTable};
use tfwire_api::{Provider, Side, Transport};

use crate::Accelerator;
use crate::end::{End, TIMEOUT};
use crate::host::TestHost;

/// A transport under test, with what is expected of it.
pub struct Rig {
    pub(crate) provider: Box<dyn Provider>,
    pub(crate) address: IpAddr,
    settings: HashMap<String, String>,
    pub(crate) reads: bool,
    pub(crate) writes: bool,
    pub(crate) accelerator: Option<&'static dyn Accelerator>,
    pub(crate) device_messages: bool,
    pub(crate) device_reads: bool,
    pub(crate) large: usize,
    pub(crate) separate_processes: bool,
}

impl Rig {
    /// Tests `provider` on the IPv4 loopback address, and expects only messages of it.
    pub fn new(provider: impl Provider + 'static) -> Self {
        Self {
            provider: Box::new(provider),
            address: Ipv4Addr::LOCALHOST.into(),
            settings: HashMap::new(),
            reads: false,
            writes: false,
            accelerator: None,
            device_messages: false,
            device_reads: false,
            large: 32 << 20,
            separate_processes: true,
        }
    }

    /// Tests a provider through the plug-in table, as the core would use it once loaded.
    pub fn through_table<P: Provider + Default>() -> Self {
        let table = const { &PluginTable::of::<P>() };
        // SAFETY: the table is static and its code is linked in.
        Self::new(unsafe { Plugin::new(table, "the table under test") }.expect("the table is accepted"))
    }

    /// Gives the host this address of the machine.
    pub fn address(self, address: IpAddr) -> Self {
        Self { address, ..self }
    }

    /// Gives the host a setting.
    pub fn setting(mut self, name: &str, value: &str) -> Self {
        self.settings.insert(name.to_owned(), value.to_owned());
        self
    }

    /// Expects one-sided reads.
    pub fn reads(self) -> Self {
        Self { reads: true, ..self }
    }

    /// Expects one-sided writes.
    pub fn writes(self) -> Self {
        Self { writes: true, ..self }
    }

    /// Gives the cases a device's memory to work with.
    pub fn accelerator(self, accelerator: &'static dyn Accelerator) -> Self {
        Self { accelerator: Some(accelerator), ..self }
    }

    /// Expects messages to leave from and land in the accelerator's memory.
    pub fn device_messages(self) -> Self {
        Self { device_messages: true, ..self }
    }

    /// Expects one-sided reads from the accelerator's memory into it.
    pub fn device_reads(self) -> Self {
        Self { device_reads: true, ..self }
    }

    /// Lowers the size of the large transfers from 32 MiB, for a slow device.
    pub fn large(self, large: usize) -> Self {
        Self { large, ..self }
    }

    /// Says that only a launcher can add a process, as with MPI. The cases with a second process
    /// then use a thread, and closing its link stands for killing it.
    pub fn without_separate_processes(self) -> Self {
        Self { separate_processes: false, ..self }
    }

    /// A host with this rig's address and settings.
    pub fn host(&self) -> Arc<TestHost> {
        Arc::new(TestHost::new(self.address, self.settings.clone()))
    }

    /// Opens the transport. One that cannot run here fails the test.
    pub fn open(&self) -> Box<dyn Transport> {
        let opened = self.provider.open(self.host());
        opened.unwrap_or_else(|error| panic!("{} cannot be opened: {error}", self.provider.name()))
    }

    /// A dialer and a listener, each on its own instance of the transport, connected.
    pub fn pair(&self) -> (End, End) {
        self.join(&*self.open(), &*self.open())
    }

    /// Connects a dialer on one transport to a listener on another.
    pub fn join(&self, dialing: &dyn Transport, listening: &dyn Transport) -> (End, End) {
        let (mut dialer, mut listener) =
            (End::new(dialing, Side::Dialer), End::new(listening, Side::Listener));
        let (dialed, accepted) = dialing.needs_socket().then(|| self.sockets()).unzip();
        let (first, second) = (dialer.link.offer().unwrap(), listener.link.offer().unwrap());
        listener.link.connect(&first, accepted).expect("the listener takes the offer");
        dialer.link.connect(&second, dialed).expect("the dialer takes the offer");
        await_connection(&mut [&mut dialer, &mut listener]);
        (dialer, listener)
    }

    /// Runs each function on its own thread with one end of a fresh link. An end whose function has
    /// returned is driven on until the other has returned too.
    pub fn run(&self, dialer: impl FnOnce(&mut End) + Send, listener: impl FnOnce(&mut End) + Send) {
        struct Finish<'a>(&'a AtomicUsize);
        impl Drop for Finish<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Ordering::SeqCst);
            }
        }
        fn drive(end: &mut End, running: &AtomicUsize, function: impl FnOnce(&mut End)) {
            let finish = Finish(running);
            function(end);
            drop(finish);
            while running.load(Ordering::SeqCst) > 0 && end.idle() {}
        }

        let ((mut first, mut second), running) = (self.pair(), AtomicUsize::new(2));
        thread::scope(|scope| {
            scope.spawn(|| drive(&mut first, &running, dialer));
            drive(&mut second, &running, listener);
        });
    }

    pub(crate) fn sockets(&self) -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind((self.address, 0)).expect("the rig's address is this machine's");
        let dialed = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (for_link(dialed), for_link(listener.accept().unwrap().0))
    }
}

/// Prepares a socket as the core does before it hands it to a link.
pub(crate) fn for_link(socket: TcpStream) -> TcpStream {
    socket.set_nodelay(true).unwrap();
    socket.set_nonblocking(true).unwrap();
    socket
}

/// Asks each end until it has said once that it is connected.
pub(crate) fn await_connection(ends: &mut [&mut End]) {
    let deadline = Instant::now() + TIMEOUT;
    let mut waiting: Vec<_> = ends.iter_mut().collect();
    while !waiting.is_empty() {
        assert!(Instant::now() < deadline, "the link never connects");
        waiting.retain_mut(|end| !end.link.is_connected().expect("the link connects"));
        thread::sleep(Duration::from_micros(200));
    }
}
