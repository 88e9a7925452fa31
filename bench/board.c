/* Protocol: `arrivals` only grows. Barrier number k is over once it reaches k * size. A rank writes its slot, passes a
 * barrier, reads the others' slots, and passes a second barrier before any slot is written again. */
#include "board.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "report.h"

#define SPIN_SECONDS 2e-3

typedef struct board_file {
    _Atomic uint64_t arrivals;
    _Atomic uint64_t counter;
    double values[BOARD_MOST_RANKS];
    unsigned char note[BOARD_NOTE_BYTES];
} board_file;

static struct {
    board_file *file;
    int rank;
    int size;
    uint64_t barriers;
    void (*idle)(void);
} board;

double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void board_open(const char *path, int rank, int size)
{
    int descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (descriptor < 0 || ftruncate(descriptor, sizeof(board_file)) != 0) {
        fail("cannot create %s: %s", path, strerror(errno));
    }
    board.file = mmap(NULL, sizeof(board_file), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (board.file == MAP_FAILED) {
        fail("cannot map %s: %s", path, strerror(errno));
    }
    close(descriptor);
    board.rank = rank;
    board.size = size;
}

void board_set_idle(void (*idle)(void))
{
    board.idle = idle;
}

void board_barrier(void)
{
    uint64_t goal = ++board.barriers * (uint64_t)board.size;
    double start = seconds_now();
    /* Releases this rank's slot; pairs with the acquiring load below. */
    atomic_fetch_add_explicit(&board.file->arrivals, 1, memory_order_release);
    while (atomic_load_explicit(&board.file->arrivals, memory_order_acquire) < goal) {
        if (board.idle) {
            board.idle();
        }
        if (seconds_now() - start < SPIN_SECONDS) {
            sched_yield();
        } else {
            usleep(50);
        }
    }
}

double board_maximum(double value)
{
    board.file->values[board.rank] = value;
    board_barrier();
    for (int rank = 0; rank < board.size; rank++) {
        if (board.file->values[rank] > value) {
            value = board.file->values[rank];
        }
    }
    board_barrier();
    return value;
}

void board_broadcast(void *note, size_t bytes)
{
    if (board.rank == 0) {
        memcpy(board.file->note, note, bytes);
    }
    board_barrier();
    memcpy(note, board.file->note, bytes);
    board_barrier();
}

void board_count(void)
{
    atomic_fetch_add(&board.file->counter, 1);
}

uint64_t board_counted(void)
{
    return atomic_load(&board.file->counter);
}
