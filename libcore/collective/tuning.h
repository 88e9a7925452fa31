/* Tuning tables, which `covey tune` writes. docs/planning.md describes the file. */
#ifndef COVEY_COLLECTIVE_TUNING_H
#define COVEY_COLLECTIVE_TUNING_H

#include "collective/cost.h"

/* Gives the planner the rows that are for its numbers of ranks and hosts. */
covey_status covey_tuning_read(const char *path, covey_planner *planner);

/* Equal for planners that have equal rows, and 0 for none. */
uint64_t covey_tuning_hash(const covey_planner *planner);

/* From all-reduce to barrier. */
bool covey_collective_named(const char *name, covey_verb *verb);

#endif
