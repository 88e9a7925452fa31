/* Which NICs serve which rank. */
#include <string.h>

#include "bootstrap/endpoint.h"
#include "bootstrap/topology.h"

void covey_topology_allow(covey_topology *topology, const char *rdma_devices)
{
    int kept = 0;
    for (int nic = 0; nic < topology->nic_count; nic++) {
        if (!topology->nics[nic].has_rdma ||
            covey_port_is_chosen(rdma_devices, topology->nics[nic].name, COVEY_ANY_PORT)) {
            topology->nics[kept++] = topology->nics[nic];
        }
    }
    topology->nic_count = kept;
}

covey_nic_set covey_topology_best_nics(const covey_topology *topology)
{
    covey_nic_set best = 0;
    for (int nic = 0; nic < topology->nic_count; nic++) {
        const covey_topology_device *mine = &topology->nics[nic];
        const covey_topology_device *leader = &topology->nics[best != 0 ? __builtin_ctz(best) : nic];
        if (mine->has_rdma != leader->has_rdma ? mine->has_rdma : mine->megabits > leader->megabits) {
            best = 1U << nic;
        } else if (mine->has_rdma == leader->has_rdma && mine->megabits == leader->megabits) {
            best |= 1U << nic;
        }
    }
    return best;
}

/* Each bridge that two devices share counts for more than their NUMA node. */
static int nearness(const covey_topology_device *gpu, const covey_topology_device *nic)
{
    int shared = 0;
    for (size_t i = 0; gpu->path[i] && gpu->path[i] == nic->path[i]; i++) {
        shared += gpu->path[i] == '/';
    }
    return 2 * shared + (gpu->numa == nic->numa);
}

/* The nearest of the candidates, and of those the one with the fewest users; or -1. */
static int find_nearest(const covey_topology *topology, int gpu, covey_nic_set candidates, const int *users)
{
    int found = -1;
    int best_score = -1;
    for (; candidates != 0; candidates &= candidates - 1) {
        const int nic = __builtin_ctz(candidates);
        const int score =
            (nearness(&topology->gpus[gpu], &topology->nics[nic]) + 1) * COVEY_TOPOLOGY_DEVICES - users[nic];
        if (score > best_score) {
            best_score = score;
            found = nic;
        }
    }
    return found;
}

/* After the first round a GPU takes only a NIC that is unused, and as near as its first: a farther one often serves
 * storage. */
void covey_topology_pair(const covey_topology *topology, covey_nic_set nics[COVEY_TOPOLOGY_DEVICES])
{
    const covey_nic_set best = covey_topology_best_nics(topology);
    int users[COVEY_TOPOLOGY_DEVICES] = {0};
    memset(nics, 0, COVEY_TOPOLOGY_DEVICES * sizeof *nics);
    for (int round = 0; round < COVEY_TOPOLOGY_NICS_A_RANK; round++) {
        for (int gpu = 0; gpu < topology->gpu_count; gpu++) {
            const int nic = find_nearest(topology, gpu, best, users);
            if (nic >= 0 && (round == 0 || users[nic] == 0)) {
                nics[gpu] |= 1U << nic;
                users[nic]++;
            }
        }
    }
}

static int find_gpu(const covey_topology *topology, const covey_topology_seat *seat)
{
    for (int gpu = 0; gpu < topology->gpu_count; gpu++) {
        if (strcmp(topology->gpus[gpu].name, seat->gpu) == 0) {
            return gpu;
        }
    }
    return seat->local_size == topology->gpu_count && seat->local_size > 0 ? seat->local_rank : -1;
}

/* Of n ranks and m NICs, NIC k starts at rank k * n / m, which is where a planner puts lane k of m. */
static covey_nic_set spread(covey_nic_set best, int local_rank, int local_size)
{
    const int count = __builtin_popcount(best);
    const bool is_shared = local_size > count;
    const int first = is_shared ? ((local_rank + 1) * count - 1) / local_size : local_rank * count / local_size;
    const int end = is_shared ? first + 1 : (local_rank + 1) * count / local_size;
    covey_nic_set own = 0;
    for (int place = 0; best != 0 && place < end && place < first + COVEY_TOPOLOGY_NICS_A_RANK; place++) {
        own |= place >= first ? 1U << __builtin_ctz(best) : 0;
        best &= best - 1;
    }
    return own;
}

covey_nic_set covey_topology_nics_of(const covey_topology *topology, const covey_topology_seat *seat)
{
    const int gpu = find_gpu(topology, seat);
    if (gpu < 0) {
        return spread(covey_topology_best_nics(topology), seat->local_rank,
                      seat->local_size > 0 ? seat->local_size : 1);
    }
    covey_nic_set nics[COVEY_TOPOLOGY_DEVICES];
    covey_topology_pair(topology, nics);
    return nics[gpu];
}

void covey_topology_write_nics(const covey_topology *topology, covey_nic_set nics, covey_writer *out)
{
    for (const char *comma = ""; nics != 0; nics &= nics - 1, comma = ",") {
        covey_write(out, "%s%s", comma, topology->nics[__builtin_ctz(nics)].name);
    }
}
