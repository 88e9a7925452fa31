/* The table of custom ops. Values only grow, so it stays sorted, and a freed one never names another op. */
#include "collective/custom_op.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/os.h"

enum { FIRST_CAPACITY = 16, TEXTS = 5 };

typedef struct row {
    covey_op value;
    covey_custom_op *op;
} row;

/* A fork waits for the lock, so a child finds the table whole and can use its ops. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static row *rows;
static size_t row_count, row_capacity;
static int64_t next_value = COVEY_OP_FIRST_CUSTOM;

static void take_lock(void)
{
    pthread_mutex_lock(&lock);
}

static void unlock_table(void)
{
    pthread_mutex_unlock(&lock);
}

static void guard_forks(void)
{
    pthread_atfork(take_lock, unlock_table, unlock_table);
}

static void lock_table(void)
{
    pthread_once(&once, guard_forks);
    take_lock();
}

static int compare_values(const void *key, const void *member)
{
    const covey_op value = ((const row *)member)->value;
    return (*(const covey_op *)key > value) - (*(const covey_op *)key < value);
}

static row *row_of(covey_op value)
{
    return row_count > 0 ? bsearch(&value, rows, row_count, sizeof *rows, compare_values) : NULL;
}

static covey_status append_row(covey_custom_op *op, covey_op *value)
{
    if (next_value > COVEY_OP_LAST_CUSTOM) {
        return covey_fail(COVEY_ERROR_STATE, "op_create: this process has used every value of covey_op; make an op "
                                             "once, and pass what changes as its arguments");
    }
    if (row_count == row_capacity) {
        const size_t capacity = row_capacity > 0 ? 2 * row_capacity : FIRST_CAPACITY;
        row *grown = realloc(rows, capacity * sizeof *grown);
        if (grown == NULL) {
            return covey_fail_memory();
        }
        rows = grown;
        row_capacity = capacity;
    }
    *value = (covey_op)next_value++;
    rows[row_count++] = (row){*value, op};
    return COVEY_OK;
}

/* The op and its texts, in one block. */
static covey_custom_op *copy_config(const covey_op_config *given)
{
    covey_op_config config = *given;
    const char **const texts[TEXTS] = {&config.name, &config.combine, &config.prologue, &config.epilogue,
                                       &config.parameters};
    config.name = config.name != NULL && config.name[0] != '\0' ? config.name : "custom";
    size_t bytes[TEXTS];
    size_t total = 0;
    for (int index = 0; index < TEXTS; index++) {
        const char *text = *texts[index];
        bytes[index] = text != NULL && text[0] != '\0' ? strlen(text) + 1 : 0;
        total += bytes[index];
    }
    covey_custom_op *op = calloc(1, sizeof *op + total);
    if (op == NULL) {
        return NULL;
    }
    char *space = (char *)(op + 1);
    for (int index = 0; index < TEXTS; index++) {
        *texts[index] = bytes[index] > 0 ? memcpy(space, *texts[index], bytes[index]) : NULL;
        space += bytes[index];
    }
    op->config = config;
    return op;
}

static void summarize(covey_custom_op *op)
{
    covey_op_config *config = &op->config;
    op->has[COVEY_STAGE_COMBINE] = config->combine || config->host_combine || config->scalar_combine;
    op->has[COVEY_STAGE_PROLOGUE] = config->prologue || config->host_prologue || config->scalar_prologue;
    op->has[COVEY_STAGE_EPILOGUE] = config->epilogue || config->host_epilogue || config->scalar_epilogue;
    config->base = op->has[COVEY_STAGE_COMBINE] ? COVEY_SUM : config->base;
    const int32_t facts[] = {config->base,
                             config->input_type,
                             config->output_type,
                             op->has[COVEY_STAGE_COMBINE],
                             op->has[COVEY_STAGE_PROLOGUE],
                             op->has[COVEY_STAGE_EPILOGUE]};
    const char *const texts[TEXTS] = {config->name, config->combine, config->prologue, config->epilogue,
                                      config->parameters};
    op->digest = covey_digest_of(facts, sizeof facts);
    for (int index = 0; index < TEXTS; index++) {
        op->digest = covey_digest_with(op->digest, texts[index] != NULL ? texts[index] : "");
    }
}

covey_status covey_custom_op_add(const covey_op_config *config, covey_op *value)
{
    covey_custom_op *op = copy_config(config);
    if (op == NULL) {
        return covey_fail_memory();
    }
    atomic_init(&op->references, 1);
    summarize(op);
    covey_status status = covey_parameters_parse(op->config.name, op->config.parameters, &op->parameters);
    if (status == COVEY_OK) {
        lock_table();
        status = append_row(op, value);
        unlock_table();
    }
    if (status != COVEY_OK) {
        free(op);
    }
    return status;
}

bool covey_custom_op_remove(covey_op value)
{
    lock_table();
    row *found = row_of(value);
    covey_custom_op *op = found != NULL ? found->op : NULL;
    if (found != NULL) {
        row_count--;
        memmove(found, found + 1, (size_t)(rows + row_count - found) * sizeof *found);
    }
    unlock_table();
    covey_custom_op_release(op);
    return found != NULL;
}

covey_custom_op *covey_custom_op_find(covey_op value)
{
    lock_table();
    const row *found = row_of(value);
    covey_custom_op *op = found != NULL ? found->op : NULL;
    covey_custom_op_retain(op);
    unlock_table();
    return op;
}

void covey_custom_op_retain(covey_custom_op *op)
{
    if (op != NULL) {
        atomic_fetch_add_explicit(&op->references, 1, memory_order_relaxed);
    }
}

void covey_custom_op_release(covey_custom_op *op)
{
    /* Pairs with the same step of every other holder, so that the last one sees all that they did. */
    if (op == NULL || atomic_fetch_sub_explicit(&op->references, 1, memory_order_acq_rel) != 1) {
        return;
    }
    covey_custom_op_attachment *gpu = atomic_load_explicit(&op->gpu, memory_order_relaxed);
    if (gpu != NULL) {
        gpu->destroy(gpu);
    }
    if (op->config.release != NULL) {
        op->config.release(op->config.context);
    }
    free(op);
}
