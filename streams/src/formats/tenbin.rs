//! tensorcom's format: a header and then the data for each array.
//!
//! A header is a dtype code and an info string of 8 bytes each, the rank, and the dimensions. Each header and
//! each array is either a frame of its own, or what tensorcom calls a chunk of a single frame: the magic, a
//! length, and the bytes, padded to 64.

use bytes::{BufMut, Bytes};
use tfwire::Result;

use super::builder::{Builder, RawTensor, shape};
use super::checks::{cannot_carry, flat_key, malformed, only_frame};
use super::encoder::{Encoder, padding};
use super::frame_reader::FrameReader;
use crate::dtype::Layout;
use crate::element::MAX_COMPONENTS;
use crate::{Array, Dtype, Path};

pub(super) const MAGIC: &[u8] = b"~TenBin~";
const FIELD: usize = 8;
/// The most that tensorcom writes.
const MAX_RANK: usize = 9;

pub(super) fn is_header(frame: &[u8]) -> bool {
    frame.len() >= 3 * FIELD && matches!(frame, [b'a'..=b'z', b'1'..=b'9', _, 0, 0, 0, 0, 0, ..])
}

pub(super) fn read(frames: &[Bytes], builder: &mut Builder<'_>) -> Result<()> {
    let sections = if frames[0].starts_with(MAGIC) { &chunks(only_frame(frames)?)? } else { frames };
    let (pairs, []) = sections.as_chunks() else {
        return Err(Path::from(sections.len() / 2).annotate(malformed("its header has no data after it")));
    };
    let mut infos = Vec::new();
    for (index, [header, data]) in pairs.iter().enumerate() {
        builder.add(index.into(), array(FrameReader::new(header), data, &mut infos))?;
    }
    builder.set_names(infos);
    Ok(())
}

fn chunks(frame: &Bytes) -> Result<Vec<Bytes>> {
    let (mut frame, mut chunks) = (FrameReader::new(frame), Vec::new());
    // Beyond that, the builder refuses the message.
    while frame.remaining() > 0 && chunks.len() < 2 * (MAX_COMPONENTS + 1) {
        let component = Path::from(chunks.len() / 2);
        chunks.push(chunk(&mut frame).map_err(|cause| component.annotate(cause))?);
    }
    Ok(chunks)
}

fn chunk(frame: &mut FrameReader<'_>) -> Result<Bytes> {
    if frame.take(MAGIC.len())? != MAGIC {
        return Err(malformed(format!("no chunk starts at byte {}", frame.position() - MAGIC.len())));
    }
    let len = frame.size64()?;
    let chunk = frame.share(len)?;
    frame.take(padding(len).min(frame.remaining()))?;
    Ok(chunk)
}

fn array(mut header: FrameReader<'_>, data: &Bytes, infos: &mut Vec<String>) -> Result<RawTensor> {
    let mut text = || header.take(FIELD).map(|field| String::from_utf8_lossy(field).replace('\0', ""));
    let (code, info) = (text()?, text()?);
    infos.push(info);
    let shape = shape(header.size64()?, || header.size64())?;
    Ok(RawTensor::new(Layout::parse(&code)?, shape, data.clone()))
}

pub(super) fn write_multipart<'a>(arrays: &'a [Array<'a>], encoder: &mut Encoder<'a>) -> Result<()> {
    for array in arrays {
        encoder.start_frame();
        encoder.bytes.extend(header(array)?);
        encoder.start_frame();
        encoder.put_array(array);
    }
    Ok(())
}

pub(super) fn write_single<'a>(arrays: &'a [Array<'a>], encoder: &mut Encoder<'a>) -> Result<()> {
    let start_chunk = |encoder: &mut Encoder<'_>, len: usize| {
        encoder.bytes.extend(MAGIC);
        encoder.bytes.put_u64_le(len as u64);
    };
    for array in arrays {
        let header = header(array)?;
        start_chunk(encoder, header.len());
        encoder.bytes.extend(&header);
        encoder.pad(header.len());
        start_chunk(encoder, array.len());
        encoder.put_array(array);
        encoder.pad(array.len());
    }
    Ok(())
}

fn header(array: &Array<'_>) -> Result<Vec<u8>> {
    let is_real = !matches!(array.dtype, Dtype::Bool | Dtype::Complex64 | Dtype::Complex128);
    let code = array.dtype.code().filter(|_| is_real).ok_or_else(|| cannot_carry(array, array.dtype))?;
    let info = flat_key(array)?;
    if info.is_some_and(|it| !(1..=FIELD).contains(&it.len()) || !it.is_ascii() || it.contains('\0')) {
        return Err(cannot_carry(array, format_args!("a key other than 1 to {FIELD} ASCII characters")));
    }
    if array.shape.len() > MAX_RANK {
        return Err(cannot_carry(array, format_args!("over {MAX_RANK} dimensions")));
    }
    let mut header = format!("{code:\0<FIELD$}{:\0<FIELD$}", info.unwrap_or_default()).into_bytes();
    header.put_u64_le(array.shape.len() as u64);
    for &len in array.shape {
        header.put_u64_le(len as u64);
    }
    Ok(header)
}
