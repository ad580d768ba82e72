//! The types and the checks that all exports share. Nothing here uses the rest of the crate.

mod pointer;
mod release;
mod result;
mod segment;
mod status;

pub use self::pointer::*;
pub use self::release::*;
pub use self::result::*;
pub use self::segment::*;
pub use self::status::*;
