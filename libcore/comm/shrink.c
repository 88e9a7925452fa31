/* Shrinking: what a rank wishes in the forum, and how it forms a communicator of the members. */
#include <stdio.h>
#include <stdlib.h>

#include "bootstrap/host.h"
#include "comm/cluster.h"
#include "comm/state.h"
#include "comm/succession.h"

static const covey_digest *secret_of(const covey_comm *comm)
{
    return comm->cluster ? &covey_cluster_access(comm)->key : NULL;
}

/* A rank that a timeout found waiting for one of another communicator is not at fault. */
static covey_status heed_blame(covey_succession *self)
{
    covey_comm *old = self->old;
    const covey_error *failure = covey_health_failure(old);
    if (!failure || !(self->entry.position.wish.flags & COVEY_SHRINK_AGREE) ||
        (failure->status != COVEY_ERROR_TIMEOUT && failure->cause != COVEY_CAUSE_SILENT)) {
        return COVEY_OK;
    }
    for (const int *rank = failure->ranks; rank < failure->ranks + failure->rank_count; rank++) {
        bool is_at_fault = failure->job_rank_count == 0;
        for (int index = 0; index < failure->job_rank_count; index++) {
            is_at_fault |= failure->job_ranks[index] == covey_comm_job_rank(old, *rank);
        }
        covey_rank_set_add_if(&self->entry.blamed, *rank, is_at_fault && *rank < old->size);
    }
    return COVEY_OK;
}

static covey_status offer(covey_succession *self)
{
    const covey_comm *old = self->old;
    covey_venue *venue = &self->entry.offer.venue;
    venue->is_on_network = old->cluster != NULL;
    venue->is_loopback = old->cluster && covey_cluster_access(old)->is_loopback;
    return covey_venue_open(venue, secret_of(old), covey_comm_settings(self->child), &self->door);
}

static covey_status form(covey_succession *self)
{
    covey_comm *old = self->old;
    int *members = malloc((size_t)old->size * sizeof *members);
    if (!members) {
        return covey_fail_memory();
    }
    const int count = covey_rank_set_list(&self->ruling.ranks, old->size, members, old->size);
    const covey_status status = covey_lineage_inherit(self->child, old, members, count);
    free(members);
    COVEY_TRY(status);
    return covey_succession_form(self, secret_of(old), (uint64_t)covey_comm_host_of(old, old->rank), old);
}

static covey_wish wish_for(const covey_rank_set *listed, int size, uint64_t flags)
{
    const covey_digest list = covey_digest_of(listed, sizeof *listed);
    covey_wish wish = {.digest = covey_digest_start(covey_digest_keyed(&list, &flags, sizeof flags)),
                       .purpose = COVEY_PURPOSE_SHRINK,
                       .flags = (uint32_t)flags};
    int ranks[COVEY_ERROR_MAX_RANKS];
    const int count = covey_rank_set_list(listed, size, ranks, COVEY_ERROR_MAX_RANKS);
    char names[48];
    covey_format_ranks(names, sizeof names, ranks, count < COVEY_ERROR_MAX_RANKS ? count : COVEY_ERROR_MAX_RANKS);
    (void)snprintf(wish.text, sizeof wish.text, "%s%s%s%s%s", count > 0 ? "a list of " : "an empty list",
                   count > 0 ? names : "", flags & COVEY_SHRINK_AGREE ? " with AGREE" : "",
                   flags & COVEY_SHRINK_MINORITY ? " with MINORITY" : "",
                   flags & COVEY_SHRINK_KEEP ? " with KEEP" : "");
    return wish;
}

covey_status covey_comm_start_shrink(const covey_blueprint *blueprint, covey_comm *old, const covey_rank_set *listed,
                                     uint64_t flags, covey_comm **shrunk)
{
    static const covey_change change = {
        .verb = "shrink", .can_repeat = true, .begin = heed_blame, .offer = offer, .form = form};
    if (covey_rank_set_has(listed, old->rank)) {
        return COVEY_OK;
    }
    covey_succession *self = calloc(1, sizeof *self);
    if (!self) {
        return covey_fail_memory();
    }
    self->change = &change;
    self->old = old;
    self->entry.listed = *listed;
    self->entry.position.wish = wish_for(listed, old->size, flags);
    return covey_succession_start(self, blueprint, shrunk);
}
