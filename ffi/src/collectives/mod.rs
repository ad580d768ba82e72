//! Groups and their collectives, and the job that this process is a rank of.

mod collective;
mod elastic;
mod exchange;
mod gpu;
mod group;
mod matching;
mod request;
mod rosters;
mod world;

pub use self::collective::*;
pub use self::elastic::*;
pub use self::exchange::*;
pub use self::gpu::*;
pub use self::group::*;
pub use self::matching::*;
pub use self::request::*;
pub use self::rosters::*;
pub use self::world::*;
