//! URLs, and the connection handling that `wire://` and ZeroMQ share.

mod braces;
pub(crate) mod connections;
pub(crate) mod dialer;
pub(crate) mod url;
