//! The rows of one rank: how they are stored, placed and initialised, and the arithmetic on them.

pub(crate) mod edit;
pub(crate) mod initializer;
pub(crate) mod matrix;
pub(crate) mod placement;
pub(crate) mod rule;
pub(crate) mod shard_lock;
pub(crate) mod update;
pub(crate) mod values;
