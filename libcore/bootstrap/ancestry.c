#include "bootstrap/ancestry.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_DISTANCE 64

static FILE *open_process_file(pid_t process, const char *name)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", (int)process, name);
    return fopen(path, "re");
}

static pid_t parent_of(pid_t process)
{
    FILE *file = open_process_file(process, "stat");
    if (file == NULL) {
        return 0;
    }
    char text[256] = "";
    const size_t length = fread(text, 1, sizeof text - 1, file);
    fclose(file);
    /* "pid (name) state parent ...", where the name may hold any character. */
    const char *name_end = memrchr(text, ')', length);
    return name_end != NULL && strlen(name_end) > 4 ? (pid_t)strtol(name_end + 4, NULL, 10) : 0;
}

static bool started_with(pid_t process, const char *const *names)
{
    FILE *file = open_process_file(process, "environ");
    if (file == NULL) {
        return false;
    }
    unsigned missing = 0;
    for (int index = 0; names[index] != NULL; index++) {
        missing |= getenv(names[index]) != NULL ? 1U << index : 0;
    }
    char *entry = NULL;
    size_t capacity = 0;
    while (missing != 0 && getdelim(&entry, &capacity, '\0', file) > 0) {
        for (int index = 0; names[index] != NULL; index++) {
            const size_t length = strlen(names[index]);
            if (strncmp(entry, names[index], length) != 0 || entry[length] != '=') {
                continue;
            }
            const char *value = getenv(names[index]);
            if (value != NULL && strcmp(entry + length + 1, value) == 0) {
                missing &= ~(1U << index);
            }
        }
    }
    free(entry);
    fclose(file);
    return missing == 0;
}

covey_origin covey_ancestry_origin(const char *const *names)
{
    covey_origin origin = {.process = getppid()};
    while (origin.process > 0 && origin.distance < MAX_DISTANCE && started_with(origin.process, names)) {
        origin.process = parent_of(origin.process);
        origin.distance++;
    }
    return origin;
}
