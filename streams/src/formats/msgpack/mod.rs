//! The two formats in msgpack: lists and maps, nested at will, in which certain maps stand for arrays.

mod read;
mod value;
mod write;

pub(super) use self::read::{is_nvzmq, read_numpy, read_nvzmq};
pub(super) use self::write::{write_numpy, write_nvzmq};
