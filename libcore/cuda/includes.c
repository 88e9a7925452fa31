/* It errs on the side of too many files: a name counts in every folder that has it, not just the first. */
#include "cuda/includes.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define MAX_FILES 4096
#define LARGEST_FILE ((off_t)1 << 28)
#define BLANKS " \t"

/* A link to a file in another folder includes other neighbours, so the folder is part of what a header is. */
typedef struct header {
    char *path;
    dev_t device;
    ino_t file, folder;
} header;

typedef struct scan {
    const char *source;
    const char *const *folders;
    covey_digest digest;
    bool known;
    int count;
    header *headers;
} scan;

/* With its slash. */
static int folder_length(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? (int)(slash - path) + 1 : 0;
}

static int remember(scan *state, const char *path, const struct stat *file)
{
    char folder_path[PATH_MAX + 1];
    snprintf(folder_path, sizeof folder_path, "%.*s.", folder_length(path), path);
    struct stat folder;
    if (!S_ISREG(file->st_mode) || file->st_size > LARGEST_FILE || stat(folder_path, &folder) != 0) {
        return -1;
    }
    for (int i = 0; i < state->count; i++) {
        const header *seen = &state->headers[i];
        if (seen->device == file->st_dev && seen->file == file->st_ino && seen->folder == folder.st_ino) {
            return i;
        }
    }
    char *copy = state->count < MAX_FILES ? strdup(path) : NULL;
    if (!copy) {
        return -1;
    }
    state->headers[state->count] = (header){copy, file->st_dev, file->st_ino, folder.st_ino};
    return state->count++;
}

static void look_in(scan *state, int place, const char *folder, int length, const char *name)
{
    char path[PATH_MAX];
    struct stat file;
    if (snprintf(path, sizeof path, "%.*s%s%s", length, folder, length ? "/" : "", name) >= PATH_MAX ||
        stat(path, &file) != 0 || S_ISDIR(file.st_mode)) {
        return;
    }
    const int number = remember(state, path, &file);
    state->known &= number >= 0;
    char finding[32];
    snprintf(finding, sizeof finding, "%d %d", place, number);
    state->digest = covey_digest_with(covey_digest_with(state->digest, name), finding);
}

static void look_everywhere(scan *state, const char *includer, const char *name)
{
    look_in(state, 0, "", 0, name);
    if (name[0] == '/') {
        return;
    }
    look_in(state, 1, includer, folder_length(includer), name);
    look_in(state, 2, state->source, folder_length(state->source), name);
    for (int i = 0; state->folders && state->folders[i]; i++) {
        look_in(state, 3 + i, state->folders[i], (int)strlen(state->folders[i]), name);
    }
}

/* Whether only a # and blanks come before `word` on its line. */
static bool is_directive(const char *text, const char *word)
{
    int marks = 0;
    for (; word > text && strchr(BLANKS "#", word[-1]); word--) {
        marks += word[-1] == '#';
    }
    return marks == 1 && (word == text || word[-1] == '\n');
}

/* The word covers #include, #include_next and __has_include. */
static void scan_text(scan *state, const char *path, const char *text)
{
    static const char keyword[] = "include";
    for (const char *word = strstr(text, keyword); word; word = strstr(word + 1, keyword)) {
        const char *open = word + sizeof keyword - 1;
        open += strncmp(open, "_next", 5) == 0 ? 5 : 0;
        open += strspn(open, BLANKS "(");
        if (*open != '"' && *open != '<') {
            state->known &= !is_directive(text, word);
            continue;
        }
        const size_t length = strcspn(open + 1, *open == '"' ? "\"\n" : ">\n");
        char name[PATH_MAX];
        if (length > 0 && length < sizeof name) {
            snprintf(name, sizeof name, "%.*s", (int)length, open + 1);
            look_everywhere(state, path, name);
        }
    }
}

static void scan_file(scan *state, const char *path)
{
    FILE *file = fopen(path, "re");
    if (!file) {
        state->known = false;
        return;
    }
    char *text = NULL;
    size_t capacity = 0;
    const bool has_text = getdelim(&text, &capacity, '\0', file) > 0;
    state->known &= feof(file) != 0;
    (void)fclose(file);
    state->digest = covey_digest_with(state->digest, has_text ? text : "");
    scan_text(state, path, has_text ? text : "");
    free(text);
}

bool covey_includes_digest(const char *name, const char *text, const char *const *folders, const char *const *forced,
                           covey_digest *digest)
{
    scan state = {name, folders, *digest, .known = true, .headers = calloc(MAX_FILES, sizeof(header))};
    if (!state.headers) {
        return false;
    }
    for (; forced && *forced; forced++) {
        look_everywhere(&state, name, *forced);
    }
    scan_text(&state, name, text);
    for (int i = 0; state.known && i < state.count; i++) {
        scan_file(&state, state.headers[i].path);
    }
    for (int i = 0; i < state.count; i++) {
        free(state.headers[i].path);
    }
    free(state.headers);
    *digest = state.digest;
    return state.known;
}
