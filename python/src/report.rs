//! `Report`.

use halfwire::Compression;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use crate::errors::to_exception;
use crate::formats::{CompressionArgument, Policy};

/// Measured errors by tensor and format. It prints as a table.
#[pyclass(frozen, module = "halfwire")]
pub struct Report(pub halfwire::Report);

#[pymethods]
impl Report {
    /// A Policy with, for each tensor, the narrowest format whose error is within `tolerance` and
    /// which rounds few values to zero. Of formats of about that size, it takes the most accurate.
    #[pyo3(signature = (tolerance = 1e-2))]
    fn suggest(&self, tolerance: f64) -> PyResult<Policy> {
        self.0
            .suggest(tolerance)
            .map(Policy::from)
            .map_err(to_exception)
    }

    /// By tensor name: format, values, share, error, flushed, and errors by format.
    fn to_dict<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let all = PyDict::new(py);
        for (tensor, share) in self.0.tensors().iter().zip(self.0.shares()) {
            let row = PyDict::new(py);
            row.set_item("format", tensor.compression.name())?;
            row.set_item("values", tensor.len)?;
            row.set_item("share", share)?;
            row.set_item("error", tensor.error(tensor.compression))?;
            row.set_item("flushed", tensor.flushed(tensor.compression))?;
            row.set_item(
                "errors",
                Compression::ALL
                    .map(|f| (f.name(), tensor.error(f)))
                    .into_py_dict(py)?,
            )?;
            all.set_item(&tensor.name, row)?;
        }
        Ok(all)
    }

    /// The same measurements, shown for another choice of formats.
    fn _with_compression(&self, compression: CompressionArgument) -> PyResult<Self> {
        let mut report = self.0.clone();
        report
            .set_formats(compression.formats())
            .map_err(to_exception)?;
        Ok(Self(report))
    }

    fn __add__(&self, other: &Self) -> Self {
        let mut report = self.0.clone();
        report.extend(other.0.clone());
        Self(report)
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }
}
