/* The symbols that allocheck looks for in a shared library (`allocheck check lib:PATH`).
 *
 * Only the first two are required, and they may have any names. Each of the others unlocks more ops
 * or checks. It may be named as here, or with the prefix of the library's own allocation function:
 * `my_record_stream` beside `my_malloc`. A stream is a `cudaStream_t`. */
#ifndef ALLOCHECK_H
#define ALLOCHECK_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct CUstream_st *allocheck_stream;

/* PyTorch's pluggable-allocator ABI. A null result means out of memory, and so does an exception
 * that is a std::bad_alloc or says "out of memory". So does any other, if the driver has just
 * refused a call or the request is larger than what the GPU has free. */
void *allocheck_malloc(size_t size, int device, allocheck_stream stream);
void allocheck_free(void *block, size_t size, int device, allocheck_stream stream);

/* The hooks that PyTorch's `set_record_stream_fn` and `set_reset_fn` take. */
void allocheck_record_stream(void *block, allocheck_stream stream);
void allocheck_empty_cache(void);

/* Fills in the counters that are kept, and leaves the others as they are. */
typedef struct {
  uint64_t requested, allocated, active, reserved, inactive_split, allocations, retries, ooms;
} allocheck_counter_values;
void allocheck_counters(allocheck_counter_values *counters);

/* The whole size of a live block. */
size_t allocheck_block_size(void *block);

/* What every address is a multiple of; 256 if this is missing. */
size_t allocheck_alignment(void);

/* The message of the last failed request on this thread. */
const char *allocheck_last_error(void);

/* Called once before the first request, with the claimed policy, its settings alone, and the most
 * bytes that may be reserved (UINT64_MAX for no limit). With it, settings and limits are drawn. */
void allocheck_configure(const char *policy, const char *settings, uint64_t limit);

/* Exiting with this status, with the reason on standard error, means that the case cannot be run. */
#define ALLOCHECK_CANNOT_RUN 86

/* Applies a settings string between requests. */
void allocheck_reconfigure(const char *settings);

/* Reports each segment, followed by its blocks in address order. This promises that free neighbours
 * are merged and that a segment serves only its own stream. */
enum { ALLOCHECK_LIVE, ALLOCHECK_PENDING, ALLOCHECK_FREE, ALLOCHECK_UNMAPPED };
typedef struct {
  uint64_t address, size;
  allocheck_stream stream;
  uint32_t pool, is_small, is_expandable;
} allocheck_segment;
void allocheck_layout(void *context, void (*segment)(void *context, const allocheck_segment *),
                      void (*block)(void *context, uint64_t size, uint32_t state));

/* Private pools, numbered from 1. `stream` matters only to a capture. */
enum { ALLOCHECK_RETAIN, ALLOCHECK_NO_SPLIT, ALLOCHECK_USE_ON_OOM, ALLOCHECK_ENTER,
       ALLOCHECK_CAPTURE, ALLOCHECK_CLOSE, ALLOCHECK_RELEASE, ALLOCHECK_SWEEP };
void allocheck_pool(uint32_t pool, uint32_t op, allocheck_stream stream);

/* PyTorch's `memory_stats()`. A gauge by pool is all, small, large. */
typedef struct { int64_t current, peak, allocated, freed; } allocheck_gauge;
typedef struct {
  allocheck_gauge allocation[3], allocated_bytes[3], active[3], active_bytes[3], requested_bytes[3],
      segment[3], reserved_bytes[3], inactive_split[3], inactive_split_bytes[3];
  allocheck_gauge oversize_allocations, oversize_segments;
  int64_t num_device_alloc, num_device_free, num_alloc_retries, num_ooms, num_sync_all_streams,
      max_split_size;
} allocheck_stats;
void allocheck_memory_stats(allocheck_stats *stats);

#ifdef __cplusplus
}
#endif
#endif
