/* The forum's rules: from what one rank knows of all, to a plan, a refusal, or more waiting. */
#include <stdio.h>
#include <string.h>

#include "comm/forum_state.h"

/* A rank whose list leaves in a dead rank is about to be refused for that, and its peers may be back already with a
 * better one. So a difference counts only if it lasts. */
#define DISPUTE_PATIENCE (250 * COVEY_MILLISECOND)

typedef struct names {
    int count;
    int ranks[COVEY_ERROR_MAX_RANKS];
    char text[256];
} names;

/* The ranks that are not listed, by where they stand. */
typedef struct roll {
    covey_rank_set allies;    /* in the call, with this rank's wish */
    covey_rank_set opponents; /* in it with another */
    covey_rank_set absent;    /* alive, as far as is known */
    covey_rank_set gone;      /* ended or departed */
    covey_rank_set silent;
    covey_rank_set busy; /* what they will say is not known yet */
    bool is_overdue;
} roll;

static const covey_position *own_position(const covey_sitting *sitting)
{
    return &sitting->witnesses[sitting->rank].position;
}

static bool is_gone(const covey_witness *witness)
{
    return witness->has_ended || (witness->has_departed && !witness->is_heard);
}

bool covey_sitting_has_lost(const covey_sitting *sitting, int rank)
{
    const covey_witness *witness = &sitting->witnesses[rank];
    return is_gone(witness) || witness->silent_for >= (own_position(sitting)->is_overdue ? COVEY_FORUM_LAST_PATIENCE
                                                                                         : COVEY_FORUM_PATIENCE);
}

static bool is_listed(const covey_sitting *sitting, int rank)
{
    return covey_rank_set_has(&sitting->entry.listed, rank);
}

static bool is_blamed(const covey_sitting *sitting, int rank)
{
    const covey_witness *witness = &sitting->witnesses[rank];
    return covey_rank_set_has(&sitting->entry.blamed, rank) || (witness->is_heard && witness->position.is_blamed);
}

/* Whether it is in a call of the same function. Several shrinks that keep the communicator may be under way at once. */
static bool is_present(const covey_sitting *sitting, int rank)
{
    const covey_witness *witness = &sitting->witnesses[rank];
    const covey_wish *own = &own_position(sitting)->wish;
    const covey_wish *theirs = &witness->position.wish;
    const bool is_elsewhere = own->flags & theirs->flags & COVEY_SHRINK_KEEP && own->digest != theirs->digest;
    return witness->is_heard && covey_position_is_in_call(&witness->position) && theirs->purpose == own->purpose &&
           !is_elsewhere;
}

static bool counts(const covey_sitting *sitting, int rank)
{
    return !is_listed(sitting, rank) && !sitting->witnesses[rank].has_ended;
}

bool covey_sitting_has_quorum(const covey_sitting *sitting, const covey_rank_set *ranks)
{
    int all = 0;
    int here = 0;
    bool has_lowest = false;
    for (int rank = 0; rank < sitting->size; rank++) {
        if (counts(sitting, rank)) {
            has_lowest |= all++ == 0 && covey_rank_set_has(ranks, rank);
            here += covey_rank_set_has(ranks, rank);
        }
    }
    const bool may_be_few = own_position(sitting)->wish.flags & COVEY_SHRINK_MINORITY;
    return here > 0 && (may_be_few || 2 * here > all || (2 * here == all && has_lowest));
}

static void call_roll(const covey_sitting *sitting, bool heeds_blame, roll *called)
{
    memset(called, 0, sizeof *called);
    called->is_overdue = own_position(sitting)->is_overdue;
    for (int rank = 0; rank < sitting->size; rank++) {
        const covey_witness *witness = &sitting->witnesses[rank];
        if (is_listed(sitting, rank) || (heeds_blame && is_blamed(sitting, rank))) {
            continue;
        }
        const bool is_lost = covey_sitting_has_lost(sitting, rank);
        const bool is_here = !is_lost && is_present(sitting, rank);
        const bool agrees = witness->position.wish.digest == own_position(sitting)->wish.digest;
        covey_rank_set_add_if(&called->gone, rank, is_gone(witness));
        covey_rank_set_add_if(&called->silent, rank, is_lost && !is_gone(witness));
        covey_rank_set_add_if(&called->allies, rank, is_here && agrees);
        covey_rank_set_add_if(&called->opponents, rank, is_here && !agrees);
        covey_rank_set_add_if(&called->absent, rank, !is_lost && witness->is_heard && !is_here);
        covey_rank_set_add_if(&called->busy, rank,
                              is_here ? witness->position.attendance != COVEY_ATTENDANCE_WAITING
                                      : !is_lost && !witness->is_heard);
        called->is_overdue |= is_here && witness->position.is_overdue;
    }
}

static bool is_empty(const covey_sitting *sitting, const covey_rank_set *set)
{
    return covey_rank_set_count(set, sitting->size) == 0;
}

static const char *name(const covey_sitting *sitting, const covey_rank_set *set, names *list)
{
    const int count = covey_rank_set_list(set, sitting->size, list->ranks, COVEY_ERROR_MAX_RANKS);
    list->count = count < COVEY_ERROR_MAX_RANKS ? count : COVEY_ERROR_MAX_RANKS;
    return covey_format_ranks(list->text, sizeof list->text, list->ranks, list->count);
}

static bool is_shrink(const covey_sitting *sitting)
{
    return own_position(sitting)->wish.purpose == COVEY_PURPOSE_SHRINK;
}

static const char *verb(const covey_sitting *sitting)
{
    return is_shrink(sitting) ? "shrink" : "grow";
}

/* With the thread's error. */
static covey_ruling_kind refuse(const covey_rank_set *ranks, covey_ruling *ruling)
{
    *ruling = (covey_ruling){.kind = COVEY_RULING_REFUSE, .ranks = *ranks};
    covey_error_abridge(&ruling->error);
    return COVEY_RULING_REFUSE;
}

static covey_ruling_kind refuse_for_loss(const covey_sitting *sitting, const roll *called, covey_ruling *ruling)
{
    names gone;
    name(sitting, &called->gone, &gone);
    const covey_cause cause = sitting->witnesses[gone.ranks[0]].cause;
    covey_fail_cause(COVEY_ERROR_PEER_LOST, cause, gone.ranks, gone.count, "%s cannot finish: %s %s; %s", verb(sitting),
                     gone.text, cause == COVEY_CAUSE_LEFT ? "left" : "died",
                     is_shrink(sitting) ? "add that to the list, or let the survivors agree (COVEY_SHRINK_AGREE)"
                                        : "shrink first");
    return refuse(&called->allies, ruling);
}

/* Shows this rank's side and that of its first opponent, and blames the smaller. Listed ranks hear it too. */
static covey_ruling_kind refuse_for_dispute(const covey_sitting *sitting, const roll *called, covey_ruling *ruling)
{
    int first = 0;
    covey_rank_set_list(&called->opponents, sitting->size, &first, 1);
    const covey_wish *wishes[2] = {&own_position(sitting)->wish, &sitting->witnesses[first].position.wish};
    covey_rank_set present = {0};
    covey_rank_set sets[2] = {0};
    for (int rank = 0; rank < sitting->size; rank++) {
        covey_rank_set_add_if(&present, rank, is_present(sitting, rank));
        for (int side = 0; side < 2; side++) {
            covey_rank_set_add_if(&sets[side], rank,
                                  is_present(sitting, rank) &&
                                      sitting->witnesses[rank].position.wish.digest == wishes[side]->digest);
        }
    }
    names sides[2];
    name(sitting, &sets[0], &sides[0]);
    name(sitting, &sets[1], &sides[1]);
    const int low = sides[1].ranks[0] < sides[0].ranks[0];
    const names *blamed = &sides[sides[low].count < sides[!low].count ? low : !low];
    covey_fail_ranks(COVEY_ERROR_MISMATCH, blamed->ranks, blamed->count,
                     "%s disagrees: %s passed %s, %s passed %s; all must pass the same", verb(sitting), sides[low].text,
                     wishes[low]->text, sides[!low].text, wishes[!low]->text);
    return refuse(&present, ruling);
}

static covey_ruling_kind refuse_for_absence(const covey_sitting *sitting, const roll *called, covey_ruling *ruling)
{
    const bool are_silent = !is_empty(sitting, &called->silent);
    names late;
    name(sitting, are_silent ? &called->silent : &called->absent, &late);
    covey_fail_cause(COVEY_ERROR_TIMEOUT, are_silent ? COVEY_CAUSE_SILENT : COVEY_CAUSE_ABSENT, late.ranks, late.count,
                     "%s timed out: %s %s; %sif that is only slowness, raise COVEY_CONNECT_TIMEOUT", verb(sitting),
                     late.text, are_silent ? "stopped, or cannot be reached" : "did not call it",
                     is_shrink(sitting) ? "add that to the list, or pass COVEY_SHRINK_AGREE; " : "");
    return refuse(&called->allies, ruling);
}

static covey_ruling_kind refuse_minority(const covey_sitting *sitting, const roll *called, covey_ruling *ruling)
{
    covey_rank_set others = {0};
    for (int rank = 0; rank < sitting->size; rank++) {
        covey_rank_set_add_if(&others, rank, counts(sitting, rank) && !covey_rank_set_has(&called->allies, rank));
    }
    names here;
    names missing;
    name(sitting, &others, &missing);
    covey_fail_cause(COVEY_ERROR_PEER_LOST,
                     is_empty(sitting, &called->silent) ? COVEY_CAUSE_ABSENT : COVEY_CAUSE_SILENT, missing.ranks,
                     missing.count,
                     "shrink found no majority: only %s came, and %s may be alive and going on elsewhere; to go on "
                     "regardless, list those, or pass COVEY_SHRINK_MINORITY",
                     name(sitting, &called->allies, &here), missing.text);
    return refuse(&called->allies, ruling);
}

static covey_ruling_kind plan(const covey_sitting *sitting, const covey_rank_set *members, covey_ruling *ruling)
{
    *ruling = (covey_ruling){.kind = COVEY_RULING_FORM, .wish = own_position(sitting)->wish.digest, .ranks = *members};
    ruling->offer = sitting->entry.offer;
    const covey_trouble *worst = &(const covey_trouble){0};
    for (int rank = 0; rank < sitting->size; rank++) {
        const covey_position *position = &sitting->witnesses[rank].position;
        if (covey_rank_set_has(members, rank)) {
            worst = position->trouble.weight > worst->weight ? &position->trouble : worst;
            ruling->job_size = position->job_size > ruling->job_size ? position->job_size : ruling->job_size;
        } else {
            ruling->has_strays |= !is_listed(sitting, rank) && !is_gone(&sitting->witnesses[rank]);
        }
    }
    if (worst->weight == 0) {
        return COVEY_RULING_FORM;
    }
    covey_fail_cause((covey_status)worst->status, (covey_cause)worst->cause, &worst->rank, worst->rank >= 0,
                     "%s failed: %s", verb(sitting), worst->message);
    return refuse(members, ruling);
}

/* Whether those who are left could still make a quorum. */
static bool has_hope(const covey_sitting *sitting, const roll *called)
{
    covey_rank_set possible = {0};
    for (int rank = 0; rank < sitting->size; rank++) {
        covey_rank_set_add_if(&possible, rank,
                              covey_rank_set_has(&called->allies, rank) || covey_rank_set_has(&called->busy, rank) ||
                                  covey_rank_set_has(&called->opponents, rank) ||
                                  (!called->is_overdue && covey_rank_set_has(&called->absent, rank)));
    }
    return covey_sitting_has_quorum(sitting, &possible);
}

covey_ruling_kind covey_sitting_judge(covey_sitting *sitting, uint64_t now, covey_ruling *ruling)
{
    const bool may_leave_out = own_position(sitting)->wish.flags & COVEY_SHRINK_AGREE;
    roll called;
    call_roll(sitting, may_leave_out, &called);
    if (may_leave_out && !has_hope(sitting, &called)) {
        call_roll(sitting, false, &called);
    }
    if (!may_leave_out && !is_empty(sitting, &called.gone)) {
        return refuse_for_loss(sitting, &called, ruling);
    }
    const bool awaits_some =
        !is_empty(sitting, &called.absent) || (!may_leave_out && !is_empty(sitting, &called.silent));
    if (!is_empty(sitting, &called.opponents)) {
        sitting->disputed_since = sitting->disputed_since != 0 ? sitting->disputed_since : now;
        const bool is_ripe = now - sitting->disputed_since >= DISPUTE_PATIENCE && (!awaits_some || called.is_overdue);
        return is_ripe ? refuse_for_dispute(sitting, &called, ruling) : COVEY_RULING_NONE;
    }
    sitting->disputed_since = 0;
    if (!is_empty(sitting, &called.busy) || (awaits_some && !called.is_overdue)) {
        return COVEY_RULING_NONE;
    }
    if (awaits_some && !may_leave_out) {
        return refuse_for_absence(sitting, &called, ruling);
    }
    if (covey_sitting_has_quorum(sitting, &called.allies)) {
        return plan(sitting, &called.allies, ruling);
    }
    return called.is_overdue ? refuse_minority(sitting, &called, ruling) : COVEY_RULING_NONE;
}

bool covey_sitting_leads(const covey_sitting *sitting, const covey_ruling *plan)
{
    int lowest = -1;
    covey_rank_set_list(&plan->ranks, sitting->size, &lowest, 1);
    return lowest == sitting->rank;
}
