/* The relay's end of the kernels' queue, whose protocol covey_device_relay_layout.h states. A slot stays closed until
 * its operation has ended, which is what bounds the work that kernels can pile up. */
#include <stdlib.h>
#include <string.h>

#include "base/integer.h"
#include "collective/gpu_board.h"
#include "collective/relay.h"
#include "collective/relay_state.h"
#include "comm/account.h"
#include "cuda/allocation.h"

typedef struct addition {
    uint64_t place, value;
    int turn;
} addition;

struct covey_relay_queue {
    covey_cuda_device *device;
    CUdeviceptr desk;
    covey_relay_slot *slots; /* the gates follow them */
    uint64_t taken;
    covey_relay_operation operations[COVEY_RELAY_SLOTS];
    addition row[COVEY_RELAY_SLOTS]; /* scratch */
};

#define SLOTS_BYTES (COVEY_RELAY_SLOTS * sizeof(covey_relay_slot))
#define PINNED_BYTES (SLOTS_BYTES + (size_t)COVEY_RELAY_BARRIERS * sizeof(covey_relay_gate))

static covey_status equip(const covey_relay *relay, covey_relay_queue *queue)
{
    void *slots = NULL;
    covey_relay_desk desk = {0};
    COVEY_TRY(covey_cuda_allocate_pinned(queue->device, PINNED_BYTES, &slots, &desk.slots));
    queue->slots = slots;
    desk.gates = desk.slots + SLOTS_BYTES;
    for (int barrier = 0; barrier < COVEY_RELAY_BARRIERS; barrier++) {
        covey_relay_queue_gate(queue, barrier)->awaited = COVEY_AWAITS_OWN_RANK;
    }
    int member = 0;
    int count = 0;
    const int *rail = relay->layout != NULL ? covey_relay_rail(relay, &member, &count) : NULL;
    const size_t rail_bytes = (size_t)count * sizeof *rail;
    COVEY_TRY(COVEY_CUDA(cuMemAlloc, &queue->desk, sizeof desk + rail_bytes));
    if (rail != NULL) {
        COVEY_TRY(covey_cuda_write(queue->device, covey_cuda_pointer(queue->desk + sizeof desk), rail, rail_bytes));
    }
    COVEY_TRY(covey_cuda_write(queue->device, covey_cuda_pointer(queue->desk), &desk, sizeof desk));
    covey_account_add(relay->comm, COVEY_ACCOUNT_GPU_FIXED, sizeof desk + rail_bytes);
    covey_account_add(relay->comm, COVEY_ACCOUNT_HOST_PINNED, PINNED_BYTES);
    return COVEY_OK;
}

covey_status covey_relay_queue_open(const covey_relay *relay, covey_cuda_device *device, covey_relay_queue **queue)
{
    covey_relay_queue *made = calloc(1, sizeof *made);
    if (made == NULL) {
        return covey_fail_memory();
    }
    made->device = device;
    covey_cuda_scope scope;
    covey_status status = covey_cuda_enter_relaxed(device, &scope);
    if (status == COVEY_OK) {
        status = equip(relay, made);
        covey_cuda_leave(&scope);
    }
    if (status != COVEY_OK) {
        covey_relay_queue_close(made);
        return status;
    }
    *queue = made;
    return COVEY_OK;
}

void covey_relay_queue_close(covey_relay_queue *queue)
{
    covey_cuda_scope scope;
    if (queue != NULL && queue->slots != NULL && covey_cuda_enter_relaxed(queue->device, &scope) == COVEY_OK) {
        if (queue->desk != 0) {
            covey_cuda.cuMemFree(queue->desk);
        }
        covey_cuda_free_pinned(queue->device, queue->slots, PINNED_BYTES);
        covey_cuda_leave(&scope);
    }
    free(queue);
}

uint64_t covey_relay_queue_address(const covey_relay_queue *queue)
{
    return queue->desk;
}

covey_relay_gate *covey_relay_queue_gate(const covey_relay_queue *queue, int barrier)
{
    return (covey_relay_gate *)(queue->slots + COVEY_RELAY_SLOTS) + barrier;
}

/* Both pair with the acquire in relay_await. */
static void open_slot(covey_relay_slot *slot)
{
    covey_board_store(&slot->open, covey_board_load(&slot->posted));
}

static void answer_slot(covey_relay_slot *slot)
{
    covey_board_store(&slot->answered, covey_board_load(&slot->posted));
}

/* A slot that is not done stays closed: its threads learn of the failure as they wait. */
static covey_status end_slot(covey_relay *relay, covey_relay_operation *operation, bool is_done)
{
    if (!is_done) {
        return COVEY_OK;
    }
    covey_relay_slot *slot = &relay->queue->slots[operation - relay->queue->operations];
    if (operation->verb == COVEY_RELAY_COUNT) {
        covey_relay_part *part = covey_relay_find_part(relay, operation->window);
        COVEY_TRY(part != NULL ? covey_relay_target_count(relay, part, operation->place) : COVEY_OK);
    }
    if (operation->verb == COVEY_RELAY_FLUSH) {
        COVEY_TRY(covey_relay_copier_settle(relay->copier));
        answer_slot(slot);
    } else if (operation->verb == COVEY_RELAY_FETCH_ADD) {
        covey_board_store(&slot->operand, operation->value);
        answer_slot(slot);
    } else {
        open_slot(slot);
    }
    return COVEY_OK;
}

static covey_status refuse(const covey_relay *relay, const char *fault)
{
    return covey_fail_ranks(COVEY_ERROR_MISMATCH, &relay->rank, 1,
                            "a kernel of rank %d made a one-sided operation %s; a checked build of it says more",
                            relay->rank, fault);
}

/* Checks what would harm this rank. The rest is for the target to refuse. */
static covey_status read_slot(const covey_relay *relay, const covey_relay_slot *slot, covey_relay_operation *operation)
{
    const uint64_t what = covey_board_load(&slot->what);
    *operation = (covey_relay_operation){.verb = (enum covey_relay_verb)(uint8_t)what,
                                         .peer = (int)(what >> COVEY_RELAY_PEER_SHIFT),
                                         .detail = (uint8_t)(what >> COVEY_RELAY_DETAIL_SHIFT),
                                         .window = covey_board_load(&slot->window),
                                         .place = covey_board_load(&slot->place),
                                         .value = covey_board_load(&slot->operand),
                                         .bytes = covey_board_load(&slot->bytes),
                                         .input = (const char *)&operation->value,
                                         .output = (char *)&operation->value,
                                         .end = end_slot};
    if (operation->verb == COVEY_RELAY_ARRIVE) {
        const bool exists = relay->layout != NULL && operation->place < (uint64_t)COVEY_RELAY_BARRIERS;
        return exists ? COVEY_OK : refuse(relay, "at a barrier that does not exist");
    }
    const covey_relay_part *part = covey_relay_find_part(relay, operation->window);
    if (part == NULL || part->descriptor == NULL) {
        return refuse(relay, "on a window that has been freed");
    }
    if (operation->peer < 0 || operation->peer >= relay->size) {
        return refuse(relay, "with a peer that is no rank");
    }
    if (!covey_relay_is_whole(operation)) {
        COVEY_TRY(covey_relay_check_kernel_peer(relay->comm, operation->peer, "a kernel's one-sided operation"));
    }
    switch (operation->verb) {
    case COVEY_RELAY_PUT:
    case COVEY_RELAY_GET:
        operation->input = operation->output = covey_cuda_pointer(operation->value);
        operation->on_gpu = true;
        return operation->value != 0 ? COVEY_OK : refuse(relay, "with a null buffer");
    case COVEY_RELAY_PUT_VALUE:
        return operation->bytes <= sizeof operation->value ? COVEY_OK : refuse(relay, "with a value of over 8 bytes");
    case COVEY_RELAY_ADD:
    case COVEY_RELAY_FETCH_ADD:
        operation->bytes = covey_relay_addend_bytes(operation->detail);
        return COVEY_OK;
    case COVEY_RELAY_COUNT:
        return operation->place < COVEY_DEVICE_COUNTERS ? COVEY_OK : refuse(relay, "on a counter that does not exist");
    case COVEY_RELAY_SIGNAL:
    case COVEY_RELAY_FLUSH:
        operation->bytes = 0;
        return COVEY_OK;
    default:
        return refuse(relay, "of an unknown kind");
    }
}

/* ---- Additions --------------------------------------------------------------------------------------------------
 * Each costs its target two copies. Those that were posted in a row, with no answer, have no order among them but on
 * one element. So they are sorted, and neighbours travel as one. Each such *span* keeps one slot of the row closed. */

static int by_place(const void *left, const void *right)
{
    const addition *a = left;
    const addition *b = right;
    return a->place != b->place ? (a->place > b->place) - (a->place < b->place) : a->turn - b->turn;
}

static bool is_posted(const covey_relay_queue *queue, uint64_t ticket)
{
    /* This acquire pairs with the release in relay_post. */
    return covey_board_load(&queue->slots[ticket % COVEY_RELAY_SLOTS].posted) == ticket / COVEY_RELAY_SLOTS + 1;
}

/* Takes the additions that follow the one with that ticket and are like it. Returns how many the row has. */
static int take_row(covey_relay_queue *queue, uint64_t first)
{
    const covey_relay_slot *head = &queue->slots[first % COVEY_RELAY_SLOTS];
    int count = 0;
    for (; count < COVEY_RELAY_SLOTS && is_posted(queue, first + (uint64_t)count); count++) {
        const covey_relay_slot *slot = &queue->slots[(first + (uint64_t)count) % COVEY_RELAY_SLOTS];
        if (covey_board_load(&slot->what) != covey_board_load(&head->what) ||
            covey_board_load(&slot->window) != covey_board_load(&head->window)) {
            break;
        }
        queue->row[count] = (addition){covey_board_load(&slot->place), covey_board_load(&slot->operand), count};
    }
    queue->taken = first + (uint64_t)count;
    qsort(queue->row, (size_t)count, sizeof queue->row[0], by_place);
    return count;
}

static covey_status end_span(covey_relay *relay, covey_relay_operation *span, bool is_done)
{
    free(span->output);
    return end_slot(relay, span, is_done);
}

/* `span` starts as one element's operation. */
static covey_status submit_span(covey_relay *relay, covey_relay_operation *span, const addition *first, int count)
{
    const size_t element = span->bytes;
    char *values = malloc(covey_larger((size_t)count * element, 1)); /* a bad type has no bytes */
    if (values == NULL) {
        return covey_fail_memory();
    }
    for (int index = 0; index < count; index++) {
        memcpy(values + (size_t)index * element, &first[index].value, element);
    }
    span->place = first->place;
    span->bytes = (size_t)count * element;
    span->input = span->output = values;
    span->end = end_span;
    return covey_relay_origin_submit(relay, span);
}

static covey_status submit_row(covey_relay *relay, uint64_t first, covey_relay_operation like)
{
    covey_relay_queue *queue = relay->queue;
    const int count = take_row(queue, first);
    uint64_t ticket = first;
    for (int start = 0, end = 1; start < count; start = end++) {
        while (end < count && queue->row[end].place == queue->row[end - 1].place + like.bytes) {
            end++;
        }
        covey_relay_operation *span = &queue->operations[ticket++ % COVEY_RELAY_SLOTS];
        *span = like;
        COVEY_TRY(submit_span(relay, span, &queue->row[start], end - start));
    }
    for (; ticket < queue->taken; ticket++) {
        open_slot(&queue->slots[ticket % COVEY_RELAY_SLOTS]);
    }
    return COVEY_OK;
}

covey_status covey_relay_queue_take(covey_relay *relay)
{
    covey_relay_queue *queue = relay->queue;
    if (queue == NULL) {
        return COVEY_OK;
    }
    /* One lap is all that can have been posted before this began. */
    for (const uint64_t end = queue->taken + COVEY_RELAY_SLOTS; queue->taken < end && is_posted(queue, queue->taken);) {
        const uint64_t ticket = queue->taken++;
        relay->moves++;
        covey_relay_slot *slot = &queue->slots[ticket % COVEY_RELAY_SLOTS];
        covey_relay_operation *operation = &queue->operations[ticket % COVEY_RELAY_SLOTS];
        COVEY_TRY(read_slot(relay, slot, operation));
        if (operation->verb == COVEY_RELAY_ARRIVE) {
            COVEY_TRY(covey_relay_barriers_arrive(relay, (int)operation->place));
            open_slot(slot);
        } else if (operation->verb == COVEY_RELAY_ADD) {
            COVEY_TRY(submit_row(relay, ticket, *operation));
        } else {
            COVEY_TRY(covey_relay_origin_submit(relay, operation));
        }
    }
    return COVEY_OK;
}
