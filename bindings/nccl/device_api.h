/* The host entry points of NCCL's device API, which NCCL declares in nccl_device/host.h. The structs that only kernels
 * and ncclDevCommCreate would read stay incomplete. */
#ifndef COVEY_NCCL_DEVICE_API_H
#define COVEY_NCCL_DEVICE_API_H

#include <stdbool.h>
#include <stdint.h>

#include "interface.h"

typedef struct ncclDevComm ncclDevComm_t;
typedef struct ncclDevCommRequirements ncclDevCommRequirements_t;
struct ncclGinOutboxHandle;
struct ncclGinInboxA2AHandle;

typedef enum { NCCL_GIN_TYPE_NONE = 0 } ncclGinType_t;
typedef enum { NCCL_GIN_CONNECTION_NONE = 0 } ncclGinConnectionType_t;
typedef enum { NCCL_CFT_TEAM_FLAT = 0, NCCL_CFT_TEAM_HIER_MULTIMEM = 1, NCCL_CFT_TEAM_HIER_LSA = 2 } ncclCftTeamMode_t;

typedef struct ncclCommProperties {
    size_t size;
    unsigned magic, version;
    int rank, nRanks, cudaDev, nvmlDev;
    bool deviceApiSupport, multimemSupport;
    ncclGinType_t ginType;
    int nLsaTeams;
    bool hostRmaSupport;
    ncclGinType_t railedGinType;
    uint64_t commHash;
    int ginMinStride;
    ncclGinConnectionType_t ginConnectionType;
    bool ginSupport[64];
    size_t devCommRuntimeVersionSize;
    bool cftSupport, cftMulticastSupport, cftCountedSupport;
} ncclCommProperties_t;

#define NCCL_COMM_PROPERTIES_INITIALIZER \
    {.size = sizeof(ncclCommProperties_t), .magic = NCCL_API_MAGIC, .version = NCCL_VERSION_CODE}

typedef struct ncclTeam {
    int nRanks, rank, stride;
} ncclTeam_t;

typedef struct ncclMultimemHandle {
    void *mcBasePtr;
} ncclMultimemHandle_t;

typedef struct ncclDevResourceRequirements {
    struct ncclDevResourceRequirements *next;
    size_t bufferSize, bufferAlign;
    uint32_t *outBufferHandle;
    int ginSignalCount, ginCounterCount;
    uint32_t *outGinSignalStart, *outGinCounterStart;
} ncclDevResourceRequirements_t;

typedef struct ncclLsaBarrierHandle {
    uint32_t bufHandle;
    int nBarriers;
} ncclLsaBarrierHandle_t;

typedef struct ncclGinBarrierHandle {
    uint32_t signal0, unused;
} ncclGinBarrierHandle_t;

typedef struct ncclLLA2AHandle {
    uint32_t bufHandle, nSlots;
} ncclLLA2AHandle_t;

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t *properties);
ncclResult_t ncclDevCommCreate(ncclComm_t comm, const ncclDevCommRequirements_t *requirements, ncclDevComm_t *made);
ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const ncclDevComm_t *made);

ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer, void **pointer);
ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int member, void **pointer);
ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t window, size_t offset, void **pointer);
ncclResult_t ncclGetMultimemDevicePointer(ncclWindow_t window, size_t offset, ncclMultimemHandle_t multimem,
                                          void **pointer);
ncclResult_t ncclGetMultimemDeviceLeInfo(ncclWindow_t window, size_t offset, uint32_t *endpoint,
                                         size_t *endpoint_offset);
ncclResult_t ncclGetCftDeviceLeInfo(ncclWindow_t window, size_t offset, int member, ncclTeam_t team, uint32_t *endpoint,
                                    size_t *endpoint_offset);
ncclResult_t ncclGetPeerDeviceLeInfo(ncclWindow_t window, size_t offset, int peer, uint32_t *endpoint,
                                     size_t *endpoint_offset);

ncclTeam_t ncclTeamWorld(ncclComm_t comm);
ncclTeam_t ncclTeamLsa(ncclComm_t comm);
ncclTeam_t ncclTeamRail(ncclComm_t comm);
ncclTeam_t ncclTeamCft(ncclComm_t comm, ncclCftTeamMode_t mode);
ncclTeam_t ncclTeamCftMultimem(ncclComm_t comm);
int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int member);
int ncclTeamRankToLsa(ncclComm_t comm, ncclTeam_t team, int member);

ncclResult_t ncclLsaBarrierCreateRequirement(ncclTeam_t team, int barriers, ncclLsaBarrierHandle_t *handle,
                                             ncclDevResourceRequirements_t *needs);
ncclResult_t ncclGinBarrierCreateRequirement(ncclComm_t comm, ncclTeam_t team, int barriers,
                                             ncclGinBarrierHandle_t *handle, ncclDevResourceRequirements_t *needs);
int ncclLLA2ACalcSlots(int elements, int element_bytes);
ncclResult_t ncclLLA2ACreateRequirement(int blocks, int slots, ncclLLA2AHandle_t *handle,
                                        ncclDevResourceRequirements_t *needs);
ncclResult_t ncclGinOutboxCreateRequirement(int blocks, int size_log2, struct ncclGinOutboxHandle *handle,
                                            ncclDevResourceRequirements_t *needs);
ncclResult_t ncclGinInboxA2ACreateRequirement(ncclTeam_t team, int blocks, int size_log2,
                                              struct ncclGinInboxA2AHandle *handle,
                                              ncclDevResourceRequirements_t *needs);

#endif
