use bytes::Buf;
use rmp::encode;
use tfwire::Result;

use crate::formats::checks::cannot_carry;
use crate::formats::encoder::Encoder;
use crate::{Array, Dtype, Step};

type WriteArray<'a> = fn(&'a Array<'a>, &mut Encoder<'a>) -> Result<()>;

pub(in crate::formats) fn write_nvzmq<'a>(arrays: &'a [Array<'a>], encoder: &mut Encoder<'a>) -> Result<()> {
    if arrays[0].path.0.is_empty() {
        encoder.start_list(1);
    }
    tree(arrays, 0, nvzmq_array, encoder)
}

pub(in crate::formats) fn write_numpy<'a>(arrays: &'a [Array<'a>], encoder: &mut Encoder<'a>) -> Result<()> {
    // Without an outer list, a reader would take its items for the element's components.
    if arrays[0].path.0.is_empty() && is_plain(&arrays[0]) {
        encoder.start_list(1);
    }
    tree(arrays, 0, numpy_array, encoder)
}

/// Writes arrays whose paths agree up to `depth`.
fn tree<'a>(
    arrays: &'a [Array<'a>],
    depth: usize,
    write: WriteArray<'a>,
    encoder: &mut Encoder<'a>,
) -> Result<()> {
    let step = |array: &'a Array<'a>| array.path.0.get(depth);
    let children = arrays.chunk_by(|left, right| left.path.0.get(depth) == right.path.0.get(depth));
    let is_keyed = |array| step(array).map(|step| matches!(step, Step::Key(_)));
    match is_keyed(&arrays[0]) {
        None if arrays.len() == 1 => return write(&arrays[0], encoder),
        kind if kind.is_none() || arrays.iter().any(|array| is_keyed(array) != kind) => {
            return Err(arrays[0].refuse("its path and the next do not make one list or dict"));
        }
        Some(true) => encoder.start_map(children.clone().count()),
        _ => encoder.start_list(children.clone().count()),
    }
    for child in children {
        if let Some(Step::Key(key)) = step(&child[0]) {
            encoder.put_text(key);
        }
        tree(child, depth + 1, write, encoder)?;
    }
    Ok(())
}

fn nvzmq_array<'a>(array: &'a Array<'a>, encoder: &mut Encoder<'a>) -> Result<()> {
    if array.dtype == Dtype::String {
        return Err(cannot_carry(array, "strings"));
    }
    encoder.start_map(3);
    encoder.put_text("_shape");
    encoder.put_shape(array.shape);
    encoder.put_text("_dtype");
    encoder.put_text(array.dtype.name());
    encoder.put_text("_data");
    encoder.put_items(array)
}

fn numpy_array<'a>(array: &'a Array<'a>, encoder: &mut Encoder<'a>) -> Result<()> {
    if is_plain(array) {
        return plain(array, encoder);
    }
    let cannot = || cannot_carry(array, format_args!("{} of shape {:?}", array.dtype, array.shape));
    let (order, code) =
        (if array.dtype.size() == 1 { '|' } else { '<' }, array.dtype.code().ok_or_else(cannot)?);
    encoder.start_map(5);
    encoder.put_bin(b"nd");
    infallible(encode::write_bool(&mut encoder.bytes, true));
    encoder.put_bin(b"type");
    encoder.put_text(&format!("{order}{code}"));
    encoder.put_bin(b"kind");
    encoder.put_bin(b"");
    encoder.put_bin(b"shape");
    encoder.put_shape(array.shape);
    encoder.put_bin(b"data");
    encoder.put_items(array)
}

/// Whether it is written as msgpack's own values. NumPy's fixed-width strings would lose trailing zero bytes.
fn is_plain(array: &Array<'_>) -> bool {
    (array.is_literal || array.dtype == Dtype::String) && array.shape.len() <= 1
}

fn plain(array: &Array<'_>, encoder: &mut Encoder<'_>) -> Result<()> {
    check_len(array)?;
    for &len in array.shape {
        encoder.start_list(len);
    }
    if array.dtype == Dtype::String {
        for text in array.strings() {
            encoder.put_bin(text);
        }
        return Ok(());
    }
    let mut items = vec![0; array.len()];
    array.copy_to(&mut items);
    for mut item in items.chunks_exact(array.dtype.size()) {
        match array.dtype {
            Dtype::Int64 => infallible(encode::write_sint(&mut encoder.bytes, item.get_i64_le())),
            Dtype::Uint64 => infallible(encode::write_uint(&mut encoder.bytes, item.get_u64_le())),
            _ => infallible(encode::write_f64(&mut encoder.bytes, item.get_f64_le())),
        }
    }
    Ok(())
}

fn check_len(array: &Array<'_>) -> Result<u32> {
    array.len().try_into().map_err(|_| cannot_carry(array, "4 GiB in one array"))
}

fn infallible<T, E: std::fmt::Debug>(written: std::result::Result<T, E>) {
    written.expect("a vector takes any bytes");
}

impl<'a> Encoder<'a> {
    fn start_list(&mut self, len: usize) {
        infallible(encode::write_array_len(&mut self.bytes, len as u32));
    }

    fn start_map(&mut self, len: usize) {
        infallible(encode::write_map_len(&mut self.bytes, len as u32));
    }

    fn put_text(&mut self, text: &str) {
        infallible(encode::write_str(&mut self.bytes, text));
    }

    fn put_bin(&mut self, bytes: &[u8]) {
        infallible(encode::write_bin(&mut self.bytes, bytes));
    }

    fn put_shape(&mut self, shape: &[usize]) {
        self.start_list(shape.len());
        for &len in shape {
            infallible(encode::write_uint(&mut self.bytes, len as u64));
        }
    }

    fn put_items(&mut self, array: &'a Array<'a>) -> Result<()> {
        infallible(encode::write_bin_len(&mut self.bytes, check_len(array)?));
        self.put_array(array);
        Ok(())
    }
}
