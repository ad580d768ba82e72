//! The sockets and the inbox of a stream, which outlive any one reader of it.
//!
//! tf.data makes a new iterator for each epoch, and rebuilds its datasets from their graphs. All of them
//! find the same source here, so that no address is bound twice and no message is lost between them.

use std::ops::Deref;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock, Weak};

use tfwire::api::fork::{Origin, PerProcess};
use tfwire::api::sync::Mutex;
use tfwire::{Result, Runtime};

use crate::errors::within;
use crate::inbox::Inbox;
use crate::net::connections::Connections;
use crate::net::dialer::Dialer;
use crate::net::url::{Address, Pattern, Url};
use crate::{wire, zmtp};

/// Sources are also dropped under this lock, so a source that is not found has released its address.
static SHARED: PerProcess<Mutex<Vec<Weak<Source>>>> = PerProcess::new();

pub(crate) struct Source {
    urls: Vec<Url>,
    /// The same, with the ports that were picked.
    bound: OnceLock<Vec<Url>>,
    name: Option<String>,
    pub(crate) inbox: Arc<Inbox>,
    pub(crate) skipped: AtomicU64,
    opened: Mutex<State>,
    runtime: Runtime,
    pub(crate) origin: Origin,
}

enum State {
    New,
    Open(Arc<Connections>),
    Closed,
}

/// A reference to a source. Dropping the last one closes the source.
pub(crate) struct SourceHandle(Option<Arc<Source>>);

impl SourceHandle {
    pub(crate) fn new(runtime: &Runtime, urls: Vec<Url>, name: Option<String>) -> Self {
        let has_own_address = |url: &Url| url.binds && !matches!(url.address, Address::Tcp(_, 0));
        let name = name.map(|name| if urls.iter().any(has_own_address) { String::new() } else { name });
        let mut shared = SHARED.get().lock();
        shared.retain(|source| source.strong_count() > 0);
        let is_same = |it: &Arc<Source>| it.name == name && it.urls == urls;
        if let Some(found) = shared.iter().filter_map(Weak::upgrade).find(is_same) {
            return Self(Some(found));
        }
        let source = Arc::new(Source {
            urls,
            bound: OnceLock::new(),
            name,
            inbox: Arc::default(),
            skipped: 0.into(),
            opened: Mutex::new(State::New),
            runtime: runtime.clone(),
            origin: Origin::here(),
        });
        if source.name.is_some() {
            shared.push(Arc::downgrade(&source));
        }
        Self(Some(source))
    }
}

impl Deref for SourceHandle {
    type Target = Source;

    fn deref(&self) -> &Source {
        self.0.as_ref().expect("only dropping takes it")
    }
}

impl Drop for SourceHandle {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            // Its sockets are still the parent's.
            return std::mem::forget(self.0.take());
        }
        let _shared = SHARED.get().lock();
        if let Some(source) = self.0.take().and_then(Arc::into_inner) {
            source.close();
        }
    }
}

impl Source {
    /// Listens and connects, unless that has been done. If any URL fails, none stays open.
    pub(crate) fn open(&self, socket_buffer: Option<usize>) -> Result<()> {
        let mut opened = self.opened.lock();
        if let State::New = *opened {
            let connections = Connections::new(&self.runtime);
            let dialer = Dialer::new(&connections);
            let open = |url: &Url| {
                let opened = match url.pattern {
                    Pattern::Wire => wire::receive(url, &self.inbox, &dialer),
                    _ => zmtp::receive(url, &self.inbox, &dialer, socket_buffer),
                };
                opened.map_err(|cause| within(url, cause))
            };
            let urls = match self.urls.iter().map(open).collect() {
                Ok(urls) => urls,
                Err(cause) => {
                    connections.stop();
                    return Err(cause);
                }
            };
            self.bound.get_or_init(|| urls);
            *opened = State::Open(connections);
        }
        Ok(())
    }

    pub(crate) fn close(&self) {
        self.inbox.close();
        if let State::Open(connections) = std::mem::replace(&mut *self.opened.lock(), State::Closed) {
            connections.stop();
        }
    }

    /// It takes no lock, since a forked child asks where its parent listens.
    pub(crate) fn urls(&self) -> Vec<Url> {
        self.bound.get().unwrap_or(&self.urls).clone()
    }

    pub(crate) fn describe(&self) -> String {
        match &*self.opened.lock() {
            State::Open(connections) => connections.describe("producer"),
            _ => "it is not open".into(),
        }
    }
}
