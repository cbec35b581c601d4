// A small caching allocator with PyTorch's pluggable ABI: blocks are rounded to a power of two, and a
// freed block waits in a list for its size and stream.
//
//   c++ -shared -fPIC -O2 -I impls/foreign/bridges/include examples/cpp-allocator/allocator.cpp -o liballoc.so
//   allocheck check lib:liballoc.so
//
// That folder has just enough of the CUDA headers; a real toolkit's do as well. With -DSHARE_ACROSS_STREAMS
// the lists forget their streams, which is a race that a test on one stream never shows.
#include <cuda_runtime_api.h>

#include <map>
#include <mutex>
#include <vector>

namespace {
std::mutex lock;
std::map<std::pair<cudaStream_t, size_t>, std::vector<void *>> lists;

size_t rounded(size_t size) {
  size_t power = 512;
  while (power < size) power *= 2;
  return power;
}

std::vector<void *> &list_for(size_t size, cudaStream_t stream) {
#ifdef SHARE_ACROSS_STREAMS
  stream = nullptr;
#endif
  return lists[{stream, rounded(size)}];
}

void release_all() {
  for (auto &[key, blocks] : lists)
    for (void *block : blocks) cudaFree(block);
  lists.clear();
}
}  // namespace

extern "C" {
void *my_malloc(size_t size, int, cudaStream_t stream) {
  if (size == 0 || size > size_t{1} << 62) return nullptr;
  std::lock_guard guard(lock);
  void *block = nullptr;
  if (auto &list = list_for(size, stream); !list.empty()) {
    block = list.back();
    list.pop_back();
  } else if (cudaMalloc(&block, rounded(size)) != cudaSuccess) {
    release_all();
    if (cudaMalloc(&block, rounded(size)) != cudaSuccess) return nullptr;
  }
  return block;
}

void my_free(void *block, size_t size, int, cudaStream_t stream) {
  std::lock_guard guard(lock);
  list_for(size, stream).push_back(block);
}

// Optional. With it, allocheck also checks that nothing leaks.
void my_empty_cache() {
  std::lock_guard guard(lock);
  release_all();
}
}
