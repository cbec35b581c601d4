// Calls allocheck's pluggable library as PyTorch does, with libc10 in the process. It aborts unless every
// failure comes as an exception with the right message. A request for 7 bytes is made during a capture.
#include <allocheck.h>
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>
#include <exception>

extern "C" void *take(size_t size, int device, cudaStream_t stream) {
  const bool captures = size == 7;
  if (captures) cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  try {
    void *block = allocheck_malloc(size, device, stream);
    if (!block || captures) std::abort();
    return block;
  } catch (const std::exception &error) {
    if (!std::strstr(error.what(), captures ? "graph capture" : "CUDA out of memory. Tried to allocate")) std::abort();
    if (cudaGraph_t graph; captures) cudaStreamEndCapture(stream, &graph);
    return nullptr;
  }
}

extern "C" void give(void *block, size_t size, int device, cudaStream_t stream) { allocheck_free(block, size, device, stream); }
