#include <stdlib.h>

#include "call.h"
#include "pages.h"

static int64_t peer_of(covey_xla_list peers, int rank)
{
    return peers.count == 0 ? -1 : peers.values[peers.count == 1 ? 0 : rank];
}

static covey_status issue_messages(covey_comm *comm, const covey_xla_call *call, const covey_xla_leaf *leaf)
{
    const int destination = (int)peer_of(call->destinations, covey_comm_rank(comm));
    const int source = (int)peer_of(call->sources, covey_comm_rank(comm));
    covey_status status = COVEY_OK;
    if (destination >= 0) {
        status = covey_send(comm, leaf->input, leaf->input_count, leaf->type, destination, call->tag, &call->options);
    }
    if (source >= 0 && status == COVEY_OK) {
        status = covey_recv(comm, leaf->output, leaf->output_count, leaf->type, source, call->tag, &call->options);
    }
    return status;
}

static covey_status issue_even(covey_comm *comm, const covey_xla_call *call, const covey_xla_leaf *leaf)
{
    const void *in = leaf->input;
    void *out = leaf->output;
    const covey_type type = leaf->type;
    const covey_op op = (covey_op)call->op;
    const int root = (int)call->root;
    const covey_options *options = &call->options;
    switch (call->kind) {
    case KIND_ALL_REDUCE:
        return covey_all_reduce(comm, in, out, leaf->input_count, type, op, options);
    case KIND_REDUCE:
        return covey_reduce(comm, in, out, leaf->input_count, type, op, root, options);
    case KIND_BROADCAST:
        return covey_broadcast(comm, in, out, leaf->input_count, type, root, options);
    case KIND_ALL_GATHER:
        return covey_all_gather(comm, in, out, leaf->input_count, type, options);
    case KIND_REDUCE_SCATTER:
        return covey_reduce_scatter(comm, in, out, leaf->output_count, type, op, options);
    case KIND_ALL_TO_ALL:
        return covey_all_to_all(comm, in, out, leaf->input_count / (uint64_t)call->size, type, options);
    case KIND_GATHER:
        return covey_gather(comm, in, out, leaf->input_count, type, root, options);
    case KIND_SCATTER:
        return covey_scatter(comm, in, out, leaf->output_count, type, root, options);
    default:
        return issue_messages(comm, call, leaf);
    }
}

/* `counts` has room for two of each rank. */
static covey_status issue_uneven(covey_comm *comm, const covey_xla_call *call, const covey_xla_leaf *leaf,
                                 uint64_t *counts)
{
    uint64_t *recv_counts = counts + call->counts.count;
    for (size_t rank = 0; rank < call->counts.count; rank++) {
        counts[rank] = (uint64_t)call->counts.values[rank] * leaf->row;
    }
    for (size_t rank = 0; rank < call->recv_counts.count; rank++) {
        recv_counts[rank] = (uint64_t)call->recv_counts.values[rank] * leaf->row;
    }
    const void *in = leaf->input;
    void *out = leaf->output;
    const covey_options *options = &call->options;
    switch (call->kind) {
    case KIND_ALL_GATHER:
        return covey_all_gather_uneven(comm, in, out, counts, leaf->type, options);
    case KIND_REDUCE_SCATTER:
        return covey_reduce_scatter_uneven(comm, in, out, counts, leaf->type, (covey_op)call->op, options);
    case KIND_GATHER:
        return covey_gather_uneven(comm, in, out, counts, leaf->type, (int)call->root, options);
    case KIND_SCATTER:
        return covey_scatter_uneven(comm, in, out, counts, leaf->type, (int)call->root, options);
    default:
        return covey_all_to_all_uneven(comm, in, counts, out, recv_counts, leaf->type, options);
    }
}

static covey_status issue(covey_comm *comm, const covey_xla_call *call, uint64_t *counts)
{
    if (call->kind == KIND_BARRIER) {
        return covey_barrier(comm, &call->options);
    }
    const bool grouped = call->leaf_count > 1 || call->kind == KIND_PERMUTE;
    covey_status status = grouped ? covey_group_begin() : COVEY_OK;
    if (status != COVEY_OK) {
        return status;
    }
    for (size_t index = 0; index < call->leaf_count && status == COVEY_OK; index++) {
        const covey_xla_leaf *leaf = &call->leaves[index];
        status = counts ? issue_uneven(comm, call, leaf, counts) : issue_even(comm, call, leaf);
    }
    if (grouped && status != COVEY_OK) {
        covey_group_cancel();
        return status;
    }
    return grouped ? covey_group_end(NULL) : status;
}

/* A program that was loaded from a file may meet another communicator than the one that sized its buffers. */
static bool fits(const covey_comm *comm, const covey_xla_call *call)
{
    return call->size == covey_comm_size(comm) && (call->rank < 0 || call->rank == covey_comm_rank(comm)) &&
           call->kind >= KIND_ALL_REDUCE && call->kind <= KIND_PERMUTE;
}

static bool gets_result(const covey_xla_call *call, int rank)
{
    if (call->kind == KIND_REDUCE || call->kind == KIND_GATHER) {
        return rank == call->root;
    }
    return call->sources.count == 0 || peer_of(call->sources, rank) >= 0;
}

static covey_status run_on(covey_comm *comm, const covey_xla_call *call, const char **reason)
{
    if (!fits(comm, call)) {
        *reason = "the program was compiled for another communicator; trace it again";
        return COVEY_ERROR_STATE;
    }
    if (covey_group_depth()) { /* XLA runs small programs on the caller's thread */
        *reason = "a JAX program cannot run inside a Covey group; pass a pytree, whose leaves form one";
        return COVEY_ERROR_STATE;
    }
    uint64_t *counts = NULL;
    if (call->counts.count && !(counts = calloc(call->counts.count + call->recv_counts.count, sizeof *counts))) {
        *reason = "no memory for the counts";
        return COVEY_ERROR_MEMORY;
    }
    covey_status status = covey_comm_claim(comm);
    if (status == COVEY_OK) {
        const bool fills_host = call->options.memory == COVEY_MEMORY_HOST && gets_result(call, covey_comm_rank(comm));
        covey_xla_pages *pages = fills_host ? covey_xla_pages_prepare(call, covey_comm_local_size(comm)) : NULL;
        status = issue(comm, call, counts);
        covey_xla_pages_finish(pages);
        covey_comm_unclaim(comm);
    }
    *reason = covey_error_message();
    free(counts);
    return status;
}

bool covey_xla_call_run(const covey_xla_call *call, char *message)
{
    covey_comm *comm = covey_xla_find(&call->address, message);
    if (comm) {
        const char *reason = NULL;
        const covey_status status = run_on(comm, call, &reason);
        if (status != COVEY_OK) {
            covey_xla_describe(message, status, reason);
        }
        covey_comm_release(comm);
        if (status == COVEY_OK) {
            return true;
        }
    }
    covey_xla_abandon(&call->address, message);
    return false;
}
