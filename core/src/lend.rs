//! Bytes whose owner learns when tfwire has finished with them.

use bytes::Bytes;

use crate::unwind::Contained;

/// Wraps `data` without a copy. When the last reference to it goes, `data` is dropped and then `guard`.
///
/// That may be on one of tfwire's threads, so neither destructor may wait. A panic in either is caught.
///
/// ```
/// let (guard, released) = std::sync::mpsc::channel::<()>();
/// drop(tfwire::lend([1, 2, 3], guard));
/// assert!(released.recv().is_err());
/// ```
pub fn lend(data: impl AsRef<[u8]> + Send + 'static, guard: impl Send + 'static) -> Bytes {
    Bytes::from_owner(Lent { data: Contained::new(data), _guard: Contained::new(guard) })
}

struct Lent<D, G> {
    data: Contained<D>,
    _guard: Contained<G>,
}

impl<D: AsRef<[u8]>, G> AsRef<[u8]> for Lent<D, G> {
    fn as_ref(&self) -> &[u8] {
        self.data.as_ref()
    }
}
