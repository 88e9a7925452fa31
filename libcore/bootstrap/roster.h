/* Who has come to rank 0, and what is wrong with them. */
#ifndef COVEY_BOOTSTRAP_ROSTER_H
#define COVEY_BOOTSTRAP_ROSTER_H

#include "bootstrap/bootstrap.h"
#include "bootstrap/wire.h"

/* Beyond the most ranks, there is room for some that are claimed twice. */
#define COVEY_ROSTER_ROOM (COVEY_BOOTSTRAP_MAX_RANKS + 64)

typedef struct covey_arrival {
    covey_hello hello;
    int connection;         /* -1 for rank 0 itself, and once it is closed */
    covey_status departure; /* COVEY_OK while it waits; COVEY_ERROR_PEER_LOST, or the status of its farewell */
} covey_arrival;

/* Starts zeroed. The first arrival is rank 0 itself. */
typedef struct covey_roster {
    int count;
    int distinct_ranks;
    int largest_size;
    bool has_conflict;
    uint16_t claims[COVEY_BOOTSTRAP_MAX_RANKS];
    covey_arrival arrivals[COVEY_ROSTER_ROOM];
} covey_roster;

/* Refuses a rank or size out of range, and anything once it is full. */
bool covey_roster_add(covey_roster *roster, const covey_hello *hello, int connection);

/* Whether every rank that anyone expects has come. */
bool covey_roster_is_complete(const covey_roster *roster);

/* COVEY_OK if the ranks can form a communicator, or else the most telling error. */
covey_status covey_roster_judge(const covey_roster *roster, const char *label, uint64_t waited);

#endif
