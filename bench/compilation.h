/* Times a small kernel's way from source to the GPU, through whatever the cache holds. */
#ifndef BENCH_COMPILATION_H
#define BENCH_COMPILATION_H

/* `memory` is a page on the GPU `device`, through which the kernels are checked. */
void compilation_measure(int device, void *memory);

#endif
