/* Allocating, copying and sharing GPU memory. */
#include <sys/socket.h>

#include "base/os.h"
#include "cuda/allocation.h"
#include "cuda/library.h"
#include "tests/simulator/check_gpu.h"

#define MIB ((size_t)1 << 20)
#define OFFSET (MIB + 4100)
#define RANGE_BYTES (4 * MIB + 13) /* with OFFSET, it touches three segments of 2 MiB */
#define TOTAL_BYTES (6 * MIB)

typedef enum source { FROM_COVEY, FROM_MALLOC, FROM_SEGMENTS, SOURCES } source;

static covey_cuda_device *device;
static int sockets[2];

static void fill(void *memory, size_t bytes, size_t seed)
{
    unsigned char *data = malloc(bytes);
    CHECK(data);
    for (size_t i = 0; i < bytes; i++) {
        data[i] = (unsigned char)(seed * (i % 251 + 1));
    }
    CHECK_OK(covey_cuda_write(device, memory, data, bytes));
    free(data);
}

static void expect(const void *memory, size_t bytes, size_t seed)
{
    unsigned char *data = malloc(bytes);
    CHECK(data);
    CHECK_OK(covey_cuda_read(device, data, memory, bytes));
    for (size_t i = 0; i < bytes; i++) {
        CHECK_THAT(data[i] == (unsigned char)(seed * (i % 251 + 1)), "byte %zu of pattern %zu differs", i, seed);
    }
    free(data);
}

/* As PyTorch's expandable segments are made. */
static CUdeviceptr map_segments(CUmemAllocationHandleType handle_type)
{
    CUmemAllocationProp properties = covey_cuda_shareable_properties(device);
    properties.requestedHandleTypes = handle_type;
    CUdeviceptr address = 0;
    CHECK_OK(COVEY_CUDA(cuMemAddressReserve, &address, 2 * TOTAL_BYTES, 0, 0, 0));
    for (size_t at = 0; at < TOTAL_BYTES; at += 2 * MIB) {
        CUmemGenericAllocationHandle handle;
        CHECK_OK(COVEY_CUDA(cuMemCreate, &handle, 2 * MIB, &properties, 0));
        CHECK_OK(COVEY_CUDA(cuMemMap, address + at, 2 * MIB, 0, handle, 0));
    }
    CHECK_OK(covey_cuda_admit_to_range(device, address, TOTAL_BYTES));
    return address;
}

static char *obtain(source from)
{
    void *memory = NULL;
    if (from == FROM_COVEY) {
        CHECK_OK(covey_cuda_allocate(device, TOTAL_BYTES, &memory));
        return memory;
    }
    CUdeviceptr address = 0;
    covey_cuda_scope scope;
    CHECK_OK(covey_cuda_enter(device, &scope));
    if (from == FROM_MALLOC) {
        CHECK_OK(COVEY_CUDA(cuMemAlloc, &address, TOTAL_BYTES));
    } else {
        address = map_segments(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    }
    covey_cuda_leave(&scope);
    return covey_cuda_pointer(address);
}

/* Every message carries all the descriptors' slots, and an unused one holds the socket. */
static void transfer(int rank, covey_cuda_export *exported, int descriptors[COVEY_CUDA_MAX_SEGMENTS])
{
    const size_t bytes = COVEY_CUDA_MAX_SEGMENTS * sizeof(int);
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(COVEY_CUDA_MAX_SEGMENTS * sizeof(int))] = {0};
    struct iovec data = {exported, sizeof *exported};
    struct msghdr message = {
        .msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    struct cmsghdr *header = (struct cmsghdr *)control;
    if (rank == 1) {
        CHECK_EQUAL(recvmsg(sockets[1], &message, 0), sizeof *exported);
        memcpy(descriptors, CMSG_DATA(header), bytes);
        return;
    }
    for (int i = exported->segment_count; i < COVEY_CUDA_MAX_SEGMENTS; i++) {
        descriptors[i] = sockets[0];
    }
    header->cmsg_len = CMSG_LEN(bytes);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(header), descriptors, bytes);
    CHECK_EQUAL(sendmsg(sockets[0], &message, 0), sizeof *exported);
}

/* Maps twice, and uses the second mapping after the first is gone. */
static void act_as_peer(const covey_cuda_export *exported, const int *descriptors, size_t seed)
{
    covey_cuda_mapping *mappings[2];
    void *memory[2];
    for (int i = 0; i < 2; i++) {
        CHECK_OK(covey_cuda_map(device, exported, descriptors, &mappings[i], &memory[i]));
        expect(memory[i], RANGE_BYTES, seed);
    }
    covey_cuda_unmap(mappings[0]);
    fill(memory[1], RANGE_BYTES, seed + 10);
    covey_cuda_unmap(mappings[1]);
}

static void acquire_or_skip(void)
{
    int count = 0;
    if (covey_gpu_count(&count) != COVEY_OK || count == 0) {
        check_skip("it needs a GPU");
    }
    CHECK_OK(covey_cuda_device_acquire(0, &device));
    if (!device->identity.can_share) {
        check_skip("this GPU cannot share memory");
    }
}

static void share(int rank, int size, void *context)
{
    (void)size, (void)context;
    acquire_or_skip();
    for (source from = FROM_COVEY; from < SOURCES; from++) {
        covey_cuda_export exported;
        int descriptors[COVEY_CUDA_MAX_SEGMENTS];
        if (rank == 1) {
            transfer(rank, &exported, descriptors);
            act_as_peer(&exported, descriptors, from + 11);
            CHECK_EQUAL(write(sockets[1], "", 1), 1);
            continue;
        }
        printf("    source %d\n", from);
        char *memory = obtain(from) + OFFSET;
        fill(memory, RANGE_BYTES, from + 1);
        CHECK_OK(covey_cuda_export_range(device, memory, RANGE_BYTES, &exported, descriptors));
        CHECK_EQUAL(exported.segment_count, ((const int[]){1, 0, 3})[from]);
        act_as_peer(&exported, descriptors, from + 1);
        transfer(rank, &exported, descriptors);
        CHECK_EQUAL(read(sockets[0], &(char){0}, 1), 1);
        expect(memory, RANGE_BYTES, from + 21);
    }
}

static void peers_in_this_process_and_in_another_share_each_kind(void)
{
    CHECK_EQUAL(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets), 0);
    check_ranks(CHECK_PROCESSES, 2, share, NULL);
}

static void memory_starts_zeroed_and_outlives_its_owner_while_mapped(void)
{
    for (int freed_first = 0; freed_first < 2; freed_first++) {
        char *memory = obtain(FROM_COVEY);
        int ordinal = -1;
        CHECK_EQUAL(covey_cuda_pointer_kind(memory + OFFSET, &ordinal), COVEY_POINTER_DEVICE);
        CHECK_EQUAL(ordinal, 0);
        expect(memory, TOTAL_BYTES, 0);
        fill(memory, TOTAL_BYTES, 5);
        covey_cuda_export exported;
        int descriptors[COVEY_CUDA_MAX_SEGMENTS];
        CHECK_OK(covey_cuda_export_range(device, memory, TOTAL_BYTES, &exported, descriptors));
        CHECK(!freed_first || covey_cuda_free(memory));
        covey_cuda_mapping *mapping = NULL;
        void *mapped = NULL;
        CHECK_OK(covey_cuda_map(device, &exported, descriptors, &mapping, &mapped));
        covey_descriptor_close(descriptors[0]);
        CHECK_EQUAL(covey_cuda_free(memory), !freed_first);
        CHECK(!covey_cuda_free(memory));
        expect(mapped, TOTAL_BYTES, 5);
        covey_cuda_unmap(mapping);
        CHECK_EQUAL(covey_cuda_pointer_kind(mapped, NULL), COVEY_POINTER_PAGEABLE);
    }
    void *memory = NULL;
    CHECK_ERROR(covey_cuda_allocate(device, (size_t)1 << 40, &memory), COVEY_ERROR_MEMORY, "no room");
}

static void check_unshareable(CUdeviceptr address, const char *reason)
{
    covey_cuda_export exported;
    int descriptors[COVEY_CUDA_MAX_SEGMENTS];
    CHECK_ERROR(covey_cuda_export_range(device, covey_cuda_pointer(address), MIB, &exported, descriptors),
                COVEY_ERROR_UNAVAILABLE, reason);
}

static void memory_that_cannot_be_shared_says_why(void)
{
    CUresult (*allocate_managed)(CUdeviceptr *, size_t, unsigned) = NULL;
    CUresult (*allocate_pooled)(CUdeviceptr *, size_t, CUstream) = NULL;
    void *driver = covey_library_open_loaded("libcuda.so.1");
    CHECK(covey_library_bind(driver, "cuMemAllocManaged", (void *)&allocate_managed));
    CHECK(covey_library_bind(driver, "cuMemAllocAsync", (void *)&allocate_pooled));
    covey_cuda_scope scope;
    CHECK_OK(covey_cuda_enter(device, &scope));
    CUdeviceptr address = 0;
    CHECK_EQUAL(allocate_managed(&address, MIB, 1), CUDA_SUCCESS);
    check_unshareable(address, "managed");
    CHECK_EQUAL(allocate_pooled(&address, MIB, NULL), CUDA_SUCCESS);
    CHECK_OK(COVEY_CUDA(cuStreamSynchronize, NULL));
    check_unshareable(address, "cudaMallocAsync");
    check_unshareable(map_segments(CU_MEM_HANDLE_TYPE_NONE), "file descriptor");
    covey_cuda_leave(&scope);
}

static void a_waiting_stream_holds_up_no_allocation_or_copy(void)
{
    atomic_uint *flag = check_shared(MIB);
    void *on_device = NULL;
    CHECK_OK(covey_cuda_pin(device, flag, MIB, &on_device));
    CHECK_OK(covey_cuda_pin(device, flag, MIB, &on_device));
    covey_cuda_unpin(device, flag);
    CHECK_EQUAL(covey_cuda_pointer_kind(flag, NULL), COVEY_POINTER_PINNED);
    covey_cuda_scope scope;
    CHECK_OK(covey_cuda_enter(device, &scope));
    CHECK_OK(COVEY_CUDA(cuStreamWaitValue32, NULL, (uintptr_t)on_device, 1, CU_STREAM_WAIT_VALUE_EQ));
    char *memory = obtain(FROM_COVEY);
    fill(memory, MIB, 9);
    expect(memory, MIB, 9);
    CHECK_EQUAL(covey_cuda.cuStreamQuery(NULL), CUDA_ERROR_NOT_READY);
    *flag = 1;
    CHECK_OK(COVEY_CUDA(cuStreamSynchronize, NULL));
    covey_cuda_leave(&scope);
    CHECK(covey_cuda_free(memory));
    covey_cuda_unpin(device, flag);
    CHECK_EQUAL(covey_cuda_pointer_kind(flag, NULL), COVEY_POINTER_PAGEABLE);
}

static void *unpin(void *memory)
{
    covey_cuda_unpin(device, memory);
    return NULL;
}

/* Only for the simulator, since a real driver may hold a lock of its own while it waits. */
static void an_unpinning_that_waits_for_a_stream_holds_up_no_pinning(void)
{
    atomic_uint *flag = check_shared(MIB);
    void *leaving = check_shared(MIB), *coming = check_shared(MIB), *on_device = NULL;
    CHECK_OK(covey_cuda_pin(device, leaving, MIB, &on_device));
    CHECK_OK(covey_cuda_pin(device, flag, MIB, &on_device));
    covey_cuda_scope scope;
    CHECK_OK(covey_cuda_enter(device, &scope));
    CHECK_OK(COVEY_CUDA(cuStreamWaitValue32, NULL, (uintptr_t)on_device, 1, CU_STREAM_WAIT_VALUE_EQ));
    covey_cuda_leave(&scope);
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, unpin, leaving) == 0);
    check_sleep(0.02); /* it passes in either order, but shows something only if the thread is first */
    CHECK_OK(covey_cuda_pin(device, coming, MIB, &on_device));
    *flag = 1;
    CHECK_OK(covey_cuda_pin(device, leaving, MIB, &on_device));
    pthread_join(thread, NULL);
    CHECK_EQUAL(covey_cuda_pointer_kind(leaving, NULL), COVEY_POINTER_PINNED);
    covey_cuda_unpin(device, leaving);
    CHECK_EQUAL(covey_cuda_pointer_kind(leaving, NULL), COVEY_POINTER_PAGEABLE);
    covey_cuda_unpin(device, coming);
    covey_cuda_unpin(device, flag);
}

static void a_forked_child_is_told_why_it_has_no_gpu(void)
{
    const pid_t child = check_fork();
    if (child == 0) {
        CHECK_ERROR(covey_gpu_count(&(int){0}), COVEY_ERROR_STATE, "forked");
        covey_cuda_device_release(device);
        _exit(EXIT_SUCCESS);
    }
    int status = -1;
    CHECK_EQUAL(waitpid(child, &status, 0), child);
    CHECK_EQUAL(status, 0);
}

static void no_context_is_left_current_or_alive(void)
{
    CUcontext current = NULL;
    CHECK_OK(COVEY_CUDA(cuCtxGetCurrent, &current));
    CHECK(!current);
    const CUdevice handle = device->handle;
    covey_cuda_device_release(device);
    int active = 1;
    CHECK_OK(COVEY_CUDA(cuDevicePrimaryCtxGetState, handle, &(unsigned){0}, &active));
    CHECK(!active);
}

int main(void)
{
    check_timeout(40);
    const bool is_simulated = check_gpu_select();
    CHECK_RUN(peers_in_this_process_and_in_another_share_each_kind); /* first, as it forks */
    acquire_or_skip();
    CHECK_RUN(memory_starts_zeroed_and_outlives_its_owner_while_mapped);
    CHECK_RUN(memory_that_cannot_be_shared_says_why);
    CHECK_RUN(a_waiting_stream_holds_up_no_allocation_or_copy);
    if (is_simulated) {
        CHECK_RUN(an_unpinning_that_waits_for_a_stream_holds_up_no_pinning);
    }
    CHECK_RUN(a_forked_child_is_told_why_it_has_no_gpu);
    CHECK_RUN(no_context_is_left_current_or_alive);
}
