/* What every transport must do, checked through its table alone. A new transport adds a row to `subjects`. */
#include <sched.h>

#include "collective/host_site.h"
#include "collective_host_check.h"
#include "transport/shared_memory.h"

enum { SIZE = 3 };

typedef struct subject {
    size_t (*area_bytes)(int size);
    covey_status (*open)(const covey_transport_site *site, void *area, covey_transport **transport);
} subject;

static const subject subjects[] = {{covey_shared_transport_bytes, covey_shared_transport_open}};

typedef struct session {
    const subject *tested;
    void *area;
    void (*body)(covey_comm *comm, covey_transport *transport);
} session;

static void run_session(covey_comm *comm, void *context)
{
    const session *given = context;
    covey_transport *transport = NULL;
    const covey_transport_site site = covey_host_site(comm);
    CHECK_OK(given->tested->open(&site, given->area, &transport));
    CHECK_EQUAL(transport->ops->size, sizeof(covey_transport_ops));
    given->body(comm, transport);
    transport->ops->close(transport);
}

static void on_each_transport(void (*body)(covey_comm *comm, covey_transport *transport))
{
    for (size_t index = 0; index < 2 * COUNT_OF(subjects); index++) {
        const subject *tested = &subjects[index / 2];
        session given = {tested, check_shared(tested->area_bytes(SIZE)), body};
        check_comms(index % 2 == 0 ? CHECK_PROCESSES : CHECK_THREADS, SIZE, NULL, run_session, &given);
        munmap(given.area, tested->area_bytes(SIZE));
    }
}

static size_t frame_words(const covey_transport *transport, int round)
{
    const size_t most = transport->most_payload / sizeof(uint32_t);
    return round % 5 == 0 ? most : (size_t)round * 37 % (round % 2 == 0 ? 80 : most);
}

static covey_status try_send(covey_transport *transport, int rank, int peer, int round)
{
    const size_t count = frame_words(transport, round);
    uint32_t *words = new_words(count, rank, round);
    const covey_frame frame = {{(uint64_t)round, (uint64_t)rank, (uint64_t)peer, UINT64_MAX}, words, 4 * count};
    const covey_status status = transport->ops->send(transport, peer, &frame);
    CHECK(status == COVEY_OK || status == COVEY_IN_PROGRESS);
    free(words);
    return status;
}

static covey_status try_receive(covey_transport *transport, int rank, int peer, int round)
{
    covey_frame frame;
    COVEY_TRY(transport->ops->receive(transport, peer, &frame));
    CHECK_OK(transport->ops->receive(transport, peer, &frame)); /* it stays until it is released */
    const uint64_t header[4] = {(uint64_t)round, (uint64_t)peer, (uint64_t)rank, UINT64_MAX};
    CHECK(memcmp(frame.header, header, sizeof header) == 0);
    CHECK_EQUAL(frame.bytes, 4 * frame_words(transport, round));
    check_words(frame.payload, frame.bytes / 4, peer, 0, round);
    transport->ops->release(transport, peer);
    return COVEY_OK;
}

static void stream_between_all(covey_comm *comm, covey_transport *transport)
{
    enum { FRAMES = 200 };
    const int rank = covey_comm_rank(comm);
    int sent[SIZE] = {0};
    int received[SIZE] = {0};
    for (int finished = 0; finished < SIZE; sched_yield()) {
        finished = 0;
        for (int peer = 0; peer < SIZE; peer++) {
            while (sent[peer] < FRAMES && try_send(transport, rank, peer, sent[peer]) == COVEY_OK) {
                sent[peer]++;
            }
            while (try_receive(transport, rank, peer, received[peer]) == COVEY_OK) {
                received[peer]++;
            }
            finished += sent[peer] == FRAMES && received[peer] == FRAMES;
        }
    }
}

static void frames_arrive_whole_and_in_order(void)
{
    on_each_transport(stream_between_all);
}

static void fill_a_channel(covey_comm *comm, covey_transport *transport)
{
    const int rank = covey_comm_rank(comm);
    const covey_frame too_long = {.payload = "", .bytes = transport->most_payload + 1};
    CHECK_STATUS(transport->ops->send(transport, 0, &too_long), COVEY_ERROR_ARGUMENT);
    int frames = 0;
    while (rank == 2 && try_send(transport, rank, 0, frames) == COVEY_OK) {
        frames++;
    }
    CHECK_OK(covey_broadcast(comm, &frames, &frames, 1, COVEY_INT32, 2, NULL));
    CHECK(frames > 0);
    for (int round = 0; rank == 0 && round < frames;) {
        round += try_receive(transport, rank, 2, round) == COVEY_OK;
    }
    CHECK_STATUS(try_receive(transport, rank, 2, frames), COVEY_IN_PROGRESS);
    CHECK_EQUAL(transport->ops->next_sender(transport, 0), rank == 0 ? 2 : -1);
    CHECK_EQUAL(transport->ops->next_sender(transport, SIZE), -1);
    CHECK_OK(covey_barrier(comm, NULL));
    while (rank == 2 && try_send(transport, rank, 0, frames) != COVEY_OK) {
    }
}

static void a_full_channel_refuses_and_loses_nothing(void)
{
    on_each_transport(fill_a_channel);
}

static void put_and_get(covey_comm *comm, covey_transport *transport)
{
    const covey_transport_ops *ops = transport->ops;
    const size_t count = 10007;
    const size_t bytes = count * sizeof(uint32_t);
    const int rank = covey_comm_rank(comm);
    const int next = (rank + 1) % SIZE;
    const int previous = (rank + SIZE - 1) % SIZE;
    covey_window *window = NULL;
    CHECK_OK(covey_window_allocate(comm, bytes + 8, COVEY_DEVICE_HOST, &window));
    uint32_t *local = covey_window_local(window);
    uint64_t references[SIZE];
    references[rank] = ops->reference(transport, local, bytes + 8);
    CHECK_OK(covey_all_gather(comm, &references[rank], references, 1, COVEY_UINT64, NULL));
    CHECK(ops->reaches(transport, next, references[next]) && !ops->reaches(transport, next, 0));

    uint32_t *words = new_words(count, rank, 0);
    for (int round = 0; round < 2; round++) {
        const uint32_t flags = round == 0 ? 0 : COVEY_TRANSFER_STREAMED;
        fill_words(words, count, rank, round);
        CHECK_OK(ops->put(transport, next, references[next] + 4, words, bytes, flags));
        CHECK_OK(covey_barrier(comm, NULL));
        check_words(local + 1, count, previous, 0, round);
        CHECK(local[0] == 0 && local[count + 1] == 0);
        CHECK_OK(ops->get(transport, previous, references[previous] + 4, words, bytes, flags));
        check_words(words, count, next, 0, round);
        CHECK_OK(covey_barrier(comm, NULL));
    }

    CHECK_OK(rank == 0 ? covey_comm_abort(comm) : COVEY_OK);
    CHECK_STATUS(await_failure(comm), COVEY_ERROR_ABORTED);
    ops->quiesce(transport);
    CHECK_STATUS(ops->put(transport, next, references[next], words, bytes, 0), COVEY_ERROR_ABORTED);
    CHECK_EQUAL(local[0], 0);
    free(words);
}

static void puts_and_gets_move_exactly_their_bytes_until_a_failure(void)
{
    on_each_transport(put_and_get);
}

int main(void)
{
    check_timeout(60);
    setenv("COVEY_LOG", "off", 1);
    CHECK_RUN(frames_arrive_whole_and_in_order);
    CHECK_RUN(a_full_channel_refuses_and_loses_nothing);
    CHECK_RUN(puts_and_gets_move_exactly_their_bytes_until_a_failure);
}
