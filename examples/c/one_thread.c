/* One thread drives four ranks, with no launcher. Each call returns a request, so that none blocks the others.
 *
 *     cc one_thread.c $(pkg-config --cflags --libs covey) -o one_thread
 *     ./one_thread
 */
#include <covey.h>
#include <stdio.h>
#include <stdlib.h>

enum { RANKS = 4 };

static void check(covey_status status)
{
    if (status != COVEY_OK) {
        fprintf(stderr, "%s\n", covey_error_message());
        exit(EXIT_FAILURE);
    }
}

int main(void)
{
    covey_comm *comms[RANKS];
    check(covey_comm_create_all(RANKS, NULL, NULL, comms));

    int32_t squares[RANKS][RANKS];
    covey_request *requests[RANKS];
    for (int rank = 0; rank < RANKS; rank++) {
        covey_options options = COVEY_OPTIONS_INIT;
        options.request = &requests[rank];
        squares[rank][rank] = rank * rank;
        check(covey_all_gather(comms[rank], &squares[rank][rank], squares[rank], 1, COVEY_INT32, &options));
    }
    for (int rank = 0; rank < RANKS; rank++) {
        check(covey_request_wait(requests[rank]));
        covey_request_free(requests[rank]);
    }

    int wrong = 0;
    for (int rank = 0; rank < RANKS; rank++) {
        printf("rank %d has", rank);
        for (int peer = 0; peer < RANKS; peer++) {
            printf(" %d", squares[rank][peer]);
            wrong += squares[rank][peer] != peer * peer;
        }
        printf("\n");
        check(covey_comm_close(comms[rank]));
    }
    return wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}
