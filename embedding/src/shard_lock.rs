//! Keeps a static shard's readers from seeing a row that is half written.
//!
//! TensorFlow cannot hold a variable's own lock through a lookup, which waits for other ranks: two threads
//! would deadlock. So the shard is locked here, only while its rows are copied. Never hold two of these.

use tfwire::api::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::initializer::mix;

static LOCKS: [RwLock<()>; 256] = [const { RwLock::new(()) }; 256];

fn lock_of(shard: &[f32]) -> &'static RwLock<()> {
    &LOCKS[mix(shard.as_ptr().addr() as u64) as usize % LOCKS.len()]
}

pub(crate) fn read(shard: &[f32]) -> RwLockReadGuard<'static, ()> {
    lock_of(shard).read()
}

pub(crate) fn write(shard: &[f32]) -> RwLockWriteGuard<'static, ()> {
    lock_of(shard).write()
}
