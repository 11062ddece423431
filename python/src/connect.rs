//! What `halfwire.init` and `halfwire doctor` build on.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use halfwire::transport::LoadedMpi;
use halfwire::{Config, DEFAULT_TIMEOUT, DEFAULT_WARN_AFTER, GpuOperation, LibraryInfo};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDelta, PyDict, PyMapping};

use crate::communicator::Communicator;
use crate::errors::{run_without_gil, to_exception};
use crate::signals::is_interrupted;
use crate::transport::PythonTransport;

/// Checks the arguments of `init` and reads the HALFWIRE_* variables.
#[pyclass(frozen, module = "halfwire._core")]
pub struct Settings {
    config: Config,
    /// In seconds.
    #[pyo3(get)]
    timeout: f64,
    /// In seconds.
    #[pyo3(get)]
    warn_after: f64,
}

/// A number of seconds, or a `datetime.timedelta`.
struct Seconds(f64);

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if value.is_instance_of::<PyDelta>() {
            return value.call_method0("total_seconds")?.extract().map(Self);
        }
        value.extract().map(Self).map_err(|_| {
            PyTypeError::new_err(format!(
                "timeout and warn_after must be a number of seconds or a datetime.timedelta, not {:?}",
                *value
            ))
        })
    }
}

impl Seconds {
    fn to_duration(&self, parameter_name: &str) -> PyResult<Duration> {
        const CENTURY: f64 = 3.2e9;
        if self.0 > 0.0 {
            Ok(Duration::from_secs_f64(self.0.min(CENTURY)))
        } else {
            Err(PyValueError::new_err(format!(
                "{parameter_name} must be a positive number of seconds, not {}",
                self.0
            )))
        }
    }
}

fn with_routes(mut config: Config, routes: &Bound<'_, PyAny>) -> PyResult<Config> {
    let to_type_error = |_| {
        PyTypeError::new_err(
            "gpu_operations must be a route's name, or a dict of operations to those",
        )
    };
    let routes: Vec<(String, String)> = match routes.cast::<PyMapping>() {
        Ok(mapping) => mapping.items()?.extract().map_err(to_type_error)?,
        Err(_) => vec![("all".into(), routes.extract().map_err(to_type_error)?)],
    };
    let invalid = |error| PyValueError::new_err(format!("gpu_operations: {error}"));
    let mut routes_by_operation = BTreeMap::new();
    for (key, route) in routes {
        let route = route.parse().map_err(invalid)?;
        let operation_name;
        if key.trim().eq_ignore_ascii_case("all") {
            operation_name = "all";
            config = config.gpu_operations(route);
        } else {
            let operation: GpuOperation = key.parse().map_err(invalid)?;
            operation_name = operation.name();
            config = config.gpu_operation(operation, route);
        }
        if let Some(earlier_route) = routes_by_operation.insert(operation_name, route)
            && earlier_route != route
        {
            return Err(PyValueError::new_err(format!(
                "gpu_operations has conflicting routes for {operation_name}: {earlier_route} and {route}"
            )));
        }
    }
    Ok(config)
}

#[pymethods]
impl Settings {
    #[new]
    #[pyo3(signature = (timeout = Seconds(DEFAULT_TIMEOUT.as_secs_f64()), gpu_operations = None, host = None, warn_after = Seconds(DEFAULT_WARN_AFTER.as_secs_f64())))]
    fn new(
        timeout: Seconds,
        gpu_operations: Option<&Bound<'_, PyAny>>,
        host: Option<String>,
        warn_after: Seconds,
    ) -> PyResult<Self> {
        let mut config = Config::default()
            .timeout(timeout.to_duration("timeout")?)
            .warn_after(warn_after.to_duration("warn_after")?)
            .interrupt(is_interrupted);
        if let Some(host) = host {
            config = config.host(host);
        }
        if let Some(routes) = gpu_operations {
            config = with_routes(config, routes)?;
        }
        for operation in GpuOperation::ALL {
            config.route(operation).map_err(to_exception)?;
        }
        Ok(Self {
            config,
            timeout: timeout.0,
            warn_after: warn_after.0,
        })
    }
}

/// Thread ranks. With `separate_hosts`, each counts as a host of its own.
#[pyfunction]
#[pyo3(signature = (size, settings, *, separate_hosts = false))]
pub fn connect_threads(
    py: Python<'_>,
    size: usize,
    settings: &Settings,
    separate_hosts: bool,
) -> PyResult<Vec<Communicator>> {
    let config = |rank: usize| {
        if separate_hosts {
            settings.config.clone().host(rank.to_string())
        } else {
            settings.config.clone()
        }
    };
    let ranks = run_without_gil(py, || halfwire::Communicator::threads_with(size, config))?;
    Ok(ranks.into_iter().map(Into::into).collect())
}

#[pyfunction]
pub fn connect_python(transport: &Bound<'_, PyAny>, settings: &Settings) -> PyResult<Communicator> {
    let py = transport.py();
    let transport = Box::new(PythonTransport::new(transport)?);
    run_without_gil(py, || {
        halfwire::Communicator::from_transport(transport, &settings.config)
    })
    .map(Into::into)
}

#[pyfunction]
pub fn connect_mpi(
    py: Python<'_>,
    library: PathBuf,
    constants: [usize; 4],
    handle_size: usize,
    any_thread: bool,
    parent: usize,
    settings: &Settings,
) -> PyResult<Communicator> {
    let mpi = LoadedMpi {
        library,
        constants,
        handle_size,
        any_thread,
    };
    let connect = || {
        // SAFETY: `halfwire._bootstrap.mpi` takes the handles from an initialized mpi4py.
        let transport = unsafe { mpi.connect(parent, &settings.config) }?;
        halfwire::Communicator::from_transport(transport, &settings.config)
    };
    run_without_gil(py, connect).map(Into::into)
}

/// At exit: if an MPI job has failed, waits for the other ranks to finish.
#[pyfunction]
pub fn leave_mpi_job(py: Python<'_>, has_crashed: bool) {
    py.detach(|| halfwire::transport::leave_mpi_job(has_crashed));
}

/// The program that started this process.
#[pyclass(frozen, module = "halfwire._core")]
pub struct Launcher(halfwire::Launcher);

#[pymethods]
impl Launcher {
    #[staticmethod]
    fn find() -> PyResult<Option<Self>> {
        Ok(halfwire::Launcher::find().map_err(to_exception)?.map(Self))
    }

    #[getter]
    fn name(&self) -> &str {
        self.0.name
    }

    #[getter]
    fn ranks(&self) -> usize {
        self.0.ranks
    }

    #[getter]
    fn counted(&self) -> bool {
        self.0.counted
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}

#[pyfunction]
pub fn set_library_dirs(dirs: Vec<PathBuf>) {
    halfwire::set_library_dirs(dirs);
}

#[pyfunction]
pub fn diagnose(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    let diagnosis = run_without_gil(py, || Ok(halfwire::diagnose(&Config::default())))?;
    let dict = PyDict::new(py);
    for (key, library) in [
        ("driver", diagnosis.driver),
        ("nccl", diagnosis.nccl),
        ("nvrtc", diagnosis.nvrtc),
    ] {
        let fields: BTreeMap<_, String> = match library {
            Ok(LibraryInfo {
                path,
                version,
                origin,
                ..
            }) => [
                ("path", path.display().to_string()),
                ("version", version),
                ("origin", origin.into()),
            ]
            .into(),
            Err(error) => [("error", error.to_string())].into(),
        };
        dict.set_item(key, fields)?;
    }
    let routes = PyDict::new(py);
    for (operation, route, reason) in diagnosis.routes {
        routes.set_item(operation.name(), (route.to_string().to_lowercase(), reason))?;
    }
    dict.set_item("routes", routes)?;
    dict.set_item("simd", diagnosis.simd)?;
    dict.set_item("gpus", diagnosis.gpus)?;
    dict.set_item("cache", diagnosis.cache.display().to_string())?;
    dict.set_item("problems", diagnosis.problems)?;
    Ok(dict)
}
