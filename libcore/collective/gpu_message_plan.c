#include "collective/gpu_message_plan.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/integer.h"
#include "base/types.h"
#include "collective/gpu_arena.h"
#include "collective/gpu_kernels.h"
#include "collective/gpu_plan.h"
#include "kernels/collectives_arguments.h"

#define LEAST_STRIPE_BYTES 16384
#define STRIPE_GRAIN 512
#define CHUNK_GRAIN 2048 /* what a warp copies at once */
#define LEAST_CHUNK_BYTES 8192
#define CHANNELS_IN_A_PASS (COVEY_KERNEL_THREADS / 32)
#define SPARE_EXCHANGES 2 /* for rings of the bell that were meant for earlier calls */
#define MOST_EXCHANGES 256

_Static_assert(sizeof(covey_message_link) % sizeof(covey_word) == 0 && sizeof(covey_message) % sizeof(covey_word) == 0,
               "a list is copied as words");

static uint64_t parts(uint64_t whole, uint64_t part)
{
    return (whole + part - 1) / part;
}

static void set_nan(covey_message *message, covey_type type)
{
#define NAN_OF(value, suffix, name, bytes, class, nan) [value] = (nan),
    static const uint64_t nans[] = {COVEY_REAL_TYPES(NAN_OF)};
#undef NAN_OF
    const covey_type real = covey_type_real(type);
    if (nans[real] != 0) {
        message->nan_bytes = (unsigned char)covey_type_size(real);
        message->nan_top = (unsigned short)(nans[real] << (64 - 8 * message->nan_bytes) >> 48);
    }
}

static covey_message describe(const covey_operation *operation)
{
    const bool is_receive = operation->verb == COVEY_VERB_RECV;
    covey_message message = {.buffer = is_receive ? (uintptr_t)operation->output : (uintptr_t)operation->input,
                             .bytes = covey_gpu_message_bytes(operation),
                             .tag = (uint64_t)operation->tag,
                             .timeout = operation->timeout};
    if (is_receive) {
        set_nan(&message, operation->type);
    }
    return message;
}

/* Both ends cut a message alike. */
static covey_message cut(const covey_gpu *gpu, covey_gpu_entry *entry)
{
    const covey_gpu_link *link = &gpu->messages->links[covey_gpu_link_of(entry->operation)];
    covey_message message = describe(entry->operation);
    message.cells = entry->cells;
    message.is_fresh = entry->is_fresh;
    message.stripes = 1;
    if (message.bytes > link->facts.small_bytes) {
        const uint64_t stripes = covey_smaller(parts(message.bytes, LEAST_STRIPE_BYTES), link->max_stripes);
        message.stripe_bytes = covey_round_up(parts(message.bytes, stripes), STRIPE_GRAIN);
        message.stripes = (unsigned short)parts(message.bytes, message.stripe_bytes);
        if (entry->is_fresh) {
            entry->reference =
                covey_gpu_reference(gpu, link->facts.peer, (void *)(uintptr_t)message.buffer, message.bytes);
        }
        message.reference = entry->reference;
    }
    return message;
}

/* Each push needs a grant, and a turn of each side for every two chunks. Whether the peer's buffer is exposed, which
 * would save those, is not known here. */
static uint64_t count_exchanges(const covey_message_link *link, const covey_message *messages)
{
    uint64_t exchanges = 1 + link->message_count / COVEY_MESSAGE_SLOTS;
    for (unsigned i = 0; i < link->message_count; i++) {
        if (messages[i].bytes > link->small_bytes) {
            exchanges +=
                messages[i].reference != 0 ? 1 : parts(messages[i].stripe_bytes, 2 * (uint64_t)link->buffer_bytes);
        }
    }
    return exchanges;
}

/* The buffers are fastest while all that are in use on a GPU stay in its L2 cache, beside the data that streams
 * through. A rank that takes turns fills them, since each wait costs it a switch of context. */
static unsigned choose_chunk(const covey_gpu *gpu, const covey_message_link *link, uint64_t receiving_stripes)
{
    const covey_cuda_identity *own = &gpu->device->identity;
    if (link->bell != 0 || own->gpu != gpu->board->cards[link->peer].identity.gpu) {
        return link->buffer_bytes;
    }
    const uint64_t setting = covey_comm_settings(gpu->comm)->gpu_staging;
    const uint64_t live = (setting != 0 ? setting : own->l2_bytes / 3) / (uint64_t)gpu->size;
    const uint64_t fits = live / (2 * covey_larger(receiving_stripes, 1)) / CHUNK_GRAIN * CHUNK_GRAIN;
    return (unsigned)covey_smaller(link->buffer_bytes, covey_larger(fits, LEAST_CHUNK_BYTES));
}

void covey_gpu_message_plan_ring_own_bell(const covey_gpu *gpu, covey_gpu_message_plan *plan)
{
    for (unsigned i = 0; i < plan->arguments.link_count; i++) {
        if (plan->links[i].peer == gpu->rank) {
            plan->links[i].bell = covey_gpu_on_device(gpu, &gpu->board->desks[gpu->rank].bell);
            plan->is_quick = false;
        }
    }
}

/* A call may pause only if whatever it waits for rings: so not beside a peer that runs at the same time, and its
 * messages to itself must ring too, since their two ends may be in different blocks. */
static void settle_bells(const covey_gpu *gpu, const covey_message_link *links, covey_gpu_message_plan *plan)
{
    for (unsigned i = 0; i < plan->arguments.link_count; i++) {
        plan->exchanges = links[i].bell == 0 && links[i].peer != gpu->rank ? 0 : plan->exchanges;
    }
    if (plan->exchanges != 0) {
        covey_gpu_message_plan_ring_own_bell(gpu, plan);
    }
}

static bool is_remote(const covey_gpu *gpu, int peer)
{
    return gpu->board->cards[peer].identity.gpu != gpu->device->identity.gpu ||
           !covey_gpu_is_direct(gpu, gpu->rank, peer);
}

/* Numbers the channels, and settles all that depends on the launch as a whole. */
static void survey(const covey_gpu *gpu, covey_message_link *links, const covey_message *messages,
                   covey_gpu_message_plan *plan)
{
    covey_messages_arguments *arguments = &plan->arguments;
    uint64_t large_stripes[2] = {0, 0};
    uint64_t bytes = 0;
    uint64_t exchanges = 0;
    bool staged = false;
    bool takes_turns = false;
    for (covey_message_link *link = links; link < links + arguments->link_count; link++) {
        unsigned stripes = 0;
        bool is_large = false;
        for (const covey_message *each = messages + link->first_message;
             each < messages + link->first_message + link->message_count; each++) {
            stripes = (unsigned)covey_larger(stripes, each->stripes);
            is_large |= each->bytes > link->small_bytes;
            staged |= each->bytes > link->small_bytes && each->reference == 0;
            bytes += each->bytes;
        }
        arguments->flags |= is_large && is_remote(gpu, link->peer) ? COVEY_MESSAGES_REMOTE : 0;
        link->first_channel = arguments->channel_count;
        arguments->channel_count += stripes;
        large_stripes[link->is_receive] += is_large ? stripes : 0;
        if (link->bell != 0) {
            exchanges += count_exchanges(link, messages + link->first_message);
            takes_turns |= is_large || link->is_receive;
        }
    }
    for (covey_message_link *link = links; link < links + arguments->link_count; link++) {
        link->chunk_bytes = large_stripes[1] != 0 ? choose_chunk(gpu, link, large_stripes[1]) : 0;
    }
    const uint64_t busiest = covey_larger(large_stripes[0], large_stripes[1]);
    plan->widest = (unsigned)covey_larger(busiest, parts(arguments->channel_count, CHANNELS_IN_A_PASS));
    plan->exchanges = (unsigned)covey_smaller(exchanges + (takes_turns ? SPARE_EXCHANGES : 0), MOST_EXCHANGES);
    settle_bells(gpu, links, plan);
    plan->is_quick = busiest == 0 && exchanges == 0 && plan->long_list == NULL &&
                     arguments->message_count == arguments->link_count && arguments->link_count <= CHANNELS_IN_A_PASS;
    plan->algorithm = busiest == 0 ? "gpu_message_small" : staged ? "gpu_message_staged" : "gpu_message_direct";
    if (staged && bytes * (uint64_t)gpu->size > gpu->device->identity.l2_bytes / 2) {
        arguments->flags |= COVEY_MESSAGES_STREAMING;
    }
}

/* The scratch holds the table, if there is one, and then the cells. */
static covey_status place_in_scratch(covey_gpu *gpu, covey_message *messages, covey_gpu_scratch *scratch,
                                     covey_gpu_message_plan *plan)
{
    const size_t table_bytes = plan->long_list != NULL ? plan->words * sizeof(covey_word) : 0;
    size_t bytes = table_bytes;
    for (unsigned i = 0; i < plan->arguments.message_count; i++) {
        bytes += messages[i].cells == 0 ? messages[i].stripes : 0;
    }
    COVEY_TRY(covey_gpu_scratch_reserve(gpu, scratch, bytes, false));
    CUdeviceptr cells = scratch->on_device + table_bytes;
    for (unsigned i = 0; i < plan->arguments.message_count; i++) {
        if (messages[i].cells == 0) {
            messages[i].cells = cells;
            cells += messages[i].stripes;
        }
    }
    plan->arguments.table = plan->long_list != NULL ? scratch->on_device : 0;
    plan->arguments.list_words = plan->long_list != NULL ? 0 : (unsigned)plan->words;
    return COVEY_OK;
}

covey_status covey_gpu_message_plan_make(covey_gpu *gpu, covey_gpu_entry *entries, int count,
                                         covey_gpu_scratch *scratch, covey_gpu_message_plan *plan)
{
    const struct covey_gpu_messages *self = gpu->messages;
    *plan =
        (covey_gpu_message_plan){.arguments = {.comm = covey_gpu_device_comm(gpu),
                                               .notes = self->notes_on_device,
                                               .leavers = self->links[covey_gpu_link_of(entries->operation)].leavers,
                                               .origin = (unsigned)covey_comm_settings(gpu->comm)->first_sequence,
                                               .message_count = (unsigned)count}};
    unsigned places[COVEY_GPU_LINKS] = {0}; /* first each link's count, and then where its next message goes */
    for (int i = 0; i < count; i++) {
        const covey_operation *operation = entries[i].operation;
        plan->arguments.link_count += places[covey_gpu_link_of(operation)]++ == 0;
        plan->timeout = covey_larger(plan->timeout, operation->timeout);
        if (operation->max_blocks != 0 && (plan->max_blocks == 0 || operation->max_blocks < plan->max_blocks)) {
            plan->max_blocks = operation->max_blocks;
        }
    }
    const size_t link_words = plan->arguments.link_count * sizeof(covey_message_link) / sizeof(covey_word);
    plan->words = link_words + (size_t)count * sizeof(covey_message) / sizeof(covey_word);
    if (plan->words > COVEY_MESSAGE_LIST_WORDS && (plan->long_list = calloc(plan->words, sizeof(covey_word))) == NULL) {
        return covey_fail_memory();
    }
    covey_word *list = plan->long_list != NULL ? plan->long_list : plan->arguments.list;
    covey_message_link *links = (covey_message_link *)list;
    covey_message *messages = (covey_message *)(list + link_words);
    plan->links = links;

    unsigned placed = 0;
    for (int index = 0, listed = 0; placed < (unsigned)count; index++) {
        if (places[index] != 0) {
            covey_message_link *link = &links[listed++];
            *link = self->links[index].facts;
            link->message_count = places[index];
            places[index] = link->first_message = placed;
            placed += link->message_count;
        }
    }
    for (int i = 0; i < count; i++) {
        entries[i].place = places[covey_gpu_link_of(entries[i].operation)]++;
        messages[entries[i].place] = cut(gpu, &entries[i]);
    }
    survey(gpu, links, messages, plan);
    return place_in_scratch(gpu, messages, scratch, plan);
}

void covey_gpu_message_plan_release(covey_gpu_message_plan *plan)
{
    free(plan->long_list);
    plan->long_list = NULL;
}

static covey_status launch(covey_gpu *gpu, covey_messages_arguments *arguments, unsigned blocks,
                           const covey_gpu_turn *turn, CUevent started)
{
    return covey_gpu_launch(gpu, covey_gpu_kernel_get(gpu, COVEY_KERNEL_MESSAGES), blocks, turn, arguments, started);
}

covey_status covey_gpu_message_plan_post(covey_gpu *gpu, const covey_gpu_message_plan *plan, const covey_gpu_turn *turn)
{
    for (size_t at = 0; plan->long_list != NULL && at < plan->words; at += COVEY_MESSAGE_LIST_WORDS) {
        covey_messages_arguments part = {.flags = COVEY_MESSAGES_POST,
                                         .table = plan->arguments.table + at * sizeof(covey_word),
                                         .list_words =
                                             (unsigned)covey_smaller(plan->words - at, COVEY_MESSAGE_LIST_WORDS)};
        memcpy(part.list, plan->long_list + at, part.list_words * sizeof(covey_word));
        COVEY_TRY(launch(gpu, &part, 1, turn, NULL));
    }
    return COVEY_OK;
}

/* Under MPS, a rank that has no GPU yet may still come to this one. */
int covey_gpu_message_sharers(const covey_gpu *gpu)
{
    const covey_cuda_identity *own = &gpu->device->identity;
    int sharers = 0;
    for (int rank = 0; rank < gpu->size; rank++) {
        sharers +=
            covey_gpu_has_attached(gpu, rank) ? gpu->board->cards[rank].identity.gpu == own->gpu : own->under_mps;
    }
    return sharers;
}

covey_status covey_gpu_message_plan_launch(covey_gpu *gpu, covey_gpu_message_plan *plan, int sharers,
                                           const covey_gpu_turn *turn, CUevent started)
{
    const unsigned blocks =
        (unsigned)covey_smaller(plan->widest, covey_gpu_block_budget(gpu, sharers, plan->max_blocks));
    return launch(gpu, &plan->arguments, blocks, turn, started);
}

void covey_gpu_message_abandon(covey_gpu *gpu, const covey_operation *message, const covey_gpu_turn *turn)
{
    const covey_message described = describe(message);
    if (described.nan_bytes == 0) {
        return;
    }
    covey_messages_arguments arguments = {
        .flags = COVEY_MESSAGES_ABANDON, .message_count = 1, .list_words = sizeof described / sizeof(covey_word)};
    memcpy(arguments.list, &described, sizeof described);
    const covey_error error = *covey_error_current();
    if (launch(gpu, &arguments, 1, turn, NULL) != COVEY_OK) {
        covey_error_restore(&error); /* the context is dead, and so is all work that could read the buffer */
    }
}
