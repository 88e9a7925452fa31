/* Plugins that a program registers: their tables, their lifetimes, and answers that only C can give. */
#include "base/os.h"
#include "check.h"
#include "covey_plugin.h"

enum { COUNT = 300 };

typedef struct tally {
    _Atomic int starts, stops, inside, events, questions;
    _Atomic uint32_t kinds;
    const char *start_failure, *provide_failure;
    covey_tuner_answer answer;
} tally;

static _Atomic int warnings;

static int count_warning(covey_log_level level, const char *line, void *context)
{
    warnings += level == COVEY_LOG_WARN && strstr(line, context) != NULL;
    return 1;
}

static const char *start(const covey_plugin_host *host, void **context)
{
    tally *self = *context;
    CHECK_EQUAL(host->version, covey_version());
    CHECK_STRING(host->type_name(COVEY_INT8), "int8");
    self->starts++;
    return self->start_failure;
}

static void stop(void *context)
{
    tally *self = context;
    CHECK_EQUAL(self->inside, 0);
    self->stops++;
}

static void on_event(const covey_profiler_event *event, void *context)
{
    tally *self = context;
    self->inside++;
    CHECK(self->starts == 1 && self->stops == 0);
    CHECK_ERROR(covey_plugin_unregister("probe"), COVEY_ERROR_STATE, "inside a plugin");
    self->kinds |= event->kind;
    self->events++;
    self->inside--;
}

static const char *choose(void *context, const covey_tuner_question *question, covey_tuner_answer *answer)
{
    tally *self = context;
    CHECK_STRING(question->collective, "all_reduce");
    CHECK(question->bytes == COUNT * sizeof(int32_t) && question->type == COVEY_INT32 && question->ranks == 2);
    CHECK_EQUAL(answer->candidate, -1);
    self->questions++;
    *answer = self->answer;
    return NULL;
}

static const char *choose_slowly(void *context, const covey_tuner_question *question, covey_tuner_answer *answer)
{
    (void)question, (void)answer;
    tally *self = context;
    self->inside++;
    self->questions++;
    while (covey_plugin_name(0) != NULL) { /* until another thread is unregistering it */
        covey_sleep(COVEY_MILLISECOND);
    }
    covey_sleep(20 * COVEY_MILLISECOND);
    self->inside--;
    return NULL;
}

static const char *provide(void *context, covey_setting_callback set, void *settings)
{
    set(settings, "max_blocks", "7");
    return ((tally *)context)->provide_failure;
}

static const covey_tuner tuner = {.size = sizeof tuner, .choose = choose};
static const covey_settings_provider provider = {sizeof provider, provide};

static covey_plugin plugin_of(const char *name, tally *context)
{
    return (covey_plugin){.size = sizeof(covey_plugin),
                          .abi = COVEY_PLUGIN_ABI,
                          .name = name,
                          .context = context,
                          .start = start,
                          .stop = stop};
}

static void sum_thrice(covey_comm *comm, void *context)
{
    (void)context;
    for (int round = 0; round < 3; round++) {
        int32_t values[COUNT];
        for (int index = 0; index < COUNT; index++) {
            values[index] = index * (covey_comm_rank(comm) + 1) + round;
        }
        CHECK_OK(covey_all_reduce(comm, values, values, COUNT, COVEY_INT32, COVEY_SUM, NULL));
        for (int index = 0; index < COUNT; index++) {
            CHECK_EQUAL(values[index], 3 * index + 2 * round);
        }
    }
}

static covey_setting_source source_of_blocks(void)
{
    char value[32];
    covey_setting_source source = COVEY_SETTING_DEFAULT;
    CHECK_OK(covey_setting_get("max_blocks", value, sizeof value, &source));
    return source;
}

static void a_bad_table_is_refused_before_it_starts(void)
{
    tally seen = {0};
    covey_plugin plugin = plugin_of("probe", &seen);
    CHECK_ERROR(covey_plugin_register(NULL), COVEY_ERROR_ARGUMENT, "needs a table");
    CHECK_ERROR(covey_plugin_register(&plugin), COVEY_ERROR_ARGUMENT, "'probe' lacks a profiler, a tuner");
    plugin.transport = &(covey_transport_provider){.size = sizeof(covey_transport_provider)};
    CHECK_ERROR(covey_plugin_register(&plugin), COVEY_ERROR_ARGUMENT, "its transport's");
    plugin.tuner = &(covey_tuner){.choose = choose};
    CHECK_ERROR(covey_plugin_register(&plugin), COVEY_ERROR_ARGUMENT, "each table's size");
    plugin.abi++;
    CHECK_ERROR(covey_plugin_register(&plugin), COVEY_ERROR_UNAVAILABLE, "update Covey");
    CHECK_ERROR(covey_plugin_unregister("probe"), COVEY_ERROR_ARGUMENT, "'probe'");
    CHECK(seen.starts == 0 && covey_plugin_name(0) == NULL);
}

static void a_failed_start_leaves_nothing_and_frees_the_name(void)
{
    tally seen = {.start_failure = "no licence"};
    covey_plugin plugin = plugin_of("probe", &seen);
    plugin.settings = &provider;
    CHECK_ERROR(covey_plugin_register(&plugin), COVEY_ERROR_UNAVAILABLE, "'probe' failed to start: no licence");
    CHECK_EQUAL(seen.stops, 0);
    seen = (tally){.provide_failure = "no file"};
    CHECK_ERROR(covey_plugin_register(&plugin), COVEY_ERROR_UNAVAILABLE, "no file");
    CHECK(seen.stops == 1 && source_of_blocks() == COVEY_SETTING_DEFAULT);
    seen = (tally){0};
    CHECK_OK(covey_plugin_register(&plugin));
    CHECK_ERROR(covey_plugin_register(&plugin), COVEY_ERROR_ARGUMENT, "running already");
    CHECK_STRING(covey_plugin_name(0), "probe");
    CHECK_EQUAL(source_of_blocks(), COVEY_SETTING_PLUGIN);
    CHECK_OK(covey_plugin_unregister("probe"));
    CHECK(seen.starts == 1 && seen.stops == 1 && source_of_blocks() == COVEY_SETTING_DEFAULT);
}

/* Each is allocated at its exact size, so that a sanitizer sees a read beyond it. */
static void tables_of_an_earlier_or_a_later_release_work(void)
{
    const size_t sizes[] = {offsetof(covey_plugin, settings), sizeof(covey_plugin) + 64};
    for (int is_later = 0; is_later < 2; is_later++) {
        tally seen = {.answer.candidate = -1};
        covey_plugin whole = plugin_of("probe", &seen);
        whole.size = sizes[is_later];
        whole.tuner = &tuner;
        whole.settings = &provider;
        void *table = malloc(whole.size);
        CHECK(table != NULL);
        memset(table, 0xff, whole.size);
        memcpy(table, &whole, is_later ? sizeof whole : whole.size);
        CHECK_OK(covey_plugin_register(table));
        free(table);
        check_comms(CHECK_THREADS, 2, NULL, sum_thrice, NULL);
        CHECK_EQUAL(seen.questions, 2); /* once for each rank */
        CHECK_EQUAL(source_of_blocks(), is_later ? COVEY_SETTING_PLUGIN : COVEY_SETTING_DEFAULT);
        CHECK_OK(covey_plugin_unregister("probe"));
    }
}

static void two_profilers_each_get_their_own_events(void)
{
    static const uint32_t masks[] = {COVEY_EVENT_CALL_END, COVEY_EVENT_COMM_CREATED | COVEY_EVENT_COMM_CLOSED};
    static const char *const names[] = {"probe", "other"};
    tally seen[2] = {0};
    for (int index = 0; index < 2; index++) {
        covey_plugin plugin = plugin_of(names[index], &seen[index]);
        plugin.profiler = &(covey_profiler){sizeof(covey_profiler), masks[index], on_event, NULL};
        CHECK_OK(covey_plugin_register(&plugin));
    }
    check_comms(CHECK_THREADS, 2, NULL, sum_thrice, NULL);
    CHECK_OK(covey_plugin_unregister("probe"));
    check_comms(CHECK_THREADS, 2, NULL, sum_thrice, NULL);
    CHECK_OK(covey_plugin_unregister("other"));
    CHECK(seen[0].kinds == masks[0] && seen[1].kinds == masks[1]);
    CHECK_EQUAL(seen[0].events, 2 * 3);
    CHECK_EQUAL(seen[1].events, 2 * 2 * 2);
}

static void an_answer_out_of_range_is_ignored_with_one_warning(void)
{
    static const covey_tuner_answer answers[] = {{.candidate = 5}, {.candidate = -2},  {.lanes = 2},
                                                 {.lanes = -1},    {.chunk_bytes = 1}, {.chunk_bytes = 1 << 30}};
    covey_log_redirect(count_warning, "tuner 'probe'");
    for (size_t index = 0; index < sizeof answers / sizeof *answers; index++) {
        setenv("COVEY_PRETEND_HOSTS", index == 0 ? "0,0" : "0,1", 1);
        tally seen = {.answer = answers[index]};
        covey_plugin plugin = plugin_of("probe", &seen);
        plugin.tuner = &tuner;
        CHECK_OK(covey_plugin_register(&plugin));
        check_comms(CHECK_THREADS, 2, NULL, sum_thrice, NULL);
        CHECK_OK(covey_plugin_unregister("probe"));
        CHECK_EQUAL(atomic_exchange(&warnings, 0), 1);
    }
    unsetenv("COVEY_PRETEND_HOSTS");
    covey_log_redirect(NULL, NULL);
}

static void unregister_on_rank_0(covey_comm *comm, void *context)
{
    const tally *seen = context;
    if (covey_comm_rank(comm) == 0) {
        while (seen->questions == 0) {
            covey_sleep(COVEY_MILLISECOND);
        }
        CHECK_OK(covey_plugin_unregister("probe"));
    }
    sum_thrice(comm, NULL);
}

static void unregistering_waits_for_a_call_and_the_communicator_goes_on(void)
{
    tally seen = {0};
    covey_plugin plugin = plugin_of("probe", &seen);
    plugin.tuner = &(covey_tuner){.size = sizeof(covey_tuner), .choose = choose_slowly};
    CHECK_OK(covey_plugin_register(&plugin));
    check_comms(CHECK_THREADS, 2, NULL, unregister_on_rank_0, &seen);
    CHECK(seen.questions == 1 && seen.stops == 1);
}

static void a_python_object_is_warned_of_once_where_there_is_no_python(void)
{
    covey_log_redirect(count_warning, "'module:Plugin'");
    setenv("COVEY_PLUGINS", "module:Plugin", 1);
    check_comms(CHECK_THREADS, 2, NULL, sum_thrice, NULL);
    unsetenv("COVEY_PLUGINS");
    covey_log_redirect(NULL, NULL);
    CHECK_EQUAL(atomic_exchange(&warnings, 0), 1);
}

int main(void)
{
    check_timeout(60);
    CHECK_RUN(a_bad_table_is_refused_before_it_starts);
    CHECK_RUN(a_failed_start_leaves_nothing_and_frees_the_name);
    CHECK_RUN(tables_of_an_earlier_or_a_later_release_work);
    CHECK_RUN(an_answer_out_of_range_is_ignored_with_one_warning);
    CHECK_RUN(unregistering_waits_for_a_call_and_the_communicator_goes_on);
    CHECK_RUN(two_profilers_each_get_their_own_events);
    CHECK_RUN(a_python_object_is_warned_of_once_where_there_is_no_python);
}
