/* The data that a call is given, and the check of what it gives back. */
#ifndef BENCH_DATA_H
#define BENCH_DATA_H

#include "library.h"

/* Whether the buffer whose size is reported holds one piece for each rank. */
bool data_is_in_pieces(collective collective);

/* Gives the call an input that no earlier call had, and poisons its output. All ranks prepare together. */
void data_prepare(const job *job, const call *call);

/* Whether this rank's output is right for the input that was prepared last. */
bool data_is_right(const job *job, const call *call);

#endif
