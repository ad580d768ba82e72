//! Registers host and GPU memory with a card.

pub(crate) mod gpu;
pub(crate) mod registration;
