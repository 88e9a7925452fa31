/* Times and checks a library's calls, and reports each measurement. All ranks measure together. */
#ifndef BENCH_MEASURE_H
#define BENCH_MEASURE_H

#include "library.h"

/* One measurement. `bytes` is the size of the whole buffer, as in nccl-tests. */
typedef struct cell {
    collective collective;
    covey_type type;
    size_t bytes;
    bool graph;
    bool window;
    variant variant;
} cell;

typedef struct buffers {
    void *input;
    void *output;
} buffers;

typedef struct bench {
    job job;
    const library *library;
    void *comm;
    double budget;   /* seconds of timed calls for each cell */
    size_t capacity; /* the bytes of each buffer */
    buffers plain;
    buffers window; /* allocated by the first cell that needs them */
} bench;

void measure_cells(bench *bench, const cell *cells, int cell_count);

/* Creates bench->comm, and measures the time to its first result. A library may allocate on first use, so GPU memory is
 * read after each cell's call has run once. `sharers` is how many ranks use this rank's GPU. */
void measure_creation(bench *bench, int sharers, const cell *cells, int cell_count);

#endif
