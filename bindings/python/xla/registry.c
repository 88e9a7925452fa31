#include "registry.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct entry {
    struct entry *next;
    int64_t key, family;
    int32_t ordinal;
    covey_comm *comm;
} entry;

static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static entry *entries;
static _Atomic(covey_xla_connector) current_connector;

void covey_xla_set_connector(covey_xla_connector connector)
{
    atomic_store(&current_connector, connector);
}

int covey_xla_attach(int64_t key, int64_t family, int32_t ordinal, covey_comm *comm)
{
    entry *made = malloc(sizeof *made);
    if (!made) {
        return 0;
    }
    covey_comm_retain(comm);
    pthread_rwlock_wrlock(&lock);
    *made = (entry){.next = entries, .key = key, .family = family, .ordinal = ordinal, .comm = comm};
    entries = made;
    pthread_rwlock_unlock(&lock);
    return 1;
}

void covey_xla_detach(covey_comm *comm)
{
    pthread_rwlock_wrlock(&lock);
    entry **link = &entries;
    while (*link && (*link)->comm != comm) {
        link = &(*link)->next;
    }
    entry *found = *link;
    if (found) {
        *link = found->next;
    }
    pthread_rwlock_unlock(&lock);
    if (found) {
        covey_comm_release(comm);
        free(found);
    }
}

static covey_comm *retain(const covey_xla_address *address)
{
    covey_comm *comm = NULL;
    pthread_rwlock_rdlock(&lock);
    for (const entry *each = entries; each && !comm; each = each->next) {
        if (each->key == address->key && each->ordinal == address->ordinal) {
            comm = each->comm;
            covey_comm_retain(comm);
        }
    }
    pthread_rwlock_unlock(&lock);
    return comm;
}

covey_comm *covey_xla_find(const covey_xla_address *address, char *message)
{
    covey_comm *comm = retain(address);
    if (comm) {
        return comm;
    }
    const covey_xla_connector connector = atomic_load(&current_connector);
    if (connector && address->groups.length) {
        char reason[COVEY_XLA_MESSAGE_BYTES / 2] = "";
        const covey_status status =
            connector(address->key, address->family, address->ordinal, address->groups.characters,
                      address->groups.length, reason, sizeof reason);
        if (status != COVEY_OK) {
            covey_xla_describe(message, status, reason);
            return NULL;
        }
        comm = retain(address);
    }
    if (!comm) {
        covey_xla_describe(message, COVEY_ERROR_STATE, "the communicator is closed");
    }
    return comm;
}

void covey_xla_abandon(const covey_xla_address *address, const char *message)
{
    pthread_rwlock_rdlock(&lock);
    for (const entry *each = entries; each; each = each->next) {
        if (each->family == address->family && each->ordinal == address->ordinal &&
            covey_comm_check(each->comm) == COVEY_OK) {
            covey_comm_abandon(each->comm, message);
        }
    }
    pthread_rwlock_unlock(&lock);
}

void covey_xla_describe(char *message, covey_status status, const char *reason)
{
    snprintf(message, COVEY_XLA_MESSAGE_BYTES, "%s: %s", covey_status_name(status), reason);
}
