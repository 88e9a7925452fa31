/* The check that the calls of a group leave each other's buffers alone. */
#ifndef COVEY_API_OVERLAP_H
#define COVEY_API_OVERLAP_H

#include "collective/operation.h"

/* Refuses if one of the operations writes what another reads or writes. It takes O(n log n). */
covey_status covey_overlap_check(const covey_operation *operations, int count);

#endif
