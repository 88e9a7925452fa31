/* Entry points for traces and tags. */
#include "comm/trace.h"

#include <string.h>

#include "api/arguments.h"
#include "api/profile.h"
#include "comm/portrait.h"

covey_status covey_profiler_comm_of(const covey_comm *comm, const covey_profiler_comm **seen)
{
    if (!comm || !seen) {
        return COVEY_REFUSE("profiler_comm_of: %s is NULL", comm ? "the place for the result" : "the communicator");
    }
    *seen = covey_portrait_of(comm);
    return *seen ? COVEY_OK
                 : covey_fail(COVEY_ERROR_STATE,
                              "profiler_comm_of: the communicator is not ready; wait until covey_comm_check says so");
}

covey_status covey_trace_start(const char *directory)
{
    if (!directory || !directory[0]) {
        return COVEY_REFUSE("trace_start: the directory is %s; name one for the trace's file",
                            directory ? "empty" : "NULL");
    }
    return covey_trace_open(directory);
}

covey_status covey_trace_stop(uint64_t *dropped)
{
    uint64_t count = 0;
    const covey_status status = covey_trace_close(&count);
    if (dropped) {
        *dropped = count;
    }
    return status;
}

covey_status covey_trace_set_tag(const char *tag)
{
    const size_t length = tag ? strlen(tag) : 0;
    if (length >= COVEY_TAG_BYTES) {
        return COVEY_REFUSE("trace_set_tag: the tag has %zu bytes; shorten it to %d", length, COVEY_TAG_BYTES - 1);
    }
    memmove(covey_profile_tag(), tag ? tag : "", length + 1); /* it may be a part of the current one */
    return COVEY_OK;
}

const char *covey_trace_tag(void)
{
    return covey_profile_tag();
}
