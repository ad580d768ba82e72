//! What holds for every format, on messages from a fixed seed.

use bytes::Bytes;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use tfwire_streams::*;

use crate::harness::{pool, read};

fn carries(format: Format, dtype: Dtype, rank: usize) -> bool {
    match (format, dtype) {
        (Format::Wire, _) => true,
        (Format::MsgpackNumpy, Dtype::String) => rank <= 1,
        (_, Dtype::String) | (Format::MsgpackNumpy, Dtype::Bfloat16) => false,
        (Format::Tenbin | Format::TenbinSingle, _) => {
            !matches!(dtype, Dtype::Bool | Dtype::Bfloat16 | Dtype::Complex64 | Dtype::Complex128)
        }
        _ => true,
    }
}

fn tensor() -> impl Strategy<Value = (Dtype, Vec<usize>, Vec<u8>)> {
    let shape = prop_oneof![9 => prop::collection::vec(0..5usize, 0..4), 1 => Just(vec![20_000])];
    (select(Vec::from_iter(Dtype::all())), shape, any::<u8>()).prop_map(|(dtype, shape, seed)| {
        let (count, byte) = (shape.iter().product(), |at: usize| (at as u8).wrapping_mul(31) ^ seed);
        let data = match dtype {
            Dtype::Bool => (0..count).map(|at| byte(at) & 1).collect(),
            Dtype::String => {
                let lengths = (0..count).map(|at| usize::from(byte(at) % 4));
                let bytes = (0..lengths.clone().sum()).map(byte);
                lengths.flat_map(|len| (len as u64).to_le_bytes()).chain(bytes).collect()
            }
            _ => (0..count * dtype.size()).map(byte).collect(),
        };
        (dtype, shape, data)
    })
}

/// An element that the format can carry, and its message.
fn message(format: Format) -> impl Strategy<Value = (Vec<Component>, Vec<Bytes>)> {
    // A list of no strings does not say what it is of.
    let tensor = tensor().prop_filter("the format carries it", move |(dtype, shape, data)| {
        carries(format, *dtype, shape.len())
            && (format, *dtype, data.len()) != (Format::MsgpackNumpy, Dtype::String, 0)
    });
    (prop::collection::vec(tensor, 1..4), any::<bool>()).prop_map(move |(tensors, has_keys)| {
        let component = |(at, (dtype, shape, data)): (usize, (_, _, Vec<u8>))| {
            let step = if has_keys && format != Format::ZmqOps {
                Step::Key(format!("k{at}"))
            } else {
                Step::Index(at)
            };
            Component { path: Path(vec![step]), dtype, shape, data: data.into(), is_literal: false }
        };
        let components: Vec<_> = tensors.into_iter().enumerate().map(component).collect();
        let arrays =
            components.iter().map(|it| Array::new(it.path.clone(), it.dtype.name(), &it.shape, &it.data));
        let frames = format.encode(&arrays.collect::<Result<Vec<_>, _>>().unwrap(), &pool()).unwrap();
        (components, frames)
    })
}

/// What TensorFlow would abort on, or read beyond its buffer for.
fn check(element: &Element) {
    for it in &element.components {
        assert!(it.data.is_empty() || it.data.as_ptr().addr() % 64 == 0, "{it:?} is not aligned");
        Array::new(it.path.clone(), it.dtype.name(), &it.shape, &it.data).unwrap();
    }
}

macro_rules! for_each_format {
    ($($module:ident: $format:ident),*) => {$(
        mod $module {
            use super::*;

            const FORMAT: Format = Format::$format;

            proptest! {
                #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7880), ..ProptestConfig::default() })]

                #[test]
                fn an_element_arrives_as_it_was_sent_at_any_alignment((sent, frames) in message(FORMAT), shift in 0..64usize) {
                    let shifted = frames.iter().map(|it| Bytes::from([&vec![0; shift], &it[..]].concat()).slice(shift..));
                    for (frames, format) in [(&Vec::from_iter(shifted), Some(FORMAT)), (&frames, None)] {
                        let element = read(frames, format).unwrap();
                        check(&element);
                        prop_assert_eq!(&element.components, &sent);
                    }
                }

                #[test]
                fn a_short_message_never_gives_other_tensors((sent, mut frames) in message(FORMAT), which: Index, cut: Index) {
                    let frame = which.get_mut(&mut frames);
                    frame.truncate(cut.index(frame.len().max(1)));
                    // Only tenbin has no count, so that it can end after any array.
                    if let Ok(element) = read(&frames, Some(FORMAT)) {
                        prop_assert!(element.components == sent || FORMAT == Format::TenbinSingle);
                        prop_assert!(sent.starts_with(&element.components));
                    }
                }

                #[test]
                fn a_damaged_message_is_refused_or_sound((_, mut frames) in message(FORMAT), damage: [(Index, u8); 3]) {
                    let mut first = frames[0].to_vec();
                    for (at, byte) in damage {
                        let at = at.index(first.len().min(128));
                        first[at] = byte;
                        frames[0] = first.clone().into();
                        [Some(FORMAT), None].into_iter().flat_map(|format| read(&frames, format)).for_each(|it| check(&it));
                    }
                }
            }
        }
    )*};
}

for_each_format!(
    tenbin: Tenbin, tenbin_single: TenbinSingle, nvzmq: Nvzmq, zmq_ops: ZmqOps, msgpack_numpy: MsgpackNumpy,
    json: Json, wire: Wire
);
