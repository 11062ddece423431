//! The compiled module of the `halfwire` package. It converts arguments and maps errors.

mod arrays;
mod codec;
mod communicator;
mod connect;
mod errors;
mod formats;
mod group;
mod report;
mod signals;
mod transport;
mod work;

use pyo3::prelude::*;

#[pymodule]
mod _core {
    use pyo3::prelude::*;
    use pyo3::types::{IntoPyDict, PyTuple};

    #[pymodule_export]
    use crate::{
        codec::{Packed, add_checksums, compress, decompress},
        communicator::{Communicator, Stats},
        connect::{
            Launcher, Settings, connect_mpi, connect_python, connect_threads, diagnose,
            leave_mpi_job, set_library_dirs,
        },
        errors::{CollectiveTimeout, HalfwireError, MismatchError, PeerError},
        formats::Policy,
        group::Group,
        report::Report,
        transport::Transfer,
        work::Work,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        let py = module.py();
        // Levels are not cached, so that logging can be configured after the import.
        let logger = pyo3_log::Logger::new(py, pyo3_log::Caching::Loggers)?;
        let _ = logger.filter(log::LevelFilter::Info).install();
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        module.add("DEFAULT_TIMEOUT", halfwire::DEFAULT_TIMEOUT.as_secs_f64())?;
        module.add(
            "DEFAULT_WARN_AFTER",
            halfwire::DEFAULT_WARN_AFTER.as_secs_f64(),
        )?;
        module.add("CONTROL_TAG", halfwire::transport::CONTROL_TAG)?;
        module.add("FIRST_UNUSED_TAG", halfwire::transport::FIRST_UNUSED_TAG)?;
        let formats = halfwire::Compression::ALL;
        module.add(
            "FORMATS",
            PyTuple::new(py, formats.map(|format| format.name()))?,
        )?;
        let error_bounds = formats.map(|format| (format.name(), format.error_bounds()));
        module.add("ERROR_BOUNDS", error_bounds.into_py_dict(py)?)
    }
}

/// Locks `mutex`, whose contents stay valid even if a holder has panicked.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poison| poison.into_inner())
}
