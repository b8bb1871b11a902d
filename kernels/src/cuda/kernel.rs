//! One loaded kernel.
#![allow(unsafe_code)]

use std::{
    collections::{HashMap, hash_map::Entry},
    ffi::{CString, c_void},
    sync::Arc,
};

use cudarc::driver::{result, sys};
use smallvec::SmallVec;

use super::{
    card::{Card, Result},
    compiler::Compiler,
    module::{MOST_SHARED_BYTES, Module},
    stream::Stream,
};
use crate::BackendError;

/// Shared memory beyond this must be asked for.
const DEFAULT_SHARED_BYTES: usize = 48 << 10;

/// How many blocks and threads a launch has.
#[derive(Clone, Copy, PartialEq)]
pub struct Grid {
    pub blocks: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
}

pub struct Kernel {
    name: &'static str,
    function: sys::CUfunction,
    /// As the compiled kernel has them.
    pub argument_bytes: Vec<usize>,
}

/// The modules of one card, which stay loaded for good.
pub struct Kernels {
    card: Arc<Card>,
    compiler: Arc<Compiler>,
    modules: HashMap<Module, sys::CUmodule>,
    kernels: HashMap<(Module, &'static str), Arc<Kernel>>,
}

// SAFETY: the driver lets any thread use a module or a function.
unsafe impl Send for Kernels {}
// SAFETY: as above.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

impl Grid {
    /// Each block has as many threads as there are `items`, in whole warps and up to 256.
    pub fn new(blocks: [usize; 3], items: usize) -> Self {
        Self { blocks, threads: items.next_multiple_of(32).clamp(32, 256), shared_bytes: 0 }
    }

    /// For kernels that visit each channel of each row. Few rows are cut finer, to fill the card.
    pub fn channels(rows: usize, width: usize) -> Self {
        Self::new([rows, width.div_ceil(if rows < 64 { 256 } else { 2048 }).min(1024), 1], width)
    }
}

impl Kernels {
    pub fn new(card: Arc<Card>, compiler: Arc<Compiler>) -> Self {
        Self { card, compiler, modules: HashMap::new(), kernels: HashMap::new() }
    }

    pub fn get(&mut self, module: Module, name: &'static str) -> Result<Arc<Kernel>> {
        if let Some(kernel) = self.kernels.get(&(module, name)) {
            return Ok(kernel.clone());
        }
        self.card.bind()?;
        let loaded = match self.modules.entry(module) {
            Entry::Occupied(loaded) => *loaded.get(),
            Entry::Vacant(place) => {
                let cubin = self.compiler.cubin(module)?;
                // SAFETY: this is a whole cubin, fresh from the compiler or checked by its hash.
                *place.insert(unsafe { result::module::load_data(cubin.as_ptr().cast()) }?)
            }
        };
        // SAFETY: the module is never unloaded.
        let function = unsafe {
            result::module::get_function(loaded, CString::new(name).unwrap_or_default())
        }?;
        let bytes_of = |index| {
            let (mut offset, mut bytes) = (0, 0);
            // SAFETY: the function is live, and the pointers outlive the call.
            let known =
                unsafe { sys::cuFuncGetParamInfo(function, index, &mut offset, &mut bytes) };
            known.result().ok().map(|()| bytes)
        };
        let kernel = Arc::new(Kernel {
            name,
            function,
            argument_bytes: (0..).map_while(bytes_of).collect(),
        });
        Ok(self.kernels.entry((module, name)).or_insert(kernel).clone())
    }
}

impl Kernel {
    /// Each argument begins at a word of its own.
    pub fn launch(&self, grid: Grid, mut words: &[u64], stream: &Stream) -> Result<()> {
        let Grid { blocks, threads, shared_bytes } = grid;
        let refused = |why: String| BackendError::Cuda(format!("kernel {} {why}", self.name));
        if shared_bytes > MOST_SHARED_BYTES {
            return Err(refused(format!(
                "would need {shared_bytes} bytes of shared memory at this model's sizes"
            )));
        }
        let mut arguments = SmallVec::<[*mut c_void; 16]>::new();
        for bytes in &self.argument_bytes {
            let (own, rest) = words.split_at(bytes.div_ceil(8));
            arguments.push(own.as_ptr().cast_mut().cast());
            words = rest;
        }
        let (handle, blocks) = (stream.bind()?, blocks.map(|count| count as u32).into());
        // SAFETY: there is an argument of the right size for each parameter, and the driver only
        // reads them. What a kernel does with its addresses cannot touch the host's memory.
        let launched = unsafe {
            if shared_bytes > DEFAULT_SHARED_BYTES {
                let limit =
                    sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                result::function::set_function_attribute(
                    self.function,
                    limit,
                    shared_bytes as i32,
                )?;
            }
            let (threads, shared) = ((threads as u32, 1, 1), shared_bytes as u32);
            result::launch_kernel(self.function, blocks, threads, shared, handle, &mut arguments)
        };
        launched.map_err(|error| refused(format!("did not start: {:?}", error.0)))
    }
}

impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        self.function == other.function
    }
}
