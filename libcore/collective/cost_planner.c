/* Makes a planner from the settings and the topology, and has the ranks agree on what is in it. */
#include <stdlib.h>
#include <string.h>

#include "base/integer.h"
#include "base/log.h"
#include "base/parse.h"
#include "bootstrap/topology.h"
#include "collective/tuner.h"
#include "collective/tuning.h"
#include "comm/cluster.h"

#define BYTES_A_MEGABIT 125000
#define ASSUMED_NIC_MEGABITS 100000
#define ASSUMED_PCIE_MEGABITS 256000

typedef struct card {
    covey_facts facts;
    uint64_t table, nics, tuner;
} card;

/* As if a host used one NIC. */
static covey_facts facts_of(const covey_topology *topology, const covey_settings *settings,
                            covey_transport_choice transport)
{
    const covey_nic_set best = covey_topology_best_nics(topology);
    const covey_topology_device *nic = best != 0 ? &topology->nics[__builtin_ctz(best)] : NULL;
    const uint64_t stated_megabits = topology->gpu_count > 0 ? topology->gpus[0].megabits : 0;
    const uint64_t pcie_megabits = stated_megabits ? stated_megabits : ASSUMED_PCIE_MEGABITS;
    const bool has_rdma = nic && nic->has_rdma && transport != COVEY_TRANSPORT_TCP;
    const bool may_combine = settings->gpu_combine != COVEY_GPU_COMBINE_CPU;
    return (covey_facts){.nic_rate = (nic && nic->megabits ? nic->megabits : ASSUMED_NIC_MEGABITS) * BYTES_A_MEGABIT,
                         .gpu_rate =
                             (topology->nvlink_megabits ? topology->nvlink_megabits : pcie_megabits) * BYTES_A_MEGABIT,
                         .pcie_rate = pcie_megabits * BYTES_A_MEGABIT,
                         .nic_count = 1,
                         .has_rdma = has_rdma,
                         .has_nvlink = topology->nvlink_megabits > 0,
                         .may_combine_on_gpu = may_combine,
                         .has_gpu_direct = may_combine && has_rdma && transport != COVEY_TRANSPORT_PLUGIN};
}

/* A plugin gives a rank one device. Sockets to a peer take one route, whatever the rank. */
static covey_nic_set nics_of(const covey_topology *topology, const covey_facts *facts, covey_transport_choice transport,
                             const covey_topology_seat *seat)
{
    const covey_nic_set nics = facts->has_rdma ? covey_topology_nics_of(topology, seat) : 0;
    return transport == COVEY_TRANSPORT_PLUGIN ? nics & -nics : nics;
}

/* Takes a host's ranks in order. The first that has each NIC carries a lane. */
typedef struct lane_search {
    covey_nic_set taken;
    int count, fewest_nics;
    uint16_t carriers[COVEY_FACTS_CARRIERS];
} lane_search;

static void consider_rank(lane_search *search, int local_rank, covey_nic_set nics)
{
    if (nics != 0 && (nics & search->taken) == 0) {
        const int count = __builtin_popcount(nics);
        search->fewest_nics = search->count == 0 || count < search->fewest_nics ? count : search->fewest_nics;
        search->carriers[search->count++] = (uint16_t)local_rank;
        search->taken |= nics;
    }
}

static void lay_lanes(const lane_search *search, const covey_layout *layout, covey_facts *facts)
{
    if (search->count == 0) {
        return;
    }
    facts->nic_count = search->count;
    facts->nic_rate *= (uint64_t)search->fewest_nics;
    facts->carrier_count = layout->most_local == layout->fewest_local ? search->count : 0;
    memcpy(facts->carriers, search->carriers, sizeof facts->carriers);
}

/* Entries are "algorithm" or "collective:algorithm". The first kind serves the collectives that none names. */
static covey_status read_algorithms(const covey_settings *settings, uint8_t allowed[COVEY_VERB_COUNT])
{
    char list[sizeof settings->algorithm];
    memcpy(list, settings->algorithm, sizeof list);
    uint8_t for_others = 0;
    for (char *rest = list[0] && strcmp(list, "auto") != 0 ? list : NULL; rest != NULL;) {
        char *name = strsep(&rest, ",");
        const char *collective = strchr(name, ':') != NULL ? strsep(&name, ":") : NULL;
        covey_verb verb = COVEY_VERB_ALL_REDUCE;
        int pattern = 0;
        if (collective != NULL && !covey_collective_named(collective, &verb)) {
            return covey_fail(COVEY_ERROR_ARGUMENT,
                              "COVEY_ALGORITHM=%s names \"%s\", which is no collective; write as in all_reduce:tree",
                              settings->algorithm, collective);
        }
        if (!covey_parse_choice(name, covey_pattern_names, &pattern)) {
            return covey_fail(COVEY_ERROR_ARGUMENT,
                              "COVEY_ALGORITHM=%s is not one of auto, direct, ring, tree, logarithmic and butterfly, "
                              "or a list such as ring,all_reduce:tree",
                              settings->algorithm);
        }
        *(collective != NULL ? &allowed[verb] : &for_others) |= (uint8_t)(1U << pattern);
    }
    for (int verb = 0; verb < COVEY_VERB_COUNT; verb++) {
        allowed[verb] = allowed[verb] != 0 ? allowed[verb] : for_others;
    }
    return COVEY_OK;
}

static covey_status create(const covey_layout *layout, int rank, const covey_settings *settings,
                           const covey_facts *facts, covey_planner **planner)
{
    uint8_t allowed[COVEY_VERB_COUNT] = {0};
    COVEY_TRY(read_algorithms(settings, allowed));
    covey_planner *made = malloc(sizeof *made);
    if (!made) {
        return covey_fail_memory();
    }
    *made = (covey_planner){.layout = layout,
                            .rank = rank,
                            .facts = *facts,
                            .allows_any_order = settings->order == COVEY_ORDER_ANY,
                            .logs = rank == 0 && settings->log == COVEY_LOG_DEBUG};
    memcpy(made->allowed, allowed, sizeof allowed);
    const covey_status status = settings->tuning_file[0] ? covey_tuning_read(settings->tuning_file, made) : COVEY_OK;
    if (status != COVEY_OK) {
        covey_planner_close(made);
        return status;
    }
    *planner = made;
    return COVEY_OK;
}

static covey_status load_topology(const covey_settings *settings, bool has_gpu, covey_topology **topology)
{
    COVEY_TRY(covey_topology_load(settings, has_gpu, topology));
    covey_topology_allow(*topology, settings->verbs_devices);
    return COVEY_OK;
}

covey_status covey_planner_create(const covey_layout *layout, int rank, const covey_settings *settings, bool has_gpu,
                                  covey_planner **planner)
{
    covey_topology *topology = NULL;
    COVEY_TRY(load_topology(settings, has_gpu, &topology));
    const covey_transport_choice transport = (covey_transport_choice)settings->transport;
    covey_facts facts = facts_of(topology, settings, transport);
    lane_search search = {0};
    covey_topology_seat seat = {.local_size = covey_layout_local_size(layout, layout->host_of[rank])};
    for (; seat.local_rank < seat.local_size; seat.local_rank++) {
        if (has_gpu && topology->gpu_count > 0) {
            memcpy(seat.gpu, topology->gpus[seat.local_rank % topology->gpu_count].name, sizeof seat.gpu);
        }
        consider_rank(&search, seat.local_rank, nics_of(topology, &facts, transport, &seat));
    }
    free(topology);
    lay_lanes(&search, layout, &facts);
    return create(layout, rank, settings, &facts, planner);
}

static void lay_all_lanes(const covey_layout *layout, card *cards)
{
    for (int host = 0; host < layout->host_count; host++) {
        lane_search search = {0};
        for (int local = 0; local < covey_layout_local_size(layout, host); local++) {
            consider_rank(&search, local, (covey_nic_set)cards[covey_layout_rank(layout, host, local)].nics);
        }
        for (int local = 0; local < covey_layout_local_size(layout, host); local++) {
            lay_lanes(&search, layout, &cards[covey_layout_rank(layout, host, local)].facts);
        }
    }
}

static covey_facts slowest_of(const card *cards, int size)
{
    covey_facts all = cards[0].facts;
    for (int rank = 1; rank < size; rank++) {
        const covey_facts *other = &cards[rank].facts;
        all.nic_rate = covey_smaller(all.nic_rate, other->nic_rate);
        all.gpu_rate = covey_smaller(all.gpu_rate, other->gpu_rate);
        all.nic_count = other->nic_count < all.nic_count ? other->nic_count : all.nic_count;
        all.pcie_rate = covey_smaller(all.pcie_rate, other->pcie_rate);
        all.may_combine_on_gpu &= other->may_combine_on_gpu;
        all.has_gpu_direct &= other->has_gpu_direct;
        all.has_rdma &= other->has_rdma;
        all.has_nvlink &= other->has_nvlink;
        if (all.carrier_count != other->carrier_count ||
            memcmp(all.carriers, other->carriers, sizeof all.carriers) != 0) {
            all.carrier_count = 0;
        }
    }
    return all;
}

static covey_status compare_tables(const card *cards, int size)
{
    int ranks[COVEY_ERROR_MAX_RANKS];
    int count = 0;
    for (int rank = 1; rank < size && count < COVEY_ERROR_MAX_RANKS; rank++) {
        if (cards[rank].table != cards[0].table) {
            ranks[count++] = rank;
        }
    }
    if (count == 0) {
        return COVEY_OK;
    }
    char text[256];
    return covey_fail_ranks(
        COVEY_ERROR_MISMATCH, ranks, count,
        "the tuning table of %s differs from that of rank 0; give all ranks the same COVEY_TUNING_FILE",
        covey_format_ranks(text, sizeof text, ranks, count));
}

static covey_status agree(covey_comm *cluster, covey_planner *planner, covey_nic_set nics)
{
    const int size = planner->layout->size;
    const card mine = {planner->facts, covey_tuning_hash(planner), nics, covey_tuner_identity(cluster)};
    card *cards = calloc((size_t)size, sizeof *cards);
    if (!cards) {
        return covey_fail_memory();
    }
    covey_status status = covey_cluster_all_gather(cluster, &mine, sizeof mine, cards);
    if (status == COVEY_OK) {
        lay_all_lanes(planner->layout, cards);
        planner->facts = slowest_of(cards, size);
        covey_tuner_agree(cluster, &cards->tuner, sizeof *cards);
        status = compare_tables(cards, size);
    }
    free(cards);
    return status;
}

/* The one that is open, which after a fall-back is not the one that the hardware suggests. */
static covey_transport_choice transport_of(const covey_comm *cluster)
{
    const char *name = covey_comm_transport(cluster);
    return strcmp(name, "verbs") == 0    ? COVEY_TRANSPORT_VERBS
           : strcmp(name, "plugin") == 0 ? COVEY_TRANSPORT_PLUGIN
                                         : COVEY_TRANSPORT_TCP;
}

covey_status covey_planner_open(covey_comm *cluster, covey_planner **planner)
{
    const covey_settings *settings = covey_comm_settings(cluster);
    const covey_topology_seat *seat = covey_cluster_seat(cluster);
    covey_topology *topology = NULL;
    COVEY_TRY(load_topology(settings, seat->gpu[0] != '\0', &topology));
    const covey_facts facts = facts_of(topology, settings, transport_of(cluster));
    const covey_nic_set nics = nics_of(topology, &facts, transport_of(cluster), seat);
    free(topology);
    covey_planner *made = NULL;
    covey_status status = create(covey_cluster_layout(cluster), covey_comm_rank(cluster), settings, &facts, &made);
    if (!made) {
        return status;
    }
    status = agree(cluster, made, nics);
    if (status != COVEY_OK) {
        covey_planner_close(made);
        return status;
    }
    if (made->rank == 0 && settings->tuning_file[0] && made->rule_count == 0) {
        covey_log(COVEY_LOG_INFO, "%s has no row for %d ranks on %d hosts, so the cost model decides",
                  settings->tuning_file, made->layout->size, made->layout->host_count);
    }
    *planner = made;
    return COVEY_OK;
}

void covey_planner_close(covey_planner *planner)
{
    if (planner) {
        free(planner->rules);
        free(planner);
    }
}
