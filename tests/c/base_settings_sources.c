/* The order of precedence, and what all sources of settings have in common. */
#include "base/settings.h"
#include "covey_plugin.h"
#include "log_check.h"

static const char *provided[2];

static const char *provide(void *context, covey_setting_callback set, void *settings)
{
    (void)context;
    set(settings, provided[0], provided[1]);
    return NULL;
}

static const covey_settings_provider provider = {.size = sizeof provider, .provide = provide};
static const covey_plugin plugin = {
    .size = sizeof plugin, .abi = COVEY_PLUGIN_ABI, .name = "site", .settings = &provider};

/* `name` is in full. Returns the status of the step that looks at the value first. */
static covey_status give(covey_setting_source source, const char *name, const char *value)
{
    if (source == COVEY_SETTING_PROGRAM) {
        return covey_setting_set(name, value);
    }
    if (source == COVEY_SETTING_FILE) {
        char line[256];
        snprintf(line, sizeof line, "%s=%s\n", name, value);
        write_text("a.conf", line);
        COVEY_TRY(covey_setting_set("config_file", "a.conf"));
    } else if (source == COVEY_SETTING_PLUGIN) {
        provided[0] = name;
        provided[1] = value;
        COVEY_TRY(covey_plugin_register(&plugin));
    } else {
        setenv(name, value, 1);
    }
    covey_settings settings;
    return covey_settings_read(&settings);
}

static void take_back(covey_setting_source source, const char *name)
{
    if (source == COVEY_SETTING_PLUGIN) {
        CHECK_OK(covey_plugin_unregister("site"));
    } else if (source == COVEY_SETTING_ENVIRONMENT) {
        unsetenv(name);
    } else {
        CHECK_OK(covey_setting_set(source == COVEY_SETTING_FILE ? "config_file" : name, NULL));
    }
}

#define FOR_EACH_SOURCE(source) \
    for (covey_setting_source source = COVEY_SETTING_FILE; source <= COVEY_SETTING_PROGRAM; source++)

static void the_latest_source_wins_in_every_combination(void)
{
    static const char *const values[] = {"0", "1", "2", "3", "4"};
    static const char *const origins[] = {"default", "line 1 of a.conf", "plugin site", "environment", "program"};
    for (unsigned present = 0; present < 32; present += 2) {
        covey_setting_source latest = COVEY_SETTING_DEFAULT;
        for (covey_setting_source source = COVEY_SETTING_PROGRAM; source > COVEY_SETTING_DEFAULT; source--) {
            if (present >> source & 1) {
                CHECK_OK(give(source, "COVEY_MAX_BLOCKS", values[source]));
                latest = latest > source ? latest : source;
            }
        }
        CHECK_SETTING(" Max_Blocks ", values[latest], latest);
        covey_settings settings;
        CHECK_OK(covey_settings_read(&settings));
        CHECK_EQUAL(settings.max_blocks, latest);
        char origin[64];
        CHECK_OK(covey_setting_origin("covey_max_blocks", origin, sizeof origin));
        CHECK_STRING(origin, origins[latest]);
        FOR_EACH_SOURCE(source)
        {
            if (present >> source & 1) {
                take_back(source, "COVEY_MAX_BLOCKS");
            }
        }
    }
}

static void an_empty_value_restores_the_default(void)
{
    CHECK_OK(give(COVEY_SETTING_FILE, "COVEY_TIMEOUT", "3s"));
    CHECK_OK(give(COVEY_SETTING_ENVIRONMENT, "COVEY_TIMEOUT", ""));
    CHECK_SETTING("timeout", "10min", COVEY_SETTING_ENVIRONMENT);
    take_back(COVEY_SETTING_ENVIRONMENT, "COVEY_TIMEOUT");
    take_back(COVEY_SETTING_FILE, "COVEY_TIMEOUT");
}

static void every_source_reads_spellings_as_meant(void)
{
    static const char *const rows[][3] = {
        {"COVEY_GPU_STAGING", "64k", "64K"},
        {"COVEY_GPU_STAGING", " 1.5 GiB ", "1536M"},
        {"COVEY_GPU_STAGING", "1025", "1025"},
        {"COVEY_TIMEOUT", "30 S", "30s"},
        {"COVEY_TIMEOUT", "0.25", "250ms"},
        {"COVEY_TIMEOUT", "1.5h", "90min"},
        {"COVEY_TIMEOUT", "Never", "inf"},
        {"COVEY_TRANSPORT", " TCP", "tcp"},
        {"COVEY_TLS", "Yes", "on"},
        {"COVEY_VERBS_GID", "AUTO", "auto"},
        {"COVEY_VERBS_GID", "0x3", "3"},
        {"COVEY_KERNEL_PEERS", ", 1,, 2 ,", "1,2"},
        {"COVEY_CACHE_PATH", ":/a b:: /C :", "/a b:/C"},
        {"COVEY_SECRET", "hunter2", "(hidden)"},
    };
    FOR_EACH_SOURCE(source)
    {
        for (size_t index = 0; index < sizeof rows / sizeof *rows; index++) {
            CHECK_OK(give(source, rows[index][0], rows[index][1]));
            CHECK_SETTING(rows[index][0], rows[index][2], source);
            take_back(source, rows[index][0]);
        }
        CHECK_ERROR(give(source, "COVEY_TIMEOUT", "1,5"), COVEY_ERROR_ARGUMENT, "COVEY_TIMEOUT=\"1,5\" is not valid");
        CHECK_EQUAL(strstr(covey_error_message(), "plugin site: ") != NULL, source == COVEY_SETTING_PLUGIN);
        take_back(source, "COVEY_TIMEOUT");
    }
}

static void defaults_are_given_as_the_table_has_them(void)
{
    const char *name;
    const char *value;
    for (int index = 0; covey_setting_describe(index, &name, &value, NULL); index++) {
        if (getenv(name) == NULL) {
            CHECK_SETTING(name, value, COVEY_SETTING_DEFAULT);
        }
    }
}

static void an_unknown_name_is_answered_with_the_nearest(void)
{
    static const char *const rows[][2] = {
        {"TIMOUT", "TIMEOUT"},          {"covey_time_out", "TIMEOUT"}, {"tsl", "TLS"},
        {"max-blocks", "MAX_BLOCKS"},   {"plugin", "PLUGINS"},         {"log_level", "LOG"},
        {"SOCKET_IFNAME", "INTERFACE"}, {"staging", "GPU_STAGING"},    {"conf_file", "CONFIG_FILE"},
    };
    for (size_t index = 0; index < sizeof rows / sizeof *rows; index++) {
        CHECK_ERROR(covey_setting_set(rows[index][0], "1"), COVEY_ERROR_ARGUMENT, "the nearest is COVEY_");
        CHECK_STRING(strstr(covey_error_message(), " is COVEY_") + strlen(" is COVEY_"), rows[index][1]);
    }
    for (covey_setting_source source = COVEY_SETTING_FILE; source < COVEY_SETTING_PROGRAM; source++) {
        covey_settings settings;
        capture_stderr();
        const bool is_read =
            give(source, "COVEY_TIMOUT", "1") == COVEY_OK && covey_settings_read(&settings) == COVEY_OK;
        const char *log = captured();
        CHECK_CONTAINS(log, "COVEY_TIMOUT is no setting, and is ignored; the nearest is COVEY_TIMEOUT\n");
        CHECK(is_read && count_of(log, "\n") == 1);
        take_back(source, "COVEY_TIMOUT");
    }
}

static const char *log_of(covey_setting_source source, const char *name)
{
    capture_stderr();
    const covey_status status = give(source, name, "1");
    const char *log = captured();
    CHECK_OK(status);
    take_back(source, name);
    return log;
}

static void only_names_that_have_no_effect_get_a_warning(void)
{
    static const char *const quiet[] = {"COVEY_RANK", "COVEY_SIZE", "COVEY_ID", "COVEY_FILE_VERSION", "LIBCOVEY_LINK"};
    for (size_t index = 0; index < sizeof quiet / sizeof *quiet; index++) {
        CHECK_STRING(log_of(COVEY_SETTING_ENVIRONMENT, quiet[index]), "");
    }
    CHECK_CONTAINS(log_of(COVEY_SETTING_ENVIRONMENT, "covey_port"), "must be spelled COVEY_PORT");
    CHECK_CONTAINS(log_of(COVEY_SETTING_PLUGIN, "plugins"), "plugin site: COVEY_PLUGINS is ignored");
}

static void bad_arguments_change_nothing(void)
{
    char value[4];
    char long_name[500] = "";
    memset(long_name, 'A', sizeof long_name - 1);
    CHECK_OK(covey_setting_set("port", "1234"));
    CHECK_ERROR(covey_setting_set("port", "x"), COVEY_ERROR_ARGUMENT, "COVEY_PORT");
    CHECK_ERROR(covey_setting_set(NULL, "1"), COVEY_ERROR_ARGUMENT, "the name is NULL");
    CHECK_ERROR(covey_setting_set(long_name, "1"), COVEY_ERROR_ARGUMENT, "is no setting");
    CHECK_ERROR(covey_setting_get("", value, sizeof value, NULL), COVEY_ERROR_ARGUMENT, "is no setting");
    CHECK_ERROR(covey_setting_get("port", value, sizeof value, NULL), COVEY_ERROR_ARGUMENT, "takes 5 bytes");
    CHECK_ERROR(covey_setting_get("port", NULL, 9, NULL), COVEY_ERROR_ARGUMENT, "takes 5 bytes");
    CHECK_SETTING("port", "1234", COVEY_SETTING_PROGRAM);
    CHECK_OK(covey_setting_set("port", NULL));
}

static void check_value_is_whole(void)
{
    char value[16];
    CHECK_OK(covey_setting_get("trace", value, sizeof value, NULL));
    CHECK(strcmp(value, "/left") == 0 || strcmp(value, "/right") == 0);
}

static void set_get_or_fork(int thread, int count, void *context)
{
    (void)count;
    atomic_bool *is_over = context;
    for (int round = 0; thread > 0 && !*is_over; round++) {
        CHECK_OK(covey_setting_set("trace", round % 2 == 0 ? "/left" : "/right"));
        CHECK_OK(covey_setting_set("config_file", "a.conf"));
        check_value_is_whole();
        check_sleep(1e-5);
    }
    for (int round = 0; thread == 0 && round < 20; round++) {
        check_value_is_whole();
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__) /* their allocators may be locked in a child */
        const pid_t child = check_fork();
        if (child == 0) {
            check_value_is_whole();
            CHECK_OK(covey_setting_set("log", "off"));
            _exit(0);
        }
        int status;
        CHECK(waitpid(child, &status, 0) == child && status == 0);
#endif
    }
    *is_over = true;
}

static void threads_and_forks_see_whole_values(void)
{
    atomic_bool is_over = false;
    write_text("a.conf", "port=1");
    CHECK_OK(covey_setting_set("trace", "/left"));
    check_ranks(CHECK_THREADS, 3, set_get_or_fork, &is_over);
}

static void expect_port(const char *expected)
{
    char value[16];
    CHECK_OK(covey_setting_get("port", value, sizeof value, NULL));
    CHECK(strcmp(value, expected) == 0);
}

static void *see_no_scope(void *unused)
{
    expect_port("0");
    return unused;
}

static void a_scope_lies_around_the_sources_of_one_thread(void)
{
    static const char *const pairs[] = {"port", "7", NULL};
    covey_setting_scope(pairs, NULL);
    expect_port("7");
    pthread_t other;
    CHECK(pthread_create(&other, NULL, see_no_scope, NULL) == 0 && pthread_join(other, NULL) == 0);
    FOR_EACH_SOURCE(source)
    {
        CHECK_OK(give(source, "COVEY_PORT", "8"));
        covey_setting_scope(pairs, NULL);
        expect_port("8");
        covey_setting_scope(NULL, pairs);
        expect_port("7");
        take_back(source, "COVEY_PORT");
    }
    covey_setting_scope(NULL, NULL);
    expect_port("0");
}

int main(void)
{
    check_timeout(30);
    clearenv();
    check_keep_apart_();
    enter_scratch();
    CHECK_RUN(the_latest_source_wins_in_every_combination);
    CHECK_RUN(an_empty_value_restores_the_default);
    CHECK_RUN(every_source_reads_spellings_as_meant);
    CHECK_RUN(defaults_are_given_as_the_table_has_them);
    CHECK_RUN(an_unknown_name_is_answered_with_the_nearest);
    CHECK_RUN(only_names_that_have_no_effect_get_a_warning);
    CHECK_RUN(bad_arguments_change_nothing);
    CHECK_RUN(a_scope_lies_around_the_sources_of_one_thread);
    CHECK_RUN(threads_and_forks_see_whole_values);
    remove_scratch();
}
