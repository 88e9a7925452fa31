/* The relay's thread. It sleeps on a bell of its own, or on its network, and peers and callers wake it. Kernels cannot,
 * so while a GPU window is relayed it wakes to look at their queue. */
#include <sched.h>
#include <stdlib.h>

#include "base/integer.h"
#include "collective/host_site.h"
#include "collective/relay_state.h"
#include "comm/health.h"
#include "comm/wait.h"
#include "transport/shared_memory.h"

#define SHORTEST_QUEUE_SLEEP (COVEY_MILLISECOND / 20)
#define LONGEST_QUEUE_SLEEP COVEY_MILLISECOND
#define FAREWELL_PATIENCE (250 * COVEY_MILLISECOND)
#define DEPARTURE_PATIENCE (2 * COVEY_SECOND)

enum { FRAMES_PER_TURN = 64, PAGE = 4096, WIDEST_ELEMENT = 8 };

void covey_relay_lock(covey_relay *relay)
{
    atomic_fetch_add_explicit(&relay->contenders, 1, memory_order_relaxed);
    pthread_mutex_lock(&relay->lock);
    atomic_fetch_sub_explicit(&relay->contenders, 1, memory_order_relaxed);
}

void covey_relay_unlock(covey_relay *relay)
{
    pthread_mutex_unlock(&relay->lock);
}

bool covey_relay_has_failed(const covey_relay *relay)
{
    return *covey_health_word(relay->comm) != 0;
}

void covey_relay_wake(covey_relay *relay)
{
    if (relay->layout != NULL) {
        relay->transport->ops->wake(relay->transport);
    } else {
        covey_bell_ring(relay->bells, relay->rank);
    }
}

/* ---- Progress, with the lock held ------------------------------------------------------------------------------ */

covey_status covey_relay_send(covey_relay *relay, int peer, const covey_relay_frame *frame)
{
    const covey_frame encoded = covey_relay_encode(frame);
    COVEY_TRY(relay->layout != NULL ? covey_relay_network_send(relay, peer, &encoded)
                                    : relay->transport->ops->send(relay->transport, peer, &encoded));
    relay->moves++;
    return COVEY_OK;
}

void covey_relay_abandon(covey_relay *relay)
{
    for (int peer = 0; peer < relay->size; peer++) {
        if (relay->links[peer].transfer == COVEY_TRANSFER_RUNNING && !relay->is_quiesced) {
            relay->is_quiesced = true;
            relay->transport->ops->quiesce(relay->transport);
        }
        covey_relay_origin_abandon(relay, peer, false);
        covey_relay_target_abandon(relay, peer);
    }
    (void)covey_relay_copier_settle(relay->copier);
}

static covey_status receive(covey_relay *relay, int peer)
{
    covey_transport *transport = relay->transport;
    for (int count = 0; count < FRAMES_PER_TURN; count++) {
        covey_frame received;
        const covey_status status = transport->ops->receive(transport, peer, &received);
        if (status != COVEY_OK) {
            return status == COVEY_IN_PROGRESS ? COVEY_OK : status;
        }
        const covey_relay_frame frame = covey_relay_decode(&received);
        COVEY_TRY(covey_relay_target_accept(relay, peer, &frame));
        transport->ops->release(transport, peer);
        relay->moves++;
    }
    return COVEY_OK;
}

static bool has_work(const covey_relay_link *link)
{
    return link->oldest != NULL || link->first_answer != NULL || link->owes_confirmation ||
           (link->is_cut && !link->has_left);
}

static covey_status advance(covey_relay *relay, int peer)
{
    COVEY_TRY(covey_relay_target_advance(relay, peer));
    return covey_relay_origin_advance(relay, peer);
}

/* The peer's last frames were sent before it was seen to have gone, and may be all that this rank needs. */
static covey_status take_leave(covey_relay *relay, int peer)
{
    covey_relay_target_abandon(relay, peer);
    const uint64_t moves = relay->moves;
    COVEY_TRY(receive(relay, peer));
    COVEY_TRY(covey_relay_origin_advance(relay, peer));
    if (relay->links[peer].oldest == NULL || relay->moves != moves) {
        return COVEY_OK;
    }
    if (relay->is_closing && relay->links[peer].transfer != COVEY_TRANSFER_RUNNING) {
        covey_relay_origin_abandon(relay, peer, true);
        return COVEY_OK;
    }
    return covey_fail_ranks(
        COVEY_ERROR_PEER_LOST, &peer, 1,
        "rank %d has one-sided operations outstanding on the window of rank %d, which %s", relay->rank, peer,
        covey_health_has_closed(relay->comm, peer) ? covey_health_departure(relay->comm, peer) : "has closed");
}

static covey_status attend(covey_relay *relay, int peer)
{
    COVEY_TRY(relay->layout != NULL ? covey_relay_network_inquire(relay, peer) : COVEY_OK);
    const bool has_left =
        relay->layout != NULL ? relay->links[peer].has_left : covey_health_has_closed(relay->comm, peer);
    return has_left ? take_leave(relay, peer) : advance(relay, peer);
}

static covey_status run_round(covey_relay *relay)
{
    covey_transport *transport = relay->transport;
    COVEY_TRY(covey_relay_queue_take(relay));
    COVEY_TRY(relay->layout != NULL ? covey_relay_network_poll(relay) : COVEY_OK);
    for (int peer = transport->ops->next_sender(transport, 0); peer >= 0;
         peer = transport->ops->next_sender(transport, peer + 1)) {
        COVEY_TRY(receive(relay, peer));
    }
    for (int peer = 0; peer < relay->size; peer++) {
        if (has_work(&relay->links[peer])) {
            COVEY_TRY(attend(relay, peer));
        }
    }
    COVEY_TRY(relay->layout != NULL ? covey_relay_barriers_advance(relay) : COVEY_OK);
    return covey_relay_copier_push(relay->copier);
}

/* Returns whether anything moved. */
static bool progress(covey_relay *relay)
{
    const uint64_t moves = relay->moves;
    if (covey_relay_has_failed(relay) || covey_health_fail(relay->comm, run_round(relay)) != COVEY_OK) {
        covey_relay_abandon(relay);
        return false;
    }
    return relay->moves != moves;
}

static bool is_busy(const covey_relay *relay)
{
    for (int peer = 0; peer < relay->size; peer++) {
        if (has_work(&relay->links[peer])) {
            return true;
        }
    }
    return false;
}

/* ---- The thread ------------------------------------------------------------------------------------------------ */

/* Work that is outstanding needs a look now and then, because a peer's end rings no bell here. */
static uint64_t plan_sleep(const covey_relay *relay, covey_backoff *backoff)
{
    if (relay->gpu_parts > 0 && !covey_relay_has_failed(relay)) {
        const uint64_t doubled = covey_larger(2 * backoff->last_sleep, SHORTEST_QUEUE_SLEEP);
        return backoff->last_sleep = covey_smaller(doubled, LONGEST_QUEUE_SLEEP);
    }
    const uint64_t duration = covey_backoff_sleep(backoff, relay->size);
    return is_busy(relay) ? duration : COVEY_NEVER;
}

/* A network that is not polled would end every sleep at once, so after a failure the thread only waits to be stopped.
 */
static bool sleep_on_network(covey_relay *relay, covey_backoff *backoff)
{
    covey_transport *transport = relay->transport;
    transport->ops->arm(transport);
    const bool moved = progress(relay);
    const uint64_t duration = moved || relay->is_stopping ? 0 : plan_sleep(relay, backoff);
    const bool has_failed = covey_relay_has_failed(relay);
    covey_relay_unlock(relay);
    transport->ops->sleep(transport, has_failed ? 0 : duration);
    pthread_mutex_lock(&relay->lock);
    if (has_failed) {
        covey_relay_abandon(relay);
        while (!relay->is_stopping) {
            pthread_cond_wait(&relay->stop, &relay->lock);
        }
    }
    return moved;
}

/* Called with the lock, which it gives up meanwhile. Returns whether its last look found work instead. */
static bool sleep_unless_needed(covey_relay *relay, covey_backoff *backoff)
{
    if (relay->layout != NULL) {
        return sleep_on_network(relay, backoff);
    }
    const uint32_t interest = COVEY_INTEREST_FRAME | (is_busy(relay) ? COVEY_INTEREST_ROOM : 0);
    const uint32_t heard = covey_bell_arm(relay->bells, relay->rank, interest, 0);
    const bool moved = progress(relay);
    if (!moved && !relay->is_stopping) {
        const uint64_t duration = plan_sleep(relay, backoff);
        covey_relay_unlock(relay);
        covey_bell_sleep(relay->bells, relay->rank, heard, duration);
        pthread_mutex_lock(&relay->lock);
    }
    covey_bell_disarm(relay->bells, relay->rank);
    return moved;
}

static void *serve(void *argument)
{
    covey_relay *relay = argument;
    covey_patience patience = {.crowded = covey_comm_is_crowded(relay->comm)};
    covey_backoff backoff = {0};
    pthread_mutex_lock(&relay->lock);
    while (!relay->is_stopping) {
        bool moved = progress(relay);
        covey_relay_unlock(relay);
        /* It shares its core with the rank that it serves. */
        const bool is_patient = moved || covey_backoff_pause(&backoff, &patience, true);
        if (moved && atomic_load_explicit(&relay->contenders, memory_order_relaxed) > 0) {
            sched_yield();
        }
        pthread_mutex_lock(&relay->lock);
        moved = is_patient ? moved : sleep_unless_needed(relay, &backoff);
        if (moved) {
            backoff = (covey_backoff){0};
        }
    }
    covey_relay_unlock(relay);
    return NULL;
}

static size_t bells_bytes(int size)
{
    return covey_round_up(sizeof(covey_bells) + (size_t)size * sizeof(covey_bell), PAGE);
}

size_t covey_relay_area_bytes(int size)
{
    return bells_bytes(size) + covey_shared_transport_bytes(size);
}

static covey_status open_shared_memory(covey_relay *relay)
{
    covey_transport_site site = covey_host_site(relay->comm);
    site.bells = relay->bells;
    if (relay->links == NULL) {
        relay->links = calloc((size_t)relay->size, sizeof *relay->links);
    }
    if (relay->links == NULL) {
        return covey_fail_memory();
    }
    return covey_shared_transport_open(&site, (char *)relay->bells + bells_bytes(relay->size), &relay->transport);
}

covey_status covey_relay_start(covey_relay *relay)
{
    COVEY_TRY(relay->layout != NULL ? covey_cluster_open_network(relay->comm, "relay", &relay->transport)
                                    : open_shared_memory(relay));
    relay->frame_bytes =
        covey_smaller(relay->transport->most_payload, COVEY_RELAY_PIECE_BYTES) / WIDEST_ELEMENT * WIDEST_ELEMENT;
    const covey_status status = covey_thread_start(&relay->thread, "covey-relay", serve, relay);
    if (status != COVEY_OK) {
        relay->transport->ops->close(relay->transport);
        relay->transport = NULL;
    }
    return status;
}

/* Applies what has come, and confirms it unasked, so that a peer's later flush need not fail. */
static void bid_farewell(covey_relay *relay)
{
    const uint64_t deadline = covey_deadline(FAREWELL_PATIENCE);
    for (bool is_quiet = false; !is_quiet && !covey_relay_has_failed(relay) && covey_now() < deadline;) {
        for (int peer = 0; peer < relay->size; peer++) {
            covey_relay_link *link = &relay->links[peer];
            link->owes_confirmation |= link->told != link->applied;
        }
        if (!progress(relay)) {
            is_quiet = !is_busy(relay);
            covey_sleep(is_quiet ? 0 : SHORTEST_QUEUE_SLEEP);
        }
    }
}

void covey_relay_stop(covey_relay *relay)
{
    covey_relay_lock(relay);
    relay->is_stopping = true;
    pthread_cond_signal(&relay->stop);
    covey_relay_unlock(relay);
    covey_relay_wake(relay);
    pthread_join(relay->thread, NULL);
    bid_farewell(relay);
    covey_relay_abandon(relay);
    for (covey_relay_part *part = relay->parts; part != NULL; part = part->next) {
        covey_relay_network_conceal(relay, part);
    }
    if (relay->layout != NULL && !relay->is_quiesced && !covey_relay_has_failed(relay)) {
        relay->transport->ops->depart(relay->transport, covey_deadline(DEPARTURE_PATIENCE));
    }
    relay->transport->ops->close(relay->transport);
}
