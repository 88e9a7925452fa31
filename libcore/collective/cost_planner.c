/* Makes a planner from the settings and the topology, and has the ranks agree on what is in it. */
#include <stdlib.h>
#include <string.h>

#include "base/integer.h"
#include "base/log.h"
#include "base/parse.h"
#include "bootstrap/topology.h"
#include "collective/tuning.h"
#include "comm/cluster.h"

#define BYTES_A_MEGABIT 125000
#define ASSUMED_NIC_MEGABITS 100000
#define ASSUMED_GPU_MEGABITS 256000

typedef struct card {
    covey_facts facts;
    uint64_t table;
} card;

/* Local rank i is taken to have GPU i, which is so when a job fills its hosts. */
static void find_carriers(const covey_topology *topology, int local_size, covey_facts *facts)
{
    int nearest[COVEY_TOPOLOGY_DEVICES];
    bool is_taken[COVEY_TOPOLOGY_DEVICES] = {false};
    covey_topology_pair(topology, nearest);
    for (int gpu = 0; local_size == topology->gpu_count && gpu < local_size; gpu++) {
        if (nearest[gpu] >= 0 && !is_taken[nearest[gpu]]) {
            is_taken[nearest[gpu]] = true;
            facts->carriers[facts->carrier_count++] = (uint16_t)gpu;
        }
    }
}

static covey_facts facts_of(const covey_topology *topology, const covey_settings *settings, int local_size)
{
    covey_facts facts = {.nic_count = 0};
    uint64_t nic_megabits = 0;
    for (int nic = 0; nic < topology->nic_count; nic++) {
        if (covey_topology_nic_is_best(topology, nic)) {
            nic_megabits = topology->nics[nic].megabits;
            facts.has_rdma = topology->nics[nic].has_rdma && settings->transport != COVEY_TRANSPORT_TCP;
            facts.nic_count++;
        }
    }
    const uint64_t pcie_megabits = topology->gpu_count > 0 ? topology->gpus[0].megabits : 0;
    const uint64_t gpu_megabits = topology->nvlink_megabits ? topology->nvlink_megabits : pcie_megabits;
    facts.nic_rate = (nic_megabits ? nic_megabits : ASSUMED_NIC_MEGABITS) * BYTES_A_MEGABIT;
    facts.gpu_rate = (gpu_megabits ? gpu_megabits : ASSUMED_GPU_MEGABITS) * BYTES_A_MEGABIT;
    facts.has_nvlink = topology->nvlink_megabits > 0;
    if (facts.has_rdma) {
        find_carriers(topology, local_size, &facts);
    } else {
        facts.nic_count = 1; /* sockets to a peer take one route */
    }
    return facts;
}

covey_status covey_planner_create(const covey_layout *layout, int rank, const covey_settings *settings, bool has_gpu,
                                  covey_planner **planner)
{
    int forced = -1;
    if (settings->algorithm[0] && strcmp(settings->algorithm, "auto") != 0 &&
        !covey_parse_choice(settings->algorithm, covey_pattern_names, &forced)) {
        return covey_fail(COVEY_ERROR_ARGUMENT,
                          "COVEY_ALGORITHM=%s is not one of auto, direct, ring, tree, logarithmic and butterfly",
                          settings->algorithm);
    }
    covey_topology *topology = NULL;
    COVEY_TRY(covey_topology_load(settings, has_gpu, &topology));
    const covey_facts facts = facts_of(topology, settings, covey_layout_local_size(layout, layout->host_of[rank]));
    free(topology);
    covey_planner *made = malloc(sizeof *made);
    if (!made) {
        return covey_fail_memory();
    }
    *made = (covey_planner){.layout = layout,
                            .rank = rank,
                            .facts = facts,
                            .allows_any_order = settings->order == COVEY_ORDER_ANY,
                            .logs = rank == 0 && settings->log >= COVEY_LOG_DEBUG,
                            .forced = forced + 1};
    if (layout->most_local != layout->fewest_local) {
        made->facts.carrier_count = 0;
    }
    const covey_status status = settings->tuning_file[0] ? covey_tuning_read(settings->tuning_file, made) : COVEY_OK;
    if (status != COVEY_OK) {
        covey_planner_close(made);
        return status;
    }
    *planner = made;
    return COVEY_OK;
}

static covey_facts slowest_of(const card *cards, int size)
{
    covey_facts all = cards[0].facts;
    for (int rank = 1; rank < size; rank++) {
        const covey_facts *other = &cards[rank].facts;
        all.nic_rate = covey_smaller(all.nic_rate, other->nic_rate);
        all.gpu_rate = covey_smaller(all.gpu_rate, other->gpu_rate);
        all.nic_count = other->nic_count < all.nic_count ? other->nic_count : all.nic_count;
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

static covey_status agree(covey_comm *cluster, covey_planner *planner)
{
    const int size = planner->layout->size;
    const card mine = {planner->facts, covey_tuning_hash(planner)};
    card *cards = calloc((size_t)size, sizeof *cards);
    if (!cards) {
        return covey_fail_memory();
    }
    covey_status status = covey_cluster_all_gather(cluster, &mine, sizeof mine, cards);
    if (status == COVEY_OK) {
        planner->facts = slowest_of(cards, size);
        status = compare_tables(cards, size);
    }
    free(cards);
    return status;
}

covey_status covey_planner_open(covey_comm *cluster, covey_planner **planner)
{
    const covey_settings *settings = covey_comm_settings(cluster);
    covey_planner *made = NULL;
    covey_status status = covey_planner_create(covey_cluster_layout(cluster), covey_comm_rank(cluster), settings,
                                               covey_comm_device(cluster) >= 0, &made);
    if (!made) {
        return status;
    }
    status = agree(cluster, made);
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
