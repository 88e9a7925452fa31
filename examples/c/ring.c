/* Passes a message to the next rank. In a group, the send and the receive cannot wait for each other.
 *
 *     cc ring.c $(pkg-config --cflags --libs covey) -o ring
 *     covey run -n 4 ./ring
 */
#include <covey.h>
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 1 << 20, TAG = 7 };

static int32_t outgoing[COUNT];
static int32_t incoming[COUNT];

static void check(covey_status status)
{
    if (status != COVEY_OK) {
        fprintf(stderr, "%s\n", covey_error_message());
        exit(EXIT_FAILURE);
    }
}

int main(void)
{
    covey_config config = COVEY_CONFIG_INIT;
    config.name = "ring";
    config.timeout = 30;
    covey_comm *comm = NULL;
    check(covey_comm_create_from_environment(&config, &comm));
    const int rank = covey_comm_rank(comm);
    const int size = covey_comm_size(comm);
    const int previous = (rank + size - 1) % size;

    for (int i = 0; i < COUNT; i++) {
        outgoing[i] = rank + i;
    }
    check(covey_group_begin());
    check(covey_send(comm, outgoing, COUNT, COVEY_INT32, (rank + 1) % size, TAG, NULL));
    check(covey_recv(comm, incoming, COUNT, COVEY_INT32, previous, TAG, NULL));
    check(covey_group_end(NULL));
    check(covey_comm_close(comm));

    printf("rank %d of %d heard from rank %d\n", rank, size, incoming[0]);
    return incoming[COUNT - 1] == previous + COUNT - 1 ? EXIT_SUCCESS : EXIT_FAILURE;
}
