#include "bootstrap/process_manager.h"

#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/os.h"
#include "base/parse.h"
#include "base/settings.h"

#define LINE_BYTES 1024

void covey_id_format(const covey_unique_id *id, char text[COVEY_ID_TEXT])
{
    for (size_t index = 0; index < sizeof id->bytes; index++) {
        snprintf(text + 2 * index, 3, "%02x", id->bytes[index]);
    }
}

bool covey_slurm_first_node(const char *list, char *name, size_t capacity)
{
    size_t stored = 0;
    while (*list != '\0' && *list != ',') {
        const bool is_range = *list == '[';
        const char *start = list + is_range;
        const size_t length = is_range ? strspn(start, "0123456789") : strcspn(start, "[,");
        const char *end = is_range ? strchr(start, ']') : start + length;
        if (length == 0 || end == NULL || stored + length >= capacity) {
            return false;
        }
        memcpy(name + stored, start, length);
        stored += length;
        list = end + is_range;
    }
    name[stored] = '\0';
    return stored > 0;
}

bool covey_pmi_field(const char *line, const char *name, char *value, size_t capacity)
{
    const size_t prefix = strlen(name) + 1;
    for (size_t length = 0; *line != '\0'; line += length + (line[length] != '\0')) {
        length = strcspn(line, " ");
        if (length >= prefix && length - prefix < capacity && strncmp(line, name, prefix - 1) == 0 &&
            line[prefix - 1] == '=') {
            memcpy(value, line + prefix, length - prefix);
            value[length - prefix] = '\0';
            return true;
        }
    }
    return false;
}

/* ---- PMI ---- */

static struct {
    int socket;
    ino_t inode;
    pid_t process;
} session;

/* Byte by byte, since MPI shares the socket. */
static bool converse(const char *request, char reply[LINE_BYTES], uint64_t deadline)
{
    const size_t length = strlen(request);
    if (send(session.socket, request, length, MSG_NOSIGNAL) != (ssize_t)length) {
        return false;
    }
    for (size_t count = 0; count < LINE_BYTES && covey_now() < deadline;) {
        if (poll(&(struct pollfd){session.socket, POLLIN, 0}, 1, 100) <= 0) {
            continue;
        }
        if (recv(session.socket, reply + count, 1, MSG_DONTWAIT) != 1) {
            return false;
        }
        if (reply[count++] == '\n') {
            reply[count - 1] = '\0';
            char code[16];
            return !covey_pmi_field(reply, "rc", code, sizeof code) || strcmp(code, "0") == 0;
        }
    }
    return false;
}

/* Hydra kills the job of a rank that ends without this, and hangs up after it, so MPI must be able to come first. */
__attribute__((destructor)) static void end_session(void)
{
    struct stat facts;
    if (session.process == getpid() && fstat(session.socket, &facts) == 0 && S_ISSOCK(facts.st_mode) &&
        facts.st_ino == session.inode) {
        char reply[LINE_BYTES];
        converse("cmd=finalize\n", reply, covey_deadline(COVEY_SECOND));
    }
}

static bool trade_id(int rank, covey_unique_id *id, uint64_t deadline)
{
    char request[LINE_BYTES];
    char reply[LINE_BYTES];
    char space[257];
    char text[COVEY_ID_TEXT];
    if (!converse("cmd=init pmi_version=1 pmi_subversion=1\n", reply, deadline) ||
        !converse("cmd=get_my_kvsname\n", reply, deadline) || !covey_pmi_field(reply, "kvsname", space, sizeof space)) {
        return false;
    }
    covey_id_format(id, text);
    snprintf(request, sizeof request, "cmd=put kvsname=%s key=covey-id value=%s\n", space, text);
    if ((rank == 0 && !converse(request, reply, deadline)) || !converse("cmd=barrier_in\n", reply, deadline)) {
        return false;
    }
    snprintf(request, sizeof request, "cmd=get kvsname=%s key=covey-id\n", space);
    return converse(request, reply, deadline) && covey_pmi_field(reply, "value", text, sizeof text) &&
           covey_parse_hex(text, id->bytes, sizeof id->bytes);
}

covey_status covey_pmi_broadcast(int rank, covey_unique_id *id)
{
    covey_settings settings;
    COVEY_TRY(covey_settings_read(&settings));
    const char *text = getenv("PMI_FD");
    uint64_t number = 0;
    struct stat facts;
    if (text == NULL || !covey_parse_integer(text, &number) || number > INT_MAX || fstat((int)number, &facts) != 0 ||
        !S_ISSOCK(facts.st_mode)) {
        return covey_fail(COVEY_ERROR_UNAVAILABLE,
                          "mpiexec spread this job over several hosts, but PMI_FD is not its open socket: let it start "
                          "this process itself, before MPI_Finalize, or connect by address");
    }
    session.socket = (int)number;
    session.inode = facts.st_ino;
    session.process = getpid();
    const uint64_t deadline = covey_deadline(settings.connect_timeout);
    if (trade_id(rank, id, deadline)) {
        return COVEY_OK;
    }
    return covey_now() >= deadline
               ? covey_fail(COVEY_ERROR_TIMEOUT, "not all ranks of mpiexec's job began to create a communicator in "
                                                 "time: if they are only slow to start, raise COVEY_CONNECT_TIMEOUT")
               : covey_fail(COVEY_ERROR_SYSTEM, "mpiexec did not tell rank %d where rank 0 is: connect by address",
                            rank);
}
