//! Reports the libraries, GPUs and routes that this process would use, and any problems.

use std::path::PathBuf;

use crate::config::Config;
use crate::config::environment::read_variable;
use crate::config::route::{GpuOperation, Route};
use crate::engine::cpu::get_simd_name;
use crate::error::{Error, Result};
use crate::sys::cuda::{self, gpu_count};
use crate::sys::library::{LibraryInfo, LoadedLibrary};
use crate::sys::nccl::NcclLibrary;
use crate::sys::nvrtc::{Nvrtc, get_cache_directory};

/// The findings of [`diagnose`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The SIMD level of the CPU engine.
    pub simd: &'static str,
    /// The NVIDIA driver, with the CUDA version that it supports.
    pub driver: Result<LibraryInfo>,
    /// The NCCL that would be used.
    pub nccl: Result<LibraryInfo>,
    /// The NVRTC that would be used.
    pub nvrtc: Result<LibraryInfo>,
    /// Each GPU's name and architecture.
    pub gpus: Vec<String>,
    /// The directory of compiled kernels.
    pub cache: PathBuf,
    /// For each operation, the route of GPU tensors as far as one rank can tell, and why.
    pub routes: Vec<(GpuOperation, Route, String)>,
    /// What has been requested and cannot work, with remedies.
    pub problems: Vec<String>,
}

fn find_driver() -> Result<LibraryInfo> {
    let version = cuda::get_driver_version()?;
    let library = LoadedLibrary::open("libcuda.so.1".as_ref(), "system", libc::RTLD_NOLOAD)?;
    // SAFETY: only the function's address is taken.
    let function = unsafe { library.get_function("cuInit")? };
    Ok(library.describe(
        function,
        format_args!("{}.{}", version / 1000, version % 1000 / 10),
    ))
}

/// Looks for the libraries and GPUs, as a communicator with `config` would. It starts no rank.
pub fn diagnose(config: &Config) -> Diagnosis {
    let gpus: Vec<_> = (0..gpu_count())
        .filter_map(|ordinal| cuda::describe_device(ordinal).ok())
        .collect();
    let nvrtc = match gpus.first().zip(cuda::get_driver_version().ok()) {
        Some(((_, architecture), driver)) => {
            Nvrtc::find_for(driver, *architecture).map(|(nvrtc, _)| nvrtc)
        }
        None => Nvrtc::find(),
    };
    let nvrtc = nvrtc.map(|nvrtc| nvrtc.info);
    let driver = find_driver();
    let nccl = NcclLibrary::get().map(|library| library.info.clone());
    let no_gpu = Error::Unavailable("no GPU is visible".into());
    let gpu = driver.clone().and(gpus.first().ok_or(no_gpu));
    let nccl_error = nccl
        .as_ref()
        .err()
        .or(gpu.as_ref().err())
        .map(Error::to_string);

    let mut problems = Vec::new();
    for (library, is_required) in [
        (&nccl, read_variable("HALFWIRE_NCCL_LIB").is_some()),
        (
            &nvrtc,
            read_variable("HALFWIRE_NVRTC_LIB").is_some() || gpu.is_ok(),
        ),
    ] {
        problems.extend(
            library
                .as_ref()
                .err()
                .filter(|_| is_required)
                .map(Error::to_string),
        );
    }
    let mut routes = Vec::new();
    for operation in GpuOperation::ALL {
        match config.read_route_setting(operation) {
            Ok(setting) => {
                let resolve_error = setting.resolve(nccl_error.as_deref()).err();
                problems.extend(resolve_error.as_ref().map(Error::to_string));
                let (route, reason) = setting.describe(nccl_error.as_deref());
                routes.push((operation, route, reason));
            }
            Err(error) => problems.push(error.to_string()),
        }
    }
    problems.sort();
    problems.dedup();
    Diagnosis {
        simd: get_simd_name(),
        gpus: gpus
            .iter()
            .map(|(name, architecture)| format!("{name} (sm_{architecture})"))
            .collect(),
        driver,
        nccl,
        nvrtc,
        cache: get_cache_directory(),
        routes,
        problems,
    }
}
