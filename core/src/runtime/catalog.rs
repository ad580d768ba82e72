//! Every transport that this process knows by name: linked in, found as a plug-in, or missing.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use tfwire_api::{Host, MemoryKind, Provider, Setting, Transport, fork};

use super::plugins::{self, Failure};

/// tfwire's own plug-ins, with the Debian packages that it takes to run and to build each.
const OWN_PLUGINS: &[(&str, &str, &str)] = &[
    ("verbs", "libibverbs1 ibverbs-providers", "libibverbs-dev libclang-dev"),
    ("gdr", "libibverbs1 ibverbs-providers", "libibverbs-dev libclang-dev"),
    ("ucx", "libucx0", "libucx-dev libclang-dev"),
    (
        "mpi",
        "openmpi-bin (or mpich, if it was built for that)",
        "libopenmpi-dev (or libmpich-dev) libclang-dev",
    ),
    ("zmq", "libstdc++6", "g++"),
];

/// The plug-in whose file has this transport.
fn file_of(name: &str) -> &str {
    if name == "gdr" { "verbs" } else { name }
}

/// The transports that are part of this build.
pub(crate) fn linked() -> Vec<Box<dyn Provider>> {
    vec![
        Box::new(tfwire_shm::Shm),
        Box::new(tfwire_tcp::Tcp),
        Box::new(tfwire_cuda::Cuda),
        Box::new(tfwire_ve::Ve),
        #[cfg(feature = "verbs")]
        Box::new(tfwire_verbs::Verbs),
        #[cfg(feature = "verbs")]
        Box::new(tfwire_verbs::Gdr),
        #[cfg(feature = "ucx")]
        Box::new(tfwire_ucx::Ucx),
        #[cfg(feature = "mpi")]
        Box::new(tfwire_mpi::Mpi),
        #[cfg(feature = "zmq")]
        Box::new(tfwire_zmq::Zmq),
    ]
}

/// A transport, and whether it can be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TransportInfo {
    /// As in `grpc+NAME`.
    pub name: String,
    /// The plug-in's file, if it is one and was found.
    pub path: Option<PathBuf>,
    /// The memory that it reaches, if its peer is a device and not another endpoint.
    pub device: Option<MemoryKind>,
    /// Why it cannot be used here, if it cannot.
    pub problem: Option<String>,
}

pub(crate) struct Catalog(Vec<Entry>);

pub(crate) struct Entry {
    pub(crate) name: String,
    path: Option<PathBuf>,
    provider: OnceLock<Result<Box<dyn Provider>, String>>,
}

impl Catalog {
    /// Lists the folders, but opens no plug-in yet.
    pub(crate) fn new(linked: Vec<Box<dyn Provider>>, plugin_path: &[PathBuf]) -> Self {
        let entry =
            |it: Box<dyn Provider>| Entry { name: it.name().into(), path: None, provider: Ok(it).into() };
        let mut catalog = Self(linked.into_iter().map(entry).collect());
        let found = plugins::find(plugin_path);
        for name in OWN_PLUGINS.iter().map(|&(name, ..)| name).chain(found.keys().map(String::as_str)) {
            if catalog.get(name).is_err() {
                catalog.0.push(Entry {
                    name: name.into(),
                    path: found.get(file_of(name)).cloned(),
                    provider: OnceLock::new(),
                });
            }
        }
        catalog
    }

    pub(crate) fn entries(&self) -> &[Entry] {
        &self.0
    }

    /// The transport to the device that has this kind of memory. It is linked in.
    pub(crate) fn device(&self, kind: MemoryKind) -> Option<&dyn Provider> {
        self.0.iter().find(|entry| entry.device() == Some(kind))?.provider().ok()
    }

    /// The transport of that name, which reaches other endpoints.
    pub(crate) fn for_peers(&self, name: &str) -> Result<&Entry, String> {
        let entry = self.get(name)?;
        match entry.device() {
            None => Ok(entry),
            Some(kind) => {
                Err(format!("{name} reaches {kind} memory, not other tasks; every transport carries that"))
            }
        }
    }

    fn get(&self, name: &str) -> Result<&Entry, String> {
        // The job of tensorflow/networking's seastar extension is tcp's here.
        let name = if name == "seastar" { "tcp" } else { name };
        self.0.iter().find(|entry| entry.name == name).ok_or_else(|| {
            let known: Vec<_> = self.0.iter().map(|entry| entry.name.as_str()).collect();
            format!("no transport is named {name:?}; there are {}", known.join(", "))
        })
    }
}

impl Entry {
    /// Opens the plug-in, the first time.
    pub(crate) fn provider(&self) -> Result<&dyn Provider, String> {
        // A child would inherit the loader, and this cell, in mid-change.
        let _forks = fork::postpone();
        self.provider.get_or_init(|| self.load()).as_deref().map_err(String::clone)
    }

    pub(crate) fn open(&self, host: Arc<dyn Host>) -> Result<Arc<dyn Transport>, String> {
        let provider = self.provider()?;
        // A transport's library takes locks of its own as it starts.
        let _forks = fork::postpone();
        provider.open(host).map(Arc::from).map_err(|error| error.message)
    }

    /// No plug-in is opened for this, since none reaches a device.
    pub(crate) fn device(&self) -> Option<MemoryKind> {
        self.provider.get()?.as_deref().ok()?.device()
    }

    pub(crate) fn settings(&self) -> Vec<Setting> {
        self.provider().map(Provider::settings).unwrap_or_default()
    }

    pub(crate) fn check(&self, host: Arc<dyn Host>) -> TransportInfo {
        let checked = self.provider().and_then(|provider| {
            let _forks = fork::postpone();
            provider.check(host).map_err(|error| error.message)
        });
        TransportInfo {
            name: self.name.clone(),
            path: self.path.clone(),
            device: self.device(),
            problem: checked.err(),
        }
    }

    fn load(&self) -> Result<Box<dyn Provider>, String> {
        let own = OWN_PLUGINS.iter().find(|&&(name, ..)| name == self.name);
        let Some(path) = &self.path else {
            let to_build = own.map_or("what it needs", |own| own.2);
            return Err(format!(
                "libtfwire_{}.so is neither beside libtfwire nor on TFWIRE_PLUGIN_PATH; \
                 install {to_build}, then install tfwire again from source",
                file_of(&self.name)
            ));
        };
        match (plugins::load(&self.name, path), own) {
            (Ok(plugin), _) => Ok(Box::new(plugin)),
            (Err(Failure::Loader(cause)), Some((_, to_run, _))) => Err(format!("{cause}; install {to_run}")),
            (Err(Failure::Loader(cause) | Failure::Foreign(cause)), _) => Err(cause),
        }
    }
}
