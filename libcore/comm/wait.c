#include "comm/wait.h"

#include <sched.h>

#include "base/os.h"

#define MICROSECOND UINT64_C(1000)

#define SPIN_TIME (20 * MICROSECOND)
#define YIELD_TIME (500 * MICROSECOND) /* well above the time to wake a sleeper, so that one sleep causes no other */
#define SLOW_YIELD COVEY_MILLISECOND
#define LONGEST_SHYNESS (100 * COVEY_MILLISECOND)
#define SHORTEST_SLEEP (2 * COVEY_MILLISECOND)
#define LONGEST_SLEEP (100 * COVEY_MILLISECOND)

enum { POLLS_PER_CLOCK = 64, SHYNESS_PER_LOSS = 20 };

uint32_t covey_bell_arm(covey_bells *bells, int rank, uint32_t interest, uint64_t stamp)
{
    covey_bell *bell = &bells->of[rank];
    const uint32_t heard = atomic_load(&bell->rings);
    atomic_store_explicit(&bell->stamp, stamp, memory_order_relaxed);
    atomic_fetch_add(&bells->armed, 1);
    if (atomic_exchange(&bell->interest, interest) != 0) {
        atomic_fetch_sub(&bells->armed, 1);
    }
    covey_fence(); /* pairs with the fences in covey_bell_notify and covey_meeting_poll */
    return heard;
}

void covey_bell_sleep(covey_bells *bells, int rank, uint32_t heard, uint64_t duration)
{
    covey_futex_wait(&bells->of[rank].rings, heard, duration);
}

static bool take_interest(covey_bells *bells, int rank)
{
    if (atomic_exchange(&bells->of[rank].interest, 0) == 0) {
        return false;
    }
    atomic_fetch_sub(&bells->armed, 1);
    return true;
}

void covey_bell_disarm(covey_bells *bells, int rank)
{
    take_interest(bells, rank);
}

void covey_bell_claim(covey_bells *bells, int rank)
{
    if (take_interest(bells, rank)) {
        covey_bell_ring(bells, rank);
    }
}

void covey_bell_ring(covey_bells *bells, int rank)
{
    atomic_fetch_add(&bells->of[rank].rings, 1);
    covey_futex_wake(&bells->of[rank].rings);
}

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

uint64_t covey_backoff_sleep(covey_backoff *backoff)
{
    const uint64_t doubled = backoff->last_sleep == 0 ? SHORTEST_SLEEP : 2 * backoff->last_sleep;
    backoff->last_sleep = doubled < LONGEST_SLEEP ? doubled : LONGEST_SLEEP;
    return backoff->last_sleep;
}
