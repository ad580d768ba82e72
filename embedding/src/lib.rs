//! Embedding tables that are sharded over the ranks of a group.
//!
//! Each rank describes its shard of a [`Table`]. An [`Exchange`] then looks ids up at their owners, takes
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
mod lookup;
mod rows;
mod support;
mod table;

pub use dump::{Slot, Stored, load_share};
pub use dynamic::{DynamicConfig, DynamicOptions, DynamicTable, Evicted, RandomState, UnknownKeys};
pub use exchange::Exchange;
pub use half::f16;
pub use lookup::{Batch, Combiner, Found, Lookup, LookupOptions, Samples};
pub use rows::initializer::{Distribution, Initializer, Sampler};
pub use rows::placement::{Place, Placement};
pub use rows::rule::Rule;
pub use rows::update::Update;
pub use rows::values::{Values, ValuesMut};
pub use support::workers::Workers;
pub use table::{Gradient, PooledGradient, Rows, Table};
