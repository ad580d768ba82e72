//! The limits of the wire protocol that callers and settings must keep to.

/// The longest key of a tensor, in bytes.
pub const MAX_KEY: usize = 16 << 10;
/// The longest description of a tensor, in bytes.
pub const MAX_META: usize = 16 << 10;
/// The largest tensor that fits in a batch beside its description.
pub(crate) const MAX_INLINE: usize = 96 << 10;
/// The longest chunk.
pub(crate) const MAX_CHUNK: usize = 1 << 30;
/// The most streams of one connection.
pub(crate) const MAX_STREAMS: usize = 64;
