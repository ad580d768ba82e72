//! AVEO's interface for the host. Addresses are the VE process's own, unless they are said to be the
//! DMA engine's.

mod engine;
mod huge_pages;
mod library;
mod memory;
mod process;
mod status;
mod vedma;

pub(crate) use engine::DmaEngine;
pub(crate) use library::{DmaHandle, Library};
pub(crate) use memory::{address, ve_memory};
pub(crate) use process::{Request, VeProcess};
