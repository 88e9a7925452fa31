/* Unique ids, and the places that they name. An id is only bytes: nothing listens until rank 0 joins. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/os.h"
#include "bootstrap/place.h"

#define ID_MAGIC "covey-id"
#define ID_FORMAT 1

/* The magic, the format and the checksum stay where they are in every later format. */
typedef struct id_layout {
    char magic[8];
    uint64_t format;
    uint8_t secret[32];
    uint64_t host; /* its maker's */
    uint8_t unused[64];
    uint64_t checksum;
} id_layout;

_Static_assert(sizeof(id_layout) == sizeof(covey_unique_id), "the layout fills an id");
_Static_assert(sizeof(covey_place) <= sizeof((covey_rendezvous){0}.place), "a rendezvous has room for its place");

static uint64_t short_digest(const void *bytes, size_t count)
{
    const covey_digest digest = covey_digest_of(bytes, count);
    uint64_t start;
    memcpy(&start, digest.bytes, sizeof start);
    return start;
}

/* Names the running kernel, which containers share and host names do not identify. 0 if it is unknown. */
static uint64_t this_host(void)
{
    const int file = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (file < 0) {
        return 0;
    }
    char text[64];
    const ssize_t length = read(file, text, sizeof text);
    close(file);
    return length > 0 ? short_digest(text, (size_t)length) : 0;
}

static bool are_different_hosts(uint64_t left, uint64_t right)
{
    return left != 0 && right != 0 && left != right;
}

static bool read_id(const covey_unique_id *id, id_layout *layout)
{
    memcpy(layout, id, sizeof *layout);
    return memcmp(layout->magic, ID_MAGIC, sizeof layout->magic) == 0 &&
           layout->checksum == short_digest(layout, offsetof(id_layout, checksum));
}

covey_status covey_bootstrap_unique_id(covey_unique_id *id)
{
    if (id == NULL) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "the unique id is NULL");
    }
    id_layout layout = {.format = ID_FORMAT, .host = this_host()};
    memcpy(layout.magic, ID_MAGIC, sizeof layout.magic);
    COVEY_TRY(covey_random(layout.secret, sizeof layout.secret));
    layout.checksum = short_digest(&layout, offsetof(id_layout, checksum));
    memcpy(id, &layout, sizeof *id);
    return COVEY_OK;
}

covey_status covey_rendezvous_check_rank(int rank, int size)
{
    if (size < 1 || size > COVEY_BOOTSTRAP_MAX_RANKS) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "the size is %d, but must be from 1 to %d", size,
                          COVEY_BOOTSTRAP_MAX_RANKS);
    }
    if (rank < 0 || rank >= size) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "the rank is %d, but with size %d it must be from 0 to %d", rank, size,
                          size - 1);
    }
    return COVEY_OK;
}

void covey_rendezvous_store(covey_rendezvous *rendezvous, const covey_place *place, int rank, int size)
{
    *rendezvous = (covey_rendezvous){.rank = rank, .size = size};
    memcpy(rendezvous->place, place, sizeof *place);
}

covey_place covey_rendezvous_place(const covey_rendezvous *rendezvous)
{
    covey_place place;
    memcpy(&place, rendezvous->place, sizeof place);
    return place;
}

covey_digest covey_place_user_key(const char *kind)
{
    const uid_t user = geteuid();
    return covey_digest_with(covey_digest_of(&user, sizeof user), kind);
}

void covey_place_from_id(const covey_unique_id *id, covey_place *place)
{
    *place = (covey_place){.key = covey_digest_of(id, sizeof *id), .label = "with this unique id"};
    id_layout layout;
    if (read_id(id, &layout) && are_different_hosts(layout.host, this_host())) {
        snprintf(place->distance, sizeof place->distance, "the unique id was made on another host, or before a reboot");
    }
}

covey_status covey_rendezvous_from_id(const covey_unique_id *id, int rank, int size, covey_rendezvous *rendezvous)
{
    if (id == NULL) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "the unique id is NULL");
    }
    COVEY_TRY(covey_rendezvous_check_rank(rank, size));
    id_layout layout;
    if (!read_id(id, &layout)) {
        return covey_fail(COVEY_ERROR_ARGUMENT,
                          "the unique id is not valid: copy all %d bytes that covey_unique_id_create gave",
                          COVEY_UNIQUE_ID_BYTES);
    }
    if (layout.format != ID_FORMAT) {
        return covey_fail(COVEY_ERROR_MISMATCH,
                          "the unique id was made by another version of Covey: use the same version on all ranks");
    }
    covey_place place;
    covey_place_from_id(id, &place);
    covey_rendezvous_store(rendezvous, &place, rank, size);
    return COVEY_OK;
}

/* Every rank reaches the same conclusions, since each sees what all gave. */
static covey_status choose_gathered(const covey_unique_id *ids, const covey_unique_id *mine, int rank, int size,
                                    covey_rendezvous *rendezvous)
{
    int distant[COVEY_ERROR_MAX_RANKS];
    int distant_count = 0;
    uint64_t first_host = 0;
    for (int peer = 0; peer < size; peer++) {
        id_layout layout;
        if (!read_id(&ids[peer], &layout) || (peer == rank && memcmp(&ids[peer], mine, sizeof *mine) != 0)) {
            return covey_fail(COVEY_ERROR_ARGUMENT,
                              "the all-gather callback did not deliver rank %d's bytes in their place: check that its "
                              "ranks and size are the ones given to Covey",
                              peer);
        }
        first_host = peer == 0 ? layout.host : first_host;
        if (are_different_hosts(layout.host, first_host) && distant_count < COVEY_ERROR_MAX_RANKS) {
            distant[distant_count++] = peer;
        }
    }
    covey_place place;
    covey_place_from_id(&ids[0], &place);
    snprintf(place.label, sizeof place.label, "after the all-gather callback");
    if (distant_count > 0) {
        char ranks[200];
        snprintf(place.distance, sizeof place.distance, "rank 0 is not on the same host as %s",
                 covey_format_ranks(ranks, sizeof ranks, distant, distant_count));
    }
    covey_rendezvous_store(rendezvous, &place, rank, size);
    return COVEY_OK;
}

covey_status covey_rendezvous_from_callback(covey_all_gather_callback all_gather, void *context, int rank, int size,
                                            covey_rendezvous *rendezvous)
{
    if (all_gather == NULL) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "the all-gather callback is NULL");
    }
    COVEY_TRY(covey_rendezvous_check_rank(rank, size));
    covey_unique_id mine;
    COVEY_TRY(covey_bootstrap_unique_id(&mine));
    /* Room for the most ranks, so that a callback whose group is larger than `size` overwrites nothing. */
    covey_unique_id *ids = calloc(COVEY_BOOTSTRAP_MAX_RANKS, sizeof *ids);
    if (ids == NULL) {
        return covey_fail_memory();
    }
    const int result = all_gather(context, &mine, ids, sizeof mine);
    const covey_status status =
        result == 0 ? choose_gathered(ids, &mine, rank, size, rendezvous)
                    : covey_fail(COVEY_ERROR_SYSTEM, "the all-gather callback failed on rank %d with %d", rank, result);
    free(ids);
    return status;
}
