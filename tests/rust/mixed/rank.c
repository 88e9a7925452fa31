/* The C rank of test_rust_mixed_job.py, which describes its files. */
#include <covey.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TAG 7

typedef struct step {
    int number;
    char call[32], type[32], op[32];
    uint64_t input_count, output_count;
} step;

static void require(int holds, const char *what)
{
    if (!holds) {
        fprintf(stderr, "the C rank: %s\n", what);
        exit(1);
    }
}

static void check(covey_status status)
{
    require(status == COVEY_OK, covey_error_message());
}

static covey_type type_named(const char *name)
{
    covey_type type = COVEY_BOOL;
    while (covey_type_name(type) && strcmp(covey_type_name(type), name) != 0) {
        type++;
    }
    return type;
}

static covey_op op_named(const char *name)
{
    covey_op op = COVEY_SUM;
    while (covey_op_name(op) && strcmp(covey_op_name(op), name) != 0) {
        op++;
    }
    return op;
}

static covey_status put_to_next(covey_comm *comm, int device, const void *input, void *output, size_t bytes)
{
    int rank = covey_comm_rank(comm), next = (rank + 1) % covey_comm_size(comm);
    covey_window *window = NULL;
    check(covey_window_allocate(comm, bytes, device, &window));
    check(covey_window_put_signal(window, next, 0, input, bytes, 0, 1, COVEY_SIGNAL_ADD, NULL));
    check(covey_window_wait(window, 0, 1, NULL));
    check(covey_window_get(window, rank, 0, output, bytes, NULL));
    return covey_window_free(window);
}

static covey_status call(covey_comm *comm, int device, const step *step, const void *input, void *output)
{
    covey_type type = type_named(step->type);
    covey_op op = op_named(step->op);
    uint64_t count = step->input_count;
    int rank = covey_comm_rank(comm), size = covey_comm_size(comm);
    if (strcmp(step->call, "all_reduce") == 0) {
        return covey_all_reduce(comm, input, output, count, type, op, NULL);
    }
    if (strcmp(step->call, "reduce_scatter") == 0) {
        return covey_reduce_scatter(comm, input, output, step->output_count, type, op, NULL);
    }
    if (strcmp(step->call, "all_gather") == 0) {
        return covey_all_gather(comm, input, output, count, type, NULL);
    }
    if (strcmp(step->call, "all_to_all") == 0) {
        return covey_all_to_all(comm, input, output, count / size, type, NULL);
    }
    if (strcmp(step->call, "broadcast") == 0) {
        return covey_broadcast(comm, input, output, count, type, size - 1, NULL);
    }
    if (strcmp(step->call, "put") == 0) {
        return put_to_next(comm, device, input, output, count * covey_type_size(type));
    }
    check(covey_group_begin());
    check(covey_send(comm, input, count, type, (rank + 1) % size, TAG, NULL));
    check(covey_recv(comm, output, count, type, (rank + size - 1) % size, TAG, NULL));
    return covey_group_end(NULL);
}

static FILE *open_file(const char *kind, int number, int rank, const char *mode)
{
    char name[64];
    snprintf(name, sizeof name, "%s-%d-%d", kind, number, rank);
    FILE *file = fopen(name, mode);
    require(file != NULL, name);
    return file;
}

static void take(covey_comm *comm, int device, const step *step)
{
    size_t element = covey_type_size(type_named(step->type));
    size_t input_bytes = step->input_count * element, output_bytes = step->output_count * element;
    void *data = NULL, *input = NULL, *output = NULL;
    check(covey_memory_allocate(COVEY_DEVICE_HOST, input_bytes + output_bytes, &data));
    check(covey_memory_allocate(device, input_bytes, &input));
    check(covey_memory_allocate(device, output_bytes, &output));

    FILE *file = open_file("input", step->number, covey_comm_rank(comm), "rb");
    require(fread(data, 1, input_bytes, file) == input_bytes && fclose(file) == 0, "the input is short");
    check(covey_memory_copy(device, input, data, input_bytes, NULL));
    check(call(comm, device, step, input, output));
    check(covey_memory_copy(device, data, output, output_bytes, NULL));
    file = open_file("output", step->number, covey_comm_rank(comm), "wb");
    require(fwrite(data, 1, output_bytes, file) == output_bytes && fclose(file) == 0, "the output is short");

    check(covey_memory_free(output));
    check(covey_memory_free(input));
    check(covey_memory_free(data));
}

static bool read_step(FILE *plan, step *step)
{
    char input_count[32], output_count[32];
    if (fscanf(plan, "%31s %31s %31s %31s %31s", step->call, step->type, step->op, input_count, output_count) != 5) {
        return false;
    }
    step->input_count = strtoull(input_count, NULL, 10);
    step->output_count = strtoull(output_count, NULL, 10);
    return true;
}

int main(int argc, char **argv)
{
    int device = argc > 1 ? (int)strtol(argv[1], NULL, 10) : COVEY_DEVICE_HOST;
    covey_comm *comm = NULL;
    check(covey_comm_create_from_environment(NULL, &comm));
    FILE *plan = fopen("plan", "r");
    require(plan != NULL, "there is no plan");
    for (step next = {0}; read_step(plan, &next); next.number++) {
        take(comm, device, &next);
    }
    fclose(plan);
    check(covey_comm_close(comm));
    return 0;
}
