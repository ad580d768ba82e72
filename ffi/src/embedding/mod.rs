//! Embedding tables that are sharded over a group.

mod dump;
mod dynamic;
mod exchange;
mod lookup;
mod memory;
mod table;

pub use dump::*;
pub use dynamic::*;
pub use exchange::*;
pub use lookup::*;
pub use memory::*;
pub use table::*;
