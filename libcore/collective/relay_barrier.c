/* Kernels' barriers of a team that spans hosts.
 *
 * Protocol. It is a dissemination barrier of counts, so nothing is ever reset. In round k a member tells those that
 * come 1, 2, ... RADIX - 1 times RADIX^k after it, around the team; each such distance is a *lane*. What it tells is
 * how often it has both arrived and heard from all the lanes of earlier rounds. After the last round, that count says
 * how often all members have arrived, and goes to the gate that the kernel polls.
 */
#include <stdlib.h>

#include "base/integer.h"
#include "bootstrap/layout.h"
#include "collective/gpu_board.h"
#include "collective/relay_state.h"

typedef struct team {
    const int *ranks; /* NULL if they are the members' numbers */
    int member, size, lane_count;
} team;

typedef struct barrier {
    struct barrier *next; /* among those that are unfinished */
    bool is_listed;
    int number;
    uint64_t arrived;
    struct {
        uint64_t told, heard;
    } lanes[];
} barrier;

struct covey_relay_barriers {
    team world, rail;
    barrier *unfinished;
    barrier *all[COVEY_RELAY_BARRIERS]; /* each from its first use on */
    int rail_ranks[];
};

enum { LANES_PER_ROUND = COVEY_RELAY_RADIX - 1 };

static int64_t distance_of(int lane)
{
    int64_t distance = lane % LANES_PER_ROUND + 1;
    for (int round = 0; round < lane / LANES_PER_ROUND; round++) {
        distance *= COVEY_RELAY_RADIX;
    }
    return distance;
}

static void count_lanes(team *members)
{
    while (distance_of(members->lane_count) < members->size) {
        members->lane_count++;
    }
}

/* `direction` is 1 for the rank that this one tells, and -1 for the one that it hears. */
static int rank_along(const team *members, int lane, int direction)
{
    const int member = (int)((members->member + direction * distance_of(lane) + members->size) % members->size);
    return members->ranks != NULL ? members->ranks[member] : member;
}

static const team *team_of(const covey_relay *relay, int number)
{
    return number < COVEY_DEVICE_BARRIERS ? &relay->barriers->world : &relay->barriers->rail;
}

covey_status covey_relay_barriers_open(covey_relay *relay)
{
    const covey_layout *layout = relay->layout;
    covey_relay_barriers *made = calloc(1, sizeof *made + (size_t)layout->host_count * sizeof made->rail_ranks[0]);
    if (made == NULL) {
        return covey_fail_memory();
    }
    made->world = (team){.member = relay->rank, .size = relay->size};
    made->rail.ranks = made->rail_ranks;
    for (int rank = 0; rank < relay->size; rank++) {
        if (layout->local_rank_of[rank] == layout->local_rank_of[relay->rank]) {
            made->rail.member += rank < relay->rank;
            made->rail_ranks[made->rail.size++] = rank;
        }
    }
    count_lanes(&made->world);
    count_lanes(&made->rail);
    relay->barriers = made;
    return COVEY_OK;
}

void covey_relay_barriers_close(covey_relay *relay)
{
    for (int number = 0; relay->barriers != NULL && number < COVEY_RELAY_BARRIERS; number++) {
        free(relay->barriers->all[number]);
    }
    free(relay->barriers);
}

const int *covey_relay_rail(const covey_relay *relay, int *member, int *count)
{
    *member = relay->barriers->rail.member;
    *count = relay->barriers->rail.size;
    return relay->barriers->rail_ranks;
}

/* NULL if memory ran out. */
static barrier *find(covey_relay *relay, int number)
{
    barrier **place = &relay->barriers->all[number];
    if (*place == NULL) {
        *place = calloc(1, sizeof **place + (size_t)team_of(relay, number)->lane_count * sizeof(*place)->lanes[0]);
    }
    return *place;
}

covey_status covey_relay_barriers_arrive(covey_relay *relay, int number)
{
    barrier *found = find(relay, number);
    if (found == NULL) {
        return covey_fail_memory();
    }
    found->arrived++;
    if (!found->is_listed) {
        found->is_listed = true;
        found->number = number;
        found->next = relay->barriers->unfinished;
        relay->barriers->unfinished = found;
    }
    return covey_relay_barriers_advance(relay);
}

covey_status covey_relay_barriers_accept(covey_relay *relay, int peer, const covey_relay_frame *frame)
{
    if (relay->barriers == NULL || frame->place >= (uint64_t)COVEY_RELAY_BARRIERS) {
        return covey_relay_fail_frame(relay, peer, "there is no such barrier");
    }
    const team *members = team_of(relay, (int)frame->place);
    int lane = 0;
    while (lane < members->lane_count && rank_along(members, lane, -1) != peer) {
        lane++;
    }
    barrier *found = find(relay, (int)frame->place);
    if (found == NULL) {
        return covey_fail_memory();
    }
    if (lane == members->lane_count || frame->value <= found->lanes[lane].heard) {
        return covey_relay_fail_frame(relay, peer, "it has no such turn at that barrier");
    }
    found->lanes[lane].heard = frame->value;
    return COVEY_OK;
}

/* A gate opens only for what has been told too, so a rank whose kernel has passed owes nothing and may close. */
static covey_status advance(covey_relay *relay, barrier *meeting)
{
    const team *members = team_of(relay, meeting->number);
    uint64_t tellable = 0;
    uint64_t passed = meeting->arrived;
    int awaited = COVEY_AWAITS_OWN_RANK;
    for (int lane = 0; lane < members->lane_count; lane++) {
        tellable = lane % LANES_PER_ROUND == 0 ? passed : tellable;
        if (meeting->lanes[lane].told < tellable) {
            const covey_relay_frame frame = {
                .kind = COVEY_FRAME_BARRIER, .place = (uint64_t)meeting->number, .value = tellable};
            const covey_status status = covey_relay_send(relay, rank_along(members, lane, 1), &frame);
            COVEY_TRY(status == COVEY_IN_PROGRESS ? COVEY_OK : status);
            meeting->lanes[lane].told = status == COVEY_OK ? tellable : meeting->lanes[lane].told;
        }
        if (meeting->lanes[lane].heard < passed) {
            awaited = rank_along(members, lane, -1);
        }
        passed = covey_smaller(passed, covey_smaller(meeting->lanes[lane].heard, meeting->lanes[lane].told));
    }
    covey_relay_gate *gate = covey_relay_queue_gate(relay->queue, meeting->number);
    covey_board_store(&gate->awaited, (uint64_t)awaited);
    covey_board_store(&gate->passed, passed); /* pairs with the acquire in relay_pass */
    meeting->is_listed = passed < meeting->arrived;
    return COVEY_OK;
}

covey_status covey_relay_barriers_advance(covey_relay *relay)
{
    for (barrier **place = &relay->barriers->unfinished; *place != NULL;) {
        barrier *meeting = *place;
        COVEY_TRY(advance(relay, meeting));
        if (meeting->is_listed) {
            place = &meeting->next;
        } else {
            *place = meeting->next;
        }
    }
    return COVEY_OK;
}
