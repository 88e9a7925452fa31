/* An *attempt* is one socket on its way through the handshake: a dial has one for each address, and a *guest* is one
 * that the listener accepted. One epoll set holds them all, with the listener and a timer for the earliest thing due.
 */
#include "bootstrap/switchboard.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "base/integer.h"
#include "base/log.h"
#include "base/os.h"
#include "bootstrap/tls.h"

#define GUEST_ROOM 128
#define GUEST_TIME (30 * COVEY_SECOND)
#define GUEST_GRACE (250 * COVEY_MILLISECOND) /* how long a guest keeps its place while others wait for one */
#define STAGGER (100 * COVEY_MILLISECOND)
#define LAST_CHANCE (3 * COVEY_SECOND)
#define FIRST_PAUSE (10 * COVEY_MILLISECOND)
#define LONGEST_PAUSE (500 * COVEY_MILLISECOND)

typedef struct attempt {
    covey_handshake handshake;
    struct dialing *dialing; /* NULL for a guest */
    covey_address address;
    uint64_t time; /* when a guest came, or when a dial's idle attempt is due */
    uint64_t pause;
    bool is_connecting;
    covey_handshake_outcome outcome; /* of the last try, */
    int error;                       /* and its errno */
} attempt;

typedef struct dialing {
    struct dialing *next;
    covey_dial dial;
    bool is_refused;
    attempt attempts[];
} dialing;

struct covey_switchboard {
    covey_access access;
    int epoll, timer, listener;
    uint64_t number;
    uint64_t rest_until; /* the listener is not watched before then; 0 while it is */
    covey_endpoint own;  /* the only addresses that guests may call; none for all */
    bool has_warned, has_run_out;
    dialing *dialings;
    attempt *guests[GUEST_ROOM]; /* oldest first */
    int guest_count;
};

/* ---- Sockets ---- */

#define MAKE_DESCRIPTOR(made, call)           \
    do {                                      \
        covey_fork_block();                   \
        (made) = covey_descriptor_take(call); \
        const int saved = errno;              \
        covey_fork_allow();                   \
        errno = saved;                        \
    } while (0)

static bool watch(const covey_switchboard *board, int operation, int descriptor, uint32_t events, void *owner)
{
    return epoll_ctl(board->epoll, operation, descriptor, &(struct epoll_event){events, {.ptr = owner}}) == 0;
}

static void set_option(int socket, int level, int name, int value)
{
    (void)setsockopt(socket, level, name, &value, sizeof value);
}

static bool is_open(const attempt *one)
{
    return one->handshake.connection.socket >= 0;
}

/* A child that is about to exec may hold the socket too, so closing alone would not end the watch. */
static covey_connection take_connection(const covey_switchboard *board, attempt *one)
{
    const covey_connection connection = one->handshake.connection;
    if (is_open(one)) {
        watch(board, EPOLL_CTL_DEL, connection.socket, 0, NULL);
    }
    one->handshake.connection = (covey_connection){.socket = -1};
    return connection;
}

static void hang_up(const covey_switchboard *board, attempt *one)
{
    covey_connection connection = take_connection(board, one);
    covey_connection_close(&connection);
}

static covey_handshake handshake_on(const covey_switchboard *board, int socket, uint64_t number)
{
    return (covey_handshake){.connection = {.socket = socket},
                             .key = board->access.key,
                             .number = number,
                             .uses_tls = board->access.uses_tls};
}

static const char *difference_of(covey_handshake_outcome outcome)
{
    switch (outcome) {
    case COVEY_HANDSHAKE_OTHER_VERSION:
        return "runs a version of Covey that cannot talk to this one";
    case COVEY_HANDSHAKE_OTHER_TLS:
        return "has another COVEY_TLS; set it alike on all ranks";
    case COVEY_HANDSHAKE_OTHER_KEY:
        return "has another secret; all ranks need the same unique id or COVEY_SECRET, and each job its own port";
    default:
        return NULL;
    }
}

/* ---- Guests ---- */

static void drop_guest(covey_switchboard *board, attempt *guest)
{
    int index = 0;
    while (board->guests[index] != guest) {
        index++;
    }
    board->guest_count--;
    memmove((void *)&board->guests[index], (void *)&board->guests[index + 1],
            (size_t)(board->guest_count - index) * sizeof(attempt *));
    hang_up(board, guest);
    free(guest);
}

static void rest_listener(covey_switchboard *board)
{
    watch(board, EPOLL_CTL_MOD, board->listener, 0, &board->listener);
    board->rest_until = covey_deadline(FIRST_PAUSE);
}

static void note_shortage(covey_switchboard *board, int error)
{
    if ((error == EMFILE || error == ENFILE) && !board->has_run_out) {
        covey_log(COVEY_LOG_WARN, "a connection must wait, because no descriptor is free: raise ulimit -n");
        board->has_run_out = true;
    }
    errno = error;
}

/* A listener for several addresses is bound to all of the host's. */
static bool has_called_own_address(const covey_switchboard *board, int socket)
{
    struct sockaddr_storage called = {0};
    covey_address address = {0};
    if (getsockname(socket, (struct sockaddr *)&called, &(socklen_t){sizeof called}) == 0) {
        covey_address_from_socket((const struct sockaddr *)&called, &address, NULL);
    }
    bool is_own = board->own.count == 0;
    for (int index = 0; index < board->own.count; index++) {
        is_own |= memcmp(&board->own.addresses[index], &address, sizeof address) == 0;
    }
    return is_own;
}

static void admit_guest(covey_switchboard *board)
{
    if (board->guest_count == GUEST_ROOM) {
        if (covey_now() - board->guests[0]->time < GUEST_GRACE) {
            rest_listener(board);
            return;
        }
        drop_guest(board, board->guests[0]);
    }
    struct sockaddr_storage from = {0};
    socklen_t length = sizeof from;
    int socket = -1;
    MAKE_DESCRIPTOR(socket, accept4(board->listener, (struct sockaddr *)&from, &length, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (socket < 0) {
        if (errno != EAGAIN && errno != ECONNABORTED) {
            note_shortage(board, errno);
            rest_listener(board);
        }
        return;
    }
    attempt *guest = malloc(sizeof *guest);
    if (guest == NULL || !has_called_own_address(board, socket) ||
        !watch(board, EPOLL_CTL_ADD, socket, EPOLLIN, guest)) {
        covey_descriptor_close(socket);
        free(guest);
        return;
    }
    set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
    *guest = (attempt){.handshake = handshake_on(board, socket, board->number), .time = covey_now()};
    covey_address_from_socket((const struct sockaddr *)&from, &guest->address, NULL);
    board->guests[board->guest_count++] = guest;
}

static bool serve_guest(covey_switchboard *board, attempt *guest, covey_line *line)
{
    const covey_handshake_outcome outcome = covey_handshake_advance(&guest->handshake);
    if (outcome == COVEY_HANDSHAKE_PENDING) {
        return false;
    }
    if (outcome == COVEY_HANDSHAKE_DONE) {
        *line = (covey_line){.note = guest->handshake.note, .connection = take_connection(board, guest)};
    } else if (difference_of(outcome) != NULL && !board->has_warned) {
        char text[COVEY_ADDRESS_TEXT];
        covey_address_format(text, &guest->address, 0);
        text[strlen(text) - strlen(":0")] = '\0';
        covey_log(COVEY_LOG_WARN, "dropped a connection from %s, which %s", text, difference_of(outcome));
        board->has_warned = true;
    }
    drop_guest(board, guest);
    return outcome == COVEY_HANDSHAKE_DONE;
}

/* ---- Dials ---- */

static void end_dial(covey_switchboard *board, dialing *ended)
{
    dialing **link = &board->dialings;
    while (*link != ended) {
        link = &(*link)->next;
    }
    *link = ended->next;
    for (int index = 0; index < ended->dial.endpoint.count; index++) {
        hang_up(board, &ended->attempts[index]);
    }
    free(ended);
}

/* Schedules the attempt's next try, if another could go better, and lets the next address start at once. */
static void note_failure(const covey_switchboard *board, attempt *failed, covey_handshake_outcome outcome, int error)
{
    const covey_dial *dial = &failed->dialing->dial;
    hang_up(board, failed);
    const bool is_absent =
        error == ECONNREFUSED || error == ENETUNREACH || error == EAFNOSUPPORT || outcome == COVEY_HANDSHAKE_FOREIGN;
    failed->outcome = outcome;
    failed->error = error;
    failed->pause = covey_smaller(covey_larger(2 * failed->pause, FIRST_PAUSE), LONGEST_PAUSE);
    failed->time = difference_of(outcome) != NULL || (is_absent && !dial->is_patient) ? COVEY_NEVER
                                                                                      : covey_deadline(failed->pause);
    attempt *next = failed + 1;
    if (next < failed->dialing->attempts + dial->endpoint.count && next->pause == 0) {
        next->time = 0;
    }
}

static void try_address(covey_switchboard *board, attempt *one)
{
    const covey_dial *dial = &one->dialing->dial;
    struct sockaddr_storage to;
    const socklen_t length = covey_address_to_socket(&one->address, dial->endpoint.port, &to);
    int made = -1;
    MAKE_DESCRIPTOR(made, socket(to.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    one->handshake = handshake_on(board, made, dial->number);
    one->handshake.dials = true;
    one->handshake.note = dial->note;
    one->is_connecting = true;
    if (made < 0 || (connect(made, (const struct sockaddr *)&to, length) != 0 && errno != EINPROGRESS) ||
        !watch(board, EPOLL_CTL_ADD, made, EPOLLOUT, one)) {
        note_shortage(board, errno);
        note_failure(board, one, COVEY_HANDSHAKE_DROPPED, errno);
        return;
    }
    set_option(made, IPPROTO_TCP, TCP_NODELAY, 1);
}

/* The first address to get this far is the only one that the listener hears a note from. */
static void keep_only(const covey_switchboard *board, const attempt *kept)
{
    for (int index = 0; index < kept->dialing->dial.endpoint.count; index++) {
        attempt *other = &kept->dialing->attempts[index];
        if (other != kept) {
            hang_up(board, other);
            other->time = COVEY_NEVER;
            other->pause = LONGEST_PAUSE;
            other->outcome = COVEY_HANDSHAKE_PENDING;
        }
    }
}

static bool serve_dial(covey_switchboard *board, attempt *one, covey_line *line)
{
    const int socket = one->handshake.connection.socket;
    if (one->is_connecting) {
        int error = 0;
        if (getsockopt(socket, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error}) != 0 || error != 0) {
            note_failure(board, one, COVEY_HANDSHAKE_DROPPED, error);
            return false;
        }
        one->is_connecting = false;
        watch(board, EPOLL_CTL_MOD, socket, EPOLLIN, one);
    }
    const covey_handshake_outcome outcome = covey_handshake_advance(&one->handshake);
    if (covey_handshake_is_proved(&one->handshake)) {
        keep_only(board, one);
    }
    if (outcome == COVEY_HANDSHAKE_DONE) {
        const covey_dial *dial = &one->dialing->dial;
        *line = (covey_line){COVEY_OK, true, dial->context, dial->note, take_connection(board, one)};
        end_dial(board, one->dialing);
    } else if (outcome != COVEY_HANDSHAKE_PENDING) {
        note_failure(board, one, outcome, 0);
    }
    return outcome == COVEY_HANDSHAKE_DONE;
}

static covey_status describe_failure(const dialing *failed, bool has_expired)
{
    char text[COVEY_ADDRESS_TEXT];
    char tried[COVEY_ENDPOINT_ADDRESSES * 128] = "";
    for (int index = 0; index < failed->dial.endpoint.count; index++) {
        const attempt *one = &failed->attempts[index];
        covey_address_format(text, &one->address, failed->dial.endpoint.port);
        if (difference_of(one->outcome) != NULL) {
            return covey_fail(COVEY_ERROR_MISMATCH, "the listener at %s %s", text, difference_of(one->outcome));
        }
        char buffer[64];
        const char *reason = one->outcome == COVEY_HANDSHAKE_FOREIGN   ? "another program listens there"
                             : one->outcome == COVEY_HANDSHAKE_PENDING ? "no answer"
                             : one->error == 0                         ? "it hung up"
                                                                       : strerror_r(one->error, buffer, sizeof buffer);
        const size_t length = strlen(tried);
        (void)snprintf(tried + length, sizeof tried - length, "%s%s (%s)", index > 0 ? ", " : "", text, reason);
    }
    return covey_fail(has_expired ? COVEY_ERROR_TIMEOUT : COVEY_ERROR_PEER_LOST, "tried %s", tried);
}

/* Starts the tries that are due. Returns when the dial next needs a look, or 0 if it has failed. */
static uint64_t tend_dial(covey_switchboard *board, dialing *each, uint64_t now)
{
    uint64_t due = each->dial.deadline;
    bool has_hope = false;
    bool has_answer = false;
    for (int index = 0; index < each->dial.endpoint.count; index++) {
        attempt *one = &each->attempts[index];
        if (!is_open(one) && one->time <= now) {
            try_address(board, one);
        }
        due = is_open(one) ? due : covey_smaller(due, one->time);
        has_hope |= is_open(one) || one->time != COVEY_NEVER;
        has_answer |= difference_of(one->outcome) != NULL || (one->error == ECONNREFUSED && !each->dial.is_patient);
    }
    /* One address has said no. It may have led to another host, but the silent ones get only a little longer. */
    if (has_answer && each->dial.deadline > now + LAST_CHANCE) {
        each->dial.deadline = now + LAST_CHANCE;
        each->is_refused = true;
    }
    return has_hope && now < each->dial.deadline ? covey_smaller(due, each->dial.deadline) : 0;
}

/* ---- The switchboard ---- */

static void set_timer(const covey_switchboard *board, uint64_t due)
{
    struct itimerspec when = {0};
    if (due != COVEY_NEVER) {
        when.it_value = (struct timespec){(time_t)(due / COVEY_SECOND), (long)(due % COVEY_SECOND) | 1};
    }
    timerfd_settime(board->timer, TFD_TIMER_ABSTIME, &when, NULL);
}

/* Does all that time has made due, until a dial fails. */
static bool tend(covey_switchboard *board, covey_line *line)
{
    const uint64_t now = covey_now();
    while (board->guest_count > 0 && now - board->guests[0]->time >= GUEST_TIME) {
        drop_guest(board, board->guests[0]);
    }
    if (board->rest_until != 0 && board->rest_until <= now) {
        watch(board, EPOLL_CTL_MOD, board->listener, EPOLLIN, &board->listener);
        board->rest_until = 0;
    }
    uint64_t due = board->guest_count > 0 ? board->guests[0]->time + GUEST_TIME : COVEY_NEVER;
    due = board->rest_until != 0 ? covey_smaller(due, board->rest_until) : due;
    for (dialing *each = board->dialings; each != NULL; each = each->next) {
        const uint64_t own_due = tend_dial(board, each, now);
        if (own_due == 0) {
            const covey_status status = describe_failure(each, now >= each->dial.deadline && !each->is_refused);
            *line = (covey_line){status, true, each->dial.context, each->dial.note, {.socket = -1}};
            end_dial(board, each);
            set_timer(board, now);
            return true;
        }
        due = covey_smaller(due, own_due);
    }
    set_timer(board, due);
    return false;
}

/* One event at a time, since serving one may free the owner of another. */
bool covey_switchboard_next(covey_switchboard *switchboard, covey_line *line)
{
    bool has_worked = false;
    struct epoll_event event;
    for (int turn = 0; turn < 4 * GUEST_ROOM && epoll_wait(switchboard->epoll, &event, 1, 0) == 1; turn++) {
        has_worked = true;
        attempt *one = event.data.ptr;
        if (event.data.ptr == &switchboard->timer) {
            if (tend(switchboard, line)) {
                return true;
            }
        } else if (event.data.ptr == &switchboard->listener) {
            admit_guest(switchboard);
        } else if (one->dialing != NULL ? serve_dial(switchboard, one, line) : serve_guest(switchboard, one, line)) {
            set_timer(switchboard, 0); /* earlier turns may have made something due */
            return true;
        }
    }
    return has_worked && tend(switchboard, line);
}

covey_status covey_switchboard_dial(covey_switchboard *switchboard, const covey_dial *dial)
{
    covey_endpoint endpoint = dial->endpoint;
    covey_endpoint_sort(&endpoint);
    if (endpoint.count == 0) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "it gave no address");
    }
    dialing *added = malloc(sizeof *added + endpoint.count * sizeof(attempt));
    if (added == NULL) {
        return covey_fail_memory();
    }
    *added = (dialing){.next = switchboard->dialings, .dial = *dial};
    added->dial.endpoint = endpoint;
    for (int index = 0; index < endpoint.count; index++) {
        added->attempts[index] = (attempt){.handshake.connection.socket = -1,
                                           .dialing = added,
                                           .address = endpoint.addresses[index],
                                           .time = covey_deadline((uint64_t)index * STAGGER)};
    }
    switchboard->dialings = added;
    set_timer(switchboard, 0);
    return COVEY_OK;
}

/* On one address if there is only one, and else on all of both families. */
static int bind_listener(const covey_endpoint *endpoint, uint16_t port)
{
    const covey_address everywhere[] = {{{0}}, {{[10] = 0xff, 0xff}}};
    int made = -1;
    errno = EAFNOSUPPORT;
    for (int choice = 0; choice < 2 && made < 0 && errno == EAFNOSUPPORT; choice++) {
        struct sockaddr_storage own;
        const socklen_t length =
            covey_address_to_socket(endpoint->count == 1 ? endpoint->addresses : &everywhere[choice], port, &own);
        MAKE_DESCRIPTOR(made, socket(own.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
        if (made < 0) {
            continue;
        }
        set_option(made, IPPROTO_IPV6, IPV6_V6ONLY, 0);
        set_option(made, SOL_SOCKET, SO_REUSEADDR, port != 0);
        if (bind(made, (const struct sockaddr *)&own, length) != 0 || listen(made, INT32_MAX) != 0) {
            const int error = errno;
            covey_descriptor_close(made);
            errno = error;
            return -1;
        }
    }
    return made;
}

covey_status covey_switchboard_listen(covey_switchboard *switchboard, uint64_t number, uint16_t port,
                                      covey_endpoint *endpoint)
{
    const covey_access *access = &switchboard->access;
    COVEY_TRY(access->is_loopback
                  ? covey_endpoint_of_loopback(endpoint)
                  : covey_endpoint_of_host(access->interfaces != NULL ? access->interfaces : "", endpoint));
    const bool is_loopback = covey_address_is_loopback(endpoint->addresses); /* which comes last, so nothing else */
    endpoint->count = is_loopback ? 1 : endpoint->count;
    /* Peers that know a port were given the address by the user, and it may be any of this host's. */
    switchboard->own = port != 0 && !is_loopback ? (covey_endpoint){0} : *endpoint;
    switchboard->listener = bind_listener(&switchboard->own, port);
    switchboard->number = number;
    struct sockaddr_storage bound = {0};
    if (switchboard->listener < 0 ||
        getsockname(switchboard->listener, (struct sockaddr *)&bound, &(socklen_t){sizeof bound}) != 0 ||
        !watch(switchboard, EPOLL_CTL_ADD, switchboard->listener, EPOLLIN, &switchboard->listener)) {
        const int error = errno;
        covey_switchboard_stop_listening(switchboard);
        errno = error;
        const covey_status status = covey_fail_errno("cannot listen on TCP port %u", port);
        errno = error;
        return status;
    }
    covey_address_from_socket((const struct sockaddr *)&bound, &(covey_address){0}, &endpoint->port);
    return COVEY_OK;
}

void covey_switchboard_stop_listening(covey_switchboard *switchboard)
{
    while (switchboard->guest_count > 0) {
        drop_guest(switchboard, switchboard->guests[switchboard->guest_count - 1]);
    }
    if (switchboard->listener >= 0) {
        watch(switchboard, EPOLL_CTL_DEL, switchboard->listener, 0, NULL);
        covey_descriptor_close(switchboard->listener);
    }
    switchboard->listener = -1;
    switchboard->rest_until = 0;
}

covey_status covey_switchboard_create(const covey_access *access, covey_switchboard **switchboard)
{
    COVEY_TRY(access->uses_tls ? covey_tls_load() : COVEY_OK);
    covey_switchboard *made = malloc(sizeof *made);
    if (made == NULL) {
        return covey_fail_memory();
    }
    *made = (covey_switchboard){.access = *access, .listener = -1};
    MAKE_DESCRIPTOR(made->epoll, epoll_create1(EPOLL_CLOEXEC));
    MAKE_DESCRIPTOR(made->timer, timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
    if (made->epoll < 0 || made->timer < 0 || !watch(made, EPOLL_CTL_ADD, made->timer, EPOLLIN, &made->timer)) {
        const covey_status status = covey_fail_errno("cannot prepare for network connections (see ulimit -n)");
        covey_switchboard_destroy(made);
        return status;
    }
    *switchboard = made;
    return COVEY_OK;
}

void covey_switchboard_destroy(covey_switchboard *switchboard)
{
    if (switchboard == NULL) {
        return;
    }
    covey_switchboard_stop_listening(switchboard);
    while (switchboard->dialings != NULL) {
        end_dial(switchboard, switchboard->dialings);
    }
    const int descriptors[] = {switchboard->epoll, switchboard->timer};
    for (int index = 0; index < 2; index++) {
        if (descriptors[index] >= 0) {
            covey_descriptor_close(descriptors[index]);
        }
    }
    free(switchboard);
}

int covey_switchboard_descriptor(const covey_switchboard *switchboard)
{
    return switchboard->epoll;
}
