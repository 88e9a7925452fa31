/* The memory under test: the host's, or after device_open_gpu a GPU's, with one stream that orders all work. */
#ifndef BENCH_DEVICE_H
#define BENCH_DEVICE_H

#include <stdbool.h>
#include <stddef.h>

/* Loads the driver and names a GPU, without making a context. The string is static. */
const char *device_gpu_name(int ordinal);

void device_open_gpu(int ordinal);
bool device_uses_mps(void);
void *device_stream(void);
size_t device_free_bytes(void); /* of the whole GPU; 0 on the host */

void *device_allocate(size_t bytes);
void device_free(void *memory);
void device_synchronize(void);
void device_copy(void *to, const void *from, size_t bytes);
void device_poison(void *memory, size_t bytes);

/* Fills memory with, or compares it to, `period` bytes of host memory repeated end to end. */
void device_fill(void *memory, size_t bytes, const void *pattern, size_t period);
bool device_matches(const void *memory, size_t bytes, const void *pattern, size_t period);

/* One CUDA graph at a time. */
void device_capture_begin(void);
void device_capture_end(void);
void device_graph_launch(void);
void device_graph_free(void);

#endif
