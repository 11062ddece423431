//! The route of each operation on GPU tensors: NCCL, or through host memory.

use std::str::FromStr;

use strum::{Display, EnumCount, IntoStaticStr, VariantArray};

use super::environment::read_variable;
use crate::error::{Error, Result, invalid, parse_variant};

/// How GPU tensors are transferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "UPPERCASE")]
#[non_exhaustive]
pub enum Route {
    /// NCCL where every rank can use it, and otherwise the host transport.
    Auto,
    /// NCCL, or an error.
    Nccl,
    /// Through host memory and MPI, or an error.
    Mpi,
    /// Through host memory and whichever host transport the communicator has.
    Host,
}

impl FromStr for Route {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_variant("route", text)
    }
}

/// The operations whose route can be chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum GpuOperation {
    /// `all_reduce`, set by `HALFWIRE_GPU_ALLREDUCE` or `HALFWIRE_GPU_ALL_REDUCE`.
    AllReduce,
    /// `all_gather`, set by `HALFWIRE_GPU_ALLGATHER` or `HALFWIRE_GPU_ALL_GATHER`.
    AllGather,
    /// `reduce_scatter`, set by `HALFWIRE_GPU_REDUCESCATTER` or `HALFWIRE_GPU_REDUCE_SCATTER`.
    ReduceScatter,
    /// `broadcast`, set by `HALFWIRE_GPU_BROADCAST`.
    Broadcast,
    /// `send`, `recv` and groups of them, set by `HALFWIRE_GPU_SENDRECV` or `HALFWIRE_GPU_SEND_RECV`.
    SendRecv,
}

impl GpuOperation {
    /// Every operation.
    pub const ALL: [Self; Self::COUNT] = *Self::VARIANTS.first_chunk().unwrap();

    /// The operation's name, such as `all_reduce`.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The operation's name without and with its underscore.
    fn list_spellings(self) -> [String; 2] {
        [self.name().replace('_', ""), self.name().into()]
    }
}

impl FromStr for GpuOperation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_spelling = |name: &String| name.eq_ignore_ascii_case(text.trim());
        let is_named = |operation: &Self| operation.list_spellings().iter().any(is_spelling);
        match Self::ALL.into_iter().find(is_named) {
            Some(operation) => Ok(operation),
            None => parse_variant("operation", text),
        }
    }
}

/// The route that the user requests for one operation.
#[derive(Clone, Debug)]
pub(crate) struct RouteSetting {
    pub route: Route,
    /// The argument or variable that requests it, for messages.
    pub source: String,
}

impl RouteSetting {
    /// Takes the route that is `set_in_code`, or else that of the environment variables.
    pub(super) fn read(operation: GpuOperation, set_in_code: Option<Route>) -> Result<Self> {
        // All variables are read first, so that an invalid one fails even where it is overridden.
        let [first, second] = operation
            .list_spellings()
            .map(|name| Self::read_variable(&format!("HALFWIRE_GPU_{}", name.to_uppercase())));
        let for_operation = match (first?, second?) {
            (Some(first), Some(second)) if first.route != second.route => {
                invalid!(
                    "{} conflicts with {}: unset one of them",
                    first.source,
                    second.source
                )
            }
            (first, second) => first.or(second),
        };
        let for_all = Self::read_variable("HALFWIRE_GPU_OPERATIONS")?;
        let in_code = set_in_code.map(|route| Self::new("gpu_operations", route));
        let default = || Self {
            route: Route::Auto,
            source: "the default".into(),
        };
        Ok(in_code
            .or(for_operation)
            .or(for_all)
            .unwrap_or_else(default))
    }

    fn new(setting_name: &str, route: Route) -> Self {
        Self {
            route,
            source: format!("{setting_name}={route}"),
        }
    }

    fn read_variable(name: &str) -> Result<Option<Self>> {
        match read_variable(name).map(|text| text.parse()).transpose() {
            Ok(route) => Ok(route.map(|route| Self::new(name, route))),
            Err(error) => invalid!("{name}: {error}"),
        }
    }

    /// The route that is taken, which is never `Auto`, and the reason. `nccl_error` says why NCCL
    /// cannot be used, if it cannot.
    pub fn resolve<'a>(&'a self, nccl_error: Option<&'a str>) -> Result<(Route, &'a str)> {
        match (self.route, nccl_error) {
            (Route::Auto, None) => Ok((Route::Nccl, &self.source)),
            (Route::Auto, Some(reason)) => Ok((Route::Host, reason)),
            (Route::Nccl, Some(reason)) => Err(Error::Unavailable(format!(
                "{} asks for NCCL, but {reason}",
                self.source
            ))),
            (route, _) => Ok((route, &self.source)),
        }
    }

    /// As [`resolve`](Self::resolve), for display: a route that cannot be taken stays as requested.
    pub fn describe(&self, nccl_error: Option<&str>) -> (Route, String) {
        let (route, reason) = self
            .resolve(nccl_error)
            .unwrap_or((self.route, &self.source));
        (route, reason.into())
    }
}

/// The setting of each operation, in the order of [`GpuOperation::ALL`].
pub(crate) type RouteSettings = Vec<RouteSetting>;
