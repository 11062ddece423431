//! A communicator's settings, from code and from the environment.

pub(crate) mod environment;
pub(crate) mod route;

use std::time::Duration;

use self::environment::read_variable;
use self::route::{GpuOperation, Route, RouteSetting};
use crate::error::Result;
use crate::timeout::WaitSettings;

/// A communicator's settings. What is set here wins over the `HALFWIRE_*` variables.
///
/// ```
/// # use halfwire::{Config, GpuOperation, Route};
/// # use std::time::Duration;
/// let config = Config::default()
///     .timeout(Duration::from_secs(120))
///     .gpu_operations(Route::Nccl)
///     .gpu_operation(GpuOperation::Broadcast, Route::Host);
/// assert_eq!(config.route(GpuOperation::AllReduce)?.0, Route::Nccl);
/// # Ok::<(), halfwire::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Config {
    pub(crate) wait_settings: WaitSettings,
    default_route: Option<Route>,
    operation_routes: [Option<Route>; GpuOperation::ALL.len()],
    host: Option<String>,
}

impl Config {
    /// How long any one wait for other ranks may last. The default is 10 minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.wait_settings.timeout = timeout;
        self
    }

    /// How long a wait lasts before it logs a warning. The default is one minute.
    pub fn warn_after(mut self, warn_after: Duration) -> Self {
        self.wait_settings.warn_after = warn_after;
        self
    }

    /// A function that a waiting caller polls every 50 ms. Returning `true` aborts the communicator.
    pub fn interrupt(mut self, is_interrupted: fn() -> bool) -> Self {
        self.wait_settings.interrupt = Some(is_interrupted);
        self
    }

    /// The route of all operations on GPU tensors, in place of `HALFWIRE_GPU_OPERATIONS`.
    pub fn gpu_operations(mut self, route: Route) -> Self {
        self.default_route = Some(route);
        self
    }

    /// The route of one operation on GPU tensors.
    pub fn gpu_operation(mut self, operation: GpuOperation, route: Route) -> Self {
        self.operation_routes[operation as usize] = Some(route);
        self
    }

    /// This rank's host identity, in place of `HALFWIRE_HOST` or the host name.
    pub fn host(mut self, host: impl Into<String>) -> Self {
        self.host = Some(host.into());
        self
    }

    /// The route that is requested for `operation`, and the argument or variable that requests it.
    pub fn route(&self, operation: GpuOperation) -> Result<(Route, String)> {
        let RouteSetting { route, source } = self.read_route_setting(operation)?;
        Ok((route, source))
    }

    pub(crate) fn read_route_setting(&self, operation: GpuOperation) -> Result<RouteSetting> {
        RouteSetting::read(
            operation,
            self.operation_routes[operation as usize].or(self.default_route),
        )
    }

    pub(crate) fn read_host_identity(&self) -> String {
        let configured = self.host.clone().or_else(|| read_variable("HALFWIRE_HOST"));
        configured.unwrap_or_else(|| gethostname::gethostname().to_string_lossy().into_owned())
    }
}
