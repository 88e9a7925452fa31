/* A caller's hold on memory that it registered. Ranks of one process reach that memory at its own address, so their
 * windows share the hold. */
#ifndef COVEY_COMM_KEEPER_H
#define COVEY_COMM_KEEPER_H

#include <stdint.h>

typedef struct covey_keeper covey_keeper;

/* It has one reference, and the last release calls `release`. NULL if memory ran out. */
covey_keeper *covey_keeper_create(void (*release)(void *context), void *context);

/* Names it within this process, and is never reused. NULL gives 0. */
uint64_t covey_keeper_number(const covey_keeper *keeper);

/* A new reference, or NULL if it has ended. */
covey_keeper *covey_keeper_find(uint64_t number);

/* Returns its argument. */
covey_keeper *covey_keeper_retain(covey_keeper *keeper);

/* Accepts NULL. */
void covey_keeper_release(covey_keeper *keeper);

#endif
