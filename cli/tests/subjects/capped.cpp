// A library that holds at most 256 MiB, and says so with an exception, as PyTorch wants to hear of it.
// -DWORDS makes that a runtime_error in place of a class derived from bad_alloc.
#include <cuda_runtime_api.h>

#include <new>
#include <stdexcept>

struct Tag { virtual ~Tag() = default; };
struct PoolIsFull : Tag, std::bad_alloc {};

static size_t room = 256 << 20;

extern "C" void *my_malloc(size_t size, int, cudaStream_t) {
  void *block = nullptr;
  if (size > room || cudaMalloc(&block, size) != cudaSuccess) {
#ifdef WORDS
    throw std::runtime_error("The pool is Out Of Memory");
#else
    throw PoolIsFull();
#endif
  }
  room -= size;
  return block;
}

extern "C" void my_free(void *block, size_t size, int, cudaStream_t) {
  room += size;
  cudaFree(block);
}
