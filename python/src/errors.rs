//! Turns halfwire's errors into exceptions.

use std::panic::{AssertUnwindSafe, catch_unwind};

use halfwire::Error;
use pyo3::create_exception;
use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::signals::{run_interruptibly, take_pending_exception};

create_exception!(
    halfwire,
    HalfwireError,
    PyRuntimeError,
    "An operation has failed or cannot be done."
);
create_exception!(
    halfwire,
    MismatchError,
    HalfwireError,
    "The ranks made different calls."
);
create_exception!(
    halfwire,
    CollectiveTimeout,
    HalfwireError,
    "Other ranks did not answer in time."
);
create_exception!(
    halfwire,
    PeerError,
    HalfwireError,
    "Another rank exited, failed or closed."
);

pub fn to_exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Invalid(_) => PyValueError::new_err(message),
        Error::WrongType(_) => PyTypeError::new_err(message),
        Error::Mismatch(_) => MismatchError::new_err(message),
        Error::Timeout(_) => CollectiveTimeout::new_err(message),
        Error::Peer(_) => PeerError::new_err(message),
        _ => HalfwireError::new_err(message),
    }
}

/// Runs `call` without the GIL. Everything that can wait for a lock or a rank goes through here.
pub fn run_without_gil<T: Send>(
    py: Python<'_>,
    call: impl FnOnce() -> halfwire::Result<T> + Send,
) -> PyResult<T> {
    let panicked = |_| HalfwireError::new_err("halfwire panicked: please report the message above");
    let call_result = run_interruptibly(|| py.detach(|| catch_unwind(AssertUnwindSafe(call))));
    take_pending_exception(py)?;
    call_result?.map_err(panicked)?.map_err(to_exception)
}

/// A count or rank from Python, where a negative one would otherwise be an `OverflowError`.
pub fn to_non_negative(parameter_name: &str, value: i64) -> PyResult<usize> {
    usize::try_from(value).map_err(|_| {
        PyValueError::new_err(format!(
            "{parameter_name} cannot be negative, but is {value}"
        ))
    })
}
