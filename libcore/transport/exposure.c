/* A name is an entry's generation above its index. */
#include "transport/exposure.h"

#include <stdlib.h>

#include "base/error.h"

enum { FIRST_CAPACITY = 16, MOST_ENTRIES = 1 << 30 };

static covey_status add_free_entry(covey_exposures *self)
{
    if (self->count == self->capacity) {
        const uint32_t capacity = self->capacity == 0 ? FIRST_CAPACITY : 2 * self->capacity;
        covey_exposure *entries = capacity > MOST_ENTRIES ? NULL : realloc(self->entries, capacity * sizeof *entries);
        if (entries == NULL) {
            return covey_fail_memory();
        }
        self->entries = entries;
        self->capacity = capacity;
    }
    self->entries[self->count++] = (covey_exposure){0};
    self->first_free = self->count;
    return COVEY_OK;
}

covey_status covey_exposures_add(covey_exposures *self, const covey_extent *extent, int peer, uint32_t rights,
                                 uint64_t *name)
{
    if (rights == 0) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "an exposure must allow reading or writing");
    }
    COVEY_TRY(self->first_free == 0 ? add_free_entry(self) : COVEY_OK);
    const uint32_t index = self->first_free - 1;
    covey_exposure *entry = &self->entries[index];
    self->first_free = entry->next_free;
    *entry = (covey_exposure){*extent, peer, rights, entry->generation + 1, 0};
    *name = (uint64_t)entry->generation << 32 | index;
    return COVEY_OK;
}

const covey_exposure *covey_exposures_find(const covey_exposures *self, uint64_t name)
{
    const covey_exposure *entry = (uint32_t)name < self->count ? &self->entries[(uint32_t)name] : NULL;
    return entry != NULL && entry->rights != 0 && entry->generation == name >> 32 ? entry : NULL;
}

void covey_exposures_remove(covey_exposures *self, uint64_t name)
{
    if (covey_exposures_find(self, name) == NULL) {
        return;
    }
    covey_exposure *entry = &self->entries[(uint32_t)name];
    entry->rights = 0;
    if (entry->generation < UINT32_MAX) { /* else it is retired, so that no name comes twice */
        entry->next_free = self->first_free;
        self->first_free = (uint32_t)name + 1;
    }
}

void covey_exposures_free(covey_exposures *self)
{
    free(self->entries);
    *self = (covey_exposures){0};
}

bool covey_exposures_admit(const covey_exposures *self, uint64_t name, int peer, enum covey_right right,
                           uint64_t offset, uint64_t bytes, char **memory)
{
    const covey_exposure *entry = covey_exposures_find(self, name);
    if (entry == NULL || (entry->rights & right) == 0 || (entry->peer != peer && entry->peer != COVEY_EVERY_PEER) ||
        offset > entry->extent.bytes || bytes > entry->extent.bytes - offset) {
        return false;
    }
    *memory = bytes > 0 ? (char *)entry->extent.memory + offset : NULL;
    return true;
}
