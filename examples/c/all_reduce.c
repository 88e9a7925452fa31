/* Sums an array over the ranks of any launcher.
 *
 *     cc all_reduce.c $(pkg-config --cflags --libs covey) -o all_reduce
 *     covey run -n 4 ./all_reduce
 */
#include <covey.h>
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 1000 };

static void check(covey_status status)
{
    if (status != COVEY_OK) {
        fprintf(stderr, "%s\n", covey_error_message());
        exit(EXIT_FAILURE);
    }
}

int main(void)
{
    covey_comm *comm = NULL;
    check(covey_comm_create_from_environment(NULL, &comm));
    const int rank = covey_comm_rank(comm);
    const int size = covey_comm_size(comm);

    float values[COUNT];
    for (int i = 0; i < COUNT; i++) {
        values[i] = (float)(rank + i);
    }
    check(covey_all_reduce(comm, values, values, COUNT, COVEY_FLOAT32, COVEY_SUM, NULL));
    check(covey_comm_close(comm));

    const int sum_of_ranks = size * (size - 1) / 2;
    printf("rank %d of %d: %g, %g, ... %g\n", rank, size, values[0], values[1], values[COUNT - 1]);
    return values[COUNT - 1] == (float)(sum_of_ranks + size * (COUNT - 1)) ? EXIT_SUCCESS : EXIT_FAILURE;
}
