/* Code that runs a stage inside a host knows only the local communicator, and numbers ranks and calls as that does.
 * All of it writes ranks as "rank 3" or "ranks 0-2, 5", and begins with the call, as in "reduce #7". */
#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "comm/cluster_state.h"

typedef struct translation {
    const int *job_ranks; /* ascending */
    int local_size;
    char text[sizeof((covey_error *)NULL)->message];
} translation;

static void append(translation *self, const char *text, size_t length)
{
    const size_t used = strlen(self->text);
    (void)snprintf(self->text + used, sizeof self->text - used, "%.*s", (int)length, text);
}

/* Returns the end of the number, or NULL if there is none that a local rank has. */
static const char *read_rank(const translation *self, const char *text, int *rank)
{
    char *end = NULL;
    const long number = isdigit((unsigned char)*text) ? strtol(text, &end, 10) : self->local_size;
    *rank = (int)number;
    return number < self->local_size ? end : NULL;
}

/* If `text` begins with ranks, appends them as the job's and returns what follows. Else returns NULL. */
static const char *translate_ranks(translation *self, const char *text)
{
    const bool is_list = strncmp(text, "ranks ", strlen("ranks ")) == 0;
    if (!is_list && strncmp(text, "rank ", strlen("rank ")) != 0) {
        return NULL;
    }
    int ranks[COVEY_ERROR_MAX_RANKS];
    int count = 0;
    const char *end = NULL;
    for (const char *next = strchr(text, ' ') + 1; next;) {
        int first = 0;
        const char *after = read_rank(self, next, &first);
        int last = first;
        after = after && is_list && *after == '-' ? read_rank(self, after + 1, &last) : after;
        if (!after) {
            break;
        }
        for (int rank = first; rank <= last && count < COVEY_ERROR_MAX_RANKS; rank++) {
            ranks[count++] = self->job_ranks[rank];
        }
        end = after;
        next = is_list && strncmp(end, ", ", 2) == 0 ? end + 2 : NULL;
    }
    if (end) {
        char names[512];
        covey_format_ranks(names, sizeof names, ranks, count);
        append(self, names, strlen(names));
    }
    return end;
}

/* If `text` begins with a call, and that is a stage of one of the job's, names the job's. Returns what follows. */
static const char *translate_call(translation *self, covey_cluster *cluster, const char *text)
{
    const char *number = text + strspn(text, "abcdefghijklmnopqrstuvwxyz_");
    covey_standing standing;
    covey_cluster_read_standing(cluster, NULL, &standing);
    for (int track = 0; strncmp(number, " #", 2) == 0 && track < COVEY_TRACK_COUNT; track++) {
        const covey_track_standing *mine = &standing.tracks[track];
        if (mine->finished < mine->begun) {
            (void)snprintf(self->text, sizeof self->text, "%s #%" PRIu64,
                           covey_verb_name((covey_verb)mine->signatures[0].verb), mine->begun);
            return number + 2 + strspn(number + 2, "0123456789");
        }
    }
    return text;
}

void covey_cluster_translate(covey_cluster *cluster, covey_status status)
{
    covey_error error = *covey_error_current();
    const covey_layout *layout = cluster->joined.layout;
    const int host = layout->host_of[cluster->comm->rank];
    translation self = {.job_ranks = &layout->ranks[layout->first[host]],
                        .local_size = covey_layout_local_size(layout, host)};
    for (int index = 0; index < error.rank_count; index++) {
        const int rank = error.ranks[index];
        error.ranks[index] = rank >= 0 && rank < self.local_size ? self.job_ranks[rank] : rank;
    }
    for (const char *text = translate_call(&self, cluster, error.message); *text;) {
        const bool begins_word = text == error.message || !isalnum((unsigned char)text[-1]);
        const char *rest = begins_word ? translate_ranks(&self, text) : NULL;
        if (!rest) {
            append(&self, text, 1);
        }
        text = rest ? rest : text + 1;
    }
    covey_fail_ranks(status, error.ranks, error.rank_count, "%s", self.text);
}
