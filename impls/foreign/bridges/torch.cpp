// PyTorch's own compiled allocator behind the symbols of allocheck.h. It is C++ because the allocator
// is reached through inline functions and a virtual class. TORCH_MINOR is the x of version 2.x.
#include <allocheck.h>
#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/util/ApproximateClock.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>

namespace c10::cuda {
namespace _internal { void setHasPrimaryContext(bool (*)(DeviceIndex)); }
namespace detail { __attribute__((weak)) void init_p2p_access_cache(int64_t); }
}  // namespace c10::cuda

// Every snapshot would otherwise calibrate a clock, which takes far longer than the rest of a case.
// Only the times of a recorded history depend on it.
std::function<c10::time_t(c10::approx_time_t)> c10::ApproximateClockToUnixTimeConverter::makeConverter() {
  return [](approx_time_t) { return time_t{}; };
}

namespace caching = c10::cuda::CUDACachingAllocator;

namespace {
thread_local std::string last_error;
std::set<uint32_t> capturing_pools;

caching::CUDAAllocator &allocator() { return *caching::get(); }

// A refused driver call may throw, but a broken assertion is a crash whatever came before it.
template <class Call> auto guarded(Call call) {
  try {
    return call();
  } catch (const c10::Error &error) {
    if (std::strstr(error.what_without_backtrace(), "INTERNAL ASSERT")) std::terminate();
    throw;
  }
}

template <class Stat> allocheck_gauge gauge(const Stat &stat) {
  return {stat.current, stat.peak, stat.allocated, stat.freed};
}
}  // namespace

void allocheck_reconfigure(const char *settings) { caching::setAllocatorSettings(settings); }

void allocheck_configure(const char *, const char *settings, uint64_t limit) {
  // libtorch would do these.
  c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
  if (c10::cuda::detail::init_p2p_access_cache) c10::cuda::detail::init_p2p_access_cache(1);
  allocheck_reconfigure(settings);
  allocator().init(1);
  size_t free, total;
  cudaMemGetInfo(&free, &total);
  if (limit == UINT64_MAX) return;
  if (limit >= total) {
    std::fputs("PyTorch cannot be given a limit that is not below the device's total\n", stderr);
    std::_Exit(ALLOCHECK_CANNOT_RUN);
  }
  // A quarter of a byte more, since PyTorch multiplies again and rounds down or to the nearest.
  allocator().setMemoryFraction((limit + 0.25) / total, 0);
}

void *allocheck_malloc(size_t size, int, cudaStream_t stream) {
  return guarded([&]() -> void * {
    try {
      // Only the way in that tensors take refuses an exabyte.
      return size >> 60 ? allocator().allocate(size).get() : allocator().raw_alloc_with_stream(size, stream);
    } catch (const c10::OutOfMemoryError &error) {
      last_error = error.what_without_backtrace();
      return nullptr;
    }
  });
}

void allocheck_free(void *block, size_t, int, cudaStream_t) {
  guarded([&] { allocator().raw_delete(block); });
}

void allocheck_record_stream(void *block, cudaStream_t stream) {
  c10::DataPtr borrowed(block, block, allocator().raw_deleter(), c10::Device(c10::DeviceType::CUDA, 0));
  allocator().recordStream(borrowed, c10::cuda::getStreamFromExternal(stream, 0));
  (void)borrowed.release_context();
}

void allocheck_empty_cache() { guarded([] { caching::emptyCache(); }); }
size_t allocheck_alignment() { return 512; }
const char *allocheck_last_error() { return last_error.c_str(); }

void allocheck_pool(uint32_t pool, uint32_t op, cudaStream_t stream) {
  const c10::cuda::MempoolId_t id{0, pool};
  const auto any_stream = [](cudaStream_t) { return true; };
  switch (op) {
#if TORCH_MINOR >= 11
    case ALLOCHECK_RETAIN: return allocator().createOrIncrefPool(0, id);
    case ALLOCHECK_NO_SPLIT: return allocator().setNoSplit(0, id);
    case ALLOCHECK_USE_ON_OOM: return allocator().setUseOnOOM(0, id, true);
    case ALLOCHECK_SWEEP: return guarded([&] { caching::emptyCache(id); });
#else
    case ALLOCHECK_RETAIN:
      allocator().beginAllocateToPool(0, id, any_stream);
      return allocator().endAllocateToPool(0, id);
#endif
    case ALLOCHECK_ENTER: return allocator().beginAllocateToPool(0, id, any_stream);
    case ALLOCHECK_CAPTURE:
      allocator().beginAllocateToPool(0, id, [stream](cudaStream_t other) { return other == stream; });
      capturing_pools.insert(pool);
      cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed);
#if TORCH_MINOR >= 16
      allocator().markCaptureBegin(0);
#endif
      return;
    case ALLOCHECK_CLOSE:
      if (cudaGraph_t graph; capturing_pools.erase(pool)) {
        cudaStreamEndCapture(stream, &graph);
#if TORCH_MINOR >= 16
        allocator().markCaptureEnd(0);
#endif
      }
      return allocator().endAllocateToPool(0, id);
    case ALLOCHECK_RELEASE:
#if TORCH_MINOR >= 11
      // As a MemPool's destructor does.
      if (allocator().getPoolUseCount(0, id) == 1) allocator().setUseOnOOM(0, id, false);
#endif
      return allocator().releasePool(0, id);
  }
}

void allocheck_layout(void *context, void (*segment)(void *, const allocheck_segment *),
                      void (*block)(void *, uint64_t, uint32_t)) {
  for (const auto &s : allocator().snapshot().segments) {
    const allocheck_segment told{s.address, s.total_size, static_cast<cudaStream_t>(s.stream),
                                 uint32_t(s.owner_private_pool_id.second), !s.is_large, s.is_expandable};
    segment(context, &told);
    for (const auto &b : s.blocks)
      block(context, b.size, b.allocated ? ALLOCHECK_LIVE : b.active ? ALLOCHECK_PENDING : ALLOCHECK_FREE);
  }
}

void allocheck_memory_stats(allocheck_stats *out) {
  const auto stats = allocator().getDeviceStats(0);
#define BY_POOL(name) for (int pool : {0, 1, 2}) out->name[pool] = gauge(stats.name[pool])
  BY_POOL(allocation); BY_POOL(allocated_bytes); BY_POOL(active); BY_POOL(active_bytes);
  BY_POOL(requested_bytes); BY_POOL(segment); BY_POOL(reserved_bytes); BY_POOL(inactive_split);
  BY_POOL(inactive_split_bytes);
  out->oversize_allocations = gauge(stats.oversize_allocations);
  out->oversize_segments = gauge(stats.oversize_segments);
  out->num_device_alloc = stats.num_device_alloc;
  out->num_device_free = stats.num_device_free;
  out->num_alloc_retries = stats.num_alloc_retries;
  out->num_ooms = stats.num_ooms;
  out->num_sync_all_streams = stats.num_sync_all_streams;
  out->max_split_size = stats.max_split_size;
}
