// RMM's own pool_memory_resource behind the symbols of allocheck.h. It starts empty and has no maximum.
#include <allocheck.h>

#include <rmm/mr/pool_memory_resource.hpp>

// librmm has a CUDA runtime linked in, which no stand-in can replace, so whatever would use that
// runtime is defined here: these two, and the upstream.
rmm::cuda_device_id rmm::get_current_cuda_device() { return rmm::cuda_device_id{0}; }
int rmm::get_num_cuda_devices() { return 1; }

namespace {
struct Upstream final : rmm::mr::device_memory_resource {
  void *do_allocate(size_t size, rmm::cuda_stream_view) override {
    void *region;
    if (cudaMalloc(&region, size) != cudaSuccess) throw rmm::out_of_memory("the driver refused");
    return region;
  }
  void do_deallocate(void *region, size_t, rmm::cuda_stream_view) noexcept override { cudaFree(region); }
};

auto &pool() {
  static auto *pool = new rmm::mr::pool_memory_resource<Upstream>(new Upstream, 0);
  return *pool;
}
}  // namespace

void *allocheck_malloc(size_t size, int, cudaStream_t stream) {
  try {
    return pool().allocate(rmm::cuda_stream_view{stream}, size);
  } catch (const rmm::bad_alloc &) {
    return nullptr;
  }
}

void allocheck_free(void *block, size_t size, int, cudaStream_t stream) {
  pool().deallocate(rmm::cuda_stream_view{stream}, block, size);
}

void allocheck_counters(allocheck_counter_values *counters) { counters->reserved = pool().pool_size(); }
