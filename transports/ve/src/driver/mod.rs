//! The one thread that calls libveo, and how it copies.

mod card;
mod command;
mod dma;
mod health;
mod thread;

pub(crate) use card::Card;
pub(crate) use command::{Callback, Command, CopyRequest};
pub(crate) use health::{Health, stopped};
pub(crate) use thread::Driver;
