// A library that leaves the file `threaded` if glibc's locks take their full cost when it is called.
#include <sys/single_threaded.h>

#include <fstream>

extern "C" {
int cudaMalloc(void **, size_t);
int cudaFree(void *);

void *take(size_t size, int, void *) {
  if (!__libc_single_threaded) static std::ofstream mark("threaded");
  void *block = nullptr;
  cudaMalloc(&block, size);
  return block;
}

void give(void *block, size_t, int, void *) { cudaFree(block); }
}
