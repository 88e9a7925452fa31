#include "transport/bell.h"

#include "base/os.h"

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
