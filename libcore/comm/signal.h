/* Signals in host memory.
 *
 * Protocol. Each rank has a bell for signals, apart from the one for calls, on which its progress thread may sleep. A
 * waiter arms it, reads the signal once more, and sleeps. A sender changes the signal and then reads the bell, both
 * with sequential consistency, so one of the two sees the other. Nobody disarms, so any number of threads may wait.
 */
#ifndef COVEY_COMM_SIGNAL_H
#define COVEY_COMM_SIGNAL_H

#include "comm/comm.h"

/* For a host window and a rank that it reaches, from any thread. It releases this thread's earlier stores. */
void covey_signal_send(const covey_window *window, int rank, int index, uint64_t value, covey_signal_op op);

/* These two acquire what the senders released. `timeout` is in nanoseconds. A failure is the communicator's. */
uint64_t covey_signal_read(const covey_window *window, int index);
covey_status covey_signal_wait(const covey_window *window, int index, uint64_t value, uint64_t timeout);

#endif
