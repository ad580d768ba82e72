//! Keeps a static shard's readers from seeing a row that is half written.
//!
//! TensorFlow cannot hold a variable's own lock through a lookup, which waits for other ranks: two threads
//! would deadlock. So the shard is locked here, only while its rows are copied. Never hold two of these.

use tfwire::api::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::values::Values;
use crate::support::hash::mix;

static LOCKS: [RwLock<()>; 256] = [const { RwLock::new(()) }; 256];

fn lock_of(shard: Values) -> &'static RwLock<()> {
    &LOCKS[mix(shard.address() as u64) as usize % LOCKS.len()]
}

pub(crate) fn read(shard: Values) -> RwLockReadGuard<'static, ()> {
    lock_of(shard).read()
}

pub(crate) fn write(shard: Values) -> RwLockWriteGuard<'static, ()> {
    lock_of(shard).write()
}
