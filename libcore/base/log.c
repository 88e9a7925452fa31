#include "base/log.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/log_file.h"
#include "base/log_subsystem.h"
#include "base/settings.h"
#include "base/writer.h"

#define CONTINUATION "| "

enum { NO_RANK = -1, SEVERAL_RANKS = -2, USUAL_BYTES = 2304 };

const char *const covey_log_level_names[] = {"off", "error", "warn", "info", "debug", "slow", NULL};

/* The lock orders those that configure. Lines read without it. */
static struct {
    pthread_mutex_t lock;
    _Atomic bool is_final;
    _Atomic int level;
    _Atomic uint32_t subsystems;
} filter = {.lock = PTHREAD_MUTEX_INITIALIZER, .level = COVEY_LOG_SLOW, .subsystems = COVEY_LOG_ALL_SUBSYSTEMS};

/* An event holds the lock to read for as long as the callback runs. At most one of the two is set. */
static struct {
    pthread_rwlock_t lock;
    _Atomic covey_log_callback for_lines;
    _Atomic covey_log_record_callback for_records;
    void *context;
    _Atomic covey_log_record_callback observer; /* apart from those two */
    void *observer_context;
} redirection = {.lock = PTHREAD_RWLOCK_INITIALIZER};

static _Atomic int process_rank = NO_RANK;

static void start_anew_in_child(void)
{
    filter.lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    redirection.lock = (pthread_rwlock_t)PTHREAD_RWLOCK_INITIALIZER;
    process_rank = NO_RANK;
}

__attribute__((constructor)) static void prepare_for_forks(void)
{
    pthread_atfork(NULL, NULL, start_anew_in_child);
}

/* ---- What is shown ---------------------------------------------------------------------------------------------- */

void covey_log_configure(covey_log_level level, uint32_t subsystems, const char *file_pattern, bool is_final)
{
    pthread_mutex_lock(&filter.lock);
    if (is_final || !filter.is_final) {
        covey_log_file_choose(file_pattern);
        filter.level = (int)level;
        filter.subsystems = subsystems;
        filter.is_final = is_final;
    }
    pthread_mutex_unlock(&filter.lock);
}

void covey_log_set_level(covey_log_level level)
{
    covey_log_configure(level, COVEY_LOG_ALL_SUBSYSTEMS, "", true);
}

void covey_log_note_rank(int job_rank)
{
    int earlier = NO_RANK;
    if (atomic_compare_exchange_strong(&process_rank, &earlier, job_rank)) {
        covey_log_file_name_rank(job_rank);
    } else if (earlier != job_rank) {
        process_rank = SEVERAL_RANKS;
    }
}

/* The numbers of the levels are fixed by the ABI, and are not in this order. */
static int detail_of(int level)
{
    return level == COVEY_LOG_SLOW ? 2 * COVEY_LOG_WARN + 1 : 2 * level;
}

static bool is_shown(int level, int subsystem)
{
    if (!filter.is_final) {
        covey_settings_configure_log();
    }
    return detail_of(level) <= detail_of(filter.level) &&
           (detail_of(level) < detail_of(COVEY_LOG_INFO) || (filter.subsystems >> subsystem & 1) != 0);
}

/* ---- Callbacks -------------------------------------------------------------------------------------------------- */

static void redirect(covey_log_callback for_lines, covey_log_record_callback for_records, void *context)
{
    pthread_rwlock_wrlock(&redirection.lock);
    redirection.for_lines = NULL; /* so that a child forked now has no callback with another's context */
    redirection.for_records = NULL;
    redirection.context = context;
    redirection.for_lines = for_lines;
    redirection.for_records = for_records;
    pthread_rwlock_unlock(&redirection.lock);
}

void covey_log_redirect(covey_log_callback callback, void *context)
{
    redirect(callback, NULL, context);
}

void covey_log_redirect_records(covey_log_record_callback callback, void *context)
{
    redirect(NULL, callback, context);
}

void covey_log_observe(covey_log_record_callback callback, void *context)
{
    pthread_rwlock_wrlock(&redirection.lock);
    redirection.observer = NULL;
    redirection.observer_context = context;
    redirection.observer = callback;
    pthread_rwlock_unlock(&redirection.lock);
}

static bool has_callback(void)
{
    return redirection.for_lines != NULL || redirection.for_records != NULL || redirection.observer != NULL;
}

/* Returns whether the callback took the line. */
static bool offer(const covey_log_record *record)
{
    if (!has_callback() || pthread_rwlock_rdlock(&redirection.lock) != 0) {
        return false;
    }
    const covey_log_callback for_lines = redirection.for_lines;
    const covey_log_record_callback for_records = redirection.for_records;
    const covey_log_record_callback observer = redirection.observer;
    if (observer != NULL) {
        observer(record, redirection.observer_context);
    }
    int answer = 0;
    if (for_records != NULL) {
        answer = for_records(record, redirection.context);
    } else if (for_lines != NULL) {
        const covey_log_level level = record->level == COVEY_LOG_SLOW ? COVEY_LOG_WARN : (covey_log_level)record->level;
        answer = for_lines(level, record->line, redirection.context);
    }
    pthread_rwlock_unlock(&redirection.lock);
    return answer != 0;
}

/* ---- Events ----------------------------------------------------------------------------------------------------- */

/* How many bytes at `text` would end a line or steer a terminal: controls of ASCII and of Latin-1, and Unicode's
 * separators of lines. */
static size_t control_length(const unsigned char *text)
{
    if (text[0] < ' ' || text[0] == 0x7f) {
        return 1;
    }
    if (text[0] == 0xc2 && text[1] >= 0x80 && text[1] < 0xa0) {
        return 2;
    }
    return text[0] == 0xe2 && text[1] == 0x80 && (text[2] == 0xa8 || text[2] == 0xa9) ? 3 : 0;
}

static void blank_controls(char *text, bool has_lines)
{
    for (; *text != '\0'; text++) {
        if (!has_lines || *text != '\n') {
            memset(text, ' ', control_length((const unsigned char *)text));
        }
    }
}

/* Offers each line of `text`, and leaves in it those that were declined. Returns whether there are any. */
static bool offer_lines(covey_log_record record, char *text)
{
    char *kept = text;
    for (char *line = text, *next; line != NULL; line = next) {
        next = strchr(line, '\n');
        if (next != NULL) {
            *next++ = '\0';
        }
        record.line = line;
        if (!offer(&record)) {
            const size_t length = strlen(line);
            memmove(kept, line, length);
            kept[length] = '\n';
            kept += length + 1;
        }
    }
    if (kept > text) {
        kept[-1] = '\0';
    }
    return kept > text;
}

static void write_prefixed(covey_writer *writer, const char *prefix, const char *text)
{
    for (const char *mark = "";; mark = CONTINUATION) {
        const size_t length = strcspn(text, "\n");
        covey_write(writer, "%s%s%.*s\n", prefix, mark, (int)length, text);
        if (text[length] == '\0') {
            return;
        }
        text += length + 1;
    }
}

/* All lines of an event go out in one write. Without memory for a long one, it is cut. */
static covey_log_landing emit(const char *prefix, const char *text, char *complaint, size_t capacity)
{
    char usual[USUAL_BYTES];
    covey_writer writer = covey_writer_on(usual, sizeof usual);
    write_prefixed(&writer, prefix, text);
    char *larger = writer.length >= sizeof usual ? malloc(writer.length + 1) : NULL;
    if (larger != NULL) {
        writer = covey_writer_on(larger, writer.length + 1);
        write_prefixed(&writer, prefix, text);
    }
    const size_t length = writer.length < writer.capacity ? writer.length : writer.capacity - 1;
    writer.text[length - 1] = '\n';
    covey_log_landing landing = COVEY_LOG_NOT_FILED;
    if (complaint != NULL) {
        landing = covey_log_file_append(writer.text, length, complaint, capacity);
    } else {
        covey_log_write_stderr(writer.text, length);
    }
    free(larger);
    return landing;
}

static void emit_on_stderr(int level, const char *text)
{
    char prefix[48];
    snprintf(prefix, sizeof prefix, "covey[%d] %s: ", (int)getpid(), covey_log_level_names[level]);
    emit(prefix, text, NULL, 0);
}

/* Several ranks and hosts may share the file, so its lines say who wrote them, and when. */
static covey_log_landing emit_in_file(const covey_log_record *record, const char *text)
{
    struct timespec now;
    struct tm parts;
    char date[32];
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(date, sizeof date, "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &parts));
    char rank[16] = "-";
    if (record->rank >= 0) {
        snprintf(rank, sizeof rank, "%d", record->rank);
    }
    char host[HOST_NAME_MAX + 1];
    char prefix[256];
    snprintf(prefix, sizeof prefix, "%s.%06ldZ %s covey[%d] rank=%s %s %s: ", date, now.tv_nsec / 1000,
             covey_log_host_name(host, sizeof host), (int)getpid(), rank, record->subsystem,
             covey_log_level_names[record->level]);
    char complaint[800] = "";
    const covey_log_landing landing = emit(prefix, text, complaint, sizeof complaint);
    if (complaint[0] != '\0') {
        blank_controls(complaint, false);
        emit_on_stderr(COVEY_LOG_WARN, complaint);
    }
    return landing;
}

static void deliver(covey_log_level level, int subsystem, bool shows, char *text)
{
    const int rank = process_rank;
    const covey_log_record record = {.size = sizeof record,
                                     .level = (int32_t)level,
                                     .rank = rank >= 0 ? rank : -1,
                                     .subsystem = covey_log_subsystem_names[subsystem]};
    if (!offer_lines(record, text) || !shows) {
        return;
    }
    const covey_log_landing landing = covey_log_file_is_chosen() ? emit_in_file(&record, text) : COVEY_LOG_NOT_FILED;
    if (landing == COVEY_LOG_NOT_FILED || (landing == COVEY_LOG_FILED && level == COVEY_LOG_ERROR)) {
        emit_on_stderr(level, text);
    }
}

void covey_log_from(const char *source_file, bool has_lines, covey_log_level level, const char *format, ...)
{
    const int saved_errno = errno;
    const int subsystem = covey_log_subsystem_of(source_file);
    const bool shows = is_shown(level, subsystem);
    if (level != COVEY_LOG_OFF && (shows || has_callback())) {
        char usual[USUAL_BYTES] = "";
        va_list arguments;
        va_start(arguments, format);
        const int length = vsnprintf(usual, sizeof usual, format, arguments);
        va_end(arguments);
        char *larger = length >= USUAL_BYTES ? malloc((size_t)length + 1) : NULL;
        if (larger != NULL) {
            va_start(arguments, format);
            vsnprintf(larger, (size_t)length + 1, format, arguments);
            va_end(arguments);
        }
        char *text = larger != NULL ? larger : usual;
        for (size_t end = strlen(text); has_lines && end > 0 && text[end - 1] == '\n';) {
            text[--end] = '\0';
        }
        blank_controls(text, has_lines);
        deliver(level, subsystem, shows, text);
        free(larger);
    }
    errno = saved_errno;
}

void covey_log_write(covey_log_level level, const char *text)
{
    if (level >= COVEY_LOG_ERROR && level <= COVEY_LOG_SLOW && text != NULL) {
        covey_log(level, "%s", text);
    }
}
