//! `Work`, and the references that keep arrays alive while operations use them.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::{PyGenericAlias, PyType};

use crate::arrays::{ArrayOwner, call_array_helper};
use crate::errors::run_without_gil;
use crate::lock;

/// The arrays of operations that may not have ended, oldest first.
#[derive(Default)]
pub struct InFlight(Mutex<VecDeque<(halfwire::Work, Vec<ArrayOwner>)>>);

impl InFlight {
    pub fn retain_arrays(&self, work: halfwire::Work, owners: Vec<ArrayOwner>) {
        lock(&self.0).push_back((work, owners));
    }

    /// Drops the references to the arrays of completed operations.
    pub fn release_completed(&self) {
        loop {
            let mut queue = lock(&self.0);
            if !queue.front().is_some_and(|(work, _)| work.is_completed()) {
                return;
            }
            // Freeing an array can run any Python code, so the lock is released first.
            let _completed = queue.pop_front();
            drop(queue);
        }
    }

    /// An array of `work`, unless they have been released.
    fn find_array(&self, py: Python<'_>, work: &halfwire::Work) -> Option<Py<PyAny>> {
        let queue = lock(&self.0);
        let (_, owners) = queue.iter().rev().find(|(other, _)| other == work)?;
        Some(owners.first()?.array.clone_ref(py))
    }
}

/// An operation that has been started.
#[pyclass(frozen, module = "halfwire")]
pub struct Work {
    pub work: halfwire::Work,
    pub result: Py<PyAny>,
    pub in_flight: Arc<InFlight>,
}

#[pymethods]
impl Work {
    /// Blocks until the operation has ended; returns its result or raises its error.
    pub fn wait(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let call_result = run_without_gil(py, || self.work.wait());
        self.in_flight.release_completed();
        call_result.map(|()| self.result.clone_ref(py))
    }

    /// On NCCL, makes the current stream wait and returns at once. Elsewhere, `wait`.
    fn wait_on_stream(&self, py: Python<'_>) -> PyResult<()> {
        let Some(array) = self.in_flight.find_array(py, &self.work) else {
            return self.wait(py).map(drop);
        };
        let (stream, _owner): (usize, Py<PyAny>) =
            call_array_helper(py, "get_current_stream", (array,))?.extract()?;
        // SAFETY: this is the array library's current stream on the array's GPU.
        let call_result = run_without_gil(py, || unsafe { self.work.wait_on_stream(stream) });
        self.in_flight.release_completed();
        call_result
    }

    /// Whether the operation has ended, with or without an error.
    fn is_completed(&self) -> bool {
        self.work.is_completed()
    }

    #[classmethod]
    fn __class_getitem__<'py>(
        class: &Bound<'py, PyType>,
        key: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyGenericAlias>> {
        PyGenericAlias::new(class.py(), class, key)
    }
}
