//! Embedding tables that are sharded over a group.

mod dump;
mod dynamic;
mod dynamic_read;
mod exchange;
mod lookup;
mod memory;
mod table;
mod update;

pub use dump::*;
pub use dynamic::*;
pub use dynamic_read::*;

pub use lookup::*;
pub use memory::*;
pub use table::*;
pub use update::*;
