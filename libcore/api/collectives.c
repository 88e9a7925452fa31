/* Entry points of the collectives and messages. */
#include "api/narrow.h"
#include "api/operation.h"

static covey_status issue_on_any_wire(covey_comm *comm, covey_operation *operation, bool uneven,
                                      const covey_options *options)
{
    return covey_options_name_wire(options) ? covey_narrow_issue(comm, operation, uneven, options)
                                            : covey_operation_issue(comm, operation, uneven, options);
}

covey_status covey_all_reduce(covey_comm *comm, const void *input, void *output, uint64_t count, covey_type type,
                              covey_op op, const covey_options *options)
{
    covey_operation operation = {
        .verb = COVEY_VERB_ALL_REDUCE, .input = input, .output = output, .count = count, .type = type, .op = op};
    return issue_on_any_wire(comm, &operation, false, options);
}

covey_status covey_reduce(covey_comm *comm, const void *input, void *output, uint64_t count, covey_type type,
                          covey_op op, int root, const covey_options *options)
{
    covey_operation operation = {.verb = COVEY_VERB_REDUCE,
                                 .input = input,
                                 .output = output,
                                 .count = count,
                                 .type = type,
                                 .op = op,
                                 .root = root};
    return covey_operation_issue(comm, &operation, false, options);
}

covey_status covey_broadcast(covey_comm *comm, const void *input, void *output, uint64_t count, covey_type type,
                             int root, const covey_options *options)
{
    covey_operation operation = {
        .verb = COVEY_VERB_BROADCAST, .input = input, .output = output, .count = count, .type = type, .root = root};
    return covey_operation_issue(comm, &operation, false, options);
}

covey_status covey_all_gather(covey_comm *comm, const void *input, void *output, uint64_t count, covey_type type,
                              const covey_options *options)
{
    covey_operation operation = {
        .verb = COVEY_VERB_ALL_GATHER, .input = input, .output = output, .count = count, .type = type};
    return covey_operation_issue(comm, &operation, false, options);
}

covey_status covey_all_gather_uneven(covey_comm *comm, const void *input, void *output, const uint64_t *counts,
                                     covey_type type, const covey_options *options)
{
    covey_operation operation = {
        .verb = COVEY_VERB_ALL_GATHER, .input = input, .output = output, .counts = counts, .type = type};
    return covey_operation_issue(comm, &operation, true, options);
}

covey_status covey_reduce_scatter(covey_comm *comm, const void *input, void *output, uint64_t count, covey_type type,
                                  covey_op op, const covey_options *options)
{
    covey_operation operation = {
        .verb = COVEY_VERB_REDUCE_SCATTER, .input = input, .output = output, .count = count, .type = type, .op = op};
    return issue_on_any_wire(comm, &operation, false, options);
}

covey_status covey_reduce_scatter_uneven(covey_comm *comm, const void *input, void *output, const uint64_t *counts,
                                         covey_type type, covey_op op, const covey_options *options)
{
    covey_operation operation = {
        .verb = COVEY_VERB_REDUCE_SCATTER, .input = input, .output = output, .counts = counts, .type = type, .op = op};
    return issue_on_any_wire(comm, &operation, true, options);
}

covey_status covey_all_to_all(covey_comm *comm, const void *input, void *output, uint64_t count, covey_type type,
                              const covey_options *options)
{
    covey_operation operation = {
        .verb = COVEY_VERB_ALL_TO_ALL, .input = input, .output = output, .count = count, .type = type};
    return covey_operation_issue(comm, &operation, false, options);
}

covey_status covey_all_to_all_uneven(covey_comm *comm, const void *input, const uint64_t *send_counts, void *output,
                                     const uint64_t *recv_counts, covey_type type, const covey_options *options)
{
    covey_operation operation = {.verb = COVEY_VERB_ALL_TO_ALL,
                                 .input = input,
                                 .counts = send_counts,
                                 .output = output,
                                 .recv_counts = recv_counts,
                                 .type = type};
    return covey_operation_issue(comm, &operation, true, options);
}

covey_status covey_gather(covey_comm *comm, const void *input, void *output, uint64_t count, covey_type type, int root,
                          const covey_options *options)
{
    covey_operation operation = {
        .verb = COVEY_VERB_GATHER, .input = input, .output = output, .count = count, .type = type, .root = root};
    return covey_operation_issue(comm, &operation, false, options);
}

covey_status covey_gather_uneven(covey_comm *comm, const void *input, void *output, const uint64_t *counts,
                                 covey_type type, int root, const covey_options *options)
{
    covey_operation operation = {
        .verb = COVEY_VERB_GATHER, .input = input, .output = output, .counts = counts, .type = type, .root = root};
    return covey_operation_issue(comm, &operation, true, options);
}

covey_status covey_scatter(covey_comm *comm, const void *input, void *output, uint64_t count, covey_type type, int root,
                           const covey_options *options)
{
    covey_operation operation = {
        .verb = COVEY_VERB_SCATTER, .input = input, .output = output, .count = count, .type = type, .root = root};
    return covey_operation_issue(comm, &operation, false, options);
}

covey_status covey_scatter_uneven(covey_comm *comm, const void *input, void *output, const uint64_t *counts,
                                  covey_type type, int root, const covey_options *options)
{
    covey_operation operation = {
        .verb = COVEY_VERB_SCATTER, .input = input, .output = output, .counts = counts, .type = type, .root = root};
    return covey_operation_issue(comm, &operation, true, options);
}

covey_status covey_barrier(covey_comm *comm, const covey_options *options)
{
    covey_operation operation = {.verb = COVEY_VERB_BARRIER};
    return covey_operation_issue(comm, &operation, false, options);
}

covey_status covey_send(covey_comm *comm, const void *input, uint64_t count, covey_type type, int peer, int64_t tag,
                        const covey_options *options)
{
    covey_operation operation = {
        .verb = COVEY_VERB_SEND, .input = input, .count = count, .type = type, .root = peer, .tag = tag};
    return covey_operation_issue(comm, &operation, false, options);
}

covey_status covey_recv(covey_comm *comm, void *output, uint64_t count, covey_type type, int peer, int64_t tag,
                        const covey_options *options)
{
    covey_operation operation = {
        .verb = COVEY_VERB_RECV, .output = output, .count = count, .type = type, .root = peer, .tag = tag};
    return covey_operation_issue(comm, &operation, false, options);
}
