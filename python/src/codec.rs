//! The passes that need no communicator: `compress`, `decompress` and checksums.

use pyo3::prelude::*;

use crate::arrays::BorrowedArrays;
use crate::errors::run_without_gil;
use crate::formats::CompressionArgument;

/// Compressed tensors, on the device that they came from.
#[pyclass(frozen, module = "halfwire")]
pub struct Packed(halfwire::Packed);

#[pymethods]
impl Packed {
    /// The bytes of the codes and scales.
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.nbytes()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

/// Compresses tensors. `seed` fixes int4's stochastic rounding.
#[pyfunction]
#[pyo3(signature = (tensors, compression = CompressionArgument::FP16, *, seed = None))]
pub fn compress(
    py: Python<'_>,
    tensors: &Bound<'_, PyAny>,
    compression: CompressionArgument,
    seed: Option<u64>,
) -> PyResult<Packed> {
    let BorrowedArrays {
        tensors,
        owners: _owners,
        ..
    } = BorrowedArrays::borrow_all(tensors)?;
    let packed = run_without_gil(py, || match seed {
        Some(seed) => halfwire::compress_seeded(tensors, compression.formats(), seed),
        None => halfwire::compress(tensors, compression.formats()),
    });
    packed.map(Packed)
}

/// Writes packed values to tensors of the lengths, dtypes and device of those that were packed.
#[pyfunction]
pub fn decompress(py: Python<'_>, packed: &Packed, tensors: &Bound<'_, PyAny>) -> PyResult<()> {
    let BorrowedArrays {
        tensors,
        owners: _owners,
        ..
    } = BorrowedArrays::borrow_all(tensors)?;
    run_without_gil(py, || halfwire::decompress(&packed.0, tensors))
}

/// Adds each tensor's checksum to its element of `checksums`, an int64 array on the same device.
#[pyfunction]
pub fn add_checksums(
    py: Python<'_>,
    tensors: &Bound<'_, PyAny>,
    checksums: &Bound<'_, PyAny>,
) -> PyResult<()> {
    let BorrowedArrays {
        tensors,
        owners: _owners,
        ..
    } = BorrowedArrays::borrow_all(tensors)?;
    let (checksums, _checksums_owner) = BorrowedArrays::borrow_one(checksums)?;
    run_without_gil(py, || halfwire::add_checksums(tensors, checksums))
}
