/* Connections between two switchboards on loopback, and what strangers can do to them. */
#include <arpa/inet.h>
#include <poll.h>

#include "base/os.h"
#include "bootstrap/switchboard.h"
#include "bootstrap/tls.h"
#include "check.h"

#define NUMBER 7

typedef struct pair {
    covey_switchboard *boards[2]; /* the dialer's, and the listener's */
    covey_dial dial;
    covey_line lines[2];
    int counts[2];
} pair;

static pair make_pair(const char *dialer_secret, bool dialer_tls, bool listener_tls)
{
    pair made = {
        .dial = {.number = NUMBER, .note = {{1, 2, 3, UINT64_MAX}}, .deadline = covey_deadline(20 * COVEY_SECOND)}};
    const covey_access dialer = {
        .key = covey_digest_of(dialer_secret, strlen(dialer_secret)), .uses_tls = dialer_tls, .is_loopback = true};
    const covey_access listener = {.key = covey_digest_of("right", 5), .uses_tls = listener_tls, .is_loopback = true};
    CHECK_OK(covey_switchboard_create(&dialer, &made.boards[0]));
    CHECK_OK(covey_switchboard_create(&listener, &made.boards[1]));
    CHECK_OK(covey_switchboard_listen(made.boards[1], NUMBER, 0, &made.dial.endpoint));
    return made;
}

/* It looks at a switchboard only when its descriptor says so. */
static void serve(pair *both, int milliseconds)
{
    struct pollfd watches[] = {{covey_switchboard_descriptor(both->boards[0]), POLLIN, 0},
                               {covey_switchboard_descriptor(both->boards[1]), POLLIN, 0}};
    poll(watches, 2, milliseconds);
    for (int side = 1; side >= 0; side--) {
        both->counts[side] += watches[side].revents && covey_switchboard_next(both->boards[side], &both->lines[side]);
    }
}

static covey_status finish_dial(pair *both)
{
    while (both->counts[0] == 0) {
        serve(both, -1);
    }
    CHECK_EQUAL(both->counts[1], both->lines[0].status == COVEY_OK);
    return both->lines[0].status;
}

static covey_status dial(pair *both)
{
    CHECK_OK(covey_switchboard_dial(both->boards[0], &both->dial));
    return finish_dial(both);
}

static void end(pair *both)
{
    for (int side = 0; side < 2; side++) {
        if (both->counts[side] > 0) {
            covey_connection_close(&both->lines[side].connection);
        }
        covey_switchboard_destroy(both->boards[side]);
    }
}

static int connect_plainly(const covey_endpoint *endpoint)
{
    struct sockaddr_storage to;
    const socklen_t length = covey_address_to_socket(endpoint->addresses, endpoint->port, &to);
    const int made = socket(to.ss_family, SOCK_STREAM, 0);
    CHECK(connect(made, (const struct sockaddr *)&to, length) == 0);
    return made;
}

static void carry_a_stream(bool tls)
{
    enum { BYTES = 6 << 20 };
    pair both = make_pair("right", tls, tls);
    CHECK_OK(dial(&both));
    CHECK(!both.lines[1].was_dialed && memcmp(&both.lines[1].note, &both.dial.note, sizeof both.dial.note) == 0);
    covey_connection *writer = &both.lines[0].connection;
    covey_connection *reader = &both.lines[1].connection;
    uint8_t *sent = malloc(BYTES);
    uint8_t *got = calloc(1, BYTES);
    for (size_t index = 0; index < BYTES; index++) {
        sent[index] = (uint8_t)(index * index >> 7);
    }
    CHECK_EQUAL(covey_connection_write(writer, &(struct iovec){sent, 64}, 1), 64);
    char wire[64];
    CHECK(poll(&(struct pollfd){reader->socket, POLLIN, 0}, 1, -1) == 1 &&
          recv(reader->socket, wire, 64, MSG_PEEK) == 64);
    CHECK_EQUAL(memcmp(wire, sent, 64) != 0, tls);
    for (size_t written = 64, read = 0; read < BYTES;) {
        const size_t head = BYTES - written < 40 ? BYTES - written : 40;
        const struct iovec pieces[] = {
            {sent + written, head}, {NULL, 0}, {sent + written + head, BYTES - written - head}};
        const ssize_t moved = written < BYTES ? covey_connection_write(writer, pieces, 3) : 0;
        const ssize_t taken =
            moved > 0 ? 0 : covey_connection_read(reader, &(struct iovec){got + read, BYTES - read}, 1);
        CHECK(moved >= 0 && taken >= 0);
        written += (size_t)moved;
        read += (size_t)taken;
    }
    CHECK(memcmp(sent, got, BYTES) == 0);
    covey_connection_close(reader);
    while (covey_connection_write(writer, &(struct iovec){sent, BYTES}, 1) !=
           COVEY_CONNECTION_ENDED) { /* and no SIGPIPE */
    }
    CHECK_EQUAL(covey_connection_read(writer, &(struct iovec){got, 1}, 1), COVEY_CONNECTION_ENDED);
    free(sent);
    free(got);
    end(&both);
}

static void a_stream_arrives_whole_and_under_tls_unreadable(void)
{
    carry_a_stream(false);
    if (covey_tls_load() == COVEY_OK) {
        carry_a_stream(true);
    } else {
        printf("skipped in part: %s\n", covey_error_message());
    }
}

static void another_secret_number_or_tls_setting_is_refused_by_name(void)
{
    pair both = make_pair("wrong", false, false);
    CHECK_ERROR(dial(&both), COVEY_ERROR_MISMATCH, "another secret");
    end(&both);
    both = make_pair("right", false, false);
    both.dial.number++;
    CHECK_STATUS(dial(&both), COVEY_ERROR_MISMATCH);
    end(&both);
    if (covey_tls_load() == COVEY_OK) {
        both = make_pair("right", false, true);
        CHECK_ERROR(dial(&both), COVEY_ERROR_MISMATCH, "COVEY_TLS");
        end(&both);
    }
}

static void only_a_patient_dial_waits_for_its_listener(void)
{
    pair both = make_pair("right", false, false);
    covey_switchboard_stop_listening(both.boards[1]);
    CHECK_OK(covey_switchboard_listen(both.boards[1], NUMBER, (uint16_t)check_port(), &both.dial.endpoint));
    covey_switchboard_stop_listening(both.boards[1]);
    CHECK_ERROR(dial(&both), COVEY_ERROR_PEER_LOST, "refused");
    both.counts[0] = 0;
    both.dial.is_patient = true;
    both.dial.deadline = covey_deadline(30 * COVEY_MILLISECOND);
    CHECK_STATUS(dial(&both), COVEY_ERROR_TIMEOUT);
    both.counts[0] = 0;
    both.dial.deadline = COVEY_NEVER;
    CHECK_OK(covey_switchboard_dial(both.boards[0], &both.dial));
    for (int turn = 0; turn < 6; turn++) {
        serve(&both, 10);
    }
    CHECK_OK(covey_switchboard_listen(both.boards[1], NUMBER, both.dial.endpoint.port, &(covey_endpoint){0}));
    CHECK_OK(finish_dial(&both));
    end(&both);
}

static void a_silent_address_before_the_live_one_costs_little(void)
{
    pair both = make_pair("right", false, false);
    covey_endpoint *endpoint = &both.dial.endpoint;
    if (covey_address_is_ipv4(endpoint->addresses)) {
        /* Sorting puts an address of no interface, such as 127.0.0.2, before this host's own. */
        endpoint->addresses[endpoint->count] = endpoint->addresses[0];
        endpoint->addresses[endpoint->count++].bytes[15] = 2;
        struct sockaddr_storage address;
        const socklen_t length = covey_address_to_socket(&endpoint->addresses[1], endpoint->port, &address);
        const int silent = socket(AF_INET, SOCK_STREAM, 0);
        CHECK(bind(silent, (const struct sockaddr *)&address, length) == 0 && listen(silent, 1) == 0);
        CHECK_OK(dial(&both));
        CHECK(poll(&(struct pollfd){silent, POLLIN, 0}, 1, 0) == 1);
        close(silent);
    }
    end(&both);
}

static void silent_and_babbling_strangers_keep_nobody_out(void)
{
    enum { STRANGERS = 200 };
    pair both = make_pair("right", false, false);
    int strangers[STRANGERS];
    uint32_t seed = 1;
    for (int index = 0; index < STRANGERS; index++) {
        strangers[index] = connect_plainly(&both.dial.endpoint);
        uint8_t noise[160];
        for (size_t byte = 0; byte < sizeof noise; byte++) {
            noise[byte] = (uint8_t)((seed = seed * 1664525 + 1013904223) >> 24);
        }
        if (index % 10 == 0) {
            memcpy(noise, &(covey_opening){"Covey\r\n", COVEY_NETWORK_VERSION, 0, {0}}, 16);
        }
        send(strangers[index], noise, index % 5 == 0 ? seed % sizeof noise : 0, MSG_NOSIGNAL);
        serve(&both, 0);
    }
    CHECK_OK(dial(&both));
    for (int index = 0; index < STRANGERS; index++) {
        close(strangers[index]);
    }
    end(&both);
}

static void lists_choose_names_by_prefix_or_exactly(void)
{
    CHECK(covey_name_is_chosen("", "eth0") && covey_name_is_chosen(" , ", "eth0") &&
          covey_name_is_chosen("ib,, eth ", "eth0"));
    CHECK(!covey_name_is_chosen("ib", "eth0") && !covey_name_is_chosen("=eth", "eth0") &&
          covey_name_is_chosen("=ib0,eth0", "eth0"));
    CHECK(!covey_name_is_chosen("^lo,eth", "eth0") && covey_name_is_chosen("^=eth", "eth0"));
    CHECK(covey_name_is_chosen("=eth0:1", "eth0:1") && !covey_name_is_chosen("eth0:1", "eth0"));
    CHECK(covey_port_is_chosen("=mlx5_0:2,mlx5_1", "mlx5_0", 2) &&
          covey_port_is_chosen("=mlx5_0:2,mlx5_1", "mlx5_1", 1));
    CHECK(!covey_port_is_chosen("=mlx5_0:2", "mlx5_0", 1) && covey_port_is_chosen("mlx5:2", "mlx5_0", COVEY_ANY_PORT));
    CHECK(covey_port_is_chosen("mlx5_0::2", "mlx5_0", 1) && !covey_port_is_chosen("^mlx5_0:", "mlx5_0", 1));
    CHECK(!covey_port_is_chosen("^mlx5_0:2", "mlx5_0", 2) && covey_port_is_chosen("^mlx5_0:2", "mlx5_0", 1));
    CHECK(covey_port_is_chosen("^mlx5_0:2", "mlx5_0", COVEY_ANY_PORT));
    CHECK_ERROR(covey_endpoint_of_host("=no such", &(covey_endpoint){0}), COVEY_ERROR_UNAVAILABLE, "this host has: lo");
}

/* RFC 4231's second case. HMAC pads a short key with zeroes. */
static void proofs_are_hmac_sha256(void)
{
    const covey_digest found = covey_digest_keyed(&(covey_digest){"Jefe"}, "what do ya want for nothing?", 28);
    CHECK(memcmp(found.bytes, "\x5b\xdc\xc1\x46\xbf\x60\x75\x4e\x6a\x04\x24\x26\x08\x95\x75\xc7", 16) == 0);
}

int main(void)
{
    check_timeout(60);
    CHECK_RUN(proofs_are_hmac_sha256);
    CHECK_RUN(lists_choose_names_by_prefix_or_exactly);
    CHECK_RUN(a_stream_arrives_whole_and_under_tls_unreadable);
    CHECK_RUN(another_secret_number_or_tls_setting_is_refused_by_name);
    CHECK_RUN(only_a_patient_dial_waits_for_its_listener);
    CHECK_RUN(a_silent_address_before_the_live_one_costs_little);
    CHECK_RUN(silent_and_babbling_strangers_keep_nobody_out);
}
