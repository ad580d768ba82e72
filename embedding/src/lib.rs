//! Embedding tables that are sharded over the ranks of a group.
//!
//! Each rank describes its part of a [`Table`]. An [`Exchange`] then looks ids up at their owners, takes
//! the gradient back to them, and dumps and loads the tables.
//!
//! ```
//! use tfwire::{Runtime, Settings};
//! use tfwire_collectives::World;
//! use tfwire_embedding::{Batch, Combiner, Exchange, Placement, Rows, Samples, Table, Workers};
//!
//! let runtime = Runtime::new(Settings::from_env()?);
//! let (world, workers) = (World::join(&runtime)?, Workers::new(1)?);
//! let rows = Rows::Static { count: 3, shard: &[1.0, 10.0, 100.0][..] };
//! let table = Table { name: "powers", dimension: 1, placement: Placement::Distributed, rows };
//! let samples = Samples::Splits(&[0, 2, 3]);
//! let batch = Batch { ids: &[0, 2, 1], samples, weights: None, combiner: Combiner::Sum };
//!
//! let found = Exchange::new("first", world.group(), runtime.pool(), &workers).lookup(&[(table, batch)])?;
//! assert_eq!(bytemuck::cast_slice::<u8, f32>(&found.vectors[0]), [101.0, 10.0]);
//! # Ok::<(), tfwire::Error>(())
//! ```

mod dump;
mod dynamic;
mod exchange;
mod initializer;
mod lookup;
mod matrix;
mod memory;
mod messages;
mod placement;
mod planes;
mod prefetch;
mod raw_array;
mod rule;
mod shard_lock;
mod table;
mod update;
mod values;
mod workers;

pub use dump::{Slot, Stored, load_share};
pub use dynamic::{DynamicConfig, DynamicOptions, DynamicTable, Evicted, RandomState, UnknownKeys};
pub use exchange::Exchange;
pub use half::f16;
pub use initializer::{Distribution, Initializer, Sampler};
pub use lookup::{Batch, Combiner, Found, Gradient, Lookup, LookupOptions, PooledGradient, Samples};
pub use placement::{Place, Placement};
pub use rule::Rule;
pub use table::{Rows, Table};
pub use update::Update;
pub use values::{Values, ValuesMut};
pub use workers::Workers;

/// The error for an argument that cannot be.
fn invalid(problem: impl Into<String>) -> tfwire::Error {
    tfwire::Code::InvalidArgument.because(problem)
}
