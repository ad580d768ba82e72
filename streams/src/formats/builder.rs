//! Turns what a decoder has found into components: checked, aligned and in this machine's byte order.

use bytes::{BufMut, Bytes};
use tfwire::{ALIGNMENT, Buffer, Code, Error, Pool, Result};

use super::checks::malformed;
use crate::dtype::Layout;
use crate::element::{MAX_COMPONENTS, MAX_RANK, count_items, strings};
use crate::{Component, Dtype, Element, Path, Signature, Step};

/// A tensor up to this size is copied out of its frame, so that keeping a small tensor, such as a label, does
/// not keep the memory of a large one alive.
const SMALL: usize = 16 << 10;

pub(super) struct Builder<'a> {
    element: Element,
    signature: Option<&'a Signature>,
    /// The first error under a key that the signature ignores. It is reported if no tensor is left.
    left_out: Option<Error>,
    pool: &'a Pool,
    limit: usize,
    used: usize,
}

/// A tensor as it is encoded in a message.
pub(super) struct RawTensor {
    pub(super) layout: Layout,
    pub(super) shape: Vec<usize>,
    pub(super) data: Bytes,
    pub(super) is_literal: bool,
}

impl RawTensor {
    pub(super) fn new(layout: Layout, shape: Vec<usize>, data: Bytes) -> Self {
        Self { layout, shape, data, is_literal: false }
    }
}

impl<'a> Builder<'a> {
    pub(super) fn new(signature: Option<&'a Signature>, pool: &'a Pool, limit: usize) -> Self {
        Self { element: Element::default(), signature, left_out: None, pool, limit, used: 0 }
    }

    /// Adds the tensors under a dict's key. If that fails and the signature ignores the key, they are left
    /// out.
    pub(super) fn add_under(&mut self, key: &Path, add: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let before = (self.element.components.len(), self.used);
        match add(self) {
            Err(cause) if self.signature.is_some_and(|signature| signature.ignores(key)) => {
                self.element.components.truncate(before.0);
                self.used = before.1;
                self.left_out.get_or_insert(cause);
                Ok(())
            }
            added => added,
        }
    }

    /// Adds a tensor. If it could not be decoded, puts its path in the error.
    pub(super) fn add(&mut self, path: Path, raw: Result<RawTensor>) -> Result<()> {
        if self.element.components.len() == MAX_COMPONENTS {
            return Err(Code::ResourceExhausted.because(format!("it has over {MAX_COMPONENTS} tensors")));
        }
        let raw = raw.map_err(|cause| path.annotate(cause))?;
        let (dtype, data) = self.normalize(&raw).map_err(|cause| path.annotate(cause))?;
        let RawTensor { shape, is_literal, .. } = raw;
        self.element.components.push(Component { path, dtype, shape, data, is_literal });
        Ok(())
    }

    /// Names the tensors of a list, if each has a distinct name.
    pub(super) fn set_names(&mut self, names: Vec<String>) {
        let mut sorted: Vec<_> = names.iter().filter(|name| !name.is_empty()).collect();
        sorted.sort_unstable();
        sorted.dedup();
        if sorted.len() == self.element.components.len() {
            self.element.is_list = true;
            for (component, name) in self.element.components.iter_mut().zip(names) {
                component.path = Path(vec![Step::Key(name)]);
            }
        }
    }

    pub(super) fn finish(self) -> Result<Element> {
        if self.element.components.is_empty() {
            Err(self.left_out.unwrap_or_else(|| malformed("it holds no tensor")))
        } else {
            Ok(self.element)
        }
    }

    fn normalize(&mut self, RawTensor { layout, shape, data, .. }: &RawTensor) -> Result<(Dtype, Bytes)> {
        check_rank(shape.len())?;
        let count = count_items(shape, layout.item_size().max(Dtype::String.size()));
        let count = count.ok_or_else(|| malformed(format!("the shape {shape:?} overflows")))?;
        let (len, expected) = (data.len(), count * layout.item_size());
        if *layout == Layout::Native(Dtype::String) {
            if strings(data, count).is_none() {
                return Err(malformed(format!("{len} bytes are not {count} strings and their lengths")));
            }
        } else if len != expected {
            return Err(malformed(format!(
                "its dtype and shape {shape:?} take {expected} bytes, and it has {len}"
            )));
        }

        Ok(match *layout {
            // NumPy takes any nonzero byte for true, but in C++ a bool other than 0 or 1 is undefined
            // behaviour.
            Layout::Native(Dtype::Bool) | Layout::BigEndian(Dtype::Bool) => {
                (Dtype::Bool, self.copy(data, |items| items.iter_mut().for_each(|it| *it = (*it).min(1)))?)
            }
            Layout::Native(dtype) if len > SMALL && data.as_ptr().addr().is_multiple_of(ALIGNMENT) => {
                self.charge(len)?;
                (dtype, data.clone())
            }
            Layout::Native(dtype) => (dtype, self.copy(data, |_| {})?),
            Layout::BigEndian(dtype) => (dtype, self.copy(data, |items| dtype.swap(items))?),
            Layout::Padded(width) => {
                let text = |index| Ok(unpadded(&data[index * width..][..width], 1));
                (Dtype::String, self.strings(count, len, text)?)
            }
            Layout::Utf32 { width, is_big_endian } => {
                let text = |index| utf8(unpadded(&data[index * 4 * width..][..4 * width], 4), is_big_endian);
                (Dtype::String, self.strings(count, len, text)?)
            }
        })
    }

    fn charge(&mut self, len: usize) -> Result<()> {
        self.used = self.used.saturating_add(len);
        if self.used > self.limit {
            let problem = format!("its tensors take over {} bytes (max_message_bytes)", self.limit);
            return Err(Code::ResourceExhausted.because(problem));
        }
        Ok(())
    }

    fn take(&mut self, len: usize) -> Result<Buffer> {
        self.charge(len)?;
        self.pool.take(len)
    }

    fn copy(&mut self, data: &[u8], fix_up: impl FnOnce(&mut [u8])) -> Result<Bytes> {
        let mut copy = self.take(data.len())?;
        copy.copy_from_slice(data);
        fix_up(&mut copy);
        Ok(Bytes::from_owner(copy))
    }

    /// Builds a tensor of `count` strings that have at most `max_bytes` in all.
    fn strings<T: AsRef<[u8]>>(
        &mut self,
        count: usize,
        max_bytes: usize,
        text: impl Fn(usize) -> Result<T>,
    ) -> Result<Bytes> {
        let mut buffer = self.take(count * Dtype::String.size() + max_bytes)?;
        let (mut lengths, mut bytes) = buffer.split_at_mut(count * Dtype::String.size());
        for index in 0..count {
            let text = text(index)?;
            lengths.put_u64_le(text.as_ref().len() as u64);
            bytes.put_slice(text.as_ref());
        }
        let unused = bytes.len();
        let mut data = Bytes::from_owner(buffer);
        data.truncate(data.len() - unused);
        Ok(data)
    }
}

/// Reads `rank` dimensions, unless that is too many.
pub(super) fn shape(rank: usize, mut dimension: impl FnMut() -> Result<usize>) -> Result<Vec<usize>> {
    check_rank(rank)?;
    (0..rank).map(|_| dimension()).collect()
}

fn check_rank(rank: usize) -> Result<()> {
    if rank > MAX_RANK {
        return Err(malformed(format!("it has {rank} dimensions, and the limit is {MAX_RANK}")));
    }
    Ok(())
}

fn unpadded(text: &[u8], unit: usize) -> &[u8] {
    &text[..text.iter().rposition(|&byte| byte != 0).map_or(0, |last| (last + 1).next_multiple_of(unit))]
}

fn utf8(utf32: &[u8], is_big_endian: bool) -> Result<String> {
    let number = if is_big_endian { u32::from_be_bytes } else { u32::from_le_bytes };
    let characters = utf32.as_chunks().0.iter().map(|&bytes| char::from_u32(number(bytes)));
    characters.collect::<Option<_>>().ok_or_else(|| malformed("its text is not Unicode"))
}
