// A library with no cache that throws when the driver refuses, as PyTorch wants it to.
// -DDRIVER makes it call the driver instead of the runtime, and -DTHROWS makes it throw with no cause.
#include <stdexcept>

#ifdef DRIVER
#define cudaMalloc cuMemAlloc_v2
#define cudaFree cuMemFree_v2
#endif

extern "C" {
int cudaMalloc(void **, size_t);
int cudaFree(void *);

void *take(size_t size, int, void *) {
#ifdef THROWS
  if (size == 1 << 20) throw std::logic_error("exactly one mebibyte");
#endif
  void *block = nullptr;
  if (size > 0 && cudaMalloc(&block, size) != 0) throw std::bad_alloc();
  return block;
}

void give(void *block, size_t, int, void *) { cudaFree(block); }
}
