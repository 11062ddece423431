//! A typed pointer for kernel arguments.

use std::marker::PhantomData;

use crate::buffer::BufferRange;

/// The address of values of type `T` in memory that a GPU can access. The host never dereferences
/// it. It has the layout of a `T*` in CUDA C++, and the default is null.
#[repr(transparent)]
pub(crate) struct DevicePointer<T> {
    address: usize,
    _pointee: PhantomData<fn() -> T>,
}

impl<T> DevicePointer<T> {
    /// Points to the start of `range`. Panics unless that is aligned and holds `count` values.
    #[track_caller]
    pub fn new(range: BufferRange, count: usize) -> Self {
        let address = range.prefix(count * size_of::<T>()).address();
        assert!(
            address.is_multiple_of(align_of::<T>()),
            "{address:#x} is misaligned"
        );
        Self {
            address,
            _pointee: PhantomData,
        }
    }
}

impl DevicePointer<u8> {
    /// Points into a caller's tensor, whose bounds are those of its view.
    pub fn from_tensor_address(address: usize) -> Self {
        Self {
            address,
            _pointee: PhantomData,
        }
    }
}

impl<T> Clone for DevicePointer<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for DevicePointer<T> {}

impl<T> Default for DevicePointer<T> {
    fn default() -> Self {
        Self {
            address: 0,
            _pointee: PhantomData,
        }
    }
}
