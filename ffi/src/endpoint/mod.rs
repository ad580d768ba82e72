//! Endpoints, and what passes between them: fetches, requests and calls.

mod answer;
mod call;
mod device;
mod discovery;
mod handle;
mod peer;
mod request;
mod route;

pub use self::answer::*;
pub use self::call::*;
pub use self::device::*;
pub use self::discovery::*;
pub use self::handle::*;
pub use self::peer::*;
pub use self::request::*;
pub use self::route::*;
