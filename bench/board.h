/* How ranks agree without the library under test: through a file that all of them map. */
#ifndef BENCH_BOARD_H
#define BENCH_BOARD_H

#include <stddef.h>
#include <stdint.h>

#define BOARD_MOST_RANKS 256
#define BOARD_NOTE_BYTES 128

/* The file must be new or empty. */
void board_open(const char *path, int rank, int size);

/* `idle` is called while this rank waits, for a library that progresses only inside its own calls. */
void board_set_idle(void (*idle)(void));

void board_barrier(void);
double board_maximum(double value);
void board_broadcast(void *note, size_t bytes); /* from rank 0 */

/* A counter that all ranks add to. */
void board_count(void);
uint64_t board_counted(void);

double seconds_now(void);

#endif
