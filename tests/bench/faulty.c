/* Preloaded into the harness, to spoil Covey's calls in the way that the variable FAULT names. */
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "covey.h"

static int fault_is(const char *name)
{
    const char *fault = getenv("FAULT");
    return fault && strcmp(fault, name) == 0;
}

covey_status covey_all_reduce(covey_comm *comm, const void *input, void *output, uint64_t count, covey_type type,
                              covey_op op, const covey_options *options)
{
    static int calls;
    __typeof__(covey_all_reduce) *real = dlsym(RTLD_NEXT, "covey_all_reduce");
    int last_rank = covey_comm_rank(comm) == covey_comm_size(comm) - 1;
    calls++;
    if (fault_is("idle after the first call") && calls > 1) {
        usleep(10);
        return COVEY_OK;
    }
    if (fault_is("crash") && last_rank) {
        raise(SIGKILL);
    }
    while (fault_is("hang")) {
        pause();
    }
    covey_status status = real(comm, input, output, count - fault_is("one element short"), type, op, options);
    if (fault_is("last bit on one rank") && last_rank) {
        ((unsigned char *)output)[count * covey_type_size(type) - 1] ^= 1;
    }
    if (fault_is("shifted by a page")) {
        memmove(output, (char *)output + 4096, 4096);
    }
    return status;
}
