//! The tensors that calls take: borrowed host or GPU memory, with a type and perhaps a name.

mod dtype;
pub(crate) mod overlap;
mod shape;
pub(crate) mod view;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut};
use cudarc::driver::{DevicePtr, DevicePtrMut, SyncOnDrop};

pub use self::dtype::{DType, Element};
pub(crate) use self::shape::Shape;
use self::view::View;
use crate::error::{Result, invalid};
use crate::sys::cuda::Stream;

/// Where a tensor lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    /// In host memory.
    Cpu,
    /// In the memory of a GPU's primary context.
    Cuda {
        /// The GPU's number.
        ordinal: usize,
        /// The `CUstream` on which the caller works with the tensor; 0 is the default stream.
        stream: usize,
    },
}

impl Device {
    /// The stream on which the caller uses the tensor. On the CPU it is meaningless.
    pub(crate) fn stream(self) -> Stream {
        match self {
            Self::Cuda { stream, .. } => Stream(stream),
            Self::Cpu => Stream(0),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => write!(f, "cpu"),
            Self::Cuda { ordinal, stream: 0 } => write!(f, "cuda:{ordinal}"),
            Self::Cuda { ordinal, stream } => write!(f, "cuda:{ordinal} (stream {stream:#x})"),
        }
    }
}

/// A borrowed tensor.
///
/// Calls take whatever converts into one: a reference to a slice, array or `Vec`, to a cudarc
/// slice or view, or a pair of a name and any of these. The reference is mutable where the call
/// writes. GPU work is ordered on the slice's own stream.
pub struct Tensor<'a> {
    pub(crate) view: View,
    pub(crate) device: Device,
    pub(crate) name: Option<String>,
    pub(crate) shape: Shape,
    writable: bool,
    pub(crate) borrow: Borrow<'a>,
}

/// Holds a tensor's borrow. For a cudarc slice, dropping it records the use on the stream.
#[derive(Default)]
pub(crate) struct Borrow<'a> {
    // The guard refers to the stream, so it comes first and drops first.
    guard: Option<(SyncOnDrop<'a>, Arc<CudaStream>)>,
    _lifetime: PhantomData<&'a mut ()>,
}

impl Borrow<'_> {
    pub fn has_guard(&self) -> bool {
        self.guard.is_some()
    }
}

impl<'a> Tensor<'a> {
    /// A tensor over memory that another framework owns. `strides` count values, not bytes.
    ///
    /// # Safety
    ///
    /// For `'a`, and on a GPU until the calls that take the tensor have run on its stream, every
    /// value that `address`, `shape` and `strides` describe must stay valid on `device`. Nothing
    /// else may write to them meanwhile, nor read them if the call writes.
    pub unsafe fn from_raw(
        address: usize,
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
        device: Device,
        writable: bool,
    ) -> Result<Self> {
        if shape.len() != strides.len() {
            invalid!("the shape {shape:?} and the strides {strides:?} differ in length");
        }
        if device != Device::Cpu && !address.is_multiple_of(dtype.size()) {
            invalid!(
                "a {dtype} tensor on a GPU must start at a multiple of {} bytes",
                dtype.size()
            );
        }
        Ok(Self {
            shape: Shape::new(shape),
            ..Self::new(View::new(address, dtype, shape, strides)?, device, writable)
        })
    }

    fn new(view: View, device: Device, writable: bool) -> Self {
        Self {
            shape: Shape::new(&[view.len]),
            view,
            device,
            name: None,
            writable,
            borrow: Borrow::default(),
        }
    }

    fn on_gpu<T: Element>(
        stream: Arc<CudaStream>,
        len: usize,
        writable: bool,
        pointer: impl FnOnce(&'a CudaStream) -> (u64, SyncOnDrop<'a>),
    ) -> Self {
        let device = Device::Cuda {
            ordinal: stream.context().ordinal(),
            stream: stream.cu_stream() as usize,
        };
        // SAFETY: only the guard keeps the reference, and `Borrow` drops it before this `Arc`.
        let (address, guard) = pointer(unsafe { &*Arc::as_ptr(&stream) });
        let view = View::contiguous(address as usize, T::DTYPE, len);
        let mut tensor = Self::new(view, device, writable);
        tensor.borrow.guard = Some((guard, stream));
        tensor
    }

    /// Gives the tensor a name, for a [`Policy`](crate::Policy) and for error messages.
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Groups the values into rows of `row_len`, which `reduce_scatter` and `all_gather` keep
    /// whole. Without it each value is a row. The ranks compare the resulting shape.
    pub fn with_row_len(mut self, row_len: usize) -> Result<Self> {
        if row_len == 0 || !self.view.len.is_multiple_of(row_len) {
            invalid!("{} values do not make rows of {row_len}", self.view.len);
        }
        let dims = [self.view.len / row_len, row_len];
        self.shape = Shape::new(&dims[..row_len.min(2)]);
        Ok(self)
    }
}

impl<'a, T: Element> From<&'a [T]> for Tensor<'a> {
    fn from(values: &'a [T]) -> Self {
        let view = View::contiguous(values.as_ptr() as usize, T::DTYPE, values.len());
        Self::new(view, Device::Cpu, false)
    }
}

impl<'a, T: Element> From<&'a mut [T]> for Tensor<'a> {
    fn from(values: &'a mut [T]) -> Self {
        let view = View::contiguous(values.as_mut_ptr() as usize, T::DTYPE, values.len());
        Self::new(view, Device::Cpu, true)
    }
}

macro_rules! from_host {
    ($([$($generics:tt)*] $reference:ty => $method:ident),*) => {$(
        impl<'a, T: Element, $($generics)*> From<$reference> for Tensor<'a> {
            fn from(values: $reference) -> Self {
                values.$method().into()
            }
        }
    )*};
}

from_host!(
    [] &'a Vec<T> => as_slice,
    [] &'a mut Vec<T> => as_mut_slice,
    [const N: usize] &'a [T; N] => as_slice,
    [const N: usize] &'a mut [T; N] => as_mut_slice
);

macro_rules! from_gpu {
    ($($reference:ty => $pointer:ident, $writable:literal);*) => {$(
        impl<'a, T: Element> From<$reference> for Tensor<'a> {
            fn from(values: $reference) -> Self {
                let stream = cudarc::driver::DeviceSlice::stream(&*values).clone();
                Self::on_gpu::<T>(stream, values.len(), $writable, |stream| values.$pointer(stream))
            }
        }
    )*};
}

from_gpu!(
    &'a CudaSlice<T> => device_ptr, false;
    &'a CudaView<'_, T> => device_ptr, false;
    &'a mut CudaSlice<T> => device_ptr_mut, true;
    &'a mut CudaViewMut<'_, T> => device_ptr_mut, true
);

impl<'a, N: Into<String>, T: Into<Tensor<'a>>> From<(N, T)> for Tensor<'a> {
    fn from((name, tensor): (N, T)) -> Self {
        tensor.into().named(name)
    }
}

pub(crate) fn collect<'a>(tensors: impl IntoIterator<Item: Into<Tensor<'a>>>) -> Vec<Tensor<'a>> {
    tensors.into_iter().map(Into::into).collect()
}

/// How messages refer to a tensor: by its name, or else by its position in the call.
pub(crate) fn describe_tensor(name: Option<&str>, index: usize) -> String {
    match name {
        Some(name) => format!("tensor {name:?}"),
        None => format!("tensor {index}"),
    }
}

/// Checks that one call can take `tensors` and write to those that `is_written` picks by position.
/// Returns their device.
pub(crate) fn validate(
    tensors: &[Tensor<'_>],
    is_written: impl Fn(usize) -> bool,
) -> Result<Device> {
    let describe = |index: usize| describe_tensor(tensors[index].name.as_deref(), index);
    let device = tensors.first().map_or(Device::Cpu, |first| first.device);
    for (index, tensor) in tensors.iter().enumerate() {
        if tensor.device != device {
            invalid!(
                "{} is on {} but {} is on {device}: one call takes tensors of one device and stream",
                describe(index),
                tensor.device,
                describe(0)
            );
        }
        if (tensor.borrow.guard.as_ref()).is_some_and(|(_, stream)| !stream.context().is_primary())
        {
            invalid!(
                "{} is not in its GPU's primary context: use CudaContext::new",
                describe(index)
            );
        }
        if is_written(index) && !tensor.writable {
            invalid!(
                "{} is read-only, but this call writes to it: pass a writable one",
                describe(index)
            );
        }
    }
    let views = tensors.iter().enumerate();
    match overlap::find(views.map(|(index, tensor)| (&tensor.view, is_written(index)))) {
        None => Ok(device),
        Some((a, b)) if a == b => invalid!(
            "{} overlaps itself in memory, as an expanded tensor does: pass a copy",
            describe(a)
        ),
        Some((a, b)) => invalid!(
            "{} and {} overlap in memory: pass each value once, or a copy",
            describe(a),
            describe(b)
        ),
    }
}
