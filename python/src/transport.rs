//! A transport that is written in Python.

use std::ffi::c_char;
use std::sync::Mutex;

use halfwire::Error;
use halfwire::transport::{Incoming, Outgoing, Pending, Traits, Transport};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::{ffi, intern};

use crate::lock;

/// One message of a Python transport. Dropping it unfinished fails it.
#[pyclass(frozen, module = "halfwire._core")]
pub struct Transfer {
    #[pyo3(get)]
    peer: usize,
    #[pyo3(get)]
    tag: u8,
    message: Mutex<Option<Pending>>,
}

#[pymethods]
impl Transfer {
    /// Writable, never empty, and valid while this object lives unfinished.
    #[getter]
    fn buffer<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (pointer, len) = match &mut *lock(&self.message) {
            // torch wraps only writable buffers, though sending just reads them.
            Some(Pending::Send(send)) => (send.as_ptr().cast_mut(), send.len()),
            Some(Pending::Receive(receive)) => (receive.as_mut_ptr(), receive.len()),
            None => return Err(PyValueError::new_err("the transfer has ended")),
        };
        const WRITE: i32 = 0x200;
        // SAFETY: the package's transports use the view only while the transfer is unfinished.
        unsafe {
            Bound::from_owned_ptr_or_err(
                py,
                ffi::PyMemoryView_FromMemory(pointer.cast::<c_char>(), len as _, WRITE),
            )
        }
    }

    fn finish(&self) {
        self.complete(Ok(()));
    }

    fn fail(&self, reason: String) {
        self.complete(Err(reason));
    }
}

impl Transfer {
    fn complete(&self, call_result: Result<(), String>) {
        if let Some(message) = lock(&self.message).take() {
            message.complete(call_result);
        }
    }
}

pub struct PythonTransport {
    object: Py<PyAny>,
    name: String,
    rank: usize,
    size: usize,
    message_bytes: usize,
}

impl PythonTransport {
    pub fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self {
            name: object.getattr("name")?.extract()?,
            rank: object.getattr("rank")?.extract()?,
            size: object.getattr("size")?.extract()?,
            message_bytes: object.getattr("message_bytes")?.extract()?,
            object: object.clone().unbind(),
        })
    }

    fn call(&self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<()>) -> halfwire::Result<()> {
        let to_error = |error: PyErr| {
            let message = format!("the {} transport failed: {error}", self.name);
            // A signal handler can raise any exception within the transport's code.
            crate::signals::defer_exception(error);
            Error::Backend(message)
        };
        Python::try_attach(|py| call(self.object.bind(py)).map_err(to_error))
            .unwrap_or(Err(Error::Closed))
    }
}

impl Transport for PythonTransport {
    fn name(&self) -> &str {
        &self.name
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn traits(&self) -> Traits {
        Traits {
            message_bytes: self.message_bytes,
            polled: false,
            any_thread: true,
            short_messages: true,
            notices_exits: true,
            independent: true,
        }
    }

    fn post(&mut self, sends: Vec<Outgoing>, receives: Vec<Incoming>) -> halfwire::Result<()> {
        let wrap = |peer, tag, message| Transfer {
            peer,
            tag,
            message: Mutex::new(Some(message)),
        };
        let sends: Vec<_> = sends
            .into_iter()
            .map(|transfer| wrap(transfer.peer(), transfer.tag(), Pending::Send(transfer)))
            .collect();
        let receives: Vec<_> = receives
            .into_iter()
            .map(|transfer| wrap(transfer.peer(), transfer.tag(), Pending::Receive(transfer)))
            .collect();
        self.call(|object| {
            object
                .call_method1(intern!(object.py(), "post"), (sends, receives))
                .map(drop)
        })
    }

    fn close(&mut self, has_failed: bool) {
        if let Err(error) =
            self.call(|object| object.call_method1("close", (has_failed,)).map(drop))
        {
            log::debug!("{error}");
        }
    }
}
