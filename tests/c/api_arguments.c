/* A bad argument is refused with a message that names it, sends nothing, and leaves the communicator usable. */
#include <stddef.h>

#include "comm_check.h"

#define REFUSED(call, part) CHECK_ERROR(call, COVEY_ERROR_ARGUMENT, part)

static covey_status sum_with(covey_comm *comm, const covey_options *options)
{
    int32_t value = 1;
    return covey_all_reduce(comm, &value, &value, 1, COVEY_INT32, COVEY_SUM, options);
}

static void refuse_values(covey_comm *comm, int32_t *a, int32_t *b)
{
    REFUSED(covey_all_reduce(NULL, a, a, 1, COVEY_INT32, COVEY_SUM, NULL), "communicator is NULL");
    REFUSED(covey_all_reduce(comm, NULL, a, 1, COVEY_INT32, COVEY_SUM, NULL), "input is NULL");
    REFUSED(covey_all_reduce(comm, a, NULL, 1, COVEY_INT32, COVEY_SUM, NULL), "output is NULL");
    REFUSED(covey_all_reduce(comm, (char *)a + 2, b, 1, COVEY_INT32, COVEY_SUM, NULL), "not aligned");
    REFUSED(covey_all_reduce(comm, a, a, 1, (covey_type)17, COVEY_SUM, NULL), "17 is not a covey_type");
    REFUSED(covey_all_reduce(comm, a, a, 1, COVEY_INT32, (covey_op)9, NULL), "9 is not a covey_op");
    REFUSED(covey_all_reduce(comm, a, a, 1, COVEY_FLOAT32, COVEY_XOR, NULL), "xor is not defined on float32");
    REFUSED(covey_all_reduce(comm, a, a, 1, COVEY_INT32, COVEY_PREMUL_SUM, NULL), "needs a scalar");
    REFUSED(covey_broadcast(comm, a, a, 1, COVEY_INT32, 2, NULL), "root 2 is outside 0 to 1");
    REFUSED(covey_reduce(comm, a, a, 1, COVEY_INT32, COVEY_SUM, -1, NULL), "root -1");
    REFUSED(covey_send(comm, a, 1, COVEY_INT32, 2, 0, NULL), "peer 2");
    REFUSED(covey_recv(comm, NULL, 1, COVEY_INT32, 1, 0, NULL), "output is NULL");
}

static void refuse_counts(covey_comm *comm, int32_t *a, int32_t *b)
{
    REFUSED(covey_all_reduce(comm, a, a, (uint64_t)-1, COVEY_INT32, COVEY_SUM, NULL), "too large");
    REFUSED(covey_all_reduce(comm, a, a, (UINT64_C(1) << 62) + 1, COVEY_INT32, COVEY_SUM, NULL), "too large");
    REFUSED(covey_all_gather(comm, a, b, (UINT64_C(1) << 63) + 1, COVEY_INT8, NULL), "too large");
    REFUSED(covey_all_gather_uneven(comm, a, b, (uint64_t[]){2, UINT64_MAX}, COVEY_INT8, NULL), "too large");
    REFUSED(covey_all_gather_uneven(comm, a, b, NULL, COVEY_INT8, NULL), "counts are NULL");
    REFUSED(covey_all_to_all_uneven(comm, a, (uint64_t[]){1, 1}, b, NULL, COVEY_INT8, NULL), "counts are NULL");
    REFUSED(covey_all_to_all_uneven(comm, a, (uint64_t[]){1, 1}, b, (uint64_t[]){2, 1}, COVEY_INT8, NULL), "itself");
}

static void refuse_overlaps(covey_comm *comm, int32_t *a)
{
    REFUSED(covey_all_reduce(comm, a, a + 1, 2, COVEY_INT32, COVEY_SUM, NULL), "input == output");
    REFUSED(covey_all_gather(comm, a + 2, a, 2, COVEY_INT32, NULL), "this rank's piece of output");
    REFUSED(covey_reduce_scatter(comm, a, a + 2, 2, COVEY_INT32, COVEY_SUM, NULL), "this rank's piece of input");
    REFUSED(covey_gather(comm, a + 1, a, 2, COVEY_INT32, 0, NULL), "root's piece of output");
    REFUSED(covey_scatter(comm, a, a + 1, 2, COVEY_INT32, 0, NULL), "root's piece of input");
    REFUSED(covey_all_to_all_uneven(comm, a, (uint64_t[]){1, 1}, a, (uint64_t[]){1, 2}, COVEY_INT32, NULL), "overlap");
}

static void refuse_options(covey_comm *comm)
{
    const size_t size = sizeof(covey_options);
    covey_request *request = (covey_request *)comm;
    REFUSED(sum_with(comm, &(covey_options){0}), "COVEY_OPTIONS_INIT");
    REFUSED(sum_with(comm, &(covey_options){.size = size, .timeout = NAN, .request = &request}), "timeout");
    CHECK(request == NULL);
    REFUSED(sum_with(comm, &(covey_options){.size = size, .timeout = -1}), "timeout is -1");
    REFUSED(sum_with(comm, &(covey_options){.size = size, .memory = 3}), "covey_memory");
    REFUSED(sum_with(comm, &(covey_options){.size = size, .max_blocks = -1}), "max_blocks");
    REFUSED(sum_with(comm, &(covey_options){.size = size, .flags = 0xc001}), "unknown flags 0xc000");
}

static void refuse_handles(covey_comm *comm, int32_t *a)
{
    covey_comm *child = comm;
    covey_window *window = NULL;
    covey_buffer *buffer = NULL;
    REFUSED(covey_comm_split(comm, -2, 0, NULL, &child), "color is -2");
    CHECK(child == NULL);
    REFUSED(covey_window_allocate(comm, (size_t)-1, COVEY_DEVICE_HOST, &window), "too large");
    REFUSED(covey_window_allocate(comm, 8, COVEY_DEVICE_AUTO, &window), "names no GPU");
    REFUSED(covey_window_register(comm, NULL, 8, &window), "memory is NULL");
    REFUSED(covey_buffer_register(comm, NULL, 8, &buffer), "memory is NULL");
    REFUSED(covey_memory_free(a), "not a pointer that covey_memory_allocate gave");
    REFUSED(covey_request_wait(NULL), "request is NULL");
}

/* Rank 1 is already in the next collective, so anything that rank 0 sent would be a mismatch. */
static void refuse_on_one_rank(covey_comm *comm, void *context)
{
    (void)context;
    int32_t a[8] = {0};
    int32_t b[8] = {0};
    if (covey_comm_rank(comm) == 0) {
        refuse_values(comm, a, b);
        refuse_counts(comm, a, b);
        refuse_overlaps(comm, a);
        refuse_options(comm);
        refuse_handles(comm, a);
    }
    check_works(comm, 1);
}

static void refusals_cost_nothing(void)
{
    check_comms(CHECK_THREADS, 2, NULL, refuse_on_one_rank, NULL);
}

static void use_edge_cases(covey_comm *comm, void *context)
{
    (void)context;
    const int rank = covey_comm_rank(comm);
    CHECK_OK(covey_all_reduce(comm, NULL, NULL, 0, COVEY_INT32, COVEY_SUM, NULL));

    int32_t all[3] = {10 + rank, 20 + rank, 30 + rank};
    CHECK_OK(covey_all_gather_uneven(comm, all + rank, all, (uint64_t[]){1, 2}, COVEY_INT32, NULL));
    CHECK(all[0] == 10 && all[1] == 21 && all[2] == 31);

    CHECK_OK(covey_gather(comm, &rank, rank == 1 ? all : NULL, 1, COVEY_INT32, 1, NULL));
    CHECK(rank == 0 || (all[0] == 0 && all[1] == 1));

    _Alignas(8) float parts[3] = {0, (float)rank, 2};
    CHECK_OK(covey_all_reduce(comm, parts + 1, parts + 1, 1, COVEY_COMPLEX64, COVEY_SUM, NULL));
    CHECK(parts[1] == 1 && parts[2] == 4);
}

static void unused_buffers_and_in_place_pieces_are_accepted(void)
{
    check_comms(CHECK_THREADS, 2, NULL, use_edge_cases, NULL);
}

static void structs_of_other_releases_are_read(void)
{
    covey_comm *comm = NULL;
    const covey_config old_config = {.size = offsetof(covey_config, device), .name = "old", .device = -9, .flags = 99};
    CHECK_OK(covey_comm_create_all(1, NULL, &old_config, &comm));
    CHECK_STRING(covey_comm_name(comm), "old");
    CHECK_OK(sum_with(comm, &(covey_options){.size = offsetof(covey_options, timeout), .timeout = -1}));

    struct {
        covey_options known;
        uint64_t added;
    } newer = {COVEY_OPTIONS_INIT, 0};
    newer.known.size = sizeof newer;
    CHECK_OK(sum_with(comm, &newer.known));
    newer.added = 1;
    REFUSED(sum_with(comm, &newer.known), "upgrade the library");
    CHECK_OK(covey_comm_close(comm));
}

static void bad_creations_store_null(void)
{
    const size_t size = sizeof(covey_config);
    covey_unique_id id;
    CHECK_OK(covey_unique_id_create(&id));
    covey_comm *comm = (covey_comm *)&id;
    REFUSED(covey_comm_create(&id, 2, 2, NULL, &comm), "rank 2 is outside");
    CHECK(comm == NULL);
    REFUSED(covey_comm_create(NULL, 0, 1, NULL, &comm), "id is NULL");
    REFUSED(covey_comm_create(&id, 0, 0, NULL, &comm), "size is 0");
    REFUSED(covey_comm_create(&id, 0, 1, NULL, NULL), "NULL");
    REFUSED(covey_comm_create(&id, 0, 1, &(covey_config){0}, &comm), "COVEY_CONFIG_INIT");
    REFUSED(covey_comm_create(&id, 0, 1, &(covey_config){.size = size, .connect_timeout = NAN}, &comm), "connect_");
    REFUSED(covey_comm_create(&id, 0, 1, &(covey_config){.size = size, .flags = 1 << 30}, &comm), "unknown flags");
    REFUSED(covey_comm_create_all(1, (int[]){-5}, NULL, &comm), "device is -5");
}

int main(void)
{
    check_timeout(60);
    CHECK_RUN(refusals_cost_nothing);
    CHECK_RUN(unused_buffers_and_in_place_pieces_are_accepted);
    CHECK_RUN(structs_of_other_releases_are_read);
    CHECK_RUN(bad_creations_store_null);
}
