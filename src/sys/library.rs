//! Opens shared libraries, and finds NCCL and NVRTC at run time.
//!
//! cudarc's own loader misses the pip wheels and can load a second NCCL beside torch's, so
//! halfwire opens the libraries itself and takes only their types from cudarc.

use std::ffi::{CStr, c_void};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::config::environment::read_variable;
use crate::error::{Error, Result};
use crate::sync::lock;

static SEARCH_DIRECTORIES: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Sets the directories to search for NCCL and NVRTC before the system's, such as those of pip wheels.
pub fn set_library_dirs(directories: impl IntoIterator<Item = PathBuf>) {
    *lock(&SEARCH_DIRECTORIES) = directories.into_iter().collect();
}

/// A library that halfwire has loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LibraryInfo {
    /// Its file.
    pub path: PathBuf,
    /// Its version, such as `2.28.9`.
    pub version: String,
    /// How it was found: the variable that names it, `process`, `wheel` or `system`.
    pub origin: &'static str,
}

/// An open library. It is never closed.
pub(crate) struct LoadedLibrary {
    library: &'static Library,
    pub origin: &'static str,
}

impl LoadedLibrary {
    pub fn open(path: &Path, origin: &'static str, flags: i32) -> Result<Self> {
        // SAFETY: these are NVIDIA's and MPI's libraries, whose initialisers are sound.
        match unsafe { Library::open(Some(path), flags | RTLD_NOW | RTLD_LOCAL) } {
            Ok(library) => Ok(Self {
                library: Box::leak(Box::new(library)),
                origin,
            }),
            Err(error) => Err(Error::Unavailable(describe_source(&error))),
        }
    }

    /// # Safety
    ///
    /// `F` must be the function's type.
    pub unsafe fn get_function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: `F` is the symbol's type, and the library is never unloaded.
        let symbol = unsafe { self.library.get::<F>(name) };
        symbol
            .map(|symbol| *symbol)
            .map_err(|error| Error::Unavailable(describe_source(&error)))
    }

    /// The library's details, where `function` is one of its functions.
    pub fn describe(&self, function: *const c_void, version: impl fmt::Display) -> LibraryInfo {
        // SAFETY: `dladdr` accepts any address, and names a file when it succeeds.
        let path = unsafe {
            let mut info = std::mem::zeroed::<libc::Dl_info>();
            let found = libc::dladdr(function, &mut info) != 0;
            if found {
                CStr::from_ptr(info.dli_fname)
            } else {
                c""
            }
        };
        LibraryInfo {
            path: path.to_string_lossy().into_owned().into(),
            version: version.to_string(),
            origin: self.origin,
        }
    }
}

fn describe_source(error: &dyn std::error::Error) -> String {
    error
        .source()
        .map_or_else(|| error.to_string(), ToString::to_string)
}

/// How to find one library.
pub(crate) struct LibrarySpec {
    pub name: &'static str,
    pub variable: &'static str,
    /// File names, in order of preference.
    pub files: &'static [&'static str],
}

impl LibrarySpec {
    /// Returns the first library that `accept` accepts: the one that the variable names and no other,
    /// or else one already in the process, then in a search directory, then on the system.
    pub fn find<T>(&self, accept: impl Fn(LoadedLibrary) -> Result<T>) -> Result<T> {
        let Self {
            name,
            variable,
            files,
        } = self;
        if let Some(path) = read_variable(variable) {
            return (LoadedLibrary::open(path.as_ref(), variable, 0).and_then(accept)).map_err(
                |error| Error::Unavailable(format!("{variable}={path} cannot be used: {error}")),
            );
        }
        let directories = lock(&SEARCH_DIRECTORIES).clone();
        let wheel_paths = directories
            .iter()
            .flat_map(|directory| files.iter().map(|file| directory.join(file)));
        let candidates = (files
            .iter()
            .map(|file| (file.into(), "process", libc::RTLD_NOLOAD)))
        .chain(
            wheel_paths
                .filter(|path| path.exists())
                .map(|path| (path, "wheel", 0)),
        )
        .chain(files.iter().map(|file| (file.into(), "system", 0)));
        let mut first_error = None;
        for (path, origin, flags) in candidates {
            match LoadedLibrary::open(&path, origin, flags).map(&accept) {
                Ok(Ok(found)) => return Ok(found),
                // Another major version may be accepted.
                Ok(Err(error)) if files.len() > 1 => first_error = first_error.or(Some(error)),
                // Two NCCLs in one process would clash.
                Ok(Err(error)) => return Err(error),
                Err(error) if origin == "wheel" => first_error = first_error.or(Some(error)),
                Err(_) => {}
            }
        }
        let problem = first_error.map_or("was not found".into(), |error| {
            format!("cannot be used ({error})")
        });
        Err(Error::Unavailable(format!(
            "{name} {problem}: install halfwire[cuda12] or halfwire[cuda13] with pip, or set {variable} \
             to the path of {}",
            files[0]
        )))
    }
}

/// Declares a table of a library's C functions, and `load`, which fills it.
macro_rules! functions {
    ($table:ident $(<$types:ident: $bound:ident>)? {
        $($field:ident = $name:ident($($argument:ty),*) -> $output:ty;)*
    }) => {
        pub(crate) struct $table $(<$types: $bound>)? {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> $output,)*
        }

        impl $(<$types: $bound>)? $table $(<$types>)? {
            pub fn load(library: &$crate::sys::library::LoadedLibrary) -> $crate::error::Result<Self> {
                // SAFETY: each field is an `unsafe fn` with the signature that the library's header declares.
                unsafe { Ok(Self { $($field: library.get_function(stringify!($name))?,)* }) }
            }
        }
    };
}
pub(crate) use functions;
