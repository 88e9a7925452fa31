/* NCCL's device API is compiled into its callers, and reads structures of NCCL's own, so it cannot run on Covey. This
 * answers as NCCL does on a machine that lacks it: the properties say so, which is what clients ask before they choose
 * a path, ncclDevCommCreate gives ncclInvalidUsage, and multicast pointers are NULL. */
#include "device_api.h"

#include <string.h>

#include "group.h"
#include "one_sided.h"
#include "window.h"

#define OLDEST_PROPERTIES_BYTES (offsetof(ncclCommProperties_t, multimemSupport) + sizeof(bool))

static ncclResult_t refuse(ncclResult_t result, const char *function)
{
    return nccl_fail(result,
                     "%s: this libnccl.so.2 is Covey's, which does not support NCCL's device API; check "
                     "deviceApiSupport in ncclCommQueryProperties and use the host API, or write the kernel with "
                     "Covey's device library (covey_device.h, docs/device-library.md)",
                     function);
}

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t *properties)
{
    NCCL_TRY(nccl_comm_check_ready(comm, __func__));
    NCCL_TRY(nccl_check_pointer(properties, __func__, "props"));
    if (properties->magic != NCCL_API_MAGIC || properties->size < OLDEST_PROPERTIES_BYTES) {
        return nccl_fail(ncclInvalidUsage, "%s: props is not initialised; use NCCL_COMM_PROPERTIES_INITIALIZER",
                         __func__);
    }
    ncclCommProperties_t all;
    memset(&all, 0, sizeof all); /* the padding too: 2.29.2 had its ginType there */
    all.size = properties->size;
    all.magic = properties->magic;
    all.version = properties->version;
    all.rank = comm->rank;
    all.nRanks = comm->size;
    all.cudaDev = comm->device;
    NCCL_TRY(nccl_from_core(__func__, covey_gpu_nvml_index(comm->device, &all.nvmlDev)));
    all.nLsaTeams = ncclTeamRail(comm).nRanks;
    all.hostRmaSupport = nccl_one_sided_is_enabled(comm);
    all.commHash = comm->hash;
    memcpy(properties, &all, all.size < sizeof all ? all.size : sizeof all);
    return ncclSuccess;
}
NCCL_EXPORT(ncclCommQueryProperties);

ncclResult_t ncclDevCommCreate(ncclComm_t comm, const ncclDevCommRequirements_t *requirements, ncclDevComm_t *made)
{
    (void)made;
    NCCL_TRY(nccl_comm_check(comm, __func__));
    NCCL_TRY(nccl_check_pointer(requirements, __func__, "reqs"));
    return nccl_group_note(refuse(ncclInvalidUsage, __func__));
}
NCCL_EXPORT(ncclDevCommCreate);

/* A client's clean-up may run although the creation failed, and there is nothing to free. */
ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const ncclDevComm_t *made)
{
    NCCL_TRY(nccl_comm_check(comm, __func__));
    return nccl_check_pointer(made, __func__, "devComm");
}
NCCL_EXPORT(ncclDevCommDestroy);

/* ---- Pointers -------------------------------------------------------------------------------------------------- */

static ncclResult_t begin_query(const char *function, ncclWindow_t window, void **pointer, nccl_window_view *view)
{
    NCCL_TRY(nccl_check_pointer(pointer, function, "outPtr"));
    *pointer = NULL;
    return nccl_window_look_up(window, NULL, function, view);
}

static ncclResult_t point(const char *function, const nccl_window_view *view, size_t offset, int peer, void **pointer)
{
    char *part = covey_window_peer(view->core, peer);
    const size_t bytes = covey_window_bytes(view->core, peer);
    if (part && offset >= bytes) {
        return nccl_fail(ncclInvalidArgument, "%s: the offset is %zu, but the window has %zu bytes on rank %d",
                         function, offset, bytes, peer);
    }
    *pointer = part ? part + offset : NULL;
    return ncclSuccess;
}

ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer, void **pointer)
{
    nccl_window_view view;
    NCCL_TRY(begin_query(__func__, window, pointer, &view));
    if (peer < 0 || peer >= view.comm->size) {
        return nccl_fail(ncclInvalidArgument, "%s: the peer is %d, but the ranks are 0 to %d", __func__, peer,
                         view.comm->size - 1);
    }
    return point(__func__, &view, offset, peer, pointer);
}
NCCL_EXPORT(ncclGetPeerDevicePointer);

ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int member, void **pointer)
{
    nccl_window_view view;
    NCCL_TRY(begin_query(__func__, window, pointer, &view));
    const ncclTeam_t team = ncclTeamLsa(view.comm);
    if (member < 0 || member >= team.nRanks) {
        return nccl_fail(ncclInvalidArgument, "%s: lsaRank is %d, but the team's ranks are 0 to %d", __func__, member,
                         team.nRanks - 1);
    }
    const int peer = ncclTeamRankToWorld(view.comm, team, member);
    NCCL_TRY(point(__func__, &view, offset, peer, pointer));
    if (!*pointer) { /* under NCCL it never is, so callers do not look */
        return nccl_fail(ncclInvalidUsage,
                         "%s: loads and stores do not reach this window on rank %d; it takes memory from ncclMemAlloc, "
                         "and GPUs with peer access",
                         __func__, peer);
    }
    return ncclSuccess;
}
NCCL_EXPORT(ncclGetLsaDevicePointer);

ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t window, size_t offset, void **pointer)
{
    (void)offset;
    return begin_query(__func__, window, pointer, &(nccl_window_view){0});
}
NCCL_EXPORT(ncclGetLsaMultimemDevicePointer);

ncclResult_t ncclGetMultimemDevicePointer(ncclWindow_t window, size_t offset, ncclMultimemHandle_t multimem,
                                          void **pointer)
{
    (void)offset;
    NCCL_TRY(begin_query(__func__, window, pointer, &(nccl_window_view){0}));
    return nccl_check_pointer(multimem.mcBasePtr, __func__, "the multimem handle's mcBasePtr");
}
NCCL_EXPORT(ncclGetMultimemDevicePointer);

static ncclResult_t refuse_endpoint(const char *function, ncclWindow_t window, uint32_t *endpoint, size_t *offset)
{
    NCCL_TRY(nccl_window_look_up(window, NULL, function, &(nccl_window_view){0}));
    NCCL_TRY(nccl_check_pointer(endpoint, function, "leId"));
    NCCL_TRY(nccl_check_pointer(offset, function, "leOffset"));
    return refuse(ncclInvalidArgument, function); /* NCCL's code on a GPU that has no logical endpoints */
}

ncclResult_t ncclGetMultimemDeviceLeInfo(ncclWindow_t window, size_t offset, uint32_t *endpoint,
                                         size_t *endpoint_offset)
{
    (void)offset;
    return refuse_endpoint(__func__, window, endpoint, endpoint_offset);
}
NCCL_EXPORT(ncclGetMultimemDeviceLeInfo);

ncclResult_t ncclGetCftDeviceLeInfo(ncclWindow_t window, size_t offset, int member, ncclTeam_t team, uint32_t *endpoint,
                                    size_t *endpoint_offset)
{
    (void)offset, (void)member, (void)team;
    return refuse_endpoint(__func__, window, endpoint, endpoint_offset);
}
NCCL_EXPORT(ncclGetCftDeviceLeInfo);

ncclResult_t ncclGetPeerDeviceLeInfo(ncclWindow_t window, size_t offset, int peer, uint32_t *endpoint,
                                     size_t *endpoint_offset)
{
    (void)offset, (void)peer;
    return refuse_endpoint(__func__, window, endpoint, endpoint_offset);
}
NCCL_EXPORT(ncclGetPeerDeviceLeInfo);

/* ---- Requirements ------------------------------------------------------------------------------------------------
 * Clients fill these in before they know whether the device API is there, so those in NCCL's headers succeed. */

static ncclResult_t state_needs(const char *function, const void *handle, ncclDevResourceRequirements_t *needs)
{
    NCCL_TRY(nccl_check_pointer(handle, function, "outHandle"));
    NCCL_TRY(nccl_check_pointer(needs, function, "outReq"));
    *needs = (ncclDevResourceRequirements_t){0};
    return ncclSuccess;
}

ncclResult_t ncclLsaBarrierCreateRequirement(ncclTeam_t team, int barriers, ncclLsaBarrierHandle_t *handle,
                                             ncclDevResourceRequirements_t *needs)
{
    NCCL_TRY(state_needs(__func__, handle, needs));
    handle->nBarriers = barriers;
    needs->outBufferHandle = &handle->bufHandle;
    needs->bufferAlign = sizeof(uint32_t);
    needs->bufferSize = sizeof(uint32_t) * (size_t)barriers * ((size_t)team.nRanks + 3);
    return ncclSuccess;
}
NCCL_EXPORT(ncclLsaBarrierCreateRequirement);

ncclResult_t ncclGinBarrierCreateRequirement(ncclComm_t comm, ncclTeam_t team, int barriers,
                                             ncclGinBarrierHandle_t *handle, ncclDevResourceRequirements_t *needs)
{
    (void)comm;
    NCCL_TRY(state_needs(__func__, handle, needs));
    needs->outGinSignalStart = &handle->signal0;
    needs->ginSignalCount = (int)((int64_t)team.nRanks * barriers);
    return ncclSuccess;
}
NCCL_EXPORT(ncclGinBarrierCreateRequirement);

int ncclLLA2ACalcSlots(int elements, int element_bytes)
{
    return (int)(((int64_t)element_bytes + 7) / 8 * elements);
}
NCCL_EXPORT(ncclLLA2ACalcSlots);

ncclResult_t ncclLLA2ACreateRequirement(int blocks, int slots, ncclLLA2AHandle_t *handle,
                                        ncclDevResourceRequirements_t *needs)
{
    enum { LINE_BYTES = 16 };
    NCCL_TRY(state_needs(__func__, handle, needs));
    handle->nSlots = (uint32_t)slots;
    needs->outBufferHandle = &handle->bufHandle;
    needs->bufferAlign = LINE_BYTES;
    needs->bufferSize = LINE_BYTES * (size_t)blocks * (2 * (size_t)slots + 1);
    return ncclSuccess;
}
NCCL_EXPORT(ncclLLA2ACreateRequirement);

/* These two serve NCCL's own kernels, whose structures no header has. */
ncclResult_t ncclGinOutboxCreateRequirement(int blocks, int size_log2, struct ncclGinOutboxHandle *handle,
                                            ncclDevResourceRequirements_t *needs)
{
    (void)blocks, (void)size_log2;
    NCCL_TRY(state_needs(__func__, handle, needs));
    return refuse(ncclInvalidUsage, __func__);
}
NCCL_EXPORT(ncclGinOutboxCreateRequirement);

ncclResult_t ncclGinInboxA2ACreateRequirement(ncclTeam_t team, int blocks, int size_log2,
                                              struct ncclGinInboxA2AHandle *handle,
                                              ncclDevResourceRequirements_t *needs)
{
    (void)team, (void)blocks, (void)size_log2;
    NCCL_TRY(state_needs(__func__, handle, needs));
    return refuse(ncclInvalidUsage, __func__);
}
NCCL_EXPORT(ncclGinInboxA2ACreateRequirement);
