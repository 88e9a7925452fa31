/* Which of this process's ancestors introduced some environment variables. A launcher gives its children variables
 * that it does not have itself, so the nearest ancestor that lacks them is the launcher. */
#ifndef COVEY_BOOTSTRAP_ANCESTRY_H
#define COVEY_BOOTSTRAP_ANCESTRY_H

#include <sys/types.h>

typedef struct covey_origin {
    int distance;  /* how many ancestors lie between; they all started with this process's values */
    pid_t process; /* 0 if it is outside this pid namespace */
} covey_origin;

/* `names` ends with NULL. Those that are not set here are ignored. An ancestor that cannot be read ends the search. */
covey_origin covey_ancestry_origin(const char *const *names);

#endif
