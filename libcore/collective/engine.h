/* The two engines. A batch is one call, or those calls of a group that share a communicator and a kind of memory, in
 * the order made; it may mix collectives and messages. The engine copies whatever it needs after returning. */
#ifndef COVEY_COLLECTIVE_ENGINE_H
#define COVEY_COLLECTIVE_ENGINE_H

#include "collective/operation.h"
#include "comm/comm.h"

extern const covey_module_ops covey_host_module;
extern const covey_module_ops covey_gpu_module;

/* Hands the batch to the one for its memory, on one host or across several. */
covey_status covey_engine_run(covey_comm *comm, const covey_operation *batch, int count, covey_request *request);

/* With no request, returns when the batch is done. With one, adds parts to it and never waits for a peer. */
covey_status covey_host_run(covey_comm *comm, const covey_operation *batch, int count, covey_request *request);

/* From now on two threads may give it batches that have a request. */
covey_status covey_host_admit_threads(covey_comm *comm);

/* As covey_message_probe. */
covey_status covey_host_probe(covey_comm *comm, int peer, int64_t tag);

/* With no request, orders the batch on its streams. With one, adds parts to it, starts after what the streams hold now,
 * and never waits for a peer. */
covey_status covey_gpu_run(covey_comm *comm, const covey_operation *batch, int count, covey_request *request);

/* Gives this rank its GPU, if it has none yet, without waiting for a peer. Another GPU than before is a bad argument.
 */
covey_status covey_gpu_attach(covey_comm *comm, int ordinal);

/* After attach: waits until every rank has its GPU. It is what a GPU window needs first. */
covey_status covey_gpu_connect_all(covey_comm *comm);

/* Readies the communicator for kernels that Covey does not launch, and gives its covey_device_comm. `handle` may be
 * NULL. The first time it waits until every rank has its GPU. Closing then waits for all work in the context. */
covey_status covey_gpu_lend(covey_comm *comm, void **handle);

/* Makes later replays of this rank's graphs see the communicator's failure at once. Called from the user's thread when
 * abort or check has found one. */
void covey_gpu_note_failure(covey_comm *comm);

/* The built-in kernels, as covey.h exposes them. */
const char *covey_gpu_kernel_name(int index);
covey_status covey_gpu_kernel_precompile(const char *name, int arch, const char *directory);
covey_status covey_gpu_kernel_write_ptx(const char *name, int arch, const char *path);

#endif
