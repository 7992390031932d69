//! Structs from a caller built against any version of the headers.
//!
//! A field exists only if the caller's size covers it and the caller's version has it: in an older struct the same
//! bytes may be padding.

use std::ffi::c_uint;
use std::ptr::NonNull;

use oxccl::Result;
use oxccl_core::ensure;

use crate::argument::non_null;
use crate::layout::Preamble;

/// `NCCL_API_MAGIC`.
pub const MAGIC: c_uint = 0xcafe_beef;

/// A caller's struct `S`, which may be shorter or longer than ours.
pub struct Versioned<S> {
    start: NonNull<S>,
    preamble: Preamble,
}

/// Names a field of `S` for [`Versioned`]: `field!(S, name)`, with `since 21400` if the first version lacked it.
macro_rules! field {
    ($struct:ty, $name:ident $(, since $version:literal)?) => {
        // SAFETY: the offset and the type are those of one field.
        unsafe {
            let offset = std::mem::offset_of!($struct, $name);
            $crate::versioned::Field::new(offset, |it: &$struct| it.$name, 0 $(+ $version)?)
        }
    };
}
pub(crate) use field;

/// A field of `S` that holds a `T`.
pub struct Field<S, T> {
    offset: usize,
    since: c_uint,
    _types: fn(&S) -> T,
}

impl<S, T> Field<S, T> {
    /// # Safety
    /// `read` reads the field at `offset`.
    pub unsafe fn new(offset: usize, read: fn(&S) -> T, since: c_uint) -> Self {
        Self { offset, since, _types: read }
    }
}

impl<S> Versioned<S> {
    /// Refuses a struct that did not start from the macro called `initializer`, which gives it `magic`.
    ///
    /// # Safety
    /// `start` is null, or begins with the number of its bytes, which stay valid for as long as the result lives.
    pub unsafe fn new(name: &str, start: *const S, magic: c_uint, initializer: &str) -> Result<Self> {
        let start = non_null(name, start.cast_mut())?;
        let preamble = start.cast::<Preamble>();
        // SAFETY: the caller's promise; the rest of the preamble is read only if the size covers it.
        unsafe {
            let is_set_up = start.cast::<usize>().read() >= size_of::<Preamble>() && preamble.read().magic == magic;
            ensure!(is_set_up, InvalidArgument, "{name} was not set up with {initializer}");
            Ok(Self { start, preamble: preamble.read() })
        }
    }

    /// The release of the caller's headers.
    pub fn version(&self) -> c_uint {
        self.preamble.version
    }

    /// The field's value, if the caller has the field.
    pub fn get<T>(&self, field: Field<S, T>) -> Option<T> {
        // SAFETY: the field is among the caller's bytes, and the caller's initializer has set it.
        self.locate(&field).map(|place| unsafe { place.read() })
    }

    /// Sets the field, if the caller has it.
    ///
    /// # Safety
    /// The struct can be written.
    pub unsafe fn set<T>(&self, field: Field<S, T>, value: T) {
        if let Some(place) = self.locate(&field) {
            // SAFETY: the caller's promise, and the field is among the struct's bytes.
            unsafe { place.write(value) };
        }
    }

    /// Zeroes all after the preamble, as far as both the caller's struct and ours go.
    ///
    /// # Safety
    /// As for [`Self::set`].
    pub unsafe fn clear(&self) {
        let bytes = self.preamble.size.min(size_of::<S>()) - size_of::<Preamble>();
        // SAFETY: the caller's promise, and the size covers the preamble and these bytes.
        unsafe { self.start.cast::<Preamble>().add(1).cast::<u8>().write_bytes(0, bytes) };
    }

    fn locate<T>(&self, field: &Field<S, T>) -> Option<NonNull<T>> {
        let exists = field.offset + size_of::<T>() <= self.preamble.size && field.since <= self.preamble.version;
        // SAFETY: the offset is within the caller's bytes.
        exists.then(|| unsafe { self.start.byte_add(field.offset).cast() })
    }
}
