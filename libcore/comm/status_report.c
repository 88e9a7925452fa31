/* A survey as JSON. docs/status.md defines the format. */
#include <stdio.h>
#include <stdlib.h>

#include "base/types.h"
#include "comm/call.h"
#include "comm/status_survey.h"

enum { FORMAT_VERSION = 1, MOST_LISTED = 256 };

static void write_seconds(covey_json *json, const char *key, uint64_t nanoseconds)
{
    const uint64_t milliseconds = nanoseconds / COVEY_MILLISECOND;
    covey_json_real(json, key, (double)milliseconds / 1000);
}

static void write_text(covey_json *json, const char *key, const char *text)
{
    covey_json_string(json, key, text[0] != '\0' ? text : NULL);
}

static void write_call(covey_json *json, const char *key, const covey_recorded_call *call)
{
    char text[256];
    covey_writer writer = covey_writer_on(text, sizeof text);
    covey_recorded_write(&writer, call);
    const bool is_message = call->verb == COVEY_VERB_SEND || call->verb == COVEY_VERB_RECV;
    covey_json_open_object(json, key);
    covey_json_string(json, "name", covey_recorded_name(call));
    covey_json_string(json, "text", text);
    covey_json_string(json, "memory", call->flags & COVEY_RECORDED_GPU ? "gpu" : "host");
    if (!is_message && call->number != 0) {
        covey_json_unsigned(json, "number", call->number);
    }
    if ((COVEY_VERB_HAS_DATA(call->verb) || is_message) && !(call->flags & COVEY_RECORDED_UNEVEN)) {
        covey_json_unsigned(json, "count", call->count);
    }
    if (COVEY_VERB_HAS_DATA(call->verb) || is_message) {
        covey_json_string(json, "type", covey_type_name((covey_type)call->type));
    }
    if (is_message) {
        covey_json_integer(json, "peer", call->peer);
        covey_json_integer(json, "tag", (int64_t)call->number);
    }
    covey_json_close_object(json);
}

static void write_calls(covey_json *json, const covey_record *record)
{
    const covey_last_calls *last = &record->last;
    covey_json_unsigned(json, "calls", last->total);
    covey_json_unsigned(json, "host_collectives", last->collectives[0]);
    covey_json_unsigned(json, "gpu_collectives", last->collectives[1]);
    covey_json_unsigned(json, "message_tally", last->message_tally);
    if (last->is_in_call && last->count > 0) {
        write_call(json, "call", &last->calls[last->count - 1]);
    } else {
        covey_json_null(json, "call");
    }
    write_seconds(json, "seconds", last->age);
    covey_json_bool(json, "has_request", record->pulse.is_busy);
    covey_json_open_array(json, "last_calls");
    for (uint32_t index = 0; index < last->count; index++) {
        write_call(json, NULL, &last->calls[index]);
    }
    covey_json_close_array(json);
    char text[1024];
    covey_writer writer = covey_writer_on(text, sizeof text);
    covey_last_calls_write(&writer, last, 4);
    covey_json_string(json, "history", text);
}

static void write_gpu(covey_json *json, const covey_pulse_reading *pulse)
{
    if (!pulse->has_device) {
        covey_json_null(json, "gpu");
        return;
    }
    char uuid[48] = "GPU";
    for (size_t index = 0, length = 3; index < sizeof pulse->uuid; index++) {
        const bool starts_part = index == 0 || (index >= 4 && index <= 10 && index % 2 == 0);
        length +=
            (size_t)snprintf(uuid + length, sizeof uuid - length, "%s%02x", starts_part ? "-" : "", pulse->uuid[index]);
    }
    char text[128];
    covey_writer writer = covey_writer_on(text, sizeof text);
    covey_gpu_wait_write(&writer, pulse);
    covey_json_open_object(json, "gpu");
    covey_json_integer(json, "device", pulse->device);
    covey_json_string(json, "uuid", uuid);
    write_text(json, "wait", text);
    write_seconds(json, "seconds", pulse->gpu_age);
    covey_json_close_object(json);
}

static void write_rank(covey_json *json, const covey_comm_view *comm, const covey_rank_view *rank, int *scratch)
{
#define LIFE_NAME(suffix, name, one, several) name,
    static const char *const lives[] = {COVEY_LIVES(LIFE_NAME)};
#undef LIFE_NAME
    const covey_record *record = rank->record;
    covey_json_open_object(json, NULL);
    covey_json_integer(json, "rank", record->rank);
    covey_json_integer(json, "job_rank", record->job_rank);
    covey_json_integer(json, "host", record->host);
    covey_json_string(json, "state", record->is_closing ? "closing" : lives[record->life]);
    if (record->source != COVEY_SOURCE_HEARSAY) {
        covey_json_string(json, "host_name", record->pulse.host);
        covey_json_integer(json, "pid", record->pid);
        write_gpu(json, &record->pulse);
        write_text(json, "algorithm", covey_record_text_of(record, COVEY_TEXT_ALGORITHM));
        write_calls(json, record);
        const int count = covey_comm_view_waits(comm, record, scratch);
        covey_json_open_array(json, "waits_for");
        for (int index = 0; index < count && index < MOST_LISTED; index++) {
            covey_json_integer(json, NULL, scratch[index]);
        }
        covey_json_close_array(json);
        covey_json_integer(json, "waits_for_count", count);
        write_seconds(json, "observed_seconds", record->pulse.observed);
        write_seconds(json, "waiting_seconds", record->pulse.waiting);
        write_seconds(json, "awaited_seconds", rank->caused);
    }
    covey_json_close_object(json);
}

static void write_failure(covey_json *json, const covey_record *failed)
{
    if (!failed) {
        covey_json_null(json, "failure");
        return;
    }
    covey_json_open_object(json, "failure");
    covey_json_string(json, "status", covey_status_name((covey_status)failed->failure));
    covey_json_string(json, "cause", covey_cause_name((covey_cause)failed->failure_cause));
    covey_json_string(json, "message", covey_record_text_of(failed, COVEY_TEXT_FAILURE));
    covey_json_open_array(json, "ranks");
    for (int index = 0; index < COVEY_RECORD_CULPRITS && failed->culprits[index] >= 0; index++) {
        covey_json_integer(json, NULL, failed->culprits[index]);
    }
    covey_json_close_array(json);
    covey_json_close_object(json);
}

static covey_status write_comm(covey_json *json, const covey_comm_view *comm)
{
    const covey_record *any = comm->ranks->record;
    int *scratch = malloc((size_t)any->size * sizeof *scratch);
    if (!scratch) {
        return covey_fail_memory();
    }
    const char *transport = covey_record_text_of(any, COVEY_TEXT_TRANSPORT);
    covey_json_open_object(json, NULL);
    covey_json_identity(json, "id", any->comm);
    if (any->old_comm != 0) {
        covey_json_identity(json, "made_from", any->old_comm);
    } else {
        covey_json_null(json, "made_from");
    }
    covey_json_string(json, "name", covey_record_text_of(any, COVEY_TEXT_NAME));
    covey_json_string(json, "state",
                      comm->is_replaced  ? "replaced"
                      : comm->failed     ? "failed"
                      : any->is_creating ? "creating"
                                         : "open");
    covey_json_integer(json, "size", any->size);
    covey_json_integer(json, "hosts", any->host_count);
    covey_json_open_array(json, "transports");
    if (!any->is_creating && any->host_count < any->size) {
        covey_json_string(json, NULL, "shared memory");
    }
    if (transport[0] != '\0') {
        covey_json_string(json, NULL, transport);
    }
    covey_json_close_array(json);
    write_failure(json, comm->failed);
    covey_json_open_array(json, "ranks");
    for (int index = 0; index < comm->rank_count; index++) {
        write_rank(json, comm, &comm->ranks[index], scratch);
    }
    covey_json_close_array(json);
    covey_json_close_object(json);
    free(scratch);
    return COVEY_OK;
}

covey_status covey_survey_report(const covey_survey *survey, covey_json *json)
{
    covey_json_open_object(json, NULL);
    covey_json_string(json, "format", "covey-status");
    covey_json_integer(json, "version", FORMAT_VERSION);
    covey_json_open_array(json, "jobs");
    for (const covey_job_view *job = survey->jobs; job < survey->jobs + survey->job_count; job++) {
        covey_json_open_object(json, NULL);
        covey_json_identity(json, "id", job->id);
        COVEY_TRY(covey_job_view_judge(job, json));
        covey_json_open_array(json, "communicators");
        for (int index = 0; index < job->comm_count; index++) {
            COVEY_TRY(write_comm(json, &job->comms[index]));
        }
        covey_json_close_array(json);
        covey_json_close_object(json);
    }
    covey_json_close_array(json);
    covey_json_open_array(json, "unanswered");
    for (int index = 0; index < survey->mute_count; index++) {
        const covey_mute *mute = &survey->mutes[index];
        covey_json_open_object(json, NULL);
        covey_json_integer(json, "pid", mute->pid);
        covey_json_string(json, "reason", mute->is_stopped ? "stopped" : mute->is_foreign ? "version" : "silent");
        covey_json_close_object(json);
    }
    covey_json_close_array(json);
    covey_json_close_object(json);
    return covey_json_finish(json);
}
