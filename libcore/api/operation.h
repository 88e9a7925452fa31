/* From a call's arguments to a checked operation, and on to where it runs. */
#ifndef COVEY_API_OPERATION_H
#define COVEY_API_OPERATION_H

#include "collective/operation.h"

/* `operation` holds the arguments as passed, and zeroes elsewhere. A refusal sends nothing. */
covey_status covey_operation_issue(covey_comm *comm, covey_operation *operation, bool uneven,
                                   const covey_options *options);

/* Checks the type, op, root, counts and buffers, and sets the buffers' sizes. */
covey_status covey_operation_measure(covey_operation *operation, bool uneven, int rank, int size);

#endif
