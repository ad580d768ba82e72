//! tensorpack's `zmq_ops`: a count, and for each array its dtype, rank, dimensions, length and bytes.

use bytes::{BufMut, Bytes};
use tfwire::{Code, Result};

use super::builder::{Builder, Found, shape};
use super::cursor::Cursor;
use super::{Draft, beyond_format, label, only_frame};
use crate::dtype::Layout;
use crate::element::MAX_COMPONENTS;
use crate::{Array, Dtype};

/// The original op aborts its process on more.
const MAX_RANK: usize = 8;

/// Nothing unless the message starts like this format, and then whether it is so to the last byte.
pub(super) fn resemblance(frames: &[Bytes]) -> Option<bool> {
    let [frame] = frames else { return None };
    let mut cursor = Cursor::new(frame);
    let count = cursor.size32().ok().filter(|count| (1..=MAX_COMPONENTS).contains(count))?;
    matches!(frame[4..], [1..64, 0, 0, 0, ..])
        .then(|| (0..count).all(|_| array(&mut cursor).is_ok()) && cursor.finish().is_ok())
}

pub(super) fn read(frames: &[Bytes], builder: &mut Builder<'_>) -> Result<()> {
    let mut frame = Cursor::new(only_frame(frames)?);
    for index in 0..frame.size32()? {
        builder.add(index.into(), array(&mut frame))?;
    }
    frame.finish()
}

fn array(frame: &mut Cursor<'_>) -> Result<Found> {
    let dtype = Dtype::from_number(frame.size32()? as u64)?;
    if dtype == Dtype::String {
        return Err(Code::InvalidArgument.because("the format has no layout for strings"));
    }
    let shape = shape(frame.size32()?, || frame.size32())?;
    let len = frame.size64()?;
    Ok(Found::new(Layout::Native(dtype), shape, frame.share(len)?))
}

pub(super) fn write<'a>(arrays: &'a [Array<'a>], draft: &mut Draft<'a>) -> Result<()> {
    draft.bytes.put_u32_le(arrays.len() as u32);
    for array in arrays {
        if label(array)?.is_some() || array.dtype == Dtype::String {
            return Err(beyond_format(array, "dicts or strings"));
        }
        if array.shape.len() > MAX_RANK || array.shape.iter().any(|&len| i32::try_from(len).is_err()) {
            return Err(beyond_format(array, format_args!("the shape {:?}", array.shape)));
        }
        draft.bytes.put_u32_le(array.dtype.number());
        [array.shape.len()].iter().chain(array.shape).for_each(|&size| draft.bytes.put_u32_le(size as u32));
        draft.bytes.put_u64_le(array.len() as u64);
        draft.put_array(array);
    }
    Ok(())
}
