//! The transport between the host and a process on an NEC SX-Aurora Vector Engine, through AVEO.
//!
//! A host process has one VE process, the [`Device`]. It owns the VE's memory, and one thread makes
//! all its calls into libveo, which is opened at run time. Copies reach that thread through a
//! [`Stream`], which keeps them in order, or through a link of [`Ve`], which does not.
//!
//! ```no_run
//! use tfwire_ve::{Device, Settings, Stream};
//!
//! let settings = Settings::read(|name| std::env::var(name).ok())?;
//! let device = Device::open(&settings, |advice| eprintln!("{advice}"))?;
//! let memory = device.allocate(4096)?.expect("the card has room");
//! let stream = Stream::new(device)?;
//! stream.fill(memory, 1f32.to_le_bytes())?;
//! stream.record().wait();
//! device.free(memory.data)?;
//! # Ok::<(), tfwire_api::Error>(())
//! ```

mod aveo;
mod device;
mod driver;
mod link;
mod settings;
mod stream;

use std::sync::Arc;
use std::task::Waker;

use tfwire_api::device::DeviceLink;
use tfwire_api::{Host, Link, MemoryKind, Provider, Result, Setting, Side, Transport};

pub use device::Device;
pub use settings::Settings;
pub use stream::{Event, Stream};

use crate::aveo::Library;
use crate::link::VeCopier;

/// The transport whose links reach the memory of the [`Device`].
///
/// It starts no VE process: there is nothing to copy until [`Device::open`] has been called.
#[derive(Default)]
pub struct Ve;

impl Provider for Ve {
    fn name(&self) -> &str {
        "ve"
    }

    fn settings(&self) -> Vec<Setting> {
        settings::DECLARED.into()
    }

    fn device(&self) -> Option<MemoryKind> {
        Some(MemoryKind::Ve)
    }

    fn open(&self, host: Arc<dyn Host>) -> Result<Box<dyn Transport>> {
        if Device::get().is_none() {
            let settings = Settings::read(|name| host.setting(name))?;
            Library::load(settings.library.as_deref())?.find_card(settings.node)?;
        }
        Ok(Box::new(Self))
    }
}

impl Transport for Ve {
    fn link(&self, _side: Side, waker: Waker) -> Result<Box<dyn Link>> {
        Ok(Box::new(DeviceLink::new(VeCopier::new(waker))))
    }
}
