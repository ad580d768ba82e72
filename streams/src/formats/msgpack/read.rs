use bytes::{BufMut, Bytes};
use tfwire::{Code, Error, Result};

use super::value::Value;
use crate::dtype::Layout;
use crate::formats::builder::{Builder, RawTensor};
use crate::formats::checks::{malformed, only_frame, pickle};
use crate::path::MAX_DEPTH;
use crate::{Dtype, Path, Step};

/// A key is copied into the path of every tensor below it.
const MAX_KEY: usize = 1024;

pub(in crate::formats) fn is_nvzmq(frame: &Bytes) -> bool {
    Value::parse(frame).is_ok_and(|document| has_nvzmq_array(&document))
}

fn has_nvzmq_array(value: &Value<'_>) -> bool {
    match value {
        Value::List(items) => items.iter().any(has_nvzmq_array),
        Value::Map(entries) => is_nvzmq_array(value) || entries.iter().any(|(_, it)| has_nvzmq_array(it)),
        _ => false,
    }
}

fn is_nvzmq_array(value: &Value<'_>) -> bool {
    value.get("_dtype").or(value.get("_shape")).is_some()
}

pub(in crate::formats) fn read_nvzmq(frames: &[Bytes], builder: &mut Builder<'_>) -> Result<()> {
    let document = Value::parse(&frames[0])?;
    if !has_nvzmq_array(&document) {
        return Err(malformed("it holds no map with \"_dtype\" and \"_shape\""));
    }
    // Each frame may be used once, because two tensors must not share memory.
    let mut data_frames: Vec<_> =
        frames.iter().enumerate().map(|(at, it)| (at > 0).then(|| it.clone())).collect();
    let mut array =
        |map: &Value<'_>| is_nvzmq_array(map).then(|| nvzmq_array(map, &frames[0], &mut data_frames));
    walk(&document, Path::default(), &mut array, builder)
}

fn nvzmq_array(map: &Value<'_>, frame: &Bytes, data_frames: &mut [Option<Bytes>]) -> Result<RawTensor> {
    let layout = Layout::parse(field(map, "_dtype", Value::text)?)?;
    let data = if map.get("_part").is_some() {
        let index = field(map, "_part", Value::size)?;
        let absent =
            || malformed(format!("its \"_part\" is {index}, but that frame is missing or already in use"));
        data_frames.get_mut(index).and_then(Option::take).ok_or_else(absent)?
    } else {
        frame.slice_ref(field(map, "_data", Value::bytes)?)
    };
    Ok(RawTensor::new(layout, field(map, "_shape", Value::shape)?, data))
}

pub(in crate::formats) fn read_numpy(frames: &[Bytes], builder: &mut Builder<'_>) -> Result<()> {
    let frame = only_frame(frames)?;
    let mut array = |map: &Value<'_>| match (map.get("nd"), map.get("complex")) {
        (Some(&Value::Bool(has_shape)), _) => Some(numpy_array(map, has_shape, frame)),
        (_, Some(Value::Bool(true))) if map.get("data").is_some() => Some(python_complex(map)),
        _ => None,
    };
    walk(&Value::parse(frame)?, Path::default(), &mut array, builder)
}

fn numpy_array(map: &Value<'_>, has_shape: bool, frame: &Bytes) -> Result<RawTensor> {
    match map.get("kind").and_then(Value::bytes) {
        Some(b"O") => return Err(pickle()),
        Some(b"V") => return Err(unsupported("a structured array; send its fields as a dict")),
        _ => {}
    }
    let layout = Layout::parse(field(map, "type", Value::text)?)?;
    let shape = if has_shape { field(map, "shape", Value::shape)? } else { Vec::new() };
    Ok(RawTensor::new(layout, shape, frame.slice_ref(field(map, "data", Value::bytes)?)))
}

/// Parses a Python complex number from its `repr`: `(1-2e-05j)` or `3j`.
fn python_complex(map: &Value<'_>) -> Result<RawTensor> {
    let parse = |text: &Value<'_>| {
        let text = text.text()?.trim_matches(['(', ')']).strip_suffix('j')?;
        let sign = text.rmatch_indices(['+', '-']).map(|(at, _)| at).find(|&at| !text[..at].ends_with('e'));
        let (real, imaginary) = text.split_at(sign.unwrap_or(0));
        Some([if real.is_empty() { 0.0 } else { real.parse().ok()? }, imaginary.parse::<f64>().ok()?])
    };
    let data = field(map, "data", parse)?.map(f64::to_le_bytes).concat();
    Ok(RawTensor::new(Layout::Native(Dtype::Complex128), Vec::new(), data.into()))
}

fn field<'m, 'a, T>(map: &'m Value<'a>, key: &str, read: impl Fn(&'m Value<'a>) -> Option<T>) -> Result<T> {
    let value = map.get(key).ok_or_else(|| malformed(format!("it has no {key:?}")))?;
    read(value).ok_or_else(|| malformed(format!("its {key:?} has the wrong type")))
}

/// Adds the tensors at and below `path`. `array` reads a map that stands for one.
fn walk(
    value: &Value<'_>,
    path: Path,
    array: &mut impl FnMut(&Value<'_>) -> Option<Result<RawTensor>>,
    builder: &mut Builder<'_>,
) -> Result<()> {
    // The outermost list holds the element's components, and is never a tensor itself.
    let is_element = path.0.is_empty() && matches!(value, Value::List(_));
    if let Some(found) = array(value).or_else(|| if is_element { None } else { literal(value).map(Ok) }) {
        return builder.add(path, found);
    }
    match value {
        _ if path.0.len() == MAX_DEPTH => Err(malformed(format!("it nests over {MAX_DEPTH} deep"))),
        Value::List(items) => items
            .iter()
            .enumerate()
            .try_for_each(|(at, it)| walk(it, path.join(Step::Index(at)), array, builder)),
        Value::Map(entries) => entries.iter().try_for_each(|(key, value)| {
            let key = match key {
                Value::Integer(number) => Some(number.to_string()),
                key => key.text().filter(|key| key.len() <= MAX_KEY).map(str::to_owned),
            };
            let below = path.join(Step::Key(key.clone().unwrap_or_default()));
            builder.add_under(&below, |builder| match key {
                Some(_) => walk(value, below.clone(), array, builder),
                None => Err(malformed(format!("a key is not text of up to {MAX_KEY} bytes"))),
            })
        }),
        // In a dict, nil counts as absent. In a list it is an error, since leaving it out would shift the
        // others.
        Value::Nil if matches!(path.0.last(), Some(Step::Key(_))) => Ok(()),
        _ => Err(path.annotate(unsupported("nil or an extension type"))),
    }
}

/// A plain value, or a rectangular list of plain values of one kind, as a tensor.
fn literal(value: &Value<'_>) -> Option<RawTensor> {
    let (mut shape, mut items) = (Vec::new(), vec![value]);
    while let Some(Value::List(first)) = items.first() {
        shape.push(first.len());
        let rows = items.iter().map(|row| match row {
            Value::List(row) if row.len() == first.len() => Some(row),
            _ => None,
        });
        items = rows.collect::<Option<Vec<_>>>()?.into_iter().flatten().collect();
    }
    let kinds = [Dtype::Int64, Dtype::Uint64, Dtype::Float64, Dtype::Bool, Dtype::String];
    let (dtype, mut data) = kinds.into_iter().find_map(|dtype| {
        let mut data = Vec::new();
        items.iter().try_for_each(|item| put_item(item, dtype, &mut data)).map(|()| (dtype, data))
    })?;
    for text in items.iter().filter_map(|item| item.bytes()) {
        data.extend(text);
    }
    let is_literal = !matches!(dtype, Dtype::Bool | Dtype::String);
    Some(RawTensor { layout: Layout::Native(dtype), shape, data: data.into(), is_literal })
}

fn put_item(item: &Value<'_>, dtype: Dtype, data: &mut Vec<u8>) -> Option<()> {
    match (item, dtype) {
        (&Value::Integer(number), Dtype::Int64) => data.put_i64_le(number.try_into().ok()?),
        (&Value::Integer(number), Dtype::Uint64) => data.put_u64_le(number.try_into().ok()?),
        (&Value::Integer(number), Dtype::Float64) => data.put_f64_le(number as f64),
        (&Value::Float(number), Dtype::Float64) => data.put_f64_le(number),
        (&Value::Bool(truth), Dtype::Bool) => data.put_u8(truth.into()),
        (Value::Bytes(text), Dtype::String) => data.put_u64_le(text.len() as u64),
        _ => return None,
    }
    Some(())
}

fn unsupported(what: &str) -> Error {
    Code::InvalidArgument.because(format!("no tensor can hold {what}"))
}
