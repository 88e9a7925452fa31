#include "api/overlap.h"

#include <stdlib.h>

#include "api/arguments.h"
#include "comm/call.h"

enum { MOST_USES_OF_A_CALL = 3 };

typedef struct use {
    uintptr_t start, end;
    covey_verb verb;
    bool writes;
} use;

static use *add(use *next, use range)
{
    *next = range;
    return next + (range.start < range.end);
}

/* One call's uses never overlap. In place, one buffer lies inside the other, and a rank's own piece is written only
 * by the verbs that change it. */
static use *list_uses(const covey_operation *operation, use *next)
{
    const covey_verb verb = operation->verb;
    const uintptr_t from = (uintptr_t)operation->input;
    const uintptr_t to = (uintptr_t)operation->output;
    const use input = {from, from + operation->input_bytes, verb, false};
    const use output = {to, to + operation->output_bytes, verb, true};
    if (input.start == input.end || output.start == output.end || input.end <= to || output.end <= from) {
        return add(add(next, input), output);
    }
    if (verb == COVEY_VERB_SCATTER) {
        return add(next, input);
    }
    const bool changes_own_piece = covey_verb_reduces(verb) || verb == COVEY_VERB_ALL_TO_ALL;
    const use inner = changes_own_piece ? output : input;
    const use outer = changes_own_piece ? input : output;
    next = add(next, (use){outer.start, inner.start, verb, outer.writes});
    return add(add(next, inner), (use){inner.end, outer.end, verb, outer.writes});
}

static int compare_starts(const void *a, const void *b)
{
    const uintptr_t left = ((const use *)a)->start;
    const uintptr_t right = ((const use *)b)->start;
    return (left > right) - (left < right);
}

static covey_status find_conflict(use *uses, size_t count)
{
    qsort(uses, count, sizeof *uses, compare_starts);
    use farthest = {0};
    use last_write = {0};
    for (const use *next = uses; next < uses + count; next++) {
        const use *earlier = next->writes ? &farthest : &last_write;
        if (next->start < earlier->end) {
            return COVEY_REFUSE("group_end: %s writes memory that another call of the group, %s, also uses, so none "
                                "was run; give each call its own buffer, or end the group between them",
                                covey_verb_name(next->writes ? next->verb : earlier->verb),
                                covey_verb_name(next->writes ? earlier->verb : next->verb));
        }
        farthest = next->end > farthest.end ? *next : farthest;
        last_write = next->writes ? *next : last_write;
    }
    return COVEY_OK;
}

covey_status covey_overlap_check(const covey_operation *operations, int count)
{
    use *uses = malloc((size_t)count * MOST_USES_OF_A_CALL * sizeof *uses);
    if (!uses) {
        return covey_fail_memory();
    }
    use *end = uses;
    for (int index = 0; index < count; index++) {
        end = operations[index].is_lenient ? end : list_uses(&operations[index], end);
    }
    const covey_status status = find_conflict(uses, (size_t)(end - uses));
    free(uses);
    return status;
}
