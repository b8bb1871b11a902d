//! Compiles modules with NVRTC, and keeps the results on disk.
#![allow(unsafe_code)]

use std::{
    ffi::{CString, c_char},
    fs,
    io::Write,
    path::PathBuf,
    ptr::null_mut,
};

use cudarc::nvrtc::{result, sys};

use super::{
    gpu::Result,
    module::{FILES, Module},
};
use crate::BackendError;

pub struct Compiler {
    architecture: u32,
    /// As `major.minor`.
    pub version: String,
    major: i32,
    cache: PathBuf,
}

impl From<result::NvrtcError> for BackendError {
    fn from(error: result::NvrtcError) -> Self {
        Self::Cuda(format!("NVRTC says {:?}", error.0))
    }
}

impl Compiler {
    pub fn new(architecture: u32, cache: PathBuf) -> Result<Self> {
        // SAFETY: loading NVRTC runs only its own initialisers.
        if !unsafe { sys::is_culib_present() } {
            return Err(BackendError::Cuda(
                "the CUDA kernels need NVRTC 12.8 or later (libnvrtc.so)".into(),
            ));
        }
        let mut major = 0;
        let mut minor = 0;
        // SAFETY: the pointers outlive the call.
        unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result()?;
        Ok(Self { architecture, version: format!("{major}.{minor}"), major, cache })
    }

    /// A driver loads no code from a later major version of CUDA than its own.
    pub fn check_driver(&self, driver_version: i32) -> Result<()> {
        let own = self.major;
        let drivers = driver_version / 1000;
        if own <= drivers {
            return Ok(());
        }
        Err(BackendError::Cuda(format!(
            "NVRTC is of CUDA {own}, and the driver only of CUDA {drivers}; upgrade the driver, \
             or put NVRTC {drivers} first on the library path, as libnvrtc.so"
        )))
    }

    /// A cached file is the hash of its cubin and then the cubin. One that is damaged is made
    /// again.
    pub fn cubin(&self, module: Module) -> Result<Vec<u8>> {
        let key = format!("{:?}", (&self.version, module.file(), self.options(module), FILES));
        let path =
            self.cache.join(format!("{}.cubin", &blake3::hash(key.as_bytes()).to_hex()[..32]));
        let stored = fs::read(&path).unwrap_or_default();
        if let Some((hash, cubin)) = stored.split_first_chunk::<32>()
            && blake3::hash(cubin) == *hash
        {
            return Ok(cubin.into());
        }
        let (cubin, _) = self.compile(module)?;
        let kept = fs::create_dir_all(&self.cache).and_then(|()| {
            let mut file = tempfile::NamedTempFile::new_in(&self.cache)?;
            file.write_all(&[blake3::hash(&cubin).as_bytes(), &cubin[..]].concat())?;
            Ok(file.persist(&path)?)
        });
        if let Err(error) = kept {
            tracing::warn!("cannot keep a compiled kernel in {}: {error}", self.cache.display());
        }
        Ok(cubin)
    }

    fn options(&self, module: Module) -> Vec<String> {
        // Only the `a` target has the block-scaled MMA.
        let suffix = if self.architecture / 10 == 12 { "a" } else { "" };
        // Left to fuse sums and products as it likes, the compiler could give two kernels other
        // bits.
        let fixed = ["--std=c++20", "--fmad=false", "-default-device", "--ptxas-options=-v"];
        let architecture = format!("-arch=sm_{}{suffix}", self.architecture);
        fixed.map(String::from).into_iter().chain([architecture]).chain(module.defines()).collect()
    }

    /// Gives the cubin and the compiler's log.
    pub fn compile(&self, module: Module) -> Result<(Vec<u8>, String)> {
        let text = |text: &str| CString::new(text).unwrap_or_default();
        let (names, files): (Vec<_>, Vec<_>) =
            FILES.iter().map(|(name, file)| (text(name), text(file))).unzip();
        let pointers = |texts: &[CString]| Vec::from_iter(texts.iter().map(|text| text.as_ptr()));
        let source = text(&format!("#include \"{}\"\n", module.file()));
        let name = c"module.cu";
        let mut program = null_mut();
        let mut bytes = 0;
        // SAFETY: every text outlives its call, the cubin's buffer has the size that NVRTC gave,
        // and the program is destroyed once, after its last use.
        unsafe {
            let count = files.len() as i32;
            let files = pointers(&files);
            let names = pointers(&names);
            sys::nvrtcCreateProgram(
                &mut program,
                source.as_ptr(),
                name.as_ptr(),
                count,
                files.as_ptr(),
                names.as_ptr(),
            )
            .result()?;
            let cubin = result::compile_program(program, &self.options(module)).and_then(|()| {
                sys::nvrtcGetCUBINSize(program, &mut bytes).result()?;
                let mut cubin = vec![0u8; bytes];
                sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result().map(|()| cubin)
            });
            let log: Vec<c_char> = result::get_program_log(program).unwrap_or_default();
            result::destroy_program(program)?;
            let log = String::from_utf8_lossy(bytemuck::cast_slice(&log)).into_owned();
            let failure = |error: result::NvrtcError| {
                let line = log.lines().find(|line| line.contains("error")).unwrap_or_default();
                BackendError::Cuda(format!(
                    "NVRTC {} cannot compile {module:?}: {:?} {line}",
                    self.version, error.0
                ))
            };
            Ok((cubin.map_err(failure)?, log))
        }
    }
}
