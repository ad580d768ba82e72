//! tfwire's own format: one frame in which every array is aligned, so that none is copied on arrival.
//!
//! ```text
//! message  "~tfwire1", count: i32, array...
//! array    path: i32 and JSON, dtype: u8, is literal: u8, rank: i32, dimension: i64...,
//!          length: i64, zeros up to a multiple of 64 in the frame, items
//! ```

use bytes::{BufMut, Bytes};
use tfwire::Result;

use super::builder::{Builder, RawTensor, shape};
use super::checks::{malformed, only_frame};
use super::encoder::{Encoder, padding};
use super::frame_reader::FrameReader;
use crate::dtype::Layout;
use crate::path::MAX_DEPTH;
use crate::{Array, Dtype, Path};

pub(super) const MAGIC: &[u8] = b"~tfwire1";
const MAX_PATH: usize = 4096;

pub(super) fn read(frames: &[Bytes], builder: &mut Builder<'_>) -> Result<()> {
    let mut frame = FrameReader::new(only_frame(frames)?);
    if frame.take(MAGIC.len())? != MAGIC {
        return Err(malformed("it does not start with the format's magic number"));
    }
    for index in 0..frame.size32()? {
        let path = path(&mut frame).map_err(|cause| Path::from(index).annotate(cause))?;
        builder.add(path, array(&mut frame))?;
    }
    frame.finish()
}

fn path(frame: &mut FrameReader<'_>) -> Result<Path> {
    let len = frame.size32()?;
    let text = Some(frame.take(len)?).filter(|_| len <= MAX_PATH);
    let path = text.and_then(|text| serde_json::from_slice::<Path>(text).ok());
    path.filter(|path| path.0.len() <= MAX_DEPTH).ok_or_else(|| malformed("its path is invalid"))
}

fn array(frame: &mut FrameReader<'_>) -> Result<RawTensor> {
    let [dtype, is_literal] = frame.array()?;
    let layout = Layout::Native(Dtype::from_number(dtype.into())?);
    let shape = shape(frame.size32()?, || frame.size64())?;
    let len = frame.size64()?;
    frame.take(padding(frame.position()))?;
    Ok(RawTensor { layout, shape, data: frame.share(len)?, is_literal: is_literal != 0 })
}

pub(super) fn write<'a>(arrays: &'a [Array<'a>], encoder: &mut Encoder<'a>) -> Result<()> {
    encoder.bytes.extend(MAGIC);
    encoder.bytes.put_u32_le(arrays.len() as u32);
    for array in arrays {
        let path = array.path.to_json();
        if path.len() > MAX_PATH {
            return Err(array.refuse(format!("its keys have over {MAX_PATH} bytes")));
        }
        encoder.bytes.put_u32_le(path.len() as u32);
        encoder.bytes.extend(path.as_bytes());
        encoder.bytes.extend([array.dtype.number() as u8, array.is_literal.into()]);
        encoder.bytes.put_u32_le(array.shape.len() as u32);
        for &len in array.shape {
            encoder.bytes.put_u64_le(len as u64);
        }
        encoder.bytes.put_u64_le(array.len() as u64);
        encoder.pad(encoder.len());
        encoder.put_array(array);
    }
    Ok(())
}
