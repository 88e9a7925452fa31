#include "comm/wait.h"

#include <sched.h>

#include "base/os.h"

#define MICROSECOND UINT64_C(1000)

#define SPIN_TIME (20 * MICROSECOND)
#define YIELD_TIME (500 * MICROSECOND) /* well above the time to wake a sleeper, so that one sleep causes no other */
#define SLOW_YIELD COVEY_MILLISECOND
#define LONGEST_SHYNESS (100 * COVEY_MILLISECOND)
#define SHORTEST_SLEEP (2 * COVEY_MILLISECOND)
#define SLEEP_PER_RANK                                                                            \
    (200 * MICROSECOND) /* many ranks take long to meet, and each inspects them all when it wakes \
                         */
#define LONGEST_SLEEP (100 * COVEY_MILLISECOND)

enum { POLLS_PER_CLOCK = 64, SHYNESS_PER_LOSS = 20 };

/* A sleeper takes its core back as soon as it is woken, and a thread that yielded does not. So after a slow yield, the
 * rank sleeps instead for a while. */
static void yield(covey_patience *patience, uint64_t before)
{
    sched_yield();
    const uint64_t now = covey_now();
    const uint64_t lost = now - before;
    if (lost > SLOW_YIELD) {
        patience->shy_until =
            now + (lost < LONGEST_SHYNESS / SHYNESS_PER_LOSS ? lost * SHYNESS_PER_LOSS : LONGEST_SHYNESS);
    }
}

bool covey_backoff_pause(covey_backoff *backoff, covey_patience *patience, bool shares_core)
{
    if (backoff->last_sleep != 0) {
        return false;
    }
    const bool may_spin = !shares_core && !patience->crowded;
    if (may_spin && ++backoff->polls < POLLS_PER_CLOCK) {
        covey_relax();
        return true;
    }
    backoff->polls = 0;
    const uint64_t now = covey_now();
    if (backoff->since == 0) {
        backoff->since = now;
    }
    const uint64_t waited = now - backoff->since;
    if (may_spin && waited < SPIN_TIME) {
        return true;
    }
    if (waited >= YIELD_TIME || now < patience->shy_until) {
        return false;
    }
    yield(patience, now);
    return true;
}

uint64_t covey_backoff_sleep(covey_backoff *backoff, int size)
{
    const uint64_t first = SHORTEST_SLEEP + (uint64_t)size * SLEEP_PER_RANK;
    const uint64_t doubled = backoff->last_sleep == 0 ? first : 2 * backoff->last_sleep;
    backoff->last_sleep = doubled < LONGEST_SLEEP ? doubled : LONGEST_SLEEP;
    return backoff->last_sleep;
}
