//! Values from the other side of a table, before they are known to be valid.
//!
//! C can put any number in an enum and null in a function pointer. In Rust, merely holding such a value
//! is undefined behaviour, so it arrives as an [`Unchecked`].

use std::mem::{self, MaybeUninit};
use std::slice;

use super::table::{Bytes, Closure, Complete, Declare, OpKind, RawOp, Sink};
use crate::{Access, Allocation, Error, ErrorKind, Level, MemoryKind, Result, Segment};

/// The bytes of a `T`, which are passed as a `T` is.
#[repr(transparent)]
pub(super) struct Unchecked<T>(MaybeUninit<T>);

impl<T: Check> Unchecked<T> {
    pub(super) fn new(value: T) -> Self {
        Self(MaybeUninit::new(value))
    }

    /// For the other side to write a result to.
    pub(super) fn as_mut_ptr(&mut self) -> *mut T {
        self.0.as_mut_ptr()
    }

    pub(super) fn get(self) -> Result<T> {
        // SAFETY: `new` or the other side has set every field, and the check makes them a valid `T`.
        unsafe {
            T::check(self.0.as_ptr())?;
            Ok(self.0.assume_init())
        }
    }
}

/// A type that has invalid values.
///
/// # Safety
/// `check` succeeds only for a valid one.
pub(super) unsafe trait Check {
    /// # Safety
    /// Every field of `value` is initialised.
    unsafe fn check(value: *const Self) -> Result<()>;
}

macro_rules! check_enum {
    ($type:ident, $what:literal, $($variant:ident)*) => {
        // SAFETY: it accepts only the numbers of variants.
        unsafe impl Check for $type {
            unsafe fn check(value: *const Self) -> Result<()> {
                // This stops compiling if the list lacks a variant.
                let _ = |($(Self::$variant)|*): Self| ();
                // SAFETY: the enum is `repr(u32)`.
                let number = unsafe { value.cast::<u32>().read() };
                if [$(Self::$variant as u32),*].contains(&number) {
                    return Ok(());
                }
                Err(ErrorKind::Broken.because(format!("no {} has the number {number}", $what)))
            }
        }
    };
}

check_enum!(Access, "kind of access", Read Write);
check_enum!(Level, "log level", Warn Info Debug);
check_enum!(MemoryKind, "kind of memory", Host Cuda Ve);
check_enum!(OpKind, "kind of operation", Send Recv Read Write);

/// Implements [`Check`] with a body that checks each field that can be invalid.
macro_rules! check {
    ($type:ty, |$value:ident| $body:expr) => {
        // SAFETY: the body checks each enum and each function pointer in the type.
        unsafe impl Check for $type {
            unsafe fn check($value: *const Self) -> Result<()> {
                // SAFETY: by the caller. The body reaches those fields through raw pointers only.
                unsafe { $body }
            }
        }
    };
}

check!(Allocation, |it| Segment::check(&raw const (*it).memory));
check!(Complete, |it| check_function(it, "`complete`"));
check!(Declare, |it| check_function(it, "`declare`"));
check!(RawOp, |it| OpKind::check(&raw const (*it).kind));
check!(Sink, |it| check_function(&raw const (*it).write, "a sink's `write`"));
check!(Closure, |it| {
    check_function(&raw const (*it).call, "a closure's `call`")?;
    check_function(&raw const (*it).release, "a closure's `release`")
});
check!(Segment, |it| {
    check_array((*it).data, (*it).len, "a segment's `data`")?;
    MemoryKind::check(&raw const (*it).kind)
});

/// # Safety
/// `F` is a function pointer, and `function` points to an initialised one or to null.
unsafe fn check_function<F>(function: *const F, name: &str) -> Result<()> {
    // SAFETY: by the caller.
    let address = unsafe { function.cast::<*const ()>().read() };
    if address.is_null() { Err(null(name)) } else { Ok(()) }
}

fn check_array<T>(first: *const T, len: usize, name: &str) -> Result<()> {
    if first.is_null() && len > 0 {
        return Err(ErrorKind::Broken.because(format!("{name} is null, with a length of {len}")));
    }
    if len > isize::MAX as usize / size_of::<T>() {
        return Err(ErrorKind::Broken.because(format!("{name} cannot have a length of {len}")));
    }
    Ok(())
}

fn null(name: &str) -> Error {
    ErrorKind::Broken.because(format!("{name} is null"))
}

/// # Safety
/// `pointer` is null, or points to a `T` that nothing changes during `'a`.
pub(super) unsafe fn borrow<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: by the caller.
    unsafe { pointer.as_ref() }.ok_or_else(|| null(name))
}

/// # Safety
/// `pointer` is null, or points to a `T` that nothing else uses during `'a`.
pub(super) unsafe fn borrow_mut<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut T> {
    // SAFETY: by the caller.
    unsafe { pointer.as_mut() }.ok_or_else(|| null(name))
}

/// # Safety
/// `pointer` is null, or a place for a `T` during `'a`.
pub(super) unsafe fn output<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: by the caller.
    unsafe { borrow_mut(pointer.cast(), name) }
}

/// # Safety
/// `pointer` is null, or points to a value whose fields are all initialised.
pub(super) unsafe fn read<T: Check>(pointer: *const T, name: &str) -> Result<T> {
    if pointer.is_null() {
        return Err(null(name));
    }
    // SAFETY: by the caller.
    unsafe { pointer.cast::<Unchecked<T>>().read() }.get()
}

/// # Safety
/// `first` is null, or points to `len` initialised elements that last for `'a`.
pub(super) unsafe fn array<'a, T: Check>(first: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    check_array(first, len, name)?;
    for index in 0..len {
        // SAFETY: by the caller.
        unsafe { T::check(first.add(index)) }?;
    }
    // SAFETY: by the caller and the checks.
    Ok(if len == 0 { &[] } else { unsafe { slice::from_raw_parts(first, len) } })
}

impl Bytes {
    /// # Safety
    /// The call that was lent these bytes lasts for `'a`.
    pub(super) unsafe fn get<'a>(self, name: &str) -> Result<&'a [u8]> {
        check_array(self.data, self.len, name)?;
        // SAFETY: by the caller and the check.
        Ok(if self.len == 0 { &[] } else { unsafe { slice::from_raw_parts(self.data, self.len) } })
    }
}

/// A parameter's type that can take an argument of type `T`.
///
/// # Safety
/// It is passed as a `T` is, and every `T` is a valid value of it.
pub(super) unsafe trait Takes<T> {}

// SAFETY: it is the same type.
unsafe impl<T> Takes<T> for T {}
// SAFETY: `MaybeUninit<T>` has the ABI of `T`.
unsafe impl<T> Takes<T> for Unchecked<T> {}

macro_rules! entry {
    ($name:ident, $($declared:ident $taken:ident),*) => {
        /// Gives a function with [`Unchecked`] parameters the type that its table declares.
        pub(super) const fn $name<$($declared, $taken: Takes<$declared>,)* R>(
            function: unsafe extern "C" fn($($taken),*) -> R,
        ) -> unsafe extern "C" fn($($declared),*) -> R {
            // SAFETY: by `Takes`, the two are called in the same way.
            unsafe { mem::transmute(function) }
        }
    };
}

entry!(entry1, A U);
entry!(entry2, A U, B V);
entry!(entry3, A U, B V, C W);
entry!(entry4, A U, B V, C W, D X);
entry!(entry5, A U, B V, C W, D X, E Y);
entry!(entry6, A U, B V, C W, D X, E Y, F Z);
