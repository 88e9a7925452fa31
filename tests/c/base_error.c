/* Errors, the log, and the tables of types and ops. */
#include "base/log.h"
#include "base/types.h"
#include "check.h"

static void keeps_message_and_ranks(void)
{
    const int blamed[] = {1, 4, 5};
    CHECK_ERROR(covey_fail_ranks(COVEY_ERROR_TIMEOUT, blamed, 3, "late %d", 7), COVEY_ERROR_TIMEOUT, "late 7");
    int ranks[3] = {-1, -1, -1};
    CHECK_EQUAL(covey_error_ranks(ranks, 2), 3);
    CHECK(ranks[0] == 1 && ranks[1] == 4 && ranks[2] == -1);

    const covey_error saved = *covey_error_current();
    covey_fail(COVEY_ERROR_STATE, "while waiting: %s", covey_error_message());
    CHECK_STRING(covey_error_message(), "while waiting: late 7");
    CHECK_EQUAL(covey_error_ranks(NULL, 0), 0);
    CHECK_ERROR(covey_error_restore(&saved), COVEY_ERROR_TIMEOUT, "late 7");
    CHECK_EQUAL(covey_error_ranks(NULL, 0), 3);

    errno = EMFILE;
    CHECK_ERROR(covey_fail_errno("no socket"), COVEY_ERROR_SYSTEM, "ulimit -n");
}

static void fail_on_thread(int rank, int size, void *context)
{
    (void)size;
    (void)context;
    CHECK_STRING(covey_error_message(), "");
    covey_fail_ranks(COVEY_ERROR_STATE, &rank, 1, "thread %d", rank);
    check_sleep(0.01);
    CHECK_EQUAL(covey_error_current()->ranks[0], rank);
}

static void each_thread_has_its_own_error(void)
{
    covey_fail(COVEY_ERROR_STATE, "main");
    check_ranks(CHECK_THREADS, 4, fail_on_thread, NULL);
    CHECK_STRING(covey_error_message(), "main");
}

static void formats_runs_of_ranks_and_cuts_no_number(void)
{
    const int ranks[] = {0, 1, 2, 5, 100, 101, 900};
    char text[64];
    CHECK_STRING(covey_format_ranks(text, sizeof text, ranks + 3, 1), "rank 5");
    CHECK_STRING(covey_format_ranks(text, sizeof text, ranks, 7), "ranks 0-2, 5, 100-101, 900");
    CHECK_STRING(covey_format_ranks(text, 20, ranks, 7), "ranks 0-2, 5, ...");
}

static void logs_one_line_and_survives_a_broken_pipe(void)
{
    int ends[2];
    CHECK(pipe(ends) == 0);
    const int original = dup(STDERR_FILENO);
    dup2(ends[1], STDERR_FILENO);
    covey_log_set_level(COVEY_LOG_WARN);
    covey_log(COVEY_LOG_INFO, "hidden");
    covey_log(COVEY_LOG_WARN, "two\nlines");
    char line[256] = "";
    const ssize_t length = read(ends[0], line, sizeof line - 1);
    close(ends[0]);
    covey_log(COVEY_LOG_ERROR, "nobody reads this");
    dup2(original, STDERR_FILENO);
    CHECK(length > 0 && strstr(line, "hidden") == NULL);
    CHECK_CONTAINS(line, "warn: two lines\n");
}

static void describes_types_and_ops(void)
{
    CHECK_STRING(covey_type_name(COVEY_BOOL), "bool");
    CHECK_STRING(covey_op_name(COVEY_PREMUL_SUM), "premul_sum");
    CHECK_STRING(covey_status_name(COVEY_ERROR_PEER_LOST), "COVEY_ERROR_PEER_LOST");
    CHECK_EQUAL(covey_type_size(COVEY_COMPLEX128), 16);
    CHECK_EQUAL(covey_type_real(COVEY_COMPLEX64), COVEY_FLOAT32);
    CHECK(covey_op_supports(COVEY_AVG, COVEY_COMPLEX64) && !covey_op_supports(COVEY_XOR, COVEY_FLOAT16));
    CHECK(covey_type_size((covey_type)-1) == 0 && covey_type_name((covey_type)17) == NULL);
    CHECK(covey_op_name((covey_op)9) == NULL && !covey_op_supports(COVEY_SUM, (covey_type)17));
}

int main(void)
{
    check_timeout(30);
    CHECK_RUN(keeps_message_and_ranks);
    CHECK_RUN(each_thread_has_its_own_error);
    CHECK_RUN(formats_runs_of_ranks_and_cuts_no_number);
    CHECK_RUN(logs_one_line_and_survives_a_broken_pipe);
    CHECK_RUN(describes_types_and_ops);
}
