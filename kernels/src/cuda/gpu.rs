//! Finds the GPUs, and says what each is.
#![allow(unsafe_code)]

use std::{cell::Cell, error::Error, sync::Arc};

use cudarc::driver::{
    DriverError,
    result::{self, ctx, device, primary_ctx},
    sys::{self, CUdevice_attribute::*},
};

use crate::{BackendError, Peak};

/// CUDA 12.8 is the first to know sm_120.
const LEAST_DRIVER: i32 = 12_080;
const DRIVER: &str = "libcuda.so.1";
const LEAST_ARCHITECTURE: u32 = 80;

pub type Result<T> = std::result::Result<T, BackendError>;

thread_local! {
    static BOUND: Cell<sys::CUcontext> = const { Cell::new(std::ptr::null_mut()) };
}

pub struct Gpu {
    pub ordinal: i32,
    pub name: String,
    /// As in `sm_120`.
    pub architecture: u32,
    pub multiprocessors: usize,
    device: sys::CUdevice,
    context: sys::CUcontext,
}

// SAFETY: the driver lets any thread use a context that it has made current.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

impl From<DriverError> for BackendError {
    fn from(DriverError(code): DriverError) -> Self {
        Self::Cuda(format!("the CUDA driver says {code:?}"))
    }
}

/// How many GPUs this process may use: at least one, or else why none. Any error but
/// [`BackendError::NoDriver`] and [`BackendError::NoGpu`] means that the driver is broken.
pub fn count_gpus() -> Result<usize> {
    load_driver()?;
    let count = match result::init().and_then(|()| device::get_count()) {
        Ok(0) | Err(DriverError(sys::CUresult::CUDA_ERROR_NO_DEVICE)) => {
            return Err(BackendError::NoGpu);
        }
        Ok(count) => count as usize,
        Err(DriverError(code)) => {
            return Err(BackendError::Cuda(format!(
                "the CUDA driver is installed and does not start ({code:?}); check nvidia-smi, \
                 load nvidia-uvm with `nvidia-modprobe -u -c0`, or set --device cpu"
            )));
        }
    };
    let version = driver_version()?;
    if version < LEAST_DRIVER {
        let major = version / 1000;
        let minor = version % 1000 / 10;
        return Err(BackendError::Cuda(format!(
            "the driver has CUDA {major}.{minor}, and 12.8 is needed"
        )));
    }
    Ok(count)
}

fn load_driver() -> Result<()> {
    // SAFETY: loading the driver runs only its own initialisers.
    if unsafe { sys::is_culib_present() } {
        return Ok(());
    }
    // SAFETY: as above.
    let failure = unsafe { libloading::Library::new(DRIVER) }.err();
    let why = failure.as_ref().and_then(Error::source).map(ToString::to_string).unwrap_or_default();
    // The loader gives a file that it has found by its whole path.
    Err(match why.starts_with(DRIVER) {
        true => BackendError::NoDriver,
        false => {
            BackendError::Cuda(format!("the CUDA driver is installed and does not load: {why}"))
        }
    })
}

/// The CUDA version that the driver supports, as in 12,080 for 12.8.
pub fn driver_version() -> Result<i32> {
    let mut version = 0;
    // SAFETY: the pointer outlives the call.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    Ok(version)
}

impl Gpu {
    /// The GPU's primary context is kept for good, as UCX and NCCL share it.
    pub fn open(ordinal: u16) -> Result<Arc<Self>> {
        let count = count_gpus()?;
        if usize::from(ordinal) >= count {
            return Err(BackendError::Cuda(format!(
                "CUDA card {ordinal} is wanted, and there are {count}; see --tp and --cards"
            )));
        }
        let device = device::get(ordinal.into())?;
        let name = device::get_name(device)?;
        let major = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let architecture = 10 * major + minor;
        if architecture < LEAST_ARCHITECTURE {
            return Err(BackendError::Cuda(format!(
                "{name} is sm_{architecture}, and the CUDA kernels need sm_80 or later"
            )));
        }
        let multiprocessors = attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        // SAFETY: the driver has just named this device.
        let context = unsafe { primary_ctx::retain(device) }?;
        Ok(Arc::new(Self {
            ordinal: ordinal.into(),
            name,
            architecture,
            multiprocessors,
            device,
            context,
        }))
    }

    /// Makes it the GPU that this thread's calls go to. NCCL and UCX put back the context that
    /// they find, so the driver is called only when the thread changes GPUs.
    pub fn bind(&self) -> Result<()> {
        if BOUND.get() != self.context {
            // SAFETY: the context is never released.
            unsafe { ctx::set_current(self.context) }?;
            BOUND.set(self.context);
        }
        Ok(())
    }

    pub fn free_bytes(&self) -> Result<usize> {
        self.bind()?;
        Ok(result::mem_get_info()?.0)
    }

    pub fn total_bytes(&self) -> Result<usize> {
        // SAFETY: the driver named this device.
        Ok(unsafe { device::total_mem(self.device) }?)
    }

    pub fn has_gpudirect(&self) -> Result<bool> {
        Ok(attribute(self.device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED)? != 0)
    }

    pub fn has_dma_buf(&self) -> Result<bool> {
        Ok(attribute(self.device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)? != 0)
    }

    /// Makes a NIC's finished writes visible to kernels, unless they always are.
    pub fn flush_remote_writes(&self) -> Result<()> {
        const ORDERED_FOR_OWNER: u32 = 100;
        if attribute(self.device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)?
            >= ORDERED_FOR_OWNER
        {
            return Ok(());
        }
        self.bind()?;
        let target = sys::CUflushGPUDirectRDMAWritesTarget::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX;
        let scope = sys::CUflushGPUDirectRDMAWritesScope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER;
        // SAFETY: the call takes no pointer, and the context is current.
        Ok(unsafe { sys::cuFlushGPUDirectRDMAWrites(target, scope) }.result()?)
    }

    /// From the clocks that the driver reports, if it has any and the architecture is known.
    pub fn peak(&self) -> Option<Peak> {
        let of = |which| attribute(self.device, which).ok().filter(|&n| n > 0).map(f64::from);
        let bf16_flop_per_clock = match self.architecture {
            80 => 2048.0,
            90 => 4096.0,
            100..110 => 8192.0,
            // With f32 sums, a GeForce GPU has half the rate of its professional twin.
            86 | 89 | 120 if self.name.contains("GeForce") => 512.0,
            86 | 89 | 120 => 1024.0,
            _ => return None,
        };
        let transfers = 2e3 * of(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?;
        let clocks = 1e3 * of(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)? * self.multiprocessors as f64;
        Some(Peak {
            bytes_per_second: transfers * of(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)? / 8.0,
            flop_per_second: clocks * bf16_flop_per_clock,
        })
    }
}

fn attribute(device: sys::CUdevice, which: sys::CUdevice_attribute) -> Result<u32> {
    // SAFETY: the driver named this device.
    Ok(unsafe { device::get_attribute(device, which) }? as u32)
}
