/* Plans for machines that this one is not: each must fit its box and cover its data. */
#include "collective/host_plan.h"
#include "collective_host_check.h"
#include "comm/call_meeting.h"

static void check_plan(const covey_host_facts *facts, covey_verb verb, uint64_t count)
{
    const covey_operation operation = {.verb = verb, .type = COVEY_COMPLEX128, .count = count};
    covey_host_plan plan;
    covey_host_plan_make(facts, &operation, &plan);
    CHECK(plan.footprint <= facts->box_capacity);
    CHECK(plan.chunks >= 1 && plan.slice % plan.element == 0);
    CHECK(plan.chunks * plan.slice * (plan.two_shot ? (size_t)facts->size : 1) >= count * plan.element);
    CHECK(!plan.uses_trays || plan.slice <= covey_host_plan_tray_bytes(facts));
    CHECK(!plan.is_small || (plan.chunks == 1 && !plan.two_shot));
}

static void check_uneven_all_to_all(const covey_host_facts *facts)
{
    uint64_t *counts = calloc((size_t)facts->size, sizeof *counts);
    const covey_operation operation = {.verb = COVEY_VERB_ALL_TO_ALL, .counts = counts, .recv_counts = counts};
    covey_host_plan plan;
    covey_host_plan_make(facts, &operation, &plan);
    CHECK(plan.slice >= COVEY_LINE && !plan.is_small);
    CHECK((2 * (size_t)facts->size + 1) * sizeof(uint64_t) <= facts->box_capacity);
    free(counts);
}

int main(void)
{
    check_timeout(60);
    const int sizes[] = {1, 2, 3, 7, 8, 33, 127, 256, 1000, 4096};
    for (size_t index = 0; index < 2 * COUNT_OF(sizes); index++) {
        const int size = sizes[index / 2];
        const covey_host_facts facts = {size, index % 2 == 1, covey_box_capacity(size)};
        check_uneven_all_to_all(&facts);
        for (int verb = 0; verb < COVEY_VERB_BARRIER; verb++) {
            for (uint64_t count = 0; count < UINT64_C(1) << 44; count += count / 7 + 1) {
                check_plan(&facts, (covey_verb)verb, count);
            }
        }
    }
}
