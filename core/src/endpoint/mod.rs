//! Opens the transports and the data port, and starts the control thread and the engine.

mod directory;

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, mem};

use tfwire_api::Setting;
use tfwire_api::sync::Mutex;

pub use self::directory::Directory;
use crate::address::{self, parse_host};
use crate::control::{self, Candidate, Control, Dialer, Interfaces, Setup};
use crate::engine::{Engine, Handlers, SharedEngine};
use crate::mailbox::Mailbox;
use crate::peer::{self, CallHandler, SHARED_MEMORY, serve_calls};
use crate::runtime::EndpointHost;
use crate::{
    Call, Code, Driver, Error, Incoming, Peer, Request, Result, Runtime, Settings, Ticket, descriptors,
};

const MAX_NAME: usize = 1024;

/// What an endpoint is called, where it is, and what it may use.
#[derive(Clone, Debug)]
pub struct Options {
    name: String,
    host: String,
    transport: Option<String>,
    port: Option<u16>,
    is_public: bool,
}

impl Options {
    /// An endpoint on the best transport for each peer, by `TFWIRE_TRANSPORTS`.
    ///
    /// `name` is for errors and logs. `host` is the name or address by which peers know this machine.
    /// A peer that no transport reaches fails with [`Code::NoRoute`].
    pub fn new(name: impl Into<String>, host: impl Into<String>) -> Self {
        Self { name: name.into(), host: host.into(), transport: None, port: None, is_public: false }
    }

    /// Uses this transport and no other.
    pub fn transport(self, transport: impl Into<String>) -> Self {
        Self { transport: Some(transport.into()), ..self }
    }

    /// Stands alone, outside any cluster: it listens on `host` at this port, or with 0 at any, whatever
    /// the settings say, and has no other path to fall back on, so no error is [`Code::NoRoute`].
    pub fn standalone(self, port: u16) -> Self {
        Self { port: Some(port), ..self }
    }

    /// Admits anyone who can reach the port, with [`Ticket::public`].
    pub fn public(self) -> Self {
        Self { is_public: true, ..self }
    }
}

/// Serves tensors to the holders of its [`Ticket`], and fetches them from other endpoints.
///
/// It has two threads, however many peers it has. Dropping it closes it.
pub struct Endpoint {
    runtime: Runtime,
    ticket: Ticket,
    local_address: SocketAddr,
    falls_back: bool,
    dialer: Dialer,
    call_handler: Arc<OnceLock<CallHandler>>,
    engine: Arc<Mailbox<peer::Command>>,
    shared_engine: Arc<SharedEngine>,
    may_share_memory: bool,
    /// The control thread, then the engine's.
    threads: Mutex<Vec<JoinHandle<()>>>,
    shortage: Arc<Mutex<Option<Error>>>,
}

impl Endpoint {
    /// Opens the transports and starts to listen.
    ///
    /// `handler` gets each request on the endpoint's thread, and must not wait there: it should keep
    /// the request until the tensor exists. The error is [`Code::NoRoute`] if tfwire is switched off,
    /// or if nothing was named, neither a transport nor an address, and `host` is not this machine.
    pub fn open(
        runtime: &Runtime,
        options: Options,
        handler: impl FnMut(Request) + Send + 'static,
    ) -> Result<Self> {
        Self::open_with_messages(runtime, options, handler, drop)
    }

    /// As [`open`](Self::open), with a handler for the messages that peers [send](Peer::send).
    ///
    /// It must not wait either. The messages that it keeps from one peer take at most 16 times
    /// `TFWIRE_WINDOW`, since further ones come as [offers](crate::Offer).
    pub fn open_with_messages(
        runtime: &Runtime,
        options: Options,
        mut handler: impl FnMut(Request) + Send + 'static,
        messages: impl FnMut(Incoming) + Send + 'static,
    ) -> Result<Self> {
        let (settings, is_standalone) = (runtime.settings(), options.port.is_some());
        let falls_back = options.transport.is_none() && !is_standalone;
        if !is_standalone {
            check_enabled(settings, options.transport.as_deref())?;
        }
        if options.name.len() > MAX_NAME {
            return Err(
                Code::InvalidArgument.because(format!("an endpoint's name has over {MAX_NAME} bytes"))
            );
        }
        descriptors::make_room()?;
        let (listener, local_address, host) = listen(settings, &options)?;
        // Unless the user has asked for IPv6, transports that listen themselves take the usual wildcard.
        let is_anywhere = local_address.ip().is_unspecified() && settings.address.is_none();
        let own_address = if is_anywhere { Ipv4Addr::UNSPECIFIED.into() } else { local_address.ip() };
        let candidates = open_transports(runtime, options.transport.as_deref(), own_address)?;
        // A standalone endpoint listens only where it was told to.
        let named = if is_standalone { &[][..] } else { &settings.tcp_interfaces };
        let interfaces = Interfaces::open(named, &candidates, local_address, &settings.ports)?;
        let (host, port) = settings.public_address.clone().filter(|_| !is_standalone).unwrap_or((host, None));
        let port = port.unwrap_or(local_address.port());
        let ticket = match options.is_public {
            true => Ticket::without_secrets(options.name, host, port),
            false => Ticket::issue(options.name, host, port)?,
        };

        let cannot_start = |cause: io::Error| {
            let cause = descriptors::make_room().map_or_else(|it| it.message, |()| cause.to_string());
            Code::ResourceExhausted.because(format!("cannot start an endpoint: {cause}"))
        };
        let shortage = Arc::<Mutex<_>>::default();
        let call_handler = Arc::new(OnceLock::new());
        let serve = {
            let call_handler = call_handler.clone();
            move |request| {
                if let Some(request) = serve_calls(request, &call_handler) {
                    handler(request);
                }
            }
        };
        let (runtime, mailbox) = (runtime.clone(), Arc::new(Mailbox::new().map_err(cannot_start)?));
        let may_share_memory = candidates.iter().any(|it| it.name == SHARED_MEMORY && it.transport.is_ok());
        let setup = Setup {
            runtime: runtime.clone(),
            ticket: ticket.clone(),
            candidates,
            falls_back,
            engine: mailbox.clone(),
            shortage: shortage.clone(),
        };
        let control = Control::new(setup, listener, interfaces).map_err(cannot_start)?;
        let (dialer, threads) = (control.dialer(), Mutex::default());
        let handlers = Handlers { requests: Box::new(serve), messages: Box::new(messages) };
        let engine = Engine::new(runtime.clone(), handlers, mailbox.clone(), dialer.control.clone())
            .map_err(cannot_start)?;
        let engine = SharedEngine::new(engine);
        let endpoint = Self {
            runtime,
            ticket,
            local_address,
            falls_back,
            dialer,
            call_handler,
            engine: mailbox,
            shared_engine: engine.clone(),
            may_share_memory,
            threads,
            shortage,
        };

        endpoint.spawn("tfwire-control", move || control.run()).map_err(cannot_start)?;
        endpoint.spawn("tfwire-engine", move || engine.run()).map_err(cannot_start)?;
        tracing::debug!("{} listens on {local_address}", endpoint.ticket.name);
        Ok(endpoint)
    }

    /// Has `handler` take the peers' [calls](Peer::call), which fail until this is done. It can be done once.
    ///
    /// It must not wait. It runs on the endpoint's thread, or inside the answer to the call before in a lane.
    pub fn take_calls(&self, handler: impl Fn(Call) + Send + Sync + 'static) -> Result<()> {
        self.call_handler
            .set(Arc::new(handler))
            .map_err(|_| Code::AlreadyExists.because("the endpoint has a handler for calls already"))
    }

    /// What a peer needs to [`connect`](Self::connect). Pass it on by a channel that you trust.
    pub fn ticket(&self) -> &Ticket {
        &self.ticket
    }

    /// Where the data port listens.
    pub fn local_address(&self) -> SocketAddr {
        self.local_address
    }

    /// Fails if a peer has been turned away, since the last call, because this process is out of descriptors.
    ///
    /// Whoever waits for peers to connect asks this, so as not to blame them.
    pub fn check_accepting(&self) -> Result<()> {
        self.shortage.lock().take().map_or(Ok(()), Err)
    }

    /// Whether it would reach a peer on this host through shared memory.
    pub fn may_share_memory(&self) -> bool {
        self.may_share_memory
    }

    /// Lets this thread move the endpoint's tensors and run its callbacks, which saves two wake-ups.
    ///
    /// There is none while another thread is busy with that, or inside a callback.
    pub fn drive(&self) -> Option<Driver<'_>> {
        self.shared_engine.drive()
    }

    /// Starts a new connection. Fetches wait until it stands, or fail with the reason why it cannot.
    pub fn connect(&self, ticket: &Ticket) -> Peer {
        let peer = Peer::new(ticket.name.clone(), &self.engine);
        if peer.failure().is_none() {
            self.dialer.dial(peer.clone(), ticket.clone());
        }
        peer
    }

    /// Fails every fetch with [`Code::Aborted`], lets go of every tensor, and ends the threads.
    ///
    /// It waits for all that, except inside one of the endpoint's own callbacks. It also waits for each
    /// peer to receive what has been sent, unless that takes nothing for `TFWIRE_PEER_TIMEOUT`.
    pub fn close(&self) {
        if self.engine.is_inherited() {
            // A forked child has none of the threads, and must not wake the parent's.
            return;
        }
        let threads = mem::take(&mut *self.threads.lock());
        // The engine's thread cannot end while this one is in a callback.
        let mut threads = threads.into_iter().take(if self.shared_engine.is_running_here() { 1 } else { 2 });
        // In this order, so that no link is handed to an engine that has gone.
        self.dialer.control.notify(control::Command::Stop);
        if let Some(thread) = threads.next() {
            let _ = thread.join();
        }
        self.engine.notify(peer::Command::Stop);
        if let Some(thread) = threads.next() {
            let _ = thread.join();
        }
        self.runtime.pool().trim(Duration::ZERO);
    }

    pub(crate) fn settings(&self) -> &Settings {
        self.runtime.settings()
    }

    pub(crate) fn falls_back(&self) -> bool {
        self.falls_back
    }

    fn spawn(&self, name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
        self.threads.lock().push(thread::Builder::new().name(name.into()).spawn(work)?);
        Ok(())
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.close();
        // Any that are left are a parent's.
        mem::forget(mem::take(&mut self.threads));
    }
}

fn check_enabled(settings: &Settings, transport: Option<&str>) -> Result<()> {
    // As in tensorflow/networking.
    let is_mpi_disabled =
        || settings.variable("MPI_DISABLED").is_some_and(|it| Setting::parse_switch(it) == Ok(true));
    match transport {
        _ if settings.disable => Err(Code::NoRoute.because("TFWIRE_DISABLE is set")),
        Some("mpi") if is_mpi_disabled() => Err(Code::NoRoute.because("MPI_DISABLED is set")),
        _ => Ok(()),
    }
}

/// Opens the data port, and returns it with its address and the host to tell peers.
fn listen(settings: &Settings, options: &Options) -> Result<(TcpListener, SocketAddr, String)> {
    let own_host = parse_host(&options.host);
    if let Some(port) = options.port {
        let host = own_host.map_err(|why| Code::InvalidArgument.because(why))?;
        let opened = address::listen(&host, port..=port).and_then(|it| Ok((it.local_addr()?, it)));
        let (address, listener) = opened.map_err(|cause| {
            Code::FailedPrecondition
                .because(format!("cannot listen on {}: {cause}", address::join(&host, port)))
        })?;
        return Ok((listener, address, host));
    }
    let host = match &settings.address {
        Some(address) => Ok(address.clone()),
        None => own_host.clone().map(|host| address::interface_for(&host).to_owned()),
    };
    let opened = host.and_then(|host| {
        let listener = address::listen(&host, settings.ports.clone()).map_err(|cause| cause.to_string())?;
        let address = listener.local_addr().map_err(|cause| cause.to_string())?;
        Ok((listener, address, if address.ip().is_unspecified() { own_host? } else { host }))
    });
    opened.map_err(|cause| {
        let (host, ports) =
            (settings.address.as_ref().unwrap_or(&options.host), settings.variable("TFWIRE_PORT"));
        let problem = format!(
            "{} cannot listen on {host}{}: {cause}; TFWIRE_ADDRESS and TFWIRE_PORT say where it listens",
            options.name,
            ports.map_or(String::new(), |ports| format!(", port {ports}")),
        );
        if options.transport.is_some() || settings.address.is_some() || ports.is_some() {
            return Code::FailedPrecondition.because(problem);
        }
        tracing::warn!("tfwire cannot carry tensors at all, so TensorFlow will use gRPC for them: {problem}");
        Code::NoRoute.because(problem)
    })
}

/// Opens the transport that was named, or else those of `TFWIRE_TRANSPORTS`. One must work.
fn open_transports(runtime: &Runtime, named: Option<&str>, address: IpAddr) -> Result<Arc<[Candidate]>> {
    let names = named.map_or_else(|| runtime.settings().transports.clone(), |name| vec![name.to_owned()]);
    let host = EndpointHost::shared(runtime, address);
    let open = |name: &String| {
        let entry = runtime.catalog().for_peers(name).map_err(|problem| {
            Code::InvalidArgument.because(if named.is_some() {
                problem
            } else {
                format!("TFWIRE_TRANSPORTS: {problem}")
            })
        })?;
        let transport = entry.open(host.clone()).inspect(|transport| runtime.pool().watch(transport));
        Ok(Candidate { name: entry.name.clone(), transport })
    };
    let candidates = names.iter().map(open).collect::<Result<Arc<[_]>>>()?;
    let problem =
        |it: &Candidate| Some(format!("{} cannot be used: {}", it.name, it.transport.as_ref().err()?));
    match candidates.iter().map(problem).collect::<Option<Vec<_>>>() {
        Some(problems) => Err(Code::FailedPrecondition.because(problems.join("; "))),
        None => Ok(candidates),
    }
}
