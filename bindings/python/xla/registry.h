/* Finds the communicator that a program names. Programs hold numbers and no pointers, since they are cached on disk. */
#ifndef COVEY_XLA_REGISTRY_H
#define COVEY_XLA_REGISTRY_H

#include "covey.h"
#include "xla_abi.h"

#define COVEY_XLA_EXPORT __attribute__((visibility("default")))
#define COVEY_XLA_MESSAGE_BYTES 4096

typedef struct covey_xla_address {
    int64_t key;     /* of a communicator, or of a way to divide a mesh into groups */
    int64_t family;  /* shared by the keys of all groups of the same devices */
    int32_t ordinal; /* the device, for a mesh, and otherwise 0 */
    xla_text groups; /* for a mesh: what the connector needs */
} covey_xla_address;

/* Creates a device's communicator and attaches it, or returns a status and writes why to `reason`. It may block. */
typedef covey_status (*covey_xla_connector)(int64_t key, int64_t family, int32_t ordinal, const char *groups,
                                            size_t length, char *reason, size_t capacity);

COVEY_XLA_EXPORT void covey_xla_set_connector(covey_xla_connector connector);

/* The registry retains the handle. Returns 0 if memory ran out. */
COVEY_XLA_EXPORT int covey_xla_attach(int64_t key, int64_t family, int32_t ordinal, covey_comm *comm);
COVEY_XLA_EXPORT void covey_xla_detach(covey_comm *comm);

/* The caller releases the result. NULL comes with a message. */
covey_comm *covey_xla_find(const covey_xla_address *address, char *message);

/* A failed call ends its program, so the peers must not wait for this device's later calls, along any axis. */
void covey_xla_abandon(const covey_xla_address *address, const char *message);

/* In the form that covey/jax/_failures.py reads. */
void covey_xla_describe(char *message, covey_status status, const char *reason);

#endif
