/* A buffer on offer holds up no call while a peer cannot map it. */
#include <math.h>

#include "comm/region_state.h"
#include "comm_check.h"

#define COUNT ((size_t)70001)
#define BYTES (COUNT * sizeof(int32_t))

static void reduce(covey_comm *comm, int32_t *memory, int round, bool is_direct)
{
    fill_terms(comm, memory, COUNT, round);
    CHECK_OK(covey_all_reduce(comm, memory, memory, COUNT, COVEY_INT32, COVEY_SUM, NULL));
    for (size_t index = 0; index < COUNT; index++) {
        CHECK_EQUAL(memory[index], term(0, index, round) + term(1, index, round));
    }
    CHECK(covey_comm_rank(comm) == 1 || (strcmp(covey_comm_last_algorithm(comm), "host_direct") == 0) == is_direct);
}

static void offer_to_a_busy_peer(covey_comm *comm, void *context)
{
    (void)context;
    void *memory = NULL;
    covey_buffer *buffer = NULL, *dropped = NULL, *left = NULL;
    pthread_mutex_t *sweeps = &covey_regions_of(comm)->lock;
    const bool is_owner = covey_comm_rank(comm) == 0;
    CHECK_OK(covey_memory_allocate(COVEY_DEVICE_HOST, BYTES, &memory));
    if (!is_owner) {
        CHECK_OK(covey_buffer_register(comm, memory, BYTES, &buffer));
        pthread_mutex_lock(sweeps);
    }
    CHECK_OK(covey_barrier(comm, NULL));
    if (is_owner) {
        CHECK_OK(covey_buffer_offer(comm, memory, 64, &dropped));
        CHECK_OK(covey_buffer_deregister(dropped));
        CHECK_OK(covey_buffer_offer(comm, memory, BYTES, &buffer));
        CHECK_STATUS(covey_buffer_settle(buffer, 0), COVEY_IN_PROGRESS);
        CHECK_STATUS(covey_buffer_settle(buffer, 0.01), COVEY_IN_PROGRESS);
        CHECK(!covey_buffer_is_shared(buffer));
    }
    reduce(comm, memory, 0, false);
    if (!is_owner) {
        pthread_mutex_unlock(sweeps);
    }
    CHECK_OK(covey_buffer_settle(buffer, INFINITY));
    CHECK(covey_buffer_is_shared(buffer));
    reduce(comm, memory, 1, true);
    CHECK_OK(covey_buffer_offer(comm, memory, 128, &left)); /* for close to end */
    CHECK_OK(covey_memory_free(memory));
}

static void calls_stage_a_buffer_until_its_offer_is_settled(void)
{
    check_comms(CHECK_PROCESSES, 2, NULL, offer_to_a_busy_peer, NULL);
}

static void offer_odd_things(covey_comm *comm, void *context)
{
    (void)context;
    char stack[64];
    covey_buffer *buffer = NULL;
    CHECK_ERROR(covey_buffer_offer(comm, NULL, 8, &buffer), COVEY_ERROR_ARGUMENT, "buffer_offer: the memory is NULL");
    CHECK_ERROR(covey_buffer_settle(NULL, 0), COVEY_ERROR_ARGUMENT, "NULL");
    CHECK_OK(covey_buffer_offer(comm, stack, sizeof stack, &buffer));
    CHECK_ERROR(covey_buffer_settle(buffer, -1), COVEY_ERROR_ARGUMENT, "timeout");
    CHECK_OK(covey_buffer_settle(buffer, 0));
    CHECK(!covey_buffer_is_shared(buffer));
    CHECK_OK(covey_buffer_deregister(buffer));
}

static void memory_that_cannot_be_shared_is_settled_at_once(void)
{
    check_comms(CHECK_PROCESSES, 2, NULL, offer_odd_things, NULL);
}

int main(void)
{
    check_timeout(60);
    CHECK_RUN(calls_stage_a_buffer_until_its_offer_is_settled);
    CHECK_RUN(memory_that_cannot_be_shared_is_settled_at_once);
}
