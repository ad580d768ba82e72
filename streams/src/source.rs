//! The sockets and the inbox of a stream, which outlive any one reader of it.
//!
//! tf.data makes a new iterator for each epoch, and rebuilds its datasets from their graphs. All of them
//! find the same source here, so that no address is bound twice and no message is lost between them.

use std::ops::Deref;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock, Weak};

use tfwire::api::fork::PerProcess;
use tfwire::api::sync::Mutex;
use tfwire::{Result, Runtime};

use crate::connections::Connections;
use crate::inbox::Inbox;
use crate::url::{Address, Pattern, Url};
use crate::{wire, within, zmtp};

/// Sources are also dropped under this lock, so one that is not found has let go of its address.
static SHARED: PerProcess<Mutex<Vec<Weak<Source>>>> = PerProcess::new();

pub(crate) struct Source {
    urls: Vec<Url>,
    /// The same, with the ports that were picked.
    bound: OnceLock<Vec<Url>>,
    name: Option<String>,
    pub(crate) inbox: Arc<Inbox>,
    pub(crate) skipped: AtomicU64,
    opened: Mutex<Opened>,
    /// Never opened: it only tells a forked child from its parent.
    pub(crate) origin: Arc<Connections>,
}

enum Opened {
    NotYet,
    Yes(Arc<Connections>),
    NoLonger,
}

/// A share in a source. The last one closes it.
pub(crate) struct Share(Option<Arc<Source>>);

impl Share {
    pub(crate) fn new(runtime: &Runtime, urls: Vec<Url>, name: Option<String>) -> Self {
        let has_own_address = |url: &Url| url.binds && !matches!(url.address, Address::Tcp(_, 0));
        let name = name.map(|name| if urls.iter().any(has_own_address) { String::new() } else { name });
        let mut shared = SHARED.get().lock();
        shared.retain(|source| source.strong_count() > 0);
        let is_same = |it: &Arc<Source>| it.name == name && it.urls == urls;
        let found = shared.iter().filter_map(Weak::upgrade).find(is_same);
        Self(Some(found.unwrap_or_else(|| {
            let (inbox, skipped, opened) = (Arc::default(), 0.into(), Mutex::new(Opened::NotYet));
            let source = Arc::new(Source {
                urls,
                bound: OnceLock::new(),
                name,
                inbox,
                skipped,
                opened,
                origin: Connections::new(runtime),
            });
            shared.extend(source.name.is_some().then(|| Arc::downgrade(&source)));
            source
        })))
    }
}

impl Deref for Share {
    type Target = Source;

    fn deref(&self) -> &Source {
        self.0.as_ref().expect("only dropping takes it")
    }
}

impl Drop for Share {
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
    /// Listens and connects, unless it has. If any URL fails, none stays open.
    pub(crate) fn open(&self, socket_buffer: Option<usize>) -> Result<()> {
        let mut opened = self.opened.lock();
        if let Opened::NotYet = *opened {
            let connections = Connections::new(&self.origin.runtime);
            let open = |url: &Url| {
                let opened = match url.pattern {
                    Pattern::Wire => wire::receive(url, &self.inbox, &connections),
                    _ => zmtp::receive(url, &self.inbox, &connections, socket_buffer),
                };
                opened.map_err(|cause| within(url, cause))
            };
            let urls =
                self.urls.iter().map(open).collect::<Result<_>>().inspect_err(|_| connections.stop())?;
            self.bound.get_or_init(|| urls);
            *opened = Opened::Yes(connections);
        }
        Ok(())
    }

    pub(crate) fn close(&self) {
        self.inbox.close();
        if let Opened::Yes(connections) = std::mem::replace(&mut *self.opened.lock(), Opened::NoLonger) {
            connections.stop();
        }
    }

    /// It takes no lock, since a forked child asks where its parent listens.
    pub(crate) fn urls(&self) -> Vec<Url> {
        self.bound.get().unwrap_or(&self.urls).clone()
    }

    pub(crate) fn describe(&self) -> String {
        match &*self.opened.lock() {
            Opened::Yes(connections) => connections.describe("producer"),
            _ => "it is not open".into(),
        }
    }
}
