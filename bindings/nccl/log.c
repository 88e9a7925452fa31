#include "log.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "covey.h"
#include "interface.h"
#include "variables.h"

#define UNREAD UINT32_MAX
enum { TEXT_BYTES = 4096, STAMP_BYTES = 256 };

typedef int (*device_query)(int *device);

/* The lock guards all but the atomic fields. The core logs with locks of its own held, so nothing under this one calls
 * the core. */
static struct {
    pthread_mutex_t lock;
    _Atomic uint32_t levels; /* a bit for each, or UNREAD */
    _Atomic uint64_t subsystems;
    uint32_t stamped_levels;
    bool warning_turns_info_on;
    char stamp_format[STAMP_BYTES];
    char host[HOST_NAME_MAX + 1];
    char path[PATH_MAX];
    FILE *file; /* NULL for stdout */
    _Atomic bool file_failed, has_started;
    _Atomic device_query get_device;
} state = {.lock = PTHREAD_MUTEX_INITIALIZER, .levels = UNREAD};

/* ---- Reading the variables -------------------------------------------------------------------------------------- */

static uint32_t levels_up_to(int64_t most)
{
    static const int order[] = {NCCL_LOG_VERSION, NCCL_LOG_WARN,  NCCL_LOG_ATTN,
                                NCCL_LOG_INFO,    NCCL_LOG_ABORT, NCCL_LOG_TRACE};
    uint32_t levels = 0;
    for (size_t index = 0; index < sizeof order / sizeof *order; index++) {
        levels |= 1U << order[index];
        if (order[index] == most) {
            return levels;
        }
    }
    return 0;
}

static void read_host(void)
{
    gethostname(state.host, sizeof state.host - 1);
    state.host[strcspn(state.host, ".")] = '\0';
    for (char *next = state.host; (next = strpbrk(next, "%/")) != NULL;) {
        *next = '-';
    }
}

/* Returns false if it does not fit. An unknown % stays as it is. */
static bool expand_path(const char *pattern, char path[PATH_MAX])
{
    int length = 0;
    for (path[0] = '\0'; *pattern != '\0' && length < PATH_MAX; pattern++) {
        const int mark = pattern[0] == '%' && pattern[1] != '\0' && strchr("hp%", pattern[1]) ? *++pattern : 0;
        const size_t room = (size_t)(PATH_MAX - length);
        length += mark == 'h'   ? snprintf(path + length, room, "%s", state.host)
                  : mark == 'p' ? snprintf(path + length, room, "%d", (int)getpid())
                                : snprintf(path + length, room, "%c", *pattern);
    }
    return length < PATH_MAX;
}

static FILE *open_file(const char *path)
{
    /* Opening these anew would empty the file that they lead to. */
    if (strcmp(path, "/dev/stdout") == 0 || strcmp(path, "/dev/stderr") == 0) {
        return strcmp(path, "/dev/stdout") == 0 ? stdout : stderr;
    }
    /* Appending keeps the lines of processes that share it whole. */
    const int descriptor = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC | O_NOCTTY, 0666);
    FILE *file = descriptor >= 0 ? fdopen(descriptor, "a") : NULL;
    if (!file && descriptor >= 0) {
        close(descriptor);
    }
    return file;
}

/* A file that is open already keeps its lines. */
static void choose_file(const char *pattern)
{
    char path[PATH_MAX];
    const bool fits = expand_path(pattern ? pattern : "", path);
    if (state.file && strcmp(path, state.path) == 0) {
        return;
    }
    if (state.file && state.file != stdout && state.file != stderr) {
        fclose(state.file);
    }
    memcpy(state.path, path, strlen(path) + 1);
    state.file = pattern && fits ? open_file(path) : NULL;
    state.file_failed = pattern && !state.file;
}

static void start_anew_in_child(void)
{
    state.lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    state.levels = UNREAD; /* for %p */
}

static void prepare_for_forks(void)
{
    pthread_atfork(NULL, NULL, start_anew_in_child);
}

static uint32_t read_variables(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const int saved_errno = errno;
    pthread_once(&once, prepare_for_forks);
    pthread_mutex_lock(&state.lock);
    uint32_t levels = state.levels;
    if (levels == UNREAD) {
        levels = levels_up_to(nccl_variable_value("NCCL_DEBUG")) |
                 ((uint32_t)nccl_variable_value("NCCL_DEBUG_LEVELS") & levels_up_to(NCCL_LOG_TRACE));
        state.subsystems = (uint64_t)nccl_variable_value("NCCL_DEBUG_SUBSYS");
        state.stamped_levels = (uint32_t)nccl_variable_value("NCCL_DEBUG_TIMESTAMP_LEVELS");
        state.warning_turns_info_on = nccl_variable_value("NCCL_WARN_ENABLE_DEBUG_INFO") != 0;
        snprintf(state.stamp_format, sizeof state.stamp_format, "%s",
                 nccl_variable_text(nccl_variable_find("NCCL_DEBUG_TIMESTAMP_FORMAT")));
        read_host();
        choose_file(levels > 1U << NCCL_LOG_VERSION ? nccl_variable("NCCL_DEBUG_FILE") : NULL);
        state.levels = levels;
    }
    pthread_mutex_unlock(&state.lock);
    errno = saved_errno;
    return levels;
}

static uint32_t shown_levels(void)
{
    const uint32_t levels = state.levels;
    return levels != UNREAD ? levels : read_variables();
}

bool nccl_log_shows(int level, uint64_t subsystems)
{
    if (level < NCCL_LOG_VERSION || level > NCCL_LOG_ATTN || (shown_levels() >> level & 1) == 0) {
        return false;
    }
    return level <= NCCL_LOG_WARN || level == NCCL_LOG_ATTN || (subsystems & state.subsystems) != 0;
}

bool nccl_log_file_failed(void)
{
    shown_levels();
    return state.file_failed;
}

/* ---- Writing ---------------------------------------------------------------------------------------------------- */

static void write_stamp(char stamp[STAMP_BYTES])
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    char fraction[24];
    snprintf(fraction, sizeof fraction, "%09ld", now.tv_nsec);
    char format[3 * STAMP_BYTES]; /* three characters give at most nine */
    char *end = format;
    for (const char *next = state.stamp_format; *next != '\0'; next++) {
        if (next[0] == '%' && next[1] >= '1' && next[1] <= '9' && next[2] == 'f') {
            end = mempcpy(end, fraction, (size_t)(next[1] - '0'));
            next += 2;
            continue;
        }
        if (next[0] == '%' && next[1] == '%') {
            *end++ = *next++;
        }
        *end++ = (char)(*next == '_' ? ' ' : *next);
    }
    *end = '\0';
    struct tm parts;
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral" /* the user's, and strftime takes no arguments for it */
    stamp[strftime(stamp, STAMP_BYTES, format, localtime_r(&now.tv_sec, &parts))] = '\0';
#pragma GCC diagnostic pop
}

/* Users' text must not steer a terminal: the controls of ASCII and Latin-1 go, and Unicode's separators of lines. */
static void blank_controls(char *text)
{
    for (unsigned char *next = (unsigned char *)text; *next != '\0'; next++) {
        const bool is_ascii = (next[0] < ' ' && next[0] != '\n') || next[0] == 0x7f;
        const bool is_latin = next[0] == 0xc2 && next[1] >= 0x80 && next[1] < 0xa0;
        const bool is_separator = next[0] == 0xe2 && next[1] == 0x80 && (next[2] == 0xa8 || next[2] == 0xa9);
        memset(next, ' ', is_separator ? 3 : is_latin ? 2 : is_ascii);
    }
}

static int current_device(void)
{
    const device_query get_device = state.get_device;
    int device = 0;
    return get_device && get_device(&device) == 0 ? device : 0;
}

/* The lines after an event's first are marked, so that none can pass for an event of its own. */
static void write_event(int level, char *text)
{
    static const char *const names[] = {[NCCL_LOG_WARN] = "WARN",
                                        [NCCL_LOG_INFO] = "INFO",
                                        [NCCL_LOG_ABORT] = "ABORT",
                                        [NCCL_LOG_TRACE] = "TRACE",
                                        [NCCL_LOG_ATTN] = "ATTN"};
    const int device = current_device();
    blank_controls(text);
    pthread_mutex_lock(&state.lock);
    char prefix[2 * STAMP_BYTES] = "";
    if (state.stamped_levels >> level & 1) {
        write_stamp(prefix);
    }
    if (level != NCCL_LOG_VERSION) {
        snprintf(prefix + strlen(prefix), STAMP_BYTES, "%s:%d:%ld [%d] NCCL %s ", state.host, (int)getpid(),
                 syscall(SYS_gettid), device, names[level]);
    }
    /* Through stdio, so that the lines keep their place among the program's. */
    FILE *file = state.file ? state.file : stdout;
    for (const char *mark = ""; text && *text != '\0'; mark = "| ") {
        fprintf(file, "%s%s%s\n", prefix, mark, strsep(&text, "\n"));
    }
    fflush(file);
    if (level == NCCL_LOG_WARN && state.warning_turns_info_on) {
        state.levels |= levels_up_to(NCCL_LOG_INFO);
    }
    pthread_mutex_unlock(&state.lock);
}

__attribute__((format(printf, 3, 0))) static void log_if_shown(int level, uint64_t subsystems, const char *format,
                                                               va_list arguments)
{
    if (format && nccl_log_shows(level, subsystems)) {
        const int saved_errno = errno;
        char text[TEXT_BYTES];
        vsnprintf(text, sizeof text, format, arguments);
        write_event(level, text);
        errno = saved_errno;
    }
}

void nccl_log(int level, uint64_t subsystems, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    log_if_shown(level, subsystems, format, arguments);
    va_end(arguments);
}

void nccl_plugin_log(int level, unsigned long subsystems, const char *file, int line, const char *format, ...)
{
    (void)file, (void)line;
    va_list arguments;
    va_start(arguments, format);
    log_if_shown(level, subsystems, format, arguments);
    va_end(arguments);
}

/* ---- The core's lines ------------------------------------------------------------------------------------------- */

/* Scripts take NCCL WARN for a failure, so what only deserves notice is ATTN. */
static int copy_line(const covey_log_record *record, void *context)
{
    (void)context;
    static const struct {
        const char *name;
        uint64_t subsystems;
        bool details_are_info; /* as NCCL's choices and its net plugins' lines are */
    } sources[] = {
        {"bootstrap", NCCL_LOG_BOOTSTRAP | NCCL_LOG_INIT | NCCL_LOG_GRAPH, false},
        {"transport", NCCL_LOG_INIT | NCCL_LOG_NET | NCCL_LOG_SHM | NCCL_LOG_PROXY, false},
        {"comm", NCCL_LOG_INIT | NCCL_LOG_REG | NCCL_LOG_ALLOC | NCCL_LOG_DESTROY, false},
        {"health", NCCL_LOG_INIT | NCCL_LOG_RAS, false},
        {"collective", NCCL_LOG_INIT | NCCL_LOG_COLL | NCCL_LOG_P2P | NCCL_LOG_NVLS, false},
        {"planner", NCCL_LOG_TUNING, true},
        {"plugin", NCCL_LOG_INIT | NCCL_LOG_NET, true},
        {"trace", NCCL_LOG_PROFILE, false},
        {"status", NCCL_LOG_RAS, false},
        {"settings", NCCL_LOG_ENV, false},
        {NULL, NCCL_LOG_INIT, false},
    };
    size_t index = 0;
    while (sources[index].name && strcmp(sources[index].name, record->subsystem) != 0) {
        index++;
    }
    int level = record->level == COVEY_LOG_ERROR ? NCCL_LOG_WARN : NCCL_LOG_ATTN;
    if (record->level == COVEY_LOG_INFO || record->level == COVEY_LOG_DEBUG) {
        level = record->level == COVEY_LOG_INFO || sources[index].details_are_info ? NCCL_LOG_INFO : NCCL_LOG_TRACE;
    }
    nccl_log(level, sources[index].subsystems, "%s", record->line);
    return 0;
}

/* It does not load the driver, but keeps one that is loaded. */
static void find_driver(void)
{
    void *driver = state.get_device ? NULL : dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (driver) {
        state.get_device = (device_query)dlsym(driver, "cuCtxGetDevice");
    }
}

void nccl_log_start(void)
{
    const bool is_first = !atomic_exchange(&state.has_started, true);
    if (shown_levels() == 0) {
        return;
    }
    find_driver();
    covey_log_observe(copy_line, NULL);
    if (is_first) {
        const int version = covey_version();
        nccl_log(nccl_log_shows(NCCL_LOG_INFO, NCCL_LOG_ALL) ? NCCL_LOG_INFO : NCCL_LOG_VERSION, NCCL_LOG_ALL,
                 "NCCL version %d.%d.%d+covey%d.%d.%d", NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH, version / 10000,
                 version / 100 % 100, version % 100);
    }
}

void ncclResetDebugInitInternal(void)
{
    state.levels = UNREAD;
    if (state.has_started) {
        covey_log_observe(copy_line, NULL);
    }
}

void ncclResetDebugInit(void)
{
    ncclResetDebugInitInternal();
}
NCCL_EXPORT(ncclResetDebugInit);
