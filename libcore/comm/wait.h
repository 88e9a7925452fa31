/* How a rank waits on the host: it spins briefly, yields, and then sleeps on its bell. */
#ifndef COVEY_COMM_WAIT_H
#define COVEY_COMM_WAIT_H

#include "transport/bell.h"

/* What a rank has learnt about its cores. It outlives each wait. */
typedef struct covey_patience {
    bool crowded;
    uint64_t shy_until; /* until then, yielding is believed to hand the core to a stranger for a whole time slice */
} covey_patience;

/* One stretch of waiting without progress. It starts as zeroes. */
typedef struct covey_backoff {
    uint32_t polls;
    uint64_t since;
    uint64_t last_sleep;
} covey_backoff;

/* Lets a moment pass and returns true, or returns false once it is time to sleep. A thread that `shares_core` with the
 * one it waits for does not spin. */
bool covey_backoff_pause(covey_backoff *backoff, covey_patience *patience, bool shares_core);

/* How long the next sleep may last. It grows, so that mistakes are found fast and a long wait costs nothing. */
uint64_t covey_backoff_sleep(covey_backoff *backoff, int size);

#endif
