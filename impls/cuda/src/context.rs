//! A GPU's primary context, which is the one that PyTorch and the CUDA runtime use too.

use std::ffi::CStr;
use std::ptr::null_mut;

use allocheck_model::DriverError;
use cudarc::driver::sys::{self, CUresult};

/// Why a GPU cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoGpu {
    /// There is no driver to load.
    #[error("no CUDA driver was found: libcuda.so.1 is not installed, or not on the library path")]
    NoDriver,
    /// The driver has no such GPU, or cannot start it.
    #[error("the CUDA driver cannot open GPU {0}: {1}")]
    Refused(u32, String),
}

/// Loads the driver's library without starting it, so that the process may still fork.
pub fn load_driver() -> Result<(), NoGpu> {
    // SAFETY: this runs the library's initializers, as any CUDA program does. cudarc panics if there is
    // none, so that is asked first.
    unsafe { sys::is_culib_present().then(|| _ = sys::culib()).ok_or(NoGpu::NoDriver) }
}

pub(crate) fn check(result: CUresult) -> Result<(), DriverError> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_INVALID_VALUE => Err(DriverError::InvalidValue),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(DriverError::OutOfMemory),
        CUresult::CUDA_ERROR_NOT_SUPPORTED => Err(DriverError::NotSupported),
        _ => Err(DriverError::Unknown),
    }
}

/// Calls a driver function with the context current, and gives its status.
///
/// The driver checks device addresses, but not handles: a stream or an event is a host pointer. So no
/// argument may be a handle from a caller. [`CudaDevice`](crate::CudaDevice) gives out numbers and looks
/// them up. Other host pointers are references to locals, except where a comment says otherwise.
macro_rules! driver {
    ($context:expr, $function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: as the macro's documentation says.
        $context.enter(|| unsafe { cudarc::driver::sys::$function($($argument),*) })
    };
}
pub(crate) use driver;

/// The context is never released: it is the process's, and dear to make again.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Context {
    pub device: sys::CUdevice,
    handle: usize,
}

impl Context {
    pub fn open(gpu: u32) -> Result<Context, NoGpu> {
        load_driver()?;
        // SAFETY: the pointers are to locals.
        unsafe {
            let opened =
                |result| check(result).map_err(|_| NoGpu::Refused(gpu, format!("{result:?}")));
            let (mut device, mut handle) = (0, null_mut());
            opened(sys::cuInit(0))?;
            opened(sys::cuDeviceGet(&mut device, gpu.try_into().unwrap_or(i32::MAX)))?;
            opened(sys::cuDevicePrimaryCtxRetain(&mut handle, device))?;
            Ok(Context { device, handle: handle as usize })
        }
    }

    /// Makes a call on any thread, and leaves that thread's own context as it was.
    pub fn enter(self, call: impl FnOnce() -> CUresult) -> CUresult {
        // SAFETY: the context is retained for good.
        let pushed = unsafe { sys::cuCtxPushCurrent_v2(self.handle as sys::CUcontext) };
        if pushed != CUresult::CUDA_SUCCESS {
            return pushed;
        }
        let result = call();
        // SAFETY: the pointer is to a temporary.
        unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
        result
    }

    pub fn name(self) -> String {
        let mut name = [0u8; 256];
        let _ = driver!(self, cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.device));
        CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()
    }
}
