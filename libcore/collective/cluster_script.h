/* A collective on host memory across hosts whose caller makes its messages. Unlike a row of collectives, it can have
 * the next messages under way before the last have landed, so that no link runs dry. */
#ifndef COVEY_COLLECTIVE_CLUSTER_SCRIPT_H
#define COVEY_COLLECTIVE_CLUSTER_SCRIPT_H

#include "collective/exchange.h"

typedef struct covey_script {
    /* Runs on whichever thread drives the engine, for some tens of microseconds, and never waits. COVEY_IN_PROGRESS if
     * it could do nothing. Its parcels take the call's envelope, with tags and sizes of their own. */
    covey_status (*advance)(struct covey_script *script, covey_exchange *exchange, const covey_envelope *envelope);
    covey_parcel *parcels; /* the call waits for those that are not done */
    int parcel_count;
    bool is_done;
} covey_script;

#endif
