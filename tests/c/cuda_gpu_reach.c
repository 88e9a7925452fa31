/* Which GPUs reach which, on simulated machines. */
#include "base/os.h"
#include "cuda/memory.h"
#include "tests/simulator/check_gpu.h"

typedef struct machine {
    const char *variable;
    const char *value;
    int reachable; /* of its four GPUs, from the first */
    bool can_share;
    bool lacks_atomics, lacks_nvlink;
} machine;

static void write_through_mapping(covey_cuda_device *owner, covey_cuda_device *peer)
{
    void *memory = NULL;
    CHECK_OK(covey_cuda_allocate(owner, 1000, &memory));
    covey_cuda_export exported;
    int descriptors[COVEY_CUDA_MAX_SEGMENTS];
    CHECK_OK(covey_cuda_export_range(owner, (char *)memory + 100, 900, &exported, descriptors));
    covey_cuda_mapping *mapping = NULL;
    void *mapped = NULL;
    CHECK_OK(covey_cuda_map(peer, &exported, descriptors, &mapping, &mapped));
    CHECK_OK(covey_cuda_write(peer, mapped, "covey", 6));
    char text[6];
    CHECK_OK(covey_cuda_read(owner, text, (char *)memory + 100, sizeof text));
    CHECK_STRING(text, "covey");
    covey_cuda_unmap(mapping);
    for (int i = 0; i < exported.segment_count; i++) {
        covey_descriptor_close(descriptors[i]);
    }
    CHECK(covey_cuda_free(memory));
}

static void inspect(int rank, int size, void *context)
{
    (void)rank, (void)size;
    const machine *expected = context;
    setenv("SIMULATOR_GPUS", "4", 1);
    setenv(expected->variable, expected->value, 1);
    int count = 0;
    CHECK_OK(covey_gpu_count(&count));
    covey_cuda_device *first = NULL;
    covey_cuda_device *last = NULL;
    CHECK_ERROR(covey_cuda_device_acquire(count, &first), COVEY_ERROR_ARGUMENT, "there is no GPU");
    CHECK_OK(covey_cuda_device_acquire(0, &first));
    CHECK_OK(covey_cuda_device_acquire(count - 1, &last));
    CHECK_EQUAL(first->identity.reachable_count, expected->reachable);
    CHECK_EQUAL(first->identity.can_share, expected->can_share);
    const bool can_map = covey_cuda_can_map(&first->identity, &last->identity);
    CHECK_EQUAL(can_map, expected->reachable > 0 && expected->can_share);
    CHECK_EQUAL(covey_cuda_has_atomics(&first->identity, &last->identity), !expected->lacks_atomics);
    CHECK_EQUAL(covey_cuda_has_nvlink(&first->identity, &last->identity), !expected->lacks_nvlink);
    CHECK(covey_cuda_has_atomics(&last->identity, &last->identity));
    CHECK(covey_cuda_has_nvlink(&last->identity, &last->identity));
    write_through_mapping(first, can_map ? last : first);
    covey_cuda_device_release(first);
    covey_cuda_device_release(last);
}

int main(void)
{
    check_timeout(30);
    check_gpu_select_simulator();
    machine machines[] = {{"SIMULATOR_PEER_ACCESS", "1", 3, .can_share = true},
                          {"SIMULATOR_PEER_ACCESS", "0", 0, true, .lacks_atomics = true, .lacks_nvlink = true},
                          {"SIMULATOR_ATOMICS", "0", 3, true, .lacks_atomics = true},
                          {"SIMULATOR_NVLINK", "0", 3, true, .lacks_nvlink = true},
                          {"SIMULATOR_VMM", "0", 3, .can_share = false},
                          {"CUDA_VISIBLE_DEVICES", "2,0", 3, .can_share = true}};
    /* NVML is skipped where the device files show that no GPU is hidden, as they may on a real machine. */
    const size_t count = sizeof machines / sizeof *machines - (access("/dev/nvidiactl", F_OK) == 0);
    for (size_t i = 0; i < count; i++) {
        printf("%s=%s\n", machines[i].variable, machines[i].value);
        check_ranks(CHECK_PROCESSES, 1, inspect, &machines[i]);
    }
}
