#include "comm/keeper.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>

#include "base/error.h"

struct covey_keeper {
    covey_keeper *newer, *older;
    uint64_t number;
    int references;
    void (*release)(void *context);
    void *context;
};

/* Guards the list, and the references of all in it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static covey_keeper *newest;
static uint64_t last_number;

static void take_lock(void)
{
    pthread_mutex_lock(&lock);
}

static void drop_lock(void)
{
    pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void prepare_for_forks(void)
{
    pthread_atfork(take_lock, drop_lock, drop_lock);
}

covey_keeper *covey_keeper_create(void (*release)(void *context), void *context)
{
    covey_keeper *keeper = malloc(sizeof *keeper);
    if (!keeper) {
        return NULL;
    }
    take_lock();
    *keeper = (covey_keeper){
        .older = newest, .number = ++last_number, .references = 1, .release = release, .context = context};
    if (newest) {
        newest->newer = keeper;
    }
    newest = keeper;
    drop_lock();
    return keeper;
}

uint64_t covey_keeper_number(const covey_keeper *keeper)
{
    return keeper ? keeper->number : 0;
}

covey_keeper *covey_keeper_find(uint64_t number)
{
    take_lock();
    covey_keeper *keeper = newest;
    while (keeper && keeper->number != number) {
        keeper = keeper->older;
    }
    if (keeper) {
        keeper->references++;
    }
    drop_lock();
    return keeper;
}

covey_keeper *covey_keeper_retain(covey_keeper *keeper)
{
    take_lock();
    keeper->references++;
    drop_lock();
    return keeper;
}

void covey_keeper_release(covey_keeper *keeper)
{
    if (!keeper) {
        return;
    }
    take_lock();
    const bool is_last = --keeper->references == 0;
    if (is_last) {
        *(keeper->newer ? &keeper->newer->older : &newest) = keeper->older;
        if (keeper->older) {
            keeper->older->newer = keeper->newer;
        }
    }
    drop_lock();
    if (is_last) {
        const covey_error earlier = *covey_error_current(); /* a failed call may be on its way out */
        keeper->release(keeper->context);
        covey_error_restore(&earlier);
        free(keeper);
    }
}
