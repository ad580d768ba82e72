//! The arrays that a caller hands to a publisher.

use std::ops::Range;

use tfwire::{Code, Error, Result};

use crate::dtype::Layout;
use crate::element::{MAX_RANK, count_items, strings};
use crate::path::MAX_DEPTH;
use crate::{Dtype, Path};

/// A tensor in the sender's own memory, with any strides and either byte order.
#[derive(Clone, Debug)]
pub struct Array<'a> {
    pub(crate) path: Path,
    pub(crate) dtype: Dtype,
    pub(crate) shape: &'a [usize],
    pub(crate) is_literal: bool,
    is_big_endian: bool,
    count: usize,
    memory: &'a [u8],
    /// Where the first item is in `memory`, and the bytes from one to the next along each dimension.
    strides: Option<(usize, &'a [isize])>,
    /// Whether it has no memory of its own, because the caller will fill it in place in the message.
    is_blank: bool,
}

impl<'a> Array<'a> {
    /// An array whose items follow each other, row by row.
    ///
    /// `dtype` is a name such as `float32` or `string`, or one of NumPy's type strings such as `>f4`.
    pub fn new(path: Path, dtype: &str, shape: &'a [usize], memory: &'a [u8]) -> Result<Self> {
        let array = Self::describe(path, dtype, shape, memory)?;
        let fits = match array.dtype {
            Dtype::String => strings(memory, array.count).is_some(),
            dtype => memory.len() == array.count * dtype.size(),
        };
        if !fits {
            return Err(array.refuse(format!("{} bytes are not a {dtype} of shape {shape:?}", memory.len())));
        }
        Ok(array)
    }

    /// An array whose items are `strides` bytes apart, which may be zero or negative.
    ///
    /// `get_memory` is given the range of bytes that the strides cover, relative to the first item, and must
    /// return exactly those bytes.
    pub fn strided(
        path: Path,
        dtype: &str,
        shape: &'a [usize],
        strides: &'a [isize],
        get_memory: impl FnOnce(Range<isize>) -> Result<&'a [u8]>,
    ) -> Result<Self> {
        let array = Self::describe(path, dtype, shape, &[])?;
        if array.dtype == Dtype::String || strides.len() != shape.len() {
            return Err(
                array.refuse("a strided array must be numeric and have one stride for each dimension")
            );
        }
        if array.count == 0 {
            return Ok(array);
        }
        let extend = |Range { start, end }: Range<isize>, (&len, &stride): (&usize, &isize)| {
            let reach = stride.checked_mul(len as isize - 1)?;
            Some(start.checked_add(reach.min(0))?..end.checked_add(reach.max(0))?)
        };
        let extent = shape.iter().zip(strides).try_fold(0..array.dtype.size() as isize, extend);
        let extent = extent.ok_or_else(|| array.refuse("its strides overflow"))?;
        match get_memory(extent.clone())? {
            memory if memory.len() == extent.len() => {
                Ok(Self { memory, strides: Some((extent.start.unsigned_abs(), strides)), ..array })
            }
            _ => Err(array.refuse("its memory does not match its strides")),
        }
    }

    /// An array of numbers that is to be filled in place, for
    /// [`Publisher::reserve`](crate::Publisher::reserve).
    pub fn blank(path: Path, dtype: &str, shape: &'a [usize]) -> Result<Self> {
        let array = Self::describe(path, dtype, shape, &[])?;
        if array.dtype == Dtype::String || array.is_big_endian {
            return Err(array.refuse("only numbers in this machine's byte order can be filled in place"));
        }
        Ok(Self { is_blank: true, ..array })
    }

    /// A placeholder for a value that is not a tensor. A reader that asks for it gets `reason` as an error.
    ///
    /// `reason` is one string, as for [`new`](Self::new).
    pub fn unsendable(path: Path, reason: &'a [u8]) -> Result<Self> {
        Ok(Self { is_literal: true, ..Self::new(path, "string", &[], reason)? })
    }

    pub(crate) fn is_unsendable(&self) -> bool {
        self.dtype == Dtype::String && self.is_literal
    }

    pub(crate) fn is_blank(&self) -> bool {
        self.is_blank
    }

    /// Marks plain numbers, such as Python's, which take the type that the reader asks for.
    pub fn literal(self, is_literal: bool) -> Self {
        let can_be = matches!(self.dtype, Dtype::Int64 | Dtype::Uint64 | Dtype::Float64);
        Self { is_literal: is_literal && can_be, ..self }
    }

    fn describe(path: Path, dtype: &str, shape: &'a [usize], memory: &'a [u8]) -> Result<Self> {
        let refuse = |why: String| path.annotate(Code::InvalidArgument.because(why));
        let (dtype, is_big_endian) = match Layout::parse(dtype).map_err(|cause| path.annotate(cause))? {
            Layout::Native(dtype) => (dtype, false),
            Layout::BigEndian(dtype) => (dtype, true),
            _ => return Err(refuse(format!("strings are sent with their lengths, not as {dtype}"))),
        };
        if path.0.len() > MAX_DEPTH || shape.len() > MAX_RANK {
            return Err(refuse(format!("the limits are {MAX_DEPTH} levels and {MAX_RANK} dimensions")));
        }
        let count = count_items(shape, dtype.size()).ok_or_else(|| refuse("its shape overflows".into()))?;
        Ok(Self {
            path,
            dtype,
            shape,
            is_literal: false,
            is_big_endian,
            count,
            memory,
            strides: None,
            is_blank: false,
        })
    }

    pub(crate) fn refuse(&self, why: impl Into<String>) -> Error {
        self.path.annotate(Code::InvalidArgument.because(why))
    }

    /// The bytes that it takes in a message.
    pub(crate) fn len(&self) -> usize {
        if self.strides.is_some() || self.is_blank {
            self.count * self.dtype.size()
        } else {
            self.memory.len()
        }
    }

    pub(crate) fn strings(&self) -> impl Iterator<Item = &'a [u8]> {
        strings(self.memory, self.count).into_iter().flatten()
    }

    /// Fills `out`, which has [`len`](Self::len) bytes, row by row and in this machine's byte order.
    pub(crate) fn copy_to(&self, out: &mut [u8]) {
        match self.strides {
            None if self.is_blank => {}
            None => out.copy_from_slice(self.memory),
            Some((first, strides)) => {
                // The innermost dimensions that are contiguous move as one run.
                let (mut outer, mut run) = (self.shape.len(), self.dtype.size());
                while outer > 0 && (strides[outer - 1] == run as isize || self.shape[outer - 1] == 1) {
                    outer -= 1;
                    run *= self.shape[outer];
                }
                gather(self.memory, first, &self.shape[..outer], &strides[..outer], out);
            }
        }
        if self.is_big_endian {
            self.dtype.swap(out);
        }
    }
}

fn gather(memory: &[u8], first: usize, shape: &[usize], strides: &[isize], out: &mut [u8]) {
    let (Some(&len), Some(&stride)) = (shape.first(), strides.first()) else {
        return out.copy_from_slice(&memory[first..][..out.len()]);
    };
    let starts = (0..len as isize).map(|index| first.wrapping_add_signed(index * stride));
    match (shape.len(), out.len() / len) {
        // A length that is known when compiling turns a call of memcpy into one move.
        (1, 1) => gather_items::<1>(memory, starts, out),
        (1, 2) => gather_items::<2>(memory, starts, out),
        (1, 4) => gather_items::<4>(memory, starts, out),
        (1, 8) => gather_items::<8>(memory, starts, out),
        (_, row) => {
            for (out, start) in out.chunks_exact_mut(row).zip(starts) {
                gather(memory, start, &shape[1..], &strides[1..], out);
            }
        }
    }
}

fn gather_items<const SIZE: usize>(memory: &[u8], starts: impl Iterator<Item = usize>, out: &mut [u8]) {
    for (item, start) in out.chunks_exact_mut(SIZE).zip(starts) {
        item.copy_from_slice(&memory[start..start + SIZE]);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_strides_give_the_items_row_by_row(
            dimensions in prop::collection::vec((0..4usize, -9..=9isize), 0..4),
            dtype in prop::sample::select(vec![Dtype::Uint8, Dtype::Int16, Dtype::Float64, Dtype::Complex128]),
        ) {
            let (size, memory) = (dtype.size() as isize, Vec::from_iter((0..4096).map(|at| (at % 251) as u8)));
            let (shape, strides): (Vec<_>, Vec<_>) = dimensions.iter().map(|&(len, step)| (len, step * size)).unzip();
            let at = |offsets: Range<isize>| &memory[(2048 + offsets.start) as usize..(2048 + offsets.end) as usize];
            let array = Array::strided(Path::default(), dtype.name(), &shape, &strides, |it| Ok(at(it))).unwrap();

            let starts = shape.iter().zip(&strides).fold(vec![0], |starts, (&len, &stride)| {
                starts.iter().flat_map(|start| (0..len as isize).map(move |index| start + index * stride)).collect()
            });
            let mut copied = vec![0; array.len()];
            array.copy_to(&mut copied);
            prop_assert_eq!(copied, starts.iter().flat_map(|&it| at(it..it + size)).copied().collect::<Vec<_>>());
        }
    }
}
