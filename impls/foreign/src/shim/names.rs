//! The functions that the shim has, under the names of the runtime, the driver and NVML.
//!
//! Only the leading parameters that matter are declared; in the C calling convention the rest do no harm.

use std::ffi::{c_char, c_int};

use super::calls::*;
use super::contents;
use super::{REFUSED, StreamHandle};

const CUDA_VERSION: c_int = 13_000;

/// Any handle that nothing looks into.
const OPAQUE: usize = 0x1000;

fn status(answer: Answer, is_runtime: bool) -> c_int {
    let Err(status @ Status(code)) = answer else { return 0 };
    if status != NOT_READY {
        REFUSED.set(true);
        if is_runtime {
            LAST_ERROR.set(code);
        }
    }
    code
}

macro_rules! functions {
    ($($($name:ident)|+: $parameters:tt => $body:expr;)*) => {
        &[$($(functions!(@one $name $parameters $body)),+),*]
    };
    (@one $name:ident ($($parameter:tt: $type:ty),*) $body:expr) => {{
        extern "C" fn function($($parameter: $type),*) -> c_int {
            status($body, stringify!($name).starts_with("cuda"))
        }
        (stringify!($name), function as *const ())
    }};
}

/// Those that return a status.
const FUNCTIONS: &[(&str, *const ())] = functions! {
    cudaMalloc | cudaMallocAsync | cudaMallocAsync_ptsz: (out: Out<u64>, size: u64) => malloc_or_null(out, size);
    cuMemAlloc | cuMemAlloc_v2 | cuMemAllocAsync: (out: Out<u64>, size: u64) => malloc(out, size);
    cudaFree | cuMemFree | cuMemFree_v2: (address: u64) => free(address);
    cudaFreeAsync | cudaFreeAsync_ptsz | cuMemFreeAsync: (address: u64) => free_async(address);
    cudaMemGetInfo | cuMemGetInfo | cuMemGetInfo_v2: (free: Out<u64>, total: Out<u64>) => memory_info(free, total);
    cuPointerGetAttribute: (out: Out<c_int>, which: c_int, address: u64) => pointer_attribute(out, which, address);
    cuDeviceTotalMem | cuDeviceTotalMem_v2: (total: Out<u64>) => memory_info(None, total);

    cuMemGetAllocationGranularity: (out: Out<u64>) => granularity(out);
    cuMemAddressReserve: (out: Out<u64>, size: u64) => reserve(out, size);
    cuMemAddressFree: (address: u64, size: u64) => unreserve(address, size);
    cuMemCreate: (out: Out<u64>, size: u64, pages: Option<&PageProperties>) => create_pages(out, size, pages);
    cuMemRelease: (handle: u64) => release_pages(handle);
    cuMemMap: (address: u64, size: u64, offset: u64, handle: u64) => map(address, size, offset, handle);
    cuMemSetAccess: (address: u64, size: u64, access: Option<&Access>, count: usize) => set_access(address, size, access, count);
    cuMemUnmap: (address: u64, size: u64) => unmap(address, size);

    cuMemsetD32Async: (address: u64, word: u32, count: u64) => contents::fill(address, word, count);
    cuMemcpyDtoHAsync_v2: (host: usize, address: u64, size: u64) => contents::read(host, address, size);
    cuMemHostAlloc: (out: Out<usize>, size: usize) => contents::allocate_on_host(out, size);
    cuMemHostGetDevicePointer_v2: (out: Out<usize>, host: usize) => put(out, host);
    cuMemFreeHost: (host: usize) => contents::free_on_host(host);

    cudaEventCreate | cudaEventCreateWithFlags | cuEventCreate: (out: Out<usize>) => create_event(out);
    cudaEventDestroy | cuEventDestroy | cuEventDestroy_v2: (event: usize) => destroy_event(event);
    cudaEventRecord | cudaEventRecord_ptsz | cudaEventRecordWithFlags | cuEventRecord:
        (event: usize, stream: StreamHandle) => record_event(event, stream);
    cudaEventQuery | cuEventQuery: (event: usize) => query_event(event);
    cudaEventSynchronize | cuEventSynchronize: (event: usize) => wait_event(event);

    cudaStreamCreate | cudaStreamCreateWithFlags | cudaStreamCreateWithPriority | cuStreamCreate:
        (out: Out<StreamHandle>) => create_stream(out);
    cudaStreamWaitEvent | cudaStreamWaitEvent_ptsz | cuStreamWaitEvent:
        (stream: StreamHandle, event: usize) => stream_wait_event(stream, event);
    cudaStreamQuery | cudaStreamQuery_ptsz | cuStreamQuery: (stream: StreamHandle) => query_stream(stream);
    cudaStreamSynchronize | cudaStreamSynchronize_ptsz | cuStreamSynchronize: (stream: StreamHandle) => wait_stream(stream);
    cudaDeviceSynchronize | cuCtxSynchronize: () => wait_all();
    cudaStreamGetId | cuStreamGetId: (stream: StreamHandle, out: Out<usize>) => put(out, stream.0);
    cudaDeviceGetStreamPriorityRange: (least: Out<c_int>, greatest: Out<c_int>) => put(least, 0).and(put(greatest, -1));
    cudaStreamBeginCapture: () => change_captures(1);
    cudaStreamEndCapture: () => change_captures(-1);
    cudaStreamIsCapturing | cudaStreamIsCapturing_ptsz | cuStreamIsCapturing | cudaStreamGetCaptureInfo:
        (_: StreamHandle, out: Out<c_int>) => capture_status(out);

    cudaGetDeviceCount | cuDeviceGetCount: (out: Out<c_int>) => put(out, 1);
    cudaGetDevice | cuCtxGetDevice: (out: Out<c_int>) => put(out, 0);
    cudaSetDevice: (index: c_int) => only_device(index);
    cuDeviceGetName: (out: Out<[u8; 10]>) => name(out);
    cuDeviceGet: (out: Out<c_int>, index: c_int) => only_device(index).and(put(out, index));
    cudaGetDeviceProperties | cudaGetDeviceProperties_v2: (out: Out<Properties>, index: c_int) => properties(out, index);
    cudaDeviceGetAttribute | cuDeviceGetAttribute: (out: Out<c_int>, which: c_int) => attribute(out, which);
    cudaDriverGetVersion | cudaRuntimeGetVersion | cuDriverGetVersion | nvmlSystemGetCudaDriverVersion_v2:
        (out: Out<c_int>) => put(out, CUDA_VERSION);
    cuDevicePrimaryCtxRetain | cuCtxGetCurrent | cuCtxCreate | cuCtxCreate_v2 | cuCtxPopCurrent | cuCtxPopCurrent_v2
        | cuDeviceGetDefaultMemPool:
        (out: Out<usize>) => put(out, OPAQUE).or(Ok(()));
    cuGetErrorString | cuGetErrorName: (code: c_int, out: Out<*const c_char>) => put(out, error_name(code));

    cudaGetDriverEntryPoint | cuGetProcAddress: (name: *const c_char, out: Out<usize>) => entry_point(name, out, None);
    cudaGetDriverEntryPointByVersion | cuGetProcAddress_v2:
        (name: *const c_char, out: Out<usize>, _: c_int, _: u64, found: Out<c_int>) => entry_point(name, out, found);

    nvmlDeviceGetHandleByPciBusId_v2: (_: *const c_char, out: Out<usize>) => put(out, OPAQUE);
    nvmlDeviceGetComputeRunningProcesses: (_: usize, count: Out<u32>) => put(count, 0);

    // With one device, one context, no cache and no kernels, these have nothing to do.
    cuInit | cuMemPoolSetAttribute | cuCtxSetCurrent | cuCtxPushCurrent | cuCtxPushCurrent_v2 | cuDevicePrimaryCtxRelease_v2
        | cudaStreamDestroy | cuStreamDestroy | cuStreamDestroy_v2 | cudaThreadExchangeStreamCaptureMode
        | __cudaRegisterFatBinary | __cudaRegisterFatBinaryEnd | __cudaUnregisterFatBinary
        | __cudaRegisterFunction | __cudaRegisterVar | nvmlInit_v2 | nvmlDeviceGetGpuFabricInfoV: () => Ok(());
};

extern "C" fn take_last_error() -> c_int {
    LAST_ERROR.take()
}

extern "C" fn peek_at_last_error() -> c_int {
    LAST_ERROR.get()
}

extern "C" fn describe_error(code: c_int) -> *const c_char {
    error_name(code)
}

const OTHERS: &[(&str, *const ())] = &[
    ("cudaGetLastError", take_last_error as *const ()),
    ("cudaPeekAtLastError", peek_at_last_error as *const ()),
    ("cudaGetErrorString", describe_error as *const ()),
    ("cudaGetErrorName", describe_error as *const ()),
];

/// Every function, with its address.
pub(super) fn known<'a>() -> impl Iterator<Item = (&'a str, usize)> {
    FUNCTIONS.iter().chain(OTHERS).map(|(name, function)| (*name, *function as usize))
}

pub(super) fn find(name: &str) -> Option<usize> {
    known().find(|(known, _)| *known == name).map(|(_, address)| address)
}
