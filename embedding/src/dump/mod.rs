//! Tables on disk, in SparseOperationKit's format. The ranks share the folder.

mod column;
mod folder;
mod header;
mod manifest;
mod meta_info;
mod part;
mod read;
mod source;
mod stored;
mod url;
mod write;

pub use self::read::load_share;
pub use self::stored::{Slot, Stored};
