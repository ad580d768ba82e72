//! What the tests of GPU memory share.

mod driver;
mod node;

pub use driver::{Card, OLD_ALLOCATOR, count, first_gpu, has_real_gpu, last_gpu, plug_in, use_stand_in};
pub use node::{At, Node, Remote, SIZES, TIMEOUT, Variables, alone, alone_under, eventually};
