//! Borrows Python arrays as tensors, through DLPack.

use dlpark::DlpackFlags;
use dlpark::ffi::{DLDataType, DLDataTypeCode as Code, DLDeviceType as DeviceType, DLTensor};
use dlpark::python::consumer::exchange::ExchangeApi;
use dlpark::python::{ImportedDlpack, from_dlpack};
use dlpark::tensor::TensorRef;
use halfwire::{DType, Device, Tensor};
use pyo3::exceptions::{PyBufferError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyList, PyMapping, PyTuple};
use pyo3::{PyTypeInfo, intern};

use crate::errors::to_exception;

/// A DLPack export, and the object that owns the array's CUDA stream.
type Export = (ImportedDlpack, Py<PyAny>);

/// Keeps an array's memory and stream alive.
pub struct ArrayOwner {
    pub array: Py<PyAny>,
    _export: Option<Export>,
}

// SAFETY: an owner is only ever dropped, and DLPack deleters take the GIL where they need it.
unsafe impl Send for ArrayOwner {}
// SAFETY: a shared reference exposes only `array`, which is `Sync`.
unsafe impl Sync for ArrayOwner {}

/// Tensors, and the owners that must outlive every use of them.
#[derive(Default)]
pub struct BorrowedArrays {
    pub tensors: Vec<Tensor<'static>>,
    pub owners: Vec<ArrayOwner>,
    /// The shape of the last tensor, as Python sees it.
    pub shape: Vec<usize>,
    strides: Vec<isize>,
}

/// Calls a function of `halfwire._arrays`, which knows the array libraries.
pub fn call_array_helper<'py>(
    py: Python<'py>,
    name: &str,
    arguments: impl pyo3::call::PyCallArgs<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let module = MODULE.get_or_try_init(py, || py.import("halfwire._arrays").map(Bound::unbind))?;
    module.bind(py).call_method1(name, arguments)
}

/// `value` as a mapping, if it is one.
///
/// `isinstance` with an abstract class runs Python code, in which a signal handler can raise.
/// `cast::<PyMapping>` would discard that exception.
pub fn as_mapping<'a, 'py>(
    value: &'a Bound<'py, PyAny>,
) -> PyResult<Option<&'a Bound<'py, PyMapping>>> {
    let is_mapping = value.is_instance_of::<PyDict>()
        || value.is_instance(&PyMapping::type_object(value.py()))?;
    // SAFETY: `value` is an instance of `collections.abc.Mapping`.
    Ok(is_mapping.then(|| unsafe { value.cast_unchecked() }))
}

impl BorrowedArrays {
    /// Borrows one array, a list or tuple of them, or a mapping from names to them.
    pub fn borrow_all(tensors: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut borrowed = Self::default();
        let mut api_cache = ExchangeApiCache::default();
        if tensors.is_instance_of::<PyList>() || tensors.is_instance_of::<PyTuple>() {
            borrowed.reserve(tensors.len()?);
            for array in tensors.try_iter()? {
                borrowed.push(&array?, None, &mut api_cache)?;
            }
        } else if api_cache.get(tensors)?.is_none()
            && let Some(mapping) = as_mapping(tensors)?
        {
            borrowed.reserve(mapping.len()?);
            for (name, array) in mapping.keys()?.iter().zip(mapping.values()?) {
                let to_type_error = |_| {
                    PyTypeError::new_err(format!("tensors' names must be strings, not {name:?}"))
                };
                borrowed.push(
                    &array,
                    Some(name.extract().map_err(to_type_error)?),
                    &mut api_cache,
                )?;
            }
        } else {
            borrowed.push(tensors, None, &mut api_cache)?;
        }
        Ok(borrowed)
    }

    /// Borrows exactly one array, which may come in a list or under a name.
    pub fn borrow_one(tensor: &Bound<'_, PyAny>) -> PyResult<(Tensor<'static>, Self)> {
        let mut borrowed = Self::borrow_all(tensor)?;
        match (borrowed.tensors.pop(), borrowed.owners.len()) {
            (Some(tensor), 1) => Ok((tensor, borrowed)),
            (_, count) => Err(PyTypeError::new_err(format!(
                "this call takes one tensor, not {count}"
            ))),
        }
    }

    /// A new array like the one borrowed, with `rows` rows.
    pub fn allocate_like<'py>(&self, py: Python<'py>, rows: usize) -> PyResult<Bound<'py, PyAny>> {
        let shape: Vec<_> = [rows]
            .into_iter()
            .chain(self.shape.iter().skip(1).copied())
            .collect();
        call_array_helper(
            py,
            "allocate_like",
            (&self.owners[0].array, PyTuple::new(py, shape)?),
        )
    }

    fn reserve(&mut self, count: usize) {
        self.tensors.reserve(count);
        self.owners.reserve(count);
    }

    fn push<'py>(
        &mut self,
        array: &Bound<'py, PyAny>,
        name: Option<&str>,
        api_cache: &mut ExchangeApiCache<'py>,
    ) -> PyResult<()> {
        let py = array.py();
        let index = self.tensors.len();
        match self.import(array, name, api_cache) {
            Ok(export) => {
                self.owners.push(ArrayOwner {
                    array: array.clone().unbind(),
                    _export: export,
                });
                Ok(())
            }
            // Other exceptions may come from a signal handler, and must keep their type.
            Err(error) if is_argument_error(py, &error) => {
                let label = name.map_or(index.to_string(), |name| format!("{name:?}"));
                // torch appends its C++ stack.
                let cause = error.value(py).to_string();
                let message = format!(
                    "cannot use tensor {label}: {}",
                    cause.lines().next().unwrap_or_default()
                );
                if error.is_instance_of::<PyValueError>(py) {
                    Err(PyValueError::new_err(message))
                } else {
                    Err(PyTypeError::new_err(message))
                }
            }
            Err(error) => Err(error),
        }
    }

    fn import<'py>(
        &mut self,
        array: &Bound<'py, PyAny>,
        name: Option<&str>,
        api_cache: &mut ExchangeApiCache<'py>,
    ) -> PyResult<Option<Export>> {
        let py = array.py();
        if let Some(api) = api_cache.get(array)? {
            let read = |raw: &DLTensor, stream: *mut _| {
                // SAFETY: DLPack keeps `raw` valid during this callback.
                let view = unsafe { TensorRef::from_raw(raw) }.map_err(to_value_error)?;
                let is_complex = view.dtype().code == Code::COMPLEX;
                // Only the imaginary part of a complex tensor is negated lazily.
                let mut dims = view.shape().iter().zip(view.strides().unwrap_or_default());
                let is_strided = !dims.any(|(&len, &stride)| len == 0 || len > 1 && stride == 1);
                self.push_view(&view, name, stream as usize, true)?;
                Ok::<_, PyErr>((is_complex, is_strided))
            };
            let (is_complex, is_strided) = api
                .with_tensor_view_no_sync(array.as_borrowed(), read)
                // This runs no Python code, so any error is about the array.
                .map_err(|error| PyTypeError::new_err(error.value(py).to_string()))??;
            // torch conjugates and negates some views lazily, which DLPack does not show.
            let lazy_flag_method = if is_complex {
                intern!(py, "is_conj")
            } else {
                intern!(py, "is_neg")
            };
            if (is_complex || is_strided)
                && array.hasattr(lazy_flag_method)?
                && array.call_method0(lazy_flag_method)?.is_truthy()?
            {
                return Err(to_value_error(
                    "it is a lazy view: call resolve_conj() and resolve_neg() first",
                ));
            }
            return Ok(None);
        }
        let (capsule, stream, stream_owner): (Bound<'_, PyAny>, usize, Py<PyAny>) =
            call_array_helper(py, "export_dlpack", (array,))?.extract()?;
        let export = from_dlpack(capsule.as_borrowed(), None, None)?;
        let writable = match &export {
            ImportedDlpack::Versioned(_) => !export.flags().contains(DlpackFlags::READ_ONLY),
            ImportedDlpack::Legacy(_) => true,
        } && call_array_helper(py, "is_writable", (array,))?.is_truthy()?;
        self.push_view(
            &export.validate().map_err(to_value_error)?,
            name,
            stream,
            writable,
        )?;
        Ok(Some((export, stream_owner)))
    }

    /// Appends the tensor that `view` describes.
    fn push_view(
        &mut self,
        view: &TensorRef<'_>,
        name: Option<&str>,
        stream: usize,
        writable: bool,
    ) -> PyResult<()> {
        let device = match view.device().device_type {
            DeviceType::CPU | DeviceType::CUDAHOST => Device::Cpu,
            DeviceType::CUDA | DeviceType::CUDAMANAGED => Device::Cuda {
                ordinal: view.device().device_id as usize,
                // Both 0 and 1 name the default stream.
                stream: if stream == 1 { 0 } else { stream },
            },
            DeviceType(other) => {
                return Err(to_value_error(format!(
                    "it is on DLPack device type {other}; use the CPU or a CUDA GPU"
                )));
            }
        };
        if view.data_ptr().is_null() && view.num_elements() > 0 {
            return Err(to_value_error(
                "it has no memory of its own; pass a plain tensor, such as a DTensor's local part",
            ));
        }
        // A complex value is two floats, in a last dimension of their own.
        let (dtype, components_per_value) = convert_dtype(view.dtype())?;
        self.shape.clear();
        self.shape
            .extend(view.shape().iter().map(|&len| len as usize));
        self.strides.clear();
        let strides = view.strides_or_compact().map_err(to_value_error)?;
        self.strides.extend(
            strides
                .iter()
                .map(|&stride| stride as isize * components_per_value),
        );
        let dims = self.shape.len();
        if components_per_value > 1 {
            // A complex scalar is one row of two floats.
            if dims == 0 {
                self.shape.push(1);
                self.strides.push(components_per_value);
            }
            self.shape.push(components_per_value as usize);
            self.strides.push(1);
        }
        let address = view.data_ptr() as usize + view.byte_offset() as usize;
        // SAFETY: every user of the tensor keeps its owner for as long as the call needs it.
        let tensor = unsafe {
            Tensor::from_raw(address, dtype, &self.shape, &self.strides, device, writable)
        };
        self.shape.truncate(dims);
        let tensor = tensor.map_err(to_exception)?;
        self.tensors.push(match name {
            Some(name) => tensor.named(name),
            None => tensor,
        });
        Ok(())
    }
}

fn is_argument_error(py: Python<'_>, error: &PyErr) -> bool {
    let error_type = error.get_type(py);
    [
        py.get_type::<PyTypeError>(),
        py.get_type::<PyValueError>(),
        py.get_type::<PyBufferError>(),
    ]
    .iter()
    .any(|argument_error| error_type.is(argument_error))
}

fn to_value_error(cause: impl ToString) -> PyErr {
    PyValueError::new_err(cause.to_string())
}

fn convert_dtype(DLDataType { code, bits, lanes }: DLDataType) -> PyResult<(DType, isize)> {
    use DType::*;
    let components_per_value = if code == Code::COMPLEX { 2 } else { 1 };
    let dtype = match (code, bits / components_per_value, lanes) {
        (Code::FLOAT | Code::COMPLEX, 16, 1) => F16,
        (Code::FLOAT | Code::COMPLEX, 32, 1) => F32,
        (Code::FLOAT | Code::COMPLEX, 64, 1) => F64,
        (Code::BFLOAT, 16, 1) => Bf16,
        (Code::INT, 8 | 16 | 32 | 64, 1) => [I8, I16, I32, I64][bits.ilog2() as usize - 3],
        (Code::UINT, 8 | 16 | 32 | 64, 1) => [U8, U16, U32, U64][bits.ilog2() as usize - 3],
        (Code::BOOL, 8, 1) => Bool,
        (Code(7..=14), 8, 1) => F8,
        _ => {
            return Err(PyTypeError::new_err(format!(
                "its dtype (DLPack code {}, {bits} bits) is not a float, complex, integer or bool \
                 of 8 to 64 bits",
                code.0
            )));
        }
    };
    Ok((dtype, components_per_value.into()))
}

/// The C exchange API of the type seen last. A call's arrays are mostly of one type.
#[derive(Default)]
struct ExchangeApiCache<'py>(Option<(Bound<'py, pyo3::types::PyType>, Option<ExchangeApi>)>);

impl<'py> ExchangeApiCache<'py> {
    fn get(&mut self, array: &Bound<'py, PyAny>) -> PyResult<Option<&ExchangeApi>> {
        if (self.0.as_ref()).is_none_or(|(known, _)| known.as_type_ptr() != array.get_type_ptr()) {
            self.0 = Some((
                array.get_type(),
                ExchangeApi::from_object(array.as_borrowed())?,
            ));
        }
        Ok(self.0.as_ref().and_then(|(_, api)| api.as_ref()))
    }
}
