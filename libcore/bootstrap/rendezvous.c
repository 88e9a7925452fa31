/* Unique ids, and the places that they name. An id is only bytes: nothing listens until rank 0 joins, but a broker. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/os.h"
#include "bootstrap/broker.h"
#include "bootstrap/host.h"
#include "bootstrap/place.h"

#define ID_MAGIC "covey-id"
#define ID_FORMAT 2
#define BROKERED_FORMAT (ID_FORMAT | UINT64_C(1) << 32) /* its port is a broker's */
#define PORT_TRIES 16
#define IPV4_BYTES 4

/* The magic, the format and the checksum stay where they are in every later format. */
typedef struct id_layout {
    char magic[8];
    uint64_t format;
    uint8_t secret[32];
    uint64_t host;         /* its maker's machine, */
    uint64_t identity;     /* and covey_host_identity */
    uint16_t port;         /* 0 if it is for one host */
    uint8_t addresses[54]; /* each is its length, 4 or 16, and then its bytes */
    uint64_t checksum;
} id_layout;

_Static_assert(sizeof(id_layout) == sizeof(covey_unique_id), "the layout fills an id");
_Static_assert(sizeof(covey_place) <= sizeof((covey_rendezvous){0}.place), "a rendezvous has room for its place");

static uint64_t short_digest(const void *bytes, size_t count)
{
    return covey_digest_start(covey_digest_of(bytes, count));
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

static void pack_addresses(const covey_endpoint *endpoint, id_layout *layout)
{
    size_t used = 0;
    for (const covey_address *next = endpoint->addresses; next < endpoint->addresses + endpoint->count; next++) {
        const size_t length = covey_address_is_ipv4(next) ? IPV4_BYTES : sizeof *next;
        if (!covey_address_is_loopback(next) && used + 1 + length <= sizeof layout->addresses) {
            layout->addresses[used] = (uint8_t)length;
            memcpy(layout->addresses + used + 1, next->bytes + sizeof *next - length, length);
            used += 1 + length;
        }
    }
}

static covey_endpoint unpack_addresses(const id_layout *layout)
{
    covey_endpoint endpoint = {0};
    for (size_t used = 0; used < sizeof layout->addresses && endpoint.count < COVEY_ENDPOINT_ADDRESSES;) {
        const size_t length = layout->addresses[used++];
        covey_address address = {{[10] = 0xff, 0xff}};
        if ((length != IPV4_BYTES && length != sizeof address) || used + length > sizeof layout->addresses) {
            break;
        }
        memcpy(address.bytes + sizeof address - length, layout->addresses + used, length);
        used += length;
        endpoint.addresses[endpoint.count++] = address;
        endpoint.port = layout->port;
    }
    return endpoint;
}

static covey_status choose_port(const covey_settings *settings, uint16_t *port)
{
    COVEY_TRY(covey_place_check_port(settings));
    *port = (uint16_t)settings->port;
    for (int tries = 0; settings->port == 0 && tries < PORT_TRIES && (tries == 0 || !covey_port_is_free(*port));
         tries++) {
        uint64_t seed;
        COVEY_TRY(covey_random(&seed, sizeof seed));
        *port = covey_port_from_seed(seed);
    }
    return COVEY_OK;
}

/* A host with nothing but loopback, or no network at all, makes ids for itself alone. */
static covey_status add_whereabouts(id_layout *layout)
{
    covey_settings settings;
    COVEY_TRY(covey_settings_read(&settings));
    layout->identity = covey_host_identity(settings.runtime_dir);
    covey_endpoint endpoint;
    const covey_status status = covey_endpoint_of_host(settings.interface, &endpoint);
    if (status != COVEY_OK) {
        return settings.interface[0] == '\0' || covey_name_is_chosen(settings.interface, "lo") ? COVEY_OK : status;
    }
    pack_addresses(&endpoint, layout);
    return layout->addresses[0] != 0 ? choose_port(&settings, &layout->port) : COVEY_OK;
}

static covey_status make_id(bool is_public, covey_unique_id *id)
{
    if (id == NULL) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "the unique id is NULL");
    }
    id_layout layout = {.format = ID_FORMAT, .host = covey_host_machine()};
    memcpy(layout.magic, ID_MAGIC, sizeof layout.magic);
    COVEY_TRY(covey_random(layout.secret, sizeof layout.secret));
    COVEY_TRY(is_public ? add_whereabouts(&layout) : COVEY_OK);
    layout.checksum = short_digest(&layout, offsetof(id_layout, checksum));
    memcpy(id, &layout, sizeof *id);
    return COVEY_OK;
}

covey_status covey_bootstrap_unique_id(covey_unique_id *id)
{
    return make_id(false, id);
}

covey_status covey_bootstrap_public_id(covey_unique_id *id)
{
    return make_id(true, id);
}

static covey_digest broker_key_of(const id_layout *layout)
{
    return covey_digest_with(covey_digest_of(layout->secret, sizeof layout->secret), "broker");
}

covey_status covey_bootstrap_brokered_id(covey_unique_id *id)
{
    id_layout layout;
    COVEY_TRY(make_id(true, id));
    if (!read_id(id, &layout) || layout.port == 0) { /* no other host could call */
        return COVEY_OK;
    }
    covey_settings settings;
    COVEY_TRY(covey_settings_read(&settings));
    const covey_digest key = broker_key_of(&layout);
    covey_endpoint endpoint;
    COVEY_TRY(covey_broker_start(&key, &settings, &endpoint));
    layout.format = BROKERED_FORMAT;
    layout.port = endpoint.port;
    layout.checksum = short_digest(&layout, offsetof(id_layout, checksum));
    memcpy(id, &layout, sizeof *id);
    return COVEY_OK;
}

covey_status covey_place_check_port(const covey_settings *settings)
{
    return settings->port <= UINT16_MAX
               ? COVEY_OK
               : covey_fail(COVEY_ERROR_ARGUMENT, "COVEY_PORT=%d is not valid: expected at most 65535", settings->port);
}

covey_status covey_rendezvous_check_rank(int rank, int size)
{
    if (size < 1 || size > COVEY_CLUSTER_MAX_RANKS) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "the size is %d, but must be from 1 to %d", size,
                          COVEY_CLUSTER_MAX_RANKS);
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
    place->network_key = covey_digest_with(place->key, "network");
    place->is_guarded = true;
    id_layout layout;
    if (!read_id(id, &layout)) {
        return;
    }
    place->root = unpack_addresses(&layout);
    place->root_is_here = !are_different_hosts(layout.host, covey_host_machine());
    if (place->root.port == 0 && !place->root_is_here) {
        snprintf(place->distance, sizeof place->distance,
                 "the unique id was made on another host, or before a reboot, and holds no address but loopback (see "
                 "COVEY_INTERFACE)");
    }
    if (layout.format == BROKERED_FORMAT) {
        place->has_broker = true;
        place->broker_key = broker_key_of(&layout);
    }
}

void covey_place_move_root(covey_place *place, const covey_unique_id *whereabouts)
{
    covey_place theirs;
    covey_place_from_id(whereabouts, &theirs);
    place->has_broker = false;
    place->root = theirs.root;
    place->root_is_here = theirs.root_is_here;
    if (theirs.distance[0] != '\0') {
        snprintf(place->distance, sizeof place->distance,
                 "rank 0 is on another host, and has no address but loopback (see COVEY_INTERFACE)");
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
    if (layout.format != ID_FORMAT && layout.format != BROKERED_FORMAT) {
        return covey_fail(COVEY_ERROR_MISMATCH,
                          "the unique id was made by another version of Covey: use the same version on all ranks");
    }
    covey_place place;
    covey_place_from_id(id, &place);
    if (rank == 0 && size > 1 && place.root.port != 0 && !place.root_is_here && !place.has_broker) {
        return covey_fail(COVEY_ERROR_ARGUMENT,
                          "the unique id was made on another host than rank 0's, or before a "
                          "reboot: let rank 0 make it, since the other ranks call the address inside it");
    }
    covey_rendezvous_store(rendezvous, &place, rank, size);
    return COVEY_OK;
}

/* Every rank reaches the same conclusions, since each sees what all gave. */
static covey_status choose_gathered(const covey_unique_id *ids, const covey_unique_id *mine, int rank, int size,
                                    covey_rendezvous *rendezvous)
{
    int distant[COVEY_ERROR_MAX_RANKS];
    int distant_count = 0;
    uint64_t first_identity = 0;
    for (int peer = 0; peer < size; peer++) {
        id_layout layout;
        if (!read_id(&ids[peer], &layout) || (peer == rank && memcmp(&ids[peer], mine, sizeof *mine) != 0)) {
            return covey_fail(COVEY_ERROR_ARGUMENT,
                              "the all-gather callback did not deliver rank %d's bytes in their place: check that its "
                              "ranks and size are the ones given to Covey",
                              peer);
        }
        first_identity = peer == 0 ? layout.identity : first_identity;
        if (layout.identity != first_identity && distant_count < COVEY_ERROR_MAX_RANKS) {
            distant[distant_count++] = peer;
        }
    }
    covey_place place;
    covey_place_from_id(&ids[0], &place);
    snprintf(place.label, sizeof place.label, "after the all-gather callback");
    if (distant_count == 0) {
        place.root = (covey_endpoint){0};
    } else if (place.root.port == 0) {
        char ranks[200];
        snprintf(place.distance, sizeof place.distance,
                 "rank 0 is not on the same host as %s, and has only loopback (see COVEY_INTERFACE)",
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
    COVEY_TRY(covey_bootstrap_public_id(&mine));
    /* Room for the most ranks, so that a callback whose group is larger than `size` overwrites nothing. */
    covey_unique_id *ids = calloc(COVEY_CLUSTER_MAX_RANKS, sizeof *ids);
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
