/* Even with the secret, a process of another user is neither admitted nor trusted. */
#include <sys/socket.h>
#include <sys/un.h>

#include "bootstrap/wire.h"
#include "bootstrap_check.h"

#define NOBODY 65534

/* Skips the check that a rank makes of rank 0, so that rank 0's own is what is tested. */
static void knock(const covey_rendezvous *rendezvous)
{
    const covey_digest key = covey_rendezvous_place(rendezvous).key;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    covey_socket_name(key, address.sun_path + 1);
    const int connection = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    CHECK(connect(connection, (struct sockaddr *)&address,
                  offsetof(struct sockaddr_un, sun_path) + COVEY_SOCKET_NAME_BYTES) == 0);
    const covey_hello hello = {.proof = covey_digest_with(key, COVEY_WIRE_HELLO_PROOF), .rank = 1, .size = 2};
    covey_socket_send(connection, &hello, sizeof hello, -1);
    covey_socket_wait(connection, JOIN_PATIENCE);
    char byte;
    CHECK_EQUAL(covey_socket_receive(connection, &byte, 1, NULL), COVEY_SOCKET_CLOSED);
}

static void join_after_another_user(int rank, int size, void *id)
{
    const covey_rendezvous rendezvous = rendezvous_of(id, rank, size);
    if (rank == 1) {
        covey_descriptor_close(connect_to(&rendezvous));
        if (seteuid(NOBODY) != 0) {
            check_skip("becoming another user needs root");
        }
        join_fails(&rendezvous, JOIN_PATIENCE, COVEY_ERROR_SYSTEM, "same user");
        knock(&rendezvous);
        CHECK(seteuid(0) == 0);
        prctl(PR_SET_DUMPABLE, 1); /* for the leak checker */
    }
    join_succeeds(&rendezvous, 0);
}

int main(void)
{
    check_timeout(60);
    if (geteuid() != 0) {
        check_skip("becoming another user needs root");
    }
    unsetenv("COVEY_RUNTIME_DIR");
    covey_unique_id id;
    CHECK_OK(covey_bootstrap_unique_id(&id));
    check_ranks(CHECK_PROCESSES, 2, join_after_another_user, &id);
}
