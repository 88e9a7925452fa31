/* Says what the cost model chose, and why. */
#include <stdlib.h>

#include "base/log.h"
#include "collective/cost.h"
#include "comm/call.h"

static void write_estimate(covey_writer *out, const covey_planner *planner, const covey_question *question,
                           const covey_estimate *estimate)
{
    const covey_question chunk = {question->verb, estimate->choice.slice, question->element_size, false, false};
    covey_write(out, "%s, %d lane%s, chunks of %llu bytes, %.1f us", covey_pattern_names[estimate->choice.pattern],
                estimate->choice.lanes, estimate->choice.lanes == 1 ? "" : "s",
                (unsigned long long)covey_question_bytes(planner, &chunk), estimate->seconds * 1e6);
}

static void write_choice(covey_writer *out, const covey_planner *planner, const covey_question *question,
                         const covey_estimate *chosen)
{
    static const char *const reasons[] = {"the cost model finds it fastest", "the tuning table says so",
                                          "COVEY_ALGORITHM says so"};
    covey_write(out, "%s of %llu bytes of %s memory: ", covey_verb_name(question->verb),
                (unsigned long long)covey_question_bytes(planner, question), question->on_gpu ? "GPU" : "host");
    write_estimate(out, planner, question, chosen);
    covey_write(out, ", as %s", reasons[chosen->reason]);
}

void covey_cost_log(const covey_planner *planner, const covey_question *question, const covey_estimate *chosen)
{
    char line[256];
    covey_writer out = covey_writer_on(line, sizeof line);
    write_choice(&out, planner, question, chosen);
    covey_log(COVEY_LOG_DEBUG, "%s", line);
}

static covey_status write_footprint(covey_writer *out, const covey_schedule *schedule, uint64_t element_size)
{
    covey_chunk chunk = {0};
    bool *is_peer = calloc((size_t)schedule->planner->layout->size, sizeof *is_peer);
    const covey_status status = is_peer ? covey_schedule_chunk(schedule, 0, &chunk) : covey_fail_memory();
    int rounds = 0;
    int peers = 0;
    uint64_t sent = 0;
    for (int index = 0; is_peer && index < chunk.step_count; index++) {
        const covey_step *step = &chunk.steps[index];
        if (step->kind <= COVEY_STEP_RECEIVE) {
            rounds += index == 0 || step[-1].kind > COVEY_STEP_RECEIVE;
            peers += !is_peer[step->peer];
            is_peer[step->peer] = true;
            sent += step->kind == COVEY_STEP_SEND ? step->count * element_size : 0;
        }
    }
    const uint64_t pinned = schedule->on_gpu ? schedule->source_count + schedule->result_count : 0;
    const uint64_t buffers = (schedule->work_count + schedule->scratch_count + pinned) * element_size;
    const uint64_t lists = (uint64_t)chunk.step_capacity * sizeof(covey_step) +
                           chunk.number_capacity * sizeof(uint64_t) +
                           (uint64_t)(chunk.before_capacity + chunk.after_capacity) * sizeof(covey_local_stage);
    covey_write(out, "rank 0, in the first of %llu chunks: %d rounds, %d peers, %llu bytes sent\n",
                (unsigned long long)schedule->chunk_count, rounds, peers, (unsigned long long)sent);
    covey_write(out, "rank 0 holds %llu bytes of buffers and %llu bytes of schedule\n",
                (unsigned long long)buffers * (unsigned)schedule->depth,
                (unsigned long long)lists * (unsigned)schedule->depth);
    free(is_peer);
    covey_chunk_free(&chunk);
    return status;
}

covey_status covey_cost_explain(const covey_planner *planner, const covey_question *question, covey_writer *out)
{
    const covey_facts *facts = &planner->facts;
    const covey_estimate chosen = covey_cost_choose(planner, question);
    write_choice(out, planner, question, &chosen);
    covey_write(out, "\n%d ranks on %d hosts, each with %d x %.1f GB/s of %s, and GPUs at %.1f GB/s over %s\n",
                planner->layout->size, planner->layout->host_count, facts->nic_count, (double)facts->nic_rate / 1e9,
                facts->has_rdma ? "RDMA" : "TCP", (double)facts->gpu_rate / 1e9, facts->has_nvlink ? "NVLink" : "PCIe");
    covey_write(out, "a chunk takes %.1f us inside hosts, %.1f us on the wire and %.1f us waiting\n",
                chosen.local_seconds * 1e6, chosen.wire_seconds * 1e6, chosen.wait_seconds * 1e6);
    covey_write(out, "messages of about %llu bytes travel %s\n", (unsigned long long)chosen.message_bytes,
                chosen.is_written ? "as one write into the receiver's buffer" : "in frames, with no handshake");
    if (chosen.choice.blocks > 0) {
        covey_write(out, "stages on a GPU need at most %d blocks\n", chosen.choice.blocks);
    }
    const covey_operation operation = {.verb = question->verb, .count = question->count, .on_gpu = question->on_gpu};
    covey_schedule schedule;
    covey_schedule_make(planner, &operation, question->element_size, &schedule);
    COVEY_TRY(write_footprint(out, &schedule, question->element_size));
    for (int pattern = 0; pattern < COVEY_PATTERN_COUNT; pattern++) {
        covey_estimate other;
        if (pattern != (int)chosen.choice.pattern && covey_cost_of(planner, question, (covey_pattern)pattern, &other)) {
            covey_write(out, "instead of ");
            write_estimate(out, planner, question, &other);
            covey_write(out, "\n");
        }
    }
    return covey_writer_check(out);
}
