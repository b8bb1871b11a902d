//! One loaded kernel.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    ffi::{CString, c_void},
    ptr::null_mut,
    sync::{Arc, LazyLock},
};

use cudarc::driver::{result, sys};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{
    compiler::Compiler,
    gpu::{Gpu, Result},
    module::{MOST_SHARED_BYTES, Module},
    stream::Stream,
};
use crate::BackendError;

/// Modules are never unloaded, so each GPU loads one once, however many backends come and go.
static MODULES: LazyLock<Mutex<HashMap<(i32, Module), Loaded>>> = LazyLock::new(Mutex::default);

#[derive(Clone, Copy)]
struct Loaded(sys::CUmodule);

/// How many blocks and threads a launch has.
#[derive(Clone, Copy, PartialEq)]
pub struct Grid {
    pub blocks: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
}

pub struct Kernel {
    pub name: &'static str,
    function: sys::CUfunction,
    /// The size of each parameter, as the compiled kernel declares it.
    pub argument_bytes: Vec<usize>,
}

/// The kernels that one queue has used.
pub struct Kernels {
    gpu: Arc<Gpu>,
    compiler: Arc<Compiler>,
    /// Each with the most dynamic shared memory that it has been asked for.
    kernels: HashMap<(Module, &'static str), (Arc<Kernel>, usize)>,
}

// SAFETY: the driver lets any thread use a module or a function.
unsafe impl Send for Loaded {}
// SAFETY: as above.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

impl Grid {
    /// As [`new`](Self::new), with up to 512 threads.
    pub fn large(blocks: [usize; 3], items: usize) -> Self {
        Self { blocks, threads: items.next_multiple_of(32).clamp(32, 512), shared_bytes: 0 }
    }

    /// Each block has as many threads as there are `items`, in whole warps and up to 256.
    pub fn new(blocks: [usize; 3], items: usize) -> Self {
        Self { blocks, threads: items.next_multiple_of(32).clamp(32, 256), shared_bytes: 0 }
    }

    /// For kernels that visit each channel of each row. Few rows are cut finer, to fill the GPU.
    pub fn channels(rows: usize, width: usize) -> Self {
        Self::new([rows, width.div_ceil(if rows < 64 { 256 } else { 2048 }).min(1024), 1], width)
    }
}

impl Kernels {
    pub fn new(gpu: Arc<Gpu>, compiler: Arc<Compiler>) -> Self {
        Self { gpu, compiler, kernels: HashMap::new() }
    }

    /// The kernel, ready to be launched with `shared_bytes` of dynamic shared memory.
    pub fn get(
        &mut self,
        module: Module,
        name: &'static str,
        shared_bytes: usize,
    ) -> Result<Arc<Kernel>> {
        let kernel = match self.kernels.get(&(module, name)) {
            Some((kernel, allowed)) if shared_bytes <= *allowed => return Ok(kernel.clone()),
            Some((kernel, _)) => kernel.clone(),
            None => Arc::new(self.load(module, name)?),
        };
        if shared_bytes > 0 {
            self.gpu.bind().and_then(|()| kernel.allow_shared_bytes(shared_bytes))?;
        }
        self.kernels.insert((module, name), (kernel.clone(), shared_bytes));
        Ok(kernel)
    }

    fn load(&self, module: Module, name: &'static str) -> Result<Kernel> {
        self.gpu.bind()?;
        let key = (self.gpu.ordinal, module);
        let known = MODULES.lock().get(&key).copied();
        let Loaded(loaded) = match known {
            Some(loaded) => loaded,
            None => {
                let cubin = self.compiler.cubin(module)?;
                // SAFETY: this is a whole cubin, fresh from the compiler or checked by its hash.
                let loaded = unsafe { result::module::load_data(cubin.as_ptr().cast()) }?;
                *MODULES.lock().entry(key).or_insert(Loaded(loaded))
            }
        };
        // SAFETY: the module is never unloaded.
        let function = unsafe {
            result::module::get_function(loaded, CString::new(name).unwrap_or_default())
        }?;
        let bytes_of = |index| {
            let mut offset = 0;
            let mut bytes = 0;
            // SAFETY: the function is live, and the pointers outlive the call.
            let known =
                unsafe { sys::cuFuncGetParamInfo(function, index, &mut offset, &mut bytes) };
            known.result().ok().map(|()| bytes)
        };
        Ok(Kernel { name, function, argument_bytes: (0..).map_while(bytes_of).collect() })
    }
}

impl Kernel {
    fn allow_shared_bytes(&self, bytes: usize) -> Result<()> {
        if bytes > MOST_SHARED_BYTES {
            return Err(BackendError::Cuda(format!(
                "kernel {} would need {bytes} bytes of shared memory at this model's sizes",
                self.name
            )));
        }
        // Other queues launch the same function, so its limit must never fall.
        static LIMITS: LazyLock<Mutex<HashMap<usize, usize>>> = LazyLock::new(Mutex::default);
        let mut limits = LIMITS.lock();
        let most = limits.entry(self.function.addr()).or_default();
        *most = bytes.max(*most);
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function is live.
        Ok(unsafe { result::function::set_function_attribute(self.function, limit, *most as i32) }?)
    }

    /// Each argument begins at a word of its own.
    pub fn launch(&self, grid: Grid, words: &[u64], stream: &Stream) -> Result<()> {
        self.launch_with(&mut [], grid, words, stream)
    }

    /// As [`launch`](Self::launch), but it may start before the kernel before it has ended.
    pub fn launch_dependent(&self, grid: Grid, words: &[u64], stream: &Stream) -> Result<()> {
        let mut value = sys::CUlaunchAttributeValue { pad: [0; 64] };
        value.programmaticStreamSerializationAllowed = 1;
        let id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        let attribute = sys::CUlaunchAttribute { id, pad: [0; 4], value };
        self.launch_with(&mut [attribute], grid, words, stream)
    }

    fn launch_with(
        &self,
        attributes: &mut [sys::CUlaunchAttribute],
        grid: Grid,
        mut words: &[u64],
        stream: &Stream,
    ) -> Result<()> {
        let mut arguments = SmallVec::<[*mut c_void; 16]>::new();
        for bytes in &self.argument_bytes {
            let (own, rest) = words.split_at(bytes.div_ceil(8));
            arguments.push(own.as_ptr().cast_mut().cast());
            words = rest;
        }
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks[0] as u32,
            gridDimY: grid.blocks[1] as u32,
            gridDimZ: grid.blocks[2] as u32,
            blockDimX: grid.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes as u32,
            hStream: stream.bind()?,
            attrs: if attributes.is_empty() { null_mut() } else { attributes.as_mut_ptr() },
            numAttrs: attributes.len() as u32,
        };
        // SAFETY: there is an argument of the right size for each parameter, and the driver only
        // reads them. What a kernel does with its addresses cannot touch the host's memory.
        let launched = unsafe {
            sys::cuLaunchKernelEx(&config, self.function, arguments.as_mut_ptr(), null_mut())
        };
        launched.result().map_err(|error| {
            BackendError::Cuda(format!("kernel {} did not start: {:?}", self.name, error.0))
        })
    }
}

impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        self.function == other.function
    }
}
