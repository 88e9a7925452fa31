/* What the tests of the relay share. Registered memory from malloc is not shared between processes. */
#ifndef COVEY_TESTS_COLLECTIVE_RELAY_CHECK_H
#define COVEY_TESTS_COLLECTIVE_RELAY_CHECK_H

#include "collective/relay_frame.h"
#include "comm_check.h"

#define FLOOD_BYTES (3 * COVEY_RELAY_OPEN_BYTES + 13) /* more than a transport holds, or a target's answers */

typedef struct relayed {
    covey_window *window;
    unsigned char *memory;
} relayed;

static inline relayed relayed_open(covey_comm *comm, size_t bytes)
{
    relayed made = {.memory = calloc(1, bytes)};
    CHECK(made.memory);
    CHECK_OK(covey_window_register(comm, made.memory, bytes, &made.window));
    CHECK(!covey_window_is_shared(made.window));
    return made;
}

/* The second flush has nothing to wait for. It shows a race detector, which cannot follow an order that passes through
 * another process, that the relay's work comes first. */
static inline void relayed_meet(covey_comm *comm, covey_window *window)
{
    CHECK_OK(covey_window_flush(window, NULL));
    CHECK_OK(covey_barrier(comm, NULL));
    CHECK_OK(covey_window_flush(window, NULL));
}

static inline void relayed_close(relayed made, covey_status expected)
{
    CHECK_STATUS(covey_window_free(made.window), expected);
    free(made.memory);
}

#endif
