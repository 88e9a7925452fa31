/* The wrappers over Linux, and the worker thread. */
#include <fcntl.h>
#include <sys/resource.h>

#include "base/os.h"
#include "base/worker.h"
#include "check.h"

enum { BYTES = 1 << 20, TASKS = 1000 };

static struct {
    int descriptor;
    void *memory;
    uint64_t process;
} parent;

static void inherit_nothing(int rank, int size, void *context)
{
    (void)rank, (void)size, (void)context;
    CHECK(fcntl(parent.descriptor, F_GETFD) < 0);
    CHECK(covey_process_id() != parent.process && covey_process_id() != 0);
}

static void a_forked_child_inherits_nothing(void)
{
    parent.process = covey_process_id();
    CHECK_OK(covey_shared_memory_create("test", BYTES, &parent.descriptor));
    CHECK_OK(covey_shared_memory_map(parent.descriptor, BYTES, &parent.memory));
    check_ranks(CHECK_PROCESSES, 2, inherit_nothing, NULL);
    CHECK_EQUAL(((char *)parent.memory)[BYTES - 1], 0);
    CHECK(covey_process_id() == parent.process);
    covey_shared_memory_unmap(parent.memory, BYTES);
    covey_descriptor_close(parent.descriptor);
}

static void create_in_odd_process(int rank, int size, void *context)
{
    (void)rank, (void)size, (void)context;
    int descriptor;
    close(STDIN_FILENO);
    CHECK_OK(covey_shared_memory_create("test", BYTES, &descriptor));
    CHECK(descriptor > STDERR_FILENO && fcntl(STDIN_FILENO, F_GETFD) < 0);
    CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){1 << 30, 1 << 30}) == 0);
    CHECK_ERROR(covey_shared_memory_create("test", (size_t)2 << 30, &descriptor), COVEY_ERROR_MEMORY, "ulimit -f");
}

static void shared_memory_avoids_standard_streams_and_signals(void)
{
    check_ranks(CHECK_PROCESSES, 1, create_in_odd_process, NULL);
}

static void deadlines_saturate(void)
{
    CHECK(covey_deadline(COVEY_NEVER - 1) == COVEY_NEVER);
    const uint64_t deadline = covey_deadline(COVEY_MILLISECOND);
    covey_sleep(COVEY_MILLISECOND);
    CHECK(covey_now() >= deadline);
}

static _Atomic uint32_t gate;
static int numbers[TASKS];
static int tasks_done;

static void run_task(void *argument)
{
    while (atomic_load(&gate) == 0) {
        covey_futex_wait(&gate, 0, COVEY_NEVER);
    }
    sigset_t mask;
    pthread_sigmask(SIG_SETMASK, NULL, &mask);
    CHECK(covey_thread_is_ours() && sigismember(&mask, SIGINT));
    CHECK_EQUAL((int *)argument - numbers, tasks_done++);
}

static void a_worker_runs_every_task_in_order(void)
{
    covey_worker *worker;
    CHECK_OK(covey_worker_create("a name longer than the kernel takes", &worker));
    CHECK(covey_worker_is_idle(worker) && !covey_thread_is_ours());
    CHECK_OK(covey_worker_submit(worker, run_task, &numbers[0]));
    CHECK(!covey_worker_is_idle(worker));
    atomic_store(&gate, 1);
    covey_futex_wake(&gate);
    while (!covey_worker_is_idle(worker)) {
        check_sleep(0.001);
    }
    CHECK_EQUAL(tasks_done, 1);
    for (int index = 1; index < TASKS; index++) {
        CHECK_OK(covey_worker_submit(worker, run_task, &numbers[index]));
    }
    covey_worker_destroy(worker);
    CHECK_EQUAL(tasks_done, TASKS);
}

int main(void)
{
    check_timeout(30);
    CHECK_RUN(a_forked_child_inherits_nothing);
    CHECK_RUN(shared_memory_avoids_standard_streams_and_signals);
    CHECK_RUN(deadlines_saturate);
    CHECK_RUN(a_worker_runs_every_task_in_order);
}
