//! What the endpoints of a process share, and how it finds its transports.

mod catalog;
mod devices;
mod elf;
mod helpers;
mod host;
mod plugins;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use tfwire_api::fork::PerProcess;
use tfwire_api::sync::{Mutex, MutexGuard};
use tfwire_api::{Provider, Setting};

pub(crate) use self::catalog::Catalog;
use self::catalog::Entry;
pub use self::catalog::TransportInfo;
use self::devices::Devices;
use self::helpers::Helpers;
pub(crate) use self::host::EndpointHost;
use self::host::Services;
use crate::{Code, Counters, Pool, Result, Settings, Stats, Transfer};

type Observer = Box<dyn Fn(&Transfer<'_>) + Send + Sync>;

/// What the endpoints of a process share: settings, transports, pool, helper threads and counters.
/// Clones are the same runtime.
///
/// A forked child may open endpoints of its own on it. Pool, threads and counters start anew there.
#[derive(Clone)]
pub struct Runtime(Arc<Shared>);

struct Shared {
    services: Arc<Services>,
    devices: Devices,
    catalog: Catalog,
    counters: PerProcess<Mutex<BTreeMap<String, Counters>>>,
    observer: OnceLock<Observer>,
}

impl Runtime {
    /// A runtime with the transports of this build and the plug-ins that it finds.
    pub fn new(settings: Settings) -> Self {
        Self::with_transports(settings, Vec::new())
    }

    /// As [`new`](Self::new), with further transports that the program links itself.
    pub fn with_transports(settings: Settings, mut providers: Vec<Box<dyn Provider>>) -> Self {
        providers.extend(catalog::linked());
        let catalog = Catalog::new(providers, &settings.plugin_path);
        let (pool, helpers) = (Pool::new(settings.pool_cap), Helpers::new(settings.helpers));
        let (services, (devices, counters, observer)) =
            (Arc::new(Services { settings, pool, helpers }), Default::default());
        Self(Arc::new(Shared { services, devices, catalog, counters, observer }))
    }

    /// The settings that it was made with.
    pub fn settings(&self) -> &Settings {
        &self.0.services.settings
    }

    /// The pool that tensors are received into.
    pub fn pool(&self) -> &Pool {
        &self.0.services.pool
    }

    /// Tries every transport, and says why any cannot be used.
    pub fn transports(&self) -> Vec<TransportInfo> {
        let host = EndpointHost::local(self);
        self.catalog().entries().iter().map(|entry| entry.check(host.clone())).collect()
    }

    /// Every setting: the core's, then those of each transport that can be loaded.
    pub fn declared_settings(&self) -> Vec<Setting> {
        let of_transports = self.catalog().entries().iter().flat_map(Entry::settings);
        Settings::DECLARED.iter().cloned().chain(of_transports).collect()
    }

    /// What each transport has carried, over all endpoints.
    pub fn stats(&self) -> BTreeMap<String, Stats> {
        self.lock_counters().iter().map(|(name, counters)| (name.clone(), counters.snapshot())).collect()
    }

    /// The counters under `name`. A caller counts its own fall-back path under a name of its own.
    pub fn counters(&self, name: &str) -> Counters {
        self.lock_counters().entry(name.to_owned()).or_default().clone()
    }

    /// Shows `observer` each tensor and answer that arrives, on its endpoint's thread. There is one at most.
    pub fn observe(&self, observer: impl Fn(&Transfer<'_>) + Send + Sync + 'static) -> Result<()> {
        self.0
            .observer
            .set(Box::new(observer))
            .map_err(|_| Code::AlreadyExists.because("there is an observer"))
    }

    /// Runs `job` on a helper thread if one is free now, and says whether one was. It must not wait.
    pub fn try_spawn(&self, job: impl FnOnce() + Send + 'static) -> bool {
        self.0.services.helpers.try_spawn(job)
    }

    pub(crate) fn observer(&self) -> Option<&Observer> {
        self.0.observer.get()
    }

    pub(crate) fn catalog(&self) -> &Catalog {
        &self.0.catalog
    }

    pub(crate) fn services(&self) -> &Arc<Services> {
        &self.0.services
    }

    pub(crate) fn devices(&self) -> &Devices {
        &self.0.devices
    }

    fn lock_counters(&self) -> MutexGuard<'_, BTreeMap<String, Counters>> {
        let zeros = || {
            let to_peers = self.catalog().entries().iter().filter(|entry| entry.device().is_none());
            Mutex::new(to_peers.map(|entry| (entry.name.clone(), Counters::default())).collect())
        };
        self.0.counters.get_or_init(zeros).lock()
    }
}
