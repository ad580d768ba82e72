//! tensorpack's `zmq_ops`: a count, and for each array its dtype, rank, dimensions, length and bytes.

use bytes::{BufMut, Bytes};
use tfwire::{Code, Result};

use super::builder::{Builder, RawTensor, shape};
use super::checks::{cannot_carry, flat_key, only_frame};
use super::encoder::Encoder;
use super::frame_reader::FrameReader;
use crate::dtype::Layout;
use crate::element::MAX_COMPONENTS;
use crate::{Array, Dtype};

/// The original op aborts its process on more.
const MAX_RANK: usize = 8;

/// `None` unless the message starts like this format. Otherwise, whether all of it parses.
pub(super) fn resemblance(frames: &[Bytes]) -> Option<bool> {
    let [frame] = frames else { return None };
    let mut frame_reader = FrameReader::new(frame);
    let count = frame_reader.size32().ok().filter(|count| (1..=MAX_COMPONENTS).contains(count))?;
    matches!(frame[4..], [1..64, 0, 0, 0, ..])
        .then(|| (0..count).all(|_| array(&mut frame_reader).is_ok()) && frame_reader.finish().is_ok())
}

pub(super) fn read(frames: &[Bytes], builder: &mut Builder<'_>) -> Result<()> {
    let mut frame = FrameReader::new(only_frame(frames)?);
    for index in 0..frame.size32()? {
        builder.add(index.into(), array(&mut frame))?;
    }
    frame.finish()
}

fn array(frame: &mut FrameReader<'_>) -> Result<RawTensor> {
    let dtype = Dtype::from_number(frame.size32()? as u64)?;
    if dtype == Dtype::String {
        return Err(Code::InvalidArgument.because("the format has no layout for strings"));
    }
    let shape = shape(frame.size32()?, || frame.size32())?;
    let len = frame.size64()?;
    Ok(RawTensor::new(Layout::Native(dtype), shape, frame.share(len)?))
}

pub(super) fn write<'a>(arrays: &'a [Array<'a>], encoder: &mut Encoder<'a>) -> Result<()> {
    encoder.bytes.put_u32_le(arrays.len() as u32);
    for array in arrays {
        if flat_key(array)?.is_some() || array.dtype == Dtype::String {
            return Err(cannot_carry(array, "dicts or strings"));
        }
        if array.shape.len() > MAX_RANK || array.shape.iter().any(|&len| i32::try_from(len).is_err()) {
            return Err(cannot_carry(array, format_args!("the shape {:?}", array.shape)));
        }
        encoder.bytes.put_u32_le(array.dtype.number());
        encoder.bytes.put_u32_le(array.shape.len() as u32);
        for &len in array.shape {
            encoder.bytes.put_u32_le(len as u32);
        }
        encoder.bytes.put_u64_le(array.len() as u64);
        encoder.put_array(array);
    }
    Ok(())
}
