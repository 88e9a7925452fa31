/* A fetcher sends the ticket, and gets one byte back: with the descriptor if that is on offer, and alone if not.
 * A ticket's first secret is its courier's, and names the socket through a hash. The second is the offer's. */
#include "bootstrap/courier.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "base/log.h"
#include "base/os.h"
#include "bootstrap/lobby.h"

#define POLL_PERIOD (20 * COVEY_MILLISECOND)

typedef struct offer {
    struct offer *next;
    uint64_t secret;
    int descriptor;
} offer;

/* There is one for each COVEY_RUNTIME_DIR in use, so almost always one at most. */
typedef struct courier {
    struct courier *next;
    offer *offers;
    uint64_t secret;
    int stop_event;
    pthread_t thread;
    covey_lobby lobby; /* the thread's alone */
    char directory[COVEY_SETTING_TEXT];
} courier;

/* Guards the couriers and their offers. An offered descriptor is used only under it, so never after its withdrawal. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static courier *couriers;

static void lock_couriers(void)
{
    pthread_mutex_lock(&lock);
}

static void unlock_couriers(void)
{
    pthread_mutex_unlock(&lock);
}

/* The child has neither the threads nor the sockets. */
static void forget_couriers(void)
{
    while (couriers != NULL) {
        courier *forgotten = couriers;
        couriers = forgotten->next;
        while (forgotten->offers != NULL) {
            offer *next = forgotten->offers->next;
            free(forgotten->offers);
            forgotten->offers = next;
        }
        free(forgotten);
    }
    unlock_couriers();
}

__attribute__((constructor(102))) static void watch_forks(void)
{
    pthread_atfork(lock_couriers, unlock_couriers, forget_couriers);
}

static covey_digest socket_key(uint64_t process, uint64_t secret)
{
    const uint64_t both[2] = {process, secret};
    return covey_digest_with(covey_digest_of(both, sizeof both), "courier");
}

/* These two give the link that points to it, or the NULL one at the list's end. */
static courier **find_courier(const covey_ticket *ticket)
{
    courier **link = &couriers;
    while (*link != NULL && (*link)->secret != ticket->secret[0]) {
        link = &(*link)->next;
    }
    return link;
}

static offer **find_offer(courier *owner, const covey_ticket *ticket)
{
    offer **link = &owner->offers;
    while (*link != NULL && (*link)->secret != ticket->secret[1]) {
        link = &(*link)->next;
    }
    return link;
}

static int offered_descriptor(const covey_ticket *ticket)
{
    courier *owner = *find_courier(ticket);
    const offer *found = owner != NULL ? *find_offer(owner, ticket) : NULL;
    return found != NULL ? found->descriptor : -1;
}

static void answer(int connection, const covey_ticket *ticket)
{
    lock_couriers();
    const int descriptor = offered_descriptor(ticket);
    const uint8_t is_offered = descriptor >= 0;
    covey_socket_send(connection, &is_offered, sizeof is_offered, descriptor);
    unlock_couriers();
    covey_descriptor_close(connection);
}

static void *serve(void *argument)
{
    courier *self = argument;
    bool has_warned = false;
    for (;;) {
        struct pollfd watches[1 + COVEY_LOBBY_WATCHES] = {{.fd = self->stop_event, .events = POLLIN}};
        poll(watches, 1 + (nfds_t)covey_lobby_watch(&self->lobby, watches + 1), -1);
        if (watches[0].revents != 0) {
            return NULL;
        }
        covey_ticket ticket;
        int connection;
        if (covey_lobby_next(&self->lobby, &ticket, sizeof ticket, &connection) != COVEY_OK) {
            /* The fetcher stays in line until this process has a descriptor to spare. */
            covey_log(has_warned ? COVEY_LOG_DEBUG : COVEY_LOG_WARN, "%s", covey_error_message());
            has_warned = true;
            covey_socket_wait(self->stop_event, POLL_PERIOD);
        } else if (connection >= 0) {
            answer(connection, &ticket);
        }
    }
}

static covey_status start_courier(const char *directory, courier **started)
{
    courier *self = calloc(1, sizeof *self);
    if (self == NULL) {
        return covey_fail_memory();
    }
    memcpy(self->directory, directory, strlen(directory) + 1);
    covey_status status = covey_random(&self->secret, sizeof self->secret);
    if (status != COVEY_OK) {
        goto free_courier;
    }
    status = covey_socket_listen(directory, socket_key(covey_process_id(), self->secret), &self->lobby.listener);
    if (status == COVEY_OK && self->lobby.listener.socket < 0) {
        status = covey_fail(COVEY_ERROR_SYSTEM, "the local socket %s is already in use", self->lobby.listener.name);
    }
    if (status != COVEY_OK) {
        goto free_courier;
    }
    covey_fork_block();
    self->stop_event = covey_descriptor_take(eventfd(0, EFD_CLOEXEC));
    covey_fork_allow();
    status = self->stop_event >= 0 ? covey_thread_start(&self->thread, "covey-courier", serve, self)
                                   : covey_fail_errno("cannot create an event descriptor");
    if (status != COVEY_OK) {
        goto close_descriptors;
    }
    self->next = couriers;
    couriers = self;
    *started = self;
    return COVEY_OK;

close_descriptors:
    covey_descriptor_close(self->stop_event);
    covey_lobby_close(&self->lobby);
free_courier:
    free(self);
    return status;
}

static void stop_courier(courier *self)
{
    eventfd_write(self->stop_event, 1);
    pthread_join(self->thread, NULL);
    covey_descriptor_close(self->stop_event);
    covey_lobby_close(&self->lobby);
    free(self);
}

covey_status covey_courier_offer(const covey_settings *settings, int descriptor, covey_ticket *ticket)
{
    *ticket = (covey_ticket){0};
    uint64_t secret;
    COVEY_TRY(covey_random(&secret, sizeof secret));
    offer *added = malloc(sizeof *added);
    if (added == NULL) {
        return covey_fail_memory();
    }
    lock_couriers();
    courier *owner = couriers;
    while (owner != NULL && strcmp(owner->directory, settings->runtime_dir) != 0) {
        owner = owner->next;
    }
    const covey_status status = owner != NULL ? COVEY_OK : start_courier(settings->runtime_dir, &owner);
    if (owner != NULL) {
        *added = (offer){.next = owner->offers, .secret = secret, .descriptor = descriptor};
        owner->offers = added;
        *ticket = (covey_ticket){covey_process_id(), {owner->secret, secret}};
    } else {
        free(added);
    }
    unlock_couriers();
    return status;
}

void covey_courier_withdraw(const covey_ticket *ticket)
{
    lock_couriers();
    courier **owner_link = find_courier(ticket);
    courier *owner = *owner_link;
    offer **link = owner != NULL ? find_offer(owner, ticket) : NULL;
    if (link == NULL || *link == NULL) {
        unlock_couriers();
        return;
    }
    offer *withdrawn = *link;
    *link = withdrawn->next;
    free(withdrawn);
    const bool was_last = owner->offers == NULL;
    if (was_last) {
        *owner_link = owner->next;
    }
    unlock_couriers();
    if (was_last) {
        stop_courier(owner);
    }
}

static covey_status fail_withdrawn(void)
{
    return covey_fail(COVEY_ERROR_PEER_LOST, "the process that shared this memory has ended, or no longer shares it");
}

static covey_status fetch_own(const covey_ticket *ticket, int *descriptor)
{
    lock_couriers();
    const int offered = offered_descriptor(ticket);
    if (offered >= 0) {
        covey_fork_block();
        *descriptor = covey_descriptor_take(fcntl(offered, F_DUPFD_CLOEXEC, 0));
        covey_fork_allow();
    }
    unlock_couriers();
    if (offered < 0) {
        return fail_withdrawn();
    }
    return *descriptor >= 0 ? COVEY_OK : covey_fail_errno("cannot duplicate a descriptor of shared memory");
}

/* Gives COVEY_IN_PROGRESS if the connection ended without an answer. */
static covey_status ask(int connection, const covey_ticket *ticket, covey_status (*poll)(void *), void *context,
                        int *descriptor)
{
    if (!covey_socket_send(connection, ticket, sizeof *ticket, -1)) {
        return COVEY_IN_PROGRESS;
    }
    for (;;) {
        covey_socket_wait(connection, POLL_PERIOD);
        uint8_t is_offered = 0;
        const ssize_t length = covey_socket_receive(connection, &is_offered, sizeof is_offered, descriptor);
        if (*descriptor >= 0) {
            return COVEY_OK;
        }
        if (length == COVEY_SOCKET_CLOSED) {
            return COVEY_IN_PROGRESS;
        }
        if (length > 0) {
            errno = EMFILE;
            return is_offered ? covey_fail_errno("cannot receive a descriptor of shared memory") : fail_withdrawn();
        }
        COVEY_TRY(poll != NULL ? poll(context) : COVEY_OK);
    }
}

covey_status covey_courier_fetch(const covey_settings *settings, const covey_ticket *ticket,
                                 covey_status (*poll)(void *context), void *context, int *descriptor)
{
    *descriptor = -1;
    if (ticket->process == covey_process_id()) {
        return fetch_own(ticket, descriptor);
    }
    for (;;) {
        int connection;
        COVEY_TRY(
            covey_socket_connect(settings->runtime_dir, socket_key(ticket->process, ticket->secret[0]), &connection));
        if (connection == COVEY_SOCKET_ABSENT) {
            return fail_withdrawn();
        }
        const covey_status status =
            connection >= 0 ? ask(connection, ticket, poll, context, descriptor) : COVEY_IN_PROGRESS;
        covey_descriptor_close(connection);
        if (status != COVEY_IN_PROGRESS) {
            return status;
        }
        COVEY_TRY(poll != NULL ? poll(context) : COVEY_OK);
        covey_sleep(COVEY_MILLISECOND);
    }
}
