//! Compiles CUDA C++ to cubins with NVRTC, and caches them on disk.

use std::ffi::{CString, c_char, c_int};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::{fs, io};

use cudarc::nvrtc::sys::nvrtcProgram as Program;
use xxhash_rust::xxh3::xxh3_128;

use crate::config::environment::read_variable;
use crate::error::{Error, Result};
use crate::sys::library::{LibraryInfo, LibrarySpec, LoadedLibrary, functions};

type CStringPointer = *const c_char;

functions!(Functions {
    version = nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
    architecture_count = nvrtcGetNumSupportedArchs(*mut c_int) -> c_int;
    architectures = nvrtcGetSupportedArchs(*mut c_int) -> c_int;
    create = nvrtcCreateProgram(*mut Program, CStringPointer, CStringPointer, c_int, *const CStringPointer, *const CStringPointer) -> c_int;
    compile = nvrtcCompileProgram(Program, c_int, *const CStringPointer) -> c_int;
    log_size = nvrtcGetProgramLogSize(Program, *mut usize) -> c_int;
    log = nvrtcGetProgramLog(Program, *mut u8) -> c_int;
    cubin_size = nvrtcGetCUBINSize(Program, *mut usize) -> c_int;
    cubin = nvrtcGetCUBIN(Program, *mut u8) -> c_int;
    destroy = nvrtcDestroyProgram(*mut Program) -> c_int;
});

const NVRTC: LibrarySpec = LibrarySpec {
    name: "NVRTC",
    variable: "HALFWIRE_NVRTC_LIB",
    files: &["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"],
};

/// The oldest architecture that the kernels are written for.
const MIN_ARCHITECTURE: i32 = 70;

pub(crate) struct Nvrtc {
    functions: Functions,
    pub info: LibraryInfo,
    major: i32,
    /// Those that both NVRTC and the kernels support, in ascending order.
    pub architectures: Vec<i32>,
}

impl Nvrtc {
    pub fn load(library: LoadedLibrary) -> Result<Self> {
        let functions = Functions::load(&library)?;
        let mut major = 0;
        let mut minor = 0;
        let mut count = 0;
        // SAFETY: the list has the length that NVRTC asks for.
        let mut architectures = unsafe {
            (functions.version)(&mut major, &mut minor);
            (functions.architecture_count)(&mut count);
            let mut list = vec![0; count as usize];
            (functions.architectures)(list.as_mut_ptr());
            list
        };
        architectures.retain(|&architecture| architecture >= MIN_ARCHITECTURE);
        let info = library.describe(functions.version as _, format!("{major}.{minor}"));
        // NVRTC opens this by its bare name, which finds a wheel's copy only once it is loaded.
        let builtins = info
            .path
            .with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
        let _ = LoadedLibrary::open(&builtins, library.origin, 0);
        Ok(Self {
            functions,
            info,
            major,
            architectures,
        })
    }

    /// Any NVRTC.
    pub fn find() -> Result<Self> {
        NVRTC.find(Self::load)
    }

    /// An NVRTC whose code runs on this `driver` and `architecture`, and the target to give it.
    pub fn find_for(driver: i32, architecture: i32) -> Result<(Self, i32)> {
        NVRTC.find(|library| {
            let nvrtc = Self::load(library)?;
            // A cubin also runs on later minor revisions of its architecture.
            let mut targets = nvrtc.architectures.iter().rev();
            let target = targets.find(|&&t| t <= architecture && t / 10 == architecture / 10);
            let problem = match target {
                _ if nvrtc.major > driver / 1000 => {
                    format!("is too new for a CUDA {} driver", driver / 1000)
                }
                Some(&target) => return Ok((nvrtc, target)),
                None => format!("cannot compile halfwire's kernels for sm_{architecture}"),
            };
            Err(Error::Unavailable(format!(
                "NVRTC {} {problem}",
                nvrtc.info.version
            )))
        })
    }

    pub fn compile(&self, source: &str, options: &[String]) -> Result<Vec<u8>> {
        let to_c_string = |text: &str| CString::new(text).expect("the kernels have no NUL");
        let options: Vec<_> = options.iter().map(|option| to_c_string(option)).collect();
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let nvrtc = &self.functions;
        let mut program = null_mut();
        // SAFETY: the strings outlive the calls, and the output has the size that NVRTC asks for.
        let (status, output) = unsafe {
            (nvrtc.create)(
                &mut program,
                to_c_string(source).as_ptr(),
                c"halfwire.cu".as_ptr(),
                0,
                null(),
                null(),
            );
            let status = (nvrtc.compile)(program, pointers.len() as c_int, pointers.as_ptr());
            let (get_size, get_output) = match status {
                0 => (nvrtc.cubin_size, nvrtc.cubin),
                _ => (nvrtc.log_size, nvrtc.log),
            };
            let mut size = 0;
            get_size(program, &mut size);
            let mut output = vec![0; size];
            get_output(program, output.as_mut_ptr());
            (nvrtc.destroy)(&mut program);
            (status, output)
        };
        match status {
            0 => Ok(output),
            _ => Err(Error::Unavailable(format!(
                "NVRTC {} could not compile the kernels (error {status}): {}",
                self.info.version,
                String::from_utf8_lossy(&output).trim_end_matches('\0')
            ))),
        }
    }

    /// As [`compile`](Self::compile), through the cache in `directory`. A damaged entry is compiled
    /// again, and a cache that cannot be written costs only time.
    pub fn compile_cached(
        &self,
        source: &str,
        options: &[String],
        directory: &Path,
    ) -> Result<Vec<u8>> {
        let key = xxh3_128(format!("{}\n{options:?}\n{source}", self.info.version).as_bytes());
        let path = directory.join(format!("{key:032x}.cubin"));
        if let Ok(stored) = fs::read(&path)
            && let Some((cubin, checksum)) = stored.split_last_chunk()
            && xxh3_128(cubin) == u128::from_le_bytes(*checksum)
        {
            return Ok(cubin.to_vec());
        }
        let cubin = self.compile(source, options)?;
        // Ranks start together, so each publishes a whole file by renaming it.
        let store = || -> io::Result<()> {
            fs::create_dir_all(directory)?;
            let mut file = tempfile::NamedTempFile::new_in(directory)?;
            file.write_all(&cubin)?;
            file.write_all(&xxh3_128(&cubin).to_le_bytes())?;
            file.persist(&path)?;
            Ok(())
        };
        if let Err(error) = store() {
            log::warn!(
                "cannot write the kernel cache in {}: {error}. Every start will compile the \
                 kernels; set HALFWIRE_CACHE_DIR to a writable directory",
                directory.display()
            );
        }
        Ok(cubin)
    }
}

pub(crate) fn get_cache_directory() -> PathBuf {
    let default = || dirs::cache_dir().unwrap_or_default().join("halfwire");
    read_variable("HALFWIRE_CACHE_DIR").map_or_else(default, PathBuf::from)
}
