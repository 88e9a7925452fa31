/* A tuner for NCCL, built once for each TUNER_VERSION. It declares the interface by itself. TEST_TUNER gives its
 * answer, as "ALGORITHM PROTOCOL CHANNELS CHUNK", or makes it fail, as "init" or "getCollInfo". With "linger", init
 * stays long enough for another to overlap it. */
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#include "journal.h"

EXPORTED char tuner_journal[JOURNAL_BYTES];
EXPORTED uint64_t tuner_comm_id;

typedef struct context {
    long algorithm, protocol, channels, chunk;
} context;

static int is_told(const char *word)
{
    const char *told = getenv("TEST_TUNER");
    return told && strcmp(told, word) == 0;
}

#if TUNER_VERSION >= 5
static int start(void **made, uint64_t id, size_t ranks, size_t hosts, logger say, const int *domains,
                 double *constants)
#else
static int start(size_t ranks, size_t hosts, logger say, void **made)
#endif
{
    if (is_told("init")) {
        return 2;
    }
    note(tuner_journal, "init ranks=%zu hosts=%zu\n", ranks, hosts);
    if (is_told("linger")) {
        usleep(20000);
        note(tuner_journal, "lingered\n");
    }
    say(3, 1, __FILE__, __LINE__, "the test's tuner has %s", "started");
#if TUNER_VERSION >= 5
    tuner_comm_id = id;
    constants[4 * 7 * 3 + 5 * 4 * 3 - 1] = 1; /* the last */
    if (domains[0] != (int)hosts || domains[1] != (int)(ranks / hosts) || domains[2] != (int)(ranks / hosts)) {
        abort();
    }
#endif
    context *self = *made = malloc(sizeof *self);
    *self = (context){.algorithm = -1, .protocol = -1};
    char *told = is_told("getCollInfo") || is_told("linger") ? NULL : getenv("TEST_TUNER");
    if (told) {
        self->algorithm = strtol(told, &told, 10);
        self->protocol = strtol(told, &told, 10);
        self->channels = strtol(told, &told, 10);
        self->chunk = strtol(told, &told, 10);
    }
    return 0;
}

#if TUNER_VERSION == 2
static int advise(const context *self, int function, size_t bytes, int has_collnet, int has_nvls, int calls,
                  int *algorithm, int *protocol, int *channels)
{
    note(tuner_journal, "ask function=%d bytes=%zu calls=%d\n", function, bytes, calls + has_collnet + has_nvls);
    *algorithm = (int)self->algorithm;
    *protocol = (int)self->protocol;
#else
static int advise(const context *self, int function, size_t bytes, int calls, float *costs, int algorithms,
                  int protocols,
#if TUNER_VERSION >= 4
                  __attribute__((unused)) int is_registered,
#endif
                  int *channels)
{
    note(tuner_journal, "ask function=%d bytes=%zu calls=%d\ncosts", function, bytes, calls);
    for (int cell = 0; cell < algorithms * protocols; cell++) {
        note(tuner_journal, "%s%s", cell % protocols ? "" : " ", costs[cell] > 0 ? "x" : costs[cell] == -1 ? "-" : "?");
    }
    note(tuner_journal, "\n");
    if (self->algorithm >= 0) {
        costs[self->algorithm * protocols + self->protocol] = 0;
    }
#endif
    *channels = (int)self->channels;
    return is_told("getCollInfo") ? 3 : 0;
}

#if TUNER_VERSION >= 6
static int advise_chunk(const context *self, int function, size_t bytes, int algorithm, int protocol, int channels,
                        size_t *chunk)
{
    note(tuner_journal, "chunk function=%d bytes=%zu algorithm=%d protocol=%d channels=%d given=%d\n", function, bytes,
         algorithm, protocol, channels, *chunk != 0);
    *chunk = self->chunk ? (size_t)self->chunk : *chunk;
    return 0;
}
#endif

static int finish(context *self)
{
    note(tuner_journal, "finalize\n");
    free(self);
    return 0;
}

typedef void (*function)(void);

EXPORTED const struct {
    const char *name;
    function functions[4];
} VERSIONED(ncclTunerPlugin, TUNER_VERSION) = {"Test",
                                               {(function)start, (function)advise, (function)finish,
#if TUNER_VERSION >= 6
                                                (function)advise_chunk
#else
                                                abort /* whatever follows an older table */
#endif
                                               }};
