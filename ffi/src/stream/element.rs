use std::ffi::{c_char, c_void};
use std::ptr;

use tfwire::{Bytes, Code, Result};
use tfwire_streams::{Array, Component, Dtype, Format};

use crate::runtime::runtime;
use crate::types::{
    array, borrow, free, guard, into_handle, output, text, tfwire_buffer, tfwire_bytes, tfwire_status,
};

/// One tensor of an element.
#[repr(C)]
pub struct tfwire_component {
    /// Where it is in the element's lists and dicts, as JSON such as `[0,"image"]`.
    pub path: tfwire_bytes,
    /// A name such as `float32` or `string` or, to send, one of NumPy's type strings such as `>f4`.
    ///
    /// On `wire://`, `unsendable` stands for a value that is no tensor. Its items are one string, which a
    /// reader that wants this component gets as an error.
    pub dtype: tfwire_bytes,
    /// The number of dimensions.
    pub rank: usize,
    /// Their sizes.
    pub shape: *const usize,
    /// To send, the bytes from item to item along each dimension. Null if they follow row by row.
    pub strides: *const isize,
    /// The first item. Strings are each one's length in 64 bits, and then all their bytes.
    pub data: *mut c_void,
    /// The number of bytes, unless there are strides.
    pub len: usize,
    /// Whether it is plain numbers of 64 bits, which take the type that the reader asks for.
    pub is_literal: bool,
}

/// Tensors that have arrived. Their items may be changed, and unless there are none are aligned to 64.
pub struct tfwire_element {
    views: Vec<tfwire_component>,
    components: Vec<Component>,
    _paths: Vec<String>,
}

impl tfwire_element {
    pub(super) fn handle(components: Vec<Component>) -> *mut Self {
        let paths: Vec<_> = components.iter().map(|component| component.path.to_json()).collect();
        let view = |(component, path): (&Component, &String)| tfwire_component {
            path: tfwire_bytes::lend(path.as_bytes()),
            dtype: tfwire_bytes::lend(component.dtype.name().as_bytes()),
            rank: component.shape.len(),
            shape: component.shape.as_ptr(),
            strides: ptr::null(),
            data: component.data.as_ptr().cast_mut().cast(),
            len: component.data.len(),
            is_literal: component.is_literal,
        };
        into_handle(Self {
            views: components.iter().zip(&paths).map(view).collect(),
            components,
            _paths: paths,
        })
    }
}

/// Gives the tensors of an element, which last as long as it does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_element_components(
    element: *const tfwire_element,
    components: *mut *const tfwire_component,
    count: *mut usize,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle and places for the results, or null.
        let (element, components, count) = unsafe {
            (borrow(element, "element")?, output(components, "components")?, output(count, "count")?)
        };
        components.write(element.views.as_ptr());
        count.write(element.views.len());
        Ok(())
    })
}

/// Has the items of one component outlast the element, until `buffer` is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_element_keep(
    element: *const tfwire_element,
    index: usize,
    buffer: *mut *mut tfwire_buffer,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle and a place for the result, or null.
        let (element, out) = unsafe { (borrow(element, "element")?, output(buffer, "buffer")?) };
        let absent = || Code::InvalidArgument.because(format!("the element has no component {index}"));
        let component = element.components.get(index).ok_or_else(absent)?;
        out.write(into_handle(tfwire_buffer::sharing(component.data.clone())));
        Ok(())
    })
}

/// Frees an element, which may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_element_free(element: *mut tfwire_element) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(element) }
}

/// Writes a message in the format of this name, and gives its frames as the components of `frames`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_encode(
    format: *const c_char,
    components: *const tfwire_component,
    count: usize,
    frames: *mut *mut tfwire_element,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a string, tensors and a place for the result, or null.
        let (format, arrays, out) = unsafe {
            (text(format, "format")?, arrays(components, count, false)?, output(frames, "frames")?)
        };
        let frame = |(index, data): (usize, Bytes)| Component {
            path: index.into(),
            dtype: Dtype::Uint8,
            shape: vec![data.len()],
            data,
            is_literal: false,
        };
        let frames = format.parse::<Format>()?.encode(&arrays, runtime()?.pool())?;
        out.write(tfwire_element::handle(frames.into_iter().enumerate().map(frame).collect()));
        Ok(())
    })
}

/// With `null_is_blank`, numbers without `data` are to be filled in place.
///
/// # Safety
/// Each pointer is null, or to what it says, and that lasts for `'a`.
pub(super) unsafe fn arrays<'a>(
    components: *const tfwire_component,
    count: usize,
    null_is_blank: bool,
) -> Result<Vec<Array<'a>>> {
    let utf8 = |bytes| {
        str::from_utf8(bytes).map_err(|_| Code::InvalidArgument.because("a path or dtype is not UTF-8"))
    };
    // SAFETY: by the caller.
    let describe = |it: &tfwire_component| unsafe {
        let (path, dtype) = (utf8(it.path.get("path")?)?.parse()?, utf8(it.dtype.get("dtype")?)?);
        let shape = array(it.shape, it.rank, "shape")?;
        let items = tfwire_bytes { data: it.data, len: it.len };
        if dtype == "unsendable" {
            return Array::unsendable(path, items.get("data")?);
        }
        let described = if null_is_blank && it.data.is_null() && dtype != "string" {
            Array::blank(path, dtype, shape)
        } else if it.strides.is_null() {
            Array::new(path, dtype, shape, items.get("data")?)
        } else {
            Array::strided(path, dtype, shape, array(it.strides, it.rank, "strides")?, |extent| {
                let data =
                    if it.data.is_null() { it.data } else { it.data.wrapping_byte_offset(extent.start) };
                tfwire_bytes { data, len: extent.len() }.get("data")
            })
        };
        Ok(described?.literal(it.is_literal))
    };
    // SAFETY: by the caller.
    unsafe { array(components, count, "components") }?.iter().map(describe).collect()
}
