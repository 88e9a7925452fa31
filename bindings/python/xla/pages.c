#include "pages.h"

#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "workers.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23 /* older kernels refuse it */
#endif

enum {
    PAGE_BYTES = 2 << 20,
    FRESH_PAGES = 15, /* of 32 MiB, below which malloc reuses memory */
    MOST_HELPERS = 3
};

typedef struct helper {
    covey_xla_task task; /* first, so that it leads here */
    covey_xla_pages *pages;
} helper;

struct covey_xla_pages {
    const covey_xla_call *call;
    atomic_size_t next; /* among the pages of all leaves */
    atomic_bool finished;
    sem_t returned;
    int started;
    helper helpers[MOST_HELPERS];
};

/* The huge pages inside a result that is not also the operand. A small page counts if any of it is the result's,
 * because malloc's header shifts a large block by a few bytes. */
static size_t pages_of(const covey_xla_leaf *leaf, char **first)
{
    const size_t bytes = leaf->output_count * covey_type_size(leaf->type);
    if (bytes < 2 * PAGE_BYTES || leaf->output == leaf->input) {
        return 0;
    }
    const size_t small = (size_t)getpagesize();
    const size_t before = (uintptr_t)leaf->output % small;
    char *start = (char *)leaf->output - before;
    const size_t head = -(uintptr_t)start % PAGE_BYTES;
    *first = start + head;
    return ((before + bytes + small - 1) / small * small - head) / PAGE_BYTES;
}

static bool populate(const covey_xla_call *call, size_t page)
{
    for (size_t index = 0; index < call->leaf_count; index++) {
        char *first = NULL;
        const size_t count = pages_of(&call->leaves[index], &first);
        if (page < count) { /* this changes no byte, so the collective may be writing there */
            return madvise(first + page * PAGE_BYTES, PAGE_BYTES, MADV_POPULATE_WRITE) == 0;
        }
        page -= count;
    }
    return false;
}

static void help(covey_xla_task *task)
{
    covey_xla_pages *pages = ((helper *)task)->pages;
    while (!atomic_load(&pages->finished) && populate(pages->call, atomic_fetch_add(&pages->next, 1))) {
    }
    sem_post(&pages->returned);
}

static int idle_cores(int local_ranks)
{
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) / local_ranks - 1 : 0;
}

covey_xla_pages *covey_xla_pages_prepare(const covey_xla_call *call, int local_ranks)
{
    size_t total = 0;
    for (size_t index = 0; index < call->leaf_count; index++) {
        char *first = NULL;
        const size_t count = pages_of(&call->leaves[index], &first);
        if (count) {
            madvise(first, count * PAGE_BYTES, MADV_HUGEPAGE);
        }
        total += count;
    }
    if (total < FRESH_PAGES) {
        return NULL;
    }
    const int wanted = idle_cores(local_ranks);
    covey_xla_pages *pages = wanted > 0 ? calloc(1, sizeof *pages) : NULL;
    if (!pages) {
        for (size_t page = 0; populate(call, page); page++) {
        }
        return NULL;
    }
    pages->call = call;
    sem_init(&pages->returned, 0, 0);
    for (int index = 0; index < wanted && index < MOST_HELPERS; index++) {
        pages->helpers[index] = (helper){.task.run = help, .pages = pages};
        pages->started += covey_xla_start(&pages->helpers[index].task);
    }
    return pages;
}

void covey_xla_pages_finish(covey_xla_pages *pages)
{
    if (!pages) {
        return;
    }
    atomic_store(&pages->finished, true);
    while (pages->started) {
        pages->started -= sem_wait(&pages->returned) == 0;
    }
    sem_destroy(&pages->returned);
    free(pages);
}
