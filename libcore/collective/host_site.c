#include "collective/host_site.h"

#include "comm/call_meeting.h"
#include "comm/health.h"
#include "comm/region.h"
#include "cpu/reduce.h"

_Static_assert(COVEY_REGION_LIMIT <= UINT64_C(1) << (63 - COVEY_REGION_OFFSET_BITS),
               "references leave the top bit free");

static bool shares_process(const covey_comm *comm, int peer)
{
    return covey_comm_process_of(comm, peer) == covey_comm_process_of(comm, covey_comm_rank(comm));
}

static uint64_t find_region(const covey_comm *comm, const void *memory, size_t bytes)
{
    return covey_region_find(comm, memory, bytes, COVEY_MEMORY_HOST);
}

covey_transport_site covey_host_site(covey_comm *comm)
{
    return (covey_transport_site){
        .rank = covey_comm_rank(comm),
        .size = covey_comm_size(comm),
        .simd = covey_cpu_simd((covey_simd)covey_comm_settings(comm)->simd),
        .bells = covey_calls_of(comm)->bells,
        .health = covey_health_word(comm),
        .comm = comm,
        .check = covey_health_check,
        .shares_process = shares_process,
        .find_region = find_region,
        .resolve_region = covey_region_resolve,
    };
}
