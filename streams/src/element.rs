//! What a stream delivers.

use bytes::{Buf, Bytes};

use tfwire::{Code, Result};

use crate::{Dtype, Path};

/// The most tensors in an element.
pub(crate) const MAX_COMPONENTS: usize = 4096;
/// The most dimensions of a tensor.
pub(crate) const MAX_RANK: usize = 32;

/// The tensors of one message.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Element {
    /// As they were sent or, after [`Signature::apply`](crate::Signature::apply), as they were asked for.
    pub components: Vec<Component>,
    /// Whether the keys are only names for the items of a list, as in tenbin, so that the order is meaningful
    /// too.
    pub(crate) is_list: bool,
}

/// One tensor of an [`Element`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Component {
    /// Where it is in the element.
    pub path: Path,
    /// The type of its items.
    pub dtype: Dtype,
    /// Its dimensions.
    pub shape: Vec<usize>,
    /// Its items, row by row, in this machine's byte order. Unless there are none, they are aligned to
    /// [`tfwire::ALIGNMENT`], and overlap no other component's.
    pub data: Bytes,
    /// Whether it was sent as plain numbers, such as Python's, which take the type that is asked for.
    pub is_literal: bool,
}

impl Component {
    /// Fails for [the placeholder](crate::Array::unsendable) of a value that is not a tensor.
    pub(crate) fn check_sent(&self) -> Result<()> {
        if self.dtype != Dtype::String || !self.is_literal {
            return Ok(());
        }
        let reason = String::from_utf8_lossy(self.data.get(Dtype::String.size()..).unwrap_or_default());
        Err(Code::InvalidArgument.because(format!("the publisher could not send it: {reason}")))
    }
}

/// The items of a tensor of `count` strings, or nothing if `data` is not exactly that.
pub(crate) fn strings(data: &[u8], count: usize) -> Option<impl Iterator<Item = &[u8]> + Clone> {
    let (lengths, mut bytes) = data.split_at_checked(count.checked_mul(Dtype::String.size())?)?;
    let lengths = lengths.chunks_exact(Dtype::String.size()).map(|mut len| len.get_u64_le());
    let total = lengths.clone().try_fold(0, u64::checked_add)?;
    (total == bytes.len() as u64).then(|| lengths.map_while(move |len| bytes.split_off(..len as usize)))
}

/// The number of items, unless even an empty tensor of this shape would overflow NumPy or TensorFlow.
pub(crate) fn count_items(shape: &[usize], item_size: usize) -> Option<usize> {
    let span = shape.iter().try_fold(item_size.max(1), |span, &len| span.checked_mul(len.max(1)))?;
    isize::try_from(span).is_ok().then(|| shape.iter().product())
}
