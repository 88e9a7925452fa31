/* The device API's teams. A team of no ranks, or the rank -1, is the answer for a communicator that is not ready. */
#include "comm.h"
#include "device_api.h"

static int common_divisor(int a, int b)
{
    while (b != 0) {
        const int rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

/* Load-store teams are runs of ranks, all of one length, so that length divides every place where the host changes. */
static int lsa_size(ncclComm_t comm)
{
    int size = comm->size;
    for (int rank = 1; rank < comm->size; rank++) {
        if (covey_comm_host_of(comm->core, rank) != covey_comm_host_of(comm->core, rank - 1)) {
            size = common_divisor(size, rank);
        }
    }
    return size;
}

static bool is_ready(ncclComm_t comm, const char *function)
{
    return nccl_comm_check_ready(comm, function) == ncclSuccess;
}

ncclTeam_t ncclTeamWorld(ncclComm_t comm)
{
    return is_ready(comm, __func__) ? (ncclTeam_t){comm->size, comm->rank, 1} : (ncclTeam_t){0};
}
NCCL_EXPORT(ncclTeamWorld);

ncclTeam_t ncclTeamLsa(ncclComm_t comm)
{
    const int size = is_ready(comm, __func__) ? lsa_size(comm) : 0;
    return size > 0 ? (ncclTeam_t){size, comm->rank % size, 1} : (ncclTeam_t){0};
}
NCCL_EXPORT(ncclTeamLsa);

ncclTeam_t ncclTeamRail(ncclComm_t comm)
{
    const int stride = is_ready(comm, __func__) ? lsa_size(comm) : 0;
    return stride > 0 ? (ncclTeam_t){comm->size / stride, comm->rank / stride, stride} : (ncclTeam_t){0};
}
NCCL_EXPORT(ncclTeamRail);

/* Covey has no logical endpoints, so in these two a rank is alone. */
ncclTeam_t ncclTeamCft(ncclComm_t comm, ncclCftTeamMode_t mode)
{
    (void)mode;
    return is_ready(comm, __func__) ? (ncclTeam_t){1, 0, 1} : (ncclTeam_t){0};
}
NCCL_EXPORT(ncclTeamCft);

ncclTeam_t ncclTeamCftMultimem(ncclComm_t comm)
{
    return ncclTeamCft(comm, NCCL_CFT_TEAM_FLAT);
}
NCCL_EXPORT(ncclTeamCftMultimem);

static int move(ncclTeam_t within, ncclTeam_t team, int member)
{
    return within.nRanks > 0 ? (int)(within.rank + team.stride * ((int64_t)member - team.rank)) : -1;
}

int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int member)
{
    return move(ncclTeamWorld(comm), team, member);
}
NCCL_EXPORT(ncclTeamRankToWorld);

int ncclTeamRankToLsa(ncclComm_t comm, ncclTeam_t team, int member)
{
    return move(ncclTeamLsa(comm), team, member);
}
NCCL_EXPORT(ncclTeamRankToLsa);
