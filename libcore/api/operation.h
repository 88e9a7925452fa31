/* From a call's arguments to a checked operation, and on to where it runs. */
#ifndef COVEY_API_OPERATION_H
#define COVEY_API_OPERATION_H

#include "collective/operation.h"

/* `operation` holds the arguments as passed, and zeroes elsewhere. A refusal sends nothing. */
covey_status covey_operation_issue(covey_comm *comm, covey_operation *operation, bool uneven,
                                   const covey_options *options);

/* Checks the type, op, root, counts and buffers, and sets the buffers' sizes. */
covey_status covey_operation_measure(covey_operation *operation, bool uneven, int rank, int size);

/* What a call's pointers have turned out to be. */
typedef struct covey_findings {
    const char *pageable; /* the role of a buffer that no GPU can reach, or NULL */
    const char *on_gpu;   /* likewise, of one in device or managed memory */
    int device;           /* of device memory; managed memory serves any GPU */
    int managed_device;
} covey_findings;

#define COVEY_FINDINGS_INIT {NULL, NULL, COVEY_DEVICE_AUTO, COVEY_DEVICE_AUTO}

covey_status covey_findings_add(const char *name, const char *role, const void *pointer, covey_findings *found);
void covey_findings_hint(const char *name, const void *pointer, covey_findings *found); /* of an empty buffer */

/* Sets `on_gpu`, if the options have not, and `device`. */
covey_status covey_operation_place(const covey_comm *comm, covey_operation *operation, const covey_findings *found);

void covey_operation_take_gpu_options(const covey_comm *comm, const covey_options *options, covey_operation *operation);

#endif
