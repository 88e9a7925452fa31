/* Routing on host memory, through the C interface, with buffers of their exact sizes. The acceptance tests have the
 * random cases. */
#include "check.h"
#include "covey_models.h"

#define REFUSED(call, part) CHECK_ERROR(call, COVEY_ERROR_ARGUMENT, part)

enum { RANKS = 3 };

static void refuse_all_to_alls(covey_comm *comm)
{
    int32_t in[4] = {0};
    int32_t out[4];
    int64_t sent[RANKS] = {0};
    int64_t got[RANKS];
    REFUSED(covey_all_to_all_dynamic(comm, NULL, 4, sent, out, 4, got, 1, COVEY_INT32, NULL), "input is NULL");
    REFUSED(covey_all_to_all_dynamic(comm, in, 4, NULL, out, 4, got, 1, COVEY_INT32, NULL), "send_counts is NULL");
    REFUSED(covey_all_to_all_dynamic(comm, in, 4, sent, out, 4, NULL, 1, COVEY_INT32, NULL), "recv_counts is NULL");
    REFUSED(covey_all_to_all_dynamic(comm, in, 4, sent, (char *)out + 1, 3, got, 1, COVEY_INT32, NULL), "aligned");
    REFUSED(covey_all_to_all_dynamic(comm, in, 4, sent, in, 4, got, 1, COVEY_INT32, NULL), "overlap");
    REFUSED(covey_all_to_all_dynamic(comm, in, 4, sent, out, 4, got, 1, (covey_type)17, NULL), "covey_type");
    REFUSED(covey_all_to_all_dynamic(comm, in, 4, sent, out, UINT64_C(1) << 31, got, 1, COVEY_INT32, NULL), "2^31");
    REFUSED(covey_all_to_all_dynamic(comm, in, 4, sent, out, 4, got, UINT64_MAX, COVEY_INT32, NULL), "too large");
}

/* Rank r sends r rows to each, so rank 0 has no input. */
static void exchange_rows(covey_comm *comm, void *context)
{
    (void)context;
    refuse_all_to_alls(comm);
    const int rank = covey_comm_rank(comm);
    const int64_t sent[RANKS] = {rank, rank, rank};
    int16_t in[2 * RANKS];
    int16_t out[3];
    int64_t got[RANKS];
    for (int row = 0; row < 2 * RANKS; row++) {
        in[row] = (int16_t)(10 * rank + row);
    }
    CHECK_OK(covey_all_to_all_dynamic(comm, rank == 0 ? NULL : in, (uint64_t)rank * RANKS, sent, out, 3, got, 1,
                                      COVEY_INT16, NULL));
    CHECK(got[0] == 0 && got[1] == 1 && got[2] == 2);
    CHECK(out[0] == 10 + rank && out[1] == 20 + 2 * rank && out[2] == 21 + 2 * rank);
}

static void an_all_to_all_follows_refused_ones(void)
{
    check_comms(CHECK_THREADS, RANKS, NULL, exchange_rows, NULL);
}

/* Each token goes to both experts of the next rank, and to one of its own rank's. */
static void route_tokens(covey_comm *comm, void *context)
{
    enum { TOKENS = 2, TOP_K = 3, HIDDEN = 1027, ROWS = TOKENS * TOP_K };
    (void)context;
    const int rank = covey_comm_rank(comm);
    const int next = 2 * ((rank + 1) % RANKS);
    const int32_t experts[ROWS] = {next, 2 * rank, next + 1, next + 1, next, 2 * rank};
    const float weights[ROWS] = {1, 2, 4, 8, 16, 32};
    float tokens[TOKENS * HIDDEN];
    float received[ROWS * HIDDEN];
    float returned[TOKENS * HIDDEN];
    int32_t rows[RANKS * ROWS];
    int32_t counts[2];
    for (int at = 0; at < TOKENS * HIDDEN; at++) {
        tokens[at] = (float)(RANKS * at + rank);
    }
    covey_routing routing = COVEY_ROUTING_INIT;
    routing.experts = experts;
    routing.rows = rows;
    routing.tokens = routing.max_tokens = TOKENS;
    routing.capacity = ROWS;
    routing.top_k = TOP_K;
    routing.expert_count = 2 * RANKS;
    CHECK_OK(covey_dispatch(comm, tokens, received, counts, HIDDEN, COVEY_FLOAT32, &routing, NULL, NULL));
    CHECK(counts[0] == 4 && counts[1] == 2);
    CHECK_OK(
        covey_combine(comm, received, returned, weights, HIDDEN, COVEY_FLOAT32, COVEY_FLOAT32, &routing, NULL, NULL));
    for (int at = 0; at < TOKENS * HIDDEN; at++) {
        CHECK(returned[at] == tokens[at] * (at < HIDDEN ? 7.0F : 56.0F));
    }
}

static void tokens_return_weighted(void)
{
    check_comms(CHECK_THREADS, RANKS, NULL, route_tokens, NULL);
}

int main(void)
{
    check_timeout(60);
    CHECK_RUN(an_all_to_all_follows_refused_ones);
    CHECK_RUN(tokens_return_weighted);
}
