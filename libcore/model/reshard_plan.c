#include "model/reshard_plan.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/integer.h"

#define NOBODY (-1)
#define LEAST_SHARE (16 << 10) /* for fewer bytes, one more sender costs more than it saves */

enum { SOURCE, TARGET };

/* A rank's place in one of the two meshes. */
typedef struct seat {
    covey_shard shard; /* its index is NOBODY outside the mesh */
    int member;
    int next_replica; /* the ranks that hold the shard form a ring */
    int local_replica, local_replicas;
} seat;

typedef struct party {
    seat seats[2];
    int host;
    int next_on_host; /* the ranks of a host form a ring too */
    bool relays;
} party;

struct covey_reshard_plan {
    covey_reshard_buffers buffers;
    covey_reshard_summary summary;
    uint64_t element_bytes;
    int size;
    party parties[];
};

static void fill(int *numbers, int count, int value)
{
    for (int index = 0; index < count; index++) {
        numbers[index] = value;
    }
}

/* Puts `rank` in the ring whose first rank is *head. `link` finds a rank's pointer to the next. */
static void join_ring(covey_reshard_plan *plan, int rank, int *head, int *(*link)(party *))
{
    *head = *head == NOBODY ? rank : *head;
    *link(&plan->parties[rank]) = *link(&plan->parties[*head]);
    *link(&plan->parties[*head]) = rank;
}

static int *host_link(party *of)
{
    return &of->next_on_host;
}

static int *replica_link(party *of)
{
    return &of->seats[SOURCE].next_replica;
}

static uint64_t bytes_of(const covey_reshard_plan *plan, const covey_box *box)
{
    return covey_box_count(box) * plan->element_bytes;
}

/* Returns the bytes of the largest shard. */
static uint64_t seat_members(covey_reshard_plan *plan, int side, const covey_sharding *sharding, const covey_box *whole)
{
    uint64_t most = 0;
    const int members = covey_sharding_members(sharding);
    for (int member = 0; member < members; member++) {
        seat *place = &plan->parties[sharding->ranks[member]].seats[side];
        place->shard = covey_sharding_shard(sharding, whole, member);
        place->member = member;
        most = covey_larger(most, bytes_of(plan, &place->shard.box));
    }
    return most;
}

static void count_local_replicas(covey_reshard_plan *plan, int side, int rank)
{
    seat *own = &plan->parties[rank].seats[side];
    int other = rank;
    do {
        if (plan->parties[other].seats[side].shard.index == own->shard.index) {
            own->local_replica += other < rank;
            own->local_replicas++;
        }
        other = plan->parties[other].next_on_host;
    } while (other != rank);
}

static bool needs_other_hosts(const covey_reshard_plan *plan, int rank)
{
    const covey_box *wanted = &plan->parties[rank].seats[TARGET].shard.box;
    uint64_t found = 0;
    int other = rank;
    do {
        const seat *holder = &plan->parties[other].seats[SOURCE];
        if (holder->shard.index != NOBODY && holder->local_replica == 0) {
            const covey_box both = covey_box_intersect(&holder->shard.box, wanted);
            found += covey_box_count(&both);
        }
        other = plan->parties[other].next_on_host;
    } while (other != rank);
    return found < covey_box_count(wanted);
}

static void link_parties(covey_reshard_plan *plan, int *heads)
{
    fill(heads, plan->size, NOBODY);
    for (int rank = 0; rank < plan->size; rank++) {
        join_ring(plan, rank, &heads[plan->parties[rank].host], host_link);
    }
    fill(heads, plan->size, NOBODY);
    for (int rank = 0; rank < plan->size; rank++) {
        const int shard = plan->parties[rank].seats[SOURCE].shard.index;
        if (shard != NOBODY) {
            join_ring(plan, rank, &heads[shard], replica_link);
        }
        count_local_replicas(plan, SOURCE, rank);
        count_local_replicas(plan, TARGET, rank);
    }
}

static void find_relayers(covey_reshard_plan *plan)
{
    for (int rank = 0; rank < plan->size; rank++) {
        const seat *wanted = &plan->parties[rank].seats[TARGET];
        if (wanted->shard.index != NOBODY && wanted->local_replicas > 1 && needs_other_hosts(plan, rank)) {
            plan->parties[rank].relays = true;
            if (wanted->local_replicas > plan->summary.most_relayers) {
                plan->summary.most_relayers = wanted->local_replicas;
            }
        }
    }
}

covey_status covey_reshard_plan_create(const covey_comm *comm, const covey_reshard_buffers *buffers,
                                       const covey_box *whole, const covey_sharding *source,
                                       const covey_sharding *target, covey_reshard_plan **plan, size_t *bytes)
{
    const int size = covey_comm_size(comm);
    *bytes = sizeof(covey_reshard_plan) + (size_t)size * sizeof(party);
    covey_reshard_plan *made = calloc(1, *bytes + (size_t)size * sizeof(int)); /* with room for link_parties */
    if (made == NULL) {
        return covey_fail_memory();
    }
    made->size = size;
    made->buffers = *buffers;
    made->element_bytes = covey_type_size(buffers->type);
    for (int rank = 0; rank < size; rank++) {
        party *each = &made->parties[rank];
        each->host = covey_comm_host_of(comm, rank);
        each->seats[SOURCE].shard.index = each->seats[TARGET].shard.index = NOBODY;
    }
    made->summary = (covey_reshard_summary){.most_held = seat_members(made, SOURCE, source, whole),
                                            .most_wanted = seat_members(made, TARGET, target, whole),
                                            .source_replicas = covey_sharding_replicas(source),
                                            .target_replicas = covey_sharding_replicas(target),
                                            .most_relayers = 1};
    link_parties(made, (int *)&made->parties[size]);
    if (covey_comm_host_count(comm) > 1) {
        find_relayers(made);
    }
    *plan = made;
    return COVEY_OK;
}

const covey_reshard_buffers *covey_reshard_plan_buffers(const covey_reshard_plan *plan)
{
    return &plan->buffers;
}

const covey_reshard_summary *covey_reshard_plan_summary(const covey_reshard_plan *plan)
{
    return &plan->summary;
}

static bool has_replica_on(const covey_reshard_plan *plan, int holder, int host)
{
    int rank = holder;
    do {
        if (plan->parties[rank].host == host) {
            return true;
        }
        rank = plan->parties[rank].seats[SOURCE].next_replica;
    } while (rank != holder);
    return false;
}

/* The part of its output that a relayer fetches itself. */
static covey_route portion_of(const covey_reshard_plan *plan, const seat *wanted)
{
    covey_route portion = {.bytes = bytes_of(plan, &wanted->shard.box)};
    covey_route_divide(&portion, (uint64_t)wanted->local_replica, (uint64_t)wanted->local_replicas);
    return portion;
}

/* Keeps what the holder `index` of `count` sends. If not all are needed, each receiver starts at another. */
static void share_sending(covey_route *route, int index, int count, int receiving_member)
{
    const uint64_t holders = (uint64_t)count;
    const uint64_t shares = covey_smaller(holders, covey_larger(route->bytes / LEAST_SHARE, 1));
    const uint64_t share = ((uint64_t)index + holders - (uint64_t)receiving_member * shares % holders) % holders;
    if (share < shares) {
        covey_route_divide(route, share, shares);
    } else {
        route->bytes = 0;
    }
}

covey_route covey_reshard_plan_fetch(const covey_reshard_plan *plan, int sender, int receiver)
{
    const party *from = &plan->parties[sender];
    const party *to = &plan->parties[receiver];
    const seat *held = &from->seats[SOURCE];
    const seat *wanted = &to->seats[TARGET];
    const bool holds_it_too = sender != receiver && to->seats[SOURCE].shard.index == held->shard.index;
    if (held->shard.index == NOBODY || wanted->shard.index == NOBODY || holds_it_too) {
        return (covey_route){0};
    }
    covey_route route = covey_route_between(&held->shard.box, &wanted->shard.box, plan->element_bytes);
    if (to->relays) {
        const covey_route portion = portion_of(plan, wanted);
        covey_route_clip(&route, portion.first, portion.first + portion.bytes);
    }
    if (route.bytes == 0 || sender == receiver) {
        return route;
    }
    if (from->host == to->host) {
        share_sending(&route, held->local_replica, held->local_replicas, wanted->member);
    } else if (has_replica_on(plan, sender, to->host)) {
        route.bytes = 0;
    } else {
        share_sending(&route, held->shard.replica, plan->summary.source_replicas, wanted->member);
    }
    return route;
}

covey_route covey_reshard_plan_relay(const covey_reshard_plan *plan, int sender, int receiver)
{
    const party *from = &plan->parties[sender];
    const party *to = &plan->parties[receiver];
    if (!from->relays || sender == receiver || from->host != to->host ||
        from->seats[TARGET].shard.index != to->seats[TARGET].shard.index) {
        return (covey_route){0};
    }
    return portion_of(plan, &from->seats[TARGET]);
}
