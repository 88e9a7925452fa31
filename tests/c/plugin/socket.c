/* An NCCL net plugin over loopback sockets, built once for each VERSION. It declares the interface by itself, so that
 * it checks Covey's declarations, and it aborts when the interface's rules are broken. */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define REQUIRE(condition) ((condition) ? (void)0 : abort())
#define SYSTEM_ERROR 2
#define REQUESTS 8

#if VERSION >= 7
#define OFFLOAD , void **offload
#else
#define OFFLOAD
#endif
#if VERSION >= 8
typedef size_t region_size;
#else
typedef int region_size;
#endif
#if VERSION >= 9
typedef size_t message_size;
#else
typedef int message_size;
#endif
#if VERSION >= 10
#define PARENT(declaration) declaration,
#else
#define PARENT(declaration)
#endif
#if VERSION >= 11
#define CONTEXT void *context,
#define REQUIRE_CONTEXT() REQUIRE(context == &is_started)
#else
#define CONTEXT
#define REQUIRE_CONTEXT() REQUIRE(is_started)
#endif
#if VERSION == 10
#define CONFIG const int *config,
#else
#define CONFIG
#endif

typedef void (*logger)(int, unsigned long, const char *, int, const char *, ...);

typedef struct region {
    const char *start, *end;
} region;

typedef struct request {
    struct connection *connection;
    char *data;
    int bytes, room;
    size_t moved; /* of the size, and then the data */
} request;

typedef struct connection {
    int socket, regions;
    bool sends;
    unsigned calls, started, ended;
    request requests[REQUESTS];
} connection;

static bool is_started;

#if VERSION >= 11
static int start(void **context, uint64_t id, const int *config, logger say, void *profiler)
#elif VERSION == 10
static int start(logger say, void *profiler)
#else
static int start(logger say)
#endif
{
    REQUIRE(!is_started);
    if (getenv("SOCKET_PLUGIN_FAILS") != NULL) {
        say(2, 0, __FILE__, __LINE__, "told to %s", "fail");
        return SYSTEM_ERROR;
    }
#if VERSION >= 11
    REQUIRE(*config == -1);
    *context = &is_started;
#endif
    is_started = true;
    return 0;
}

static int count_devices(int *count)
{
    *count = 2;
    return 0;
}

static int describe(int device, const char **properties)
{
    *properties = device == 0 ? "first" : "second";
    return 0;
}

static int wrap(int socket, bool sends, void **result)
{
    connection *made = calloc(1, sizeof *made);
    REQUIRE(made != NULL && socket >= 0);
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    made->socket = socket;
    made->sends = sends;
    *result = made;
    return 0;
}

static int listen_on(CONTEXT int device, void *handle, void **listener)
{
    REQUIRE_CONTEXT();
    REQUIRE(device == 0 || device == 1);
    const int made = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    const struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    REQUIRE(bind(made, (const struct sockaddr *)&address, sizeof address) == 0 && listen(made, 1) == 0);
    memset(handle, 0, 128);
    REQUIRE(getsockname(made, (struct sockaddr *)handle, &(socklen_t){sizeof address}) == 0);
    return wrap(made, false, listener);
}

/* Like real plugins, it needs several calls, and keeps count in the handle. */
static int connect_to(CONTEXT int device, CONFIG void *handle, void **sender OFFLOAD)
{
    REQUIRE_CONTEXT();
    if (((char *)handle)[127]++ == 0) {
        return 0;
    }
    const int made = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(made, (const struct sockaddr *)handle, sizeof(struct sockaddr_in)) != 0) {
        close(made);
        return SYSTEM_ERROR;
    }
    return wrap(made, true, sender);
}

static int accept_from(const connection *listener, void **receiver OFFLOAD)
{
    const int made = accept(listener->socket, NULL, NULL);
    return made < 0 ? 0 : wrap(made, false, receiver);
}

static int pin(connection *self, const char *data, region_size bytes, int type, region **pinned)
{
    *pinned = malloc(sizeof **pinned);
    REQUIRE(*pinned != NULL && type == 1);
    **pinned = (region){data, data + bytes};
    self->regions++;
    return 0;
}

static int unpin(connection *self, region *pinned)
{
    self->regions--;
    free(pinned);
    return 0;
}

/* Now and then it asks to be called again. */
static int post(connection *self, char *data, int bytes, const region *pinned, request **posted)
{
    REQUIRE(data >= pinned->start && data + bytes <= pinned->end && self->started - self->ended < REQUESTS);
    *posted = NULL;
    if (++self->calls % 5 != 0) {
        *posted = &self->requests[self->started++ % REQUESTS];
        **posted = (request){.connection = self, .data = data, .bytes = bytes, .room = bytes};
    }
    return 0;
}

static int send_to(connection *self, char *data, message_size bytes, int tag, const region *pinned,
                   PARENT(void *parent) request **posted)
{
    REQUIRE(self->sends);
    return post(self, data, (int)bytes, pinned, posted);
}

static int receive_from(connection *self, int count, char **data, const message_size *bytes, const int *tags,
                        const region **pinned, PARENT(void **parents) request **posted)
{
    REQUIRE(!self->sends && count == 1);
    return post(self, *data, (int)*bytes, *pinned, posted);
}

static int test(request *self, int *is_done, int *bytes)
{
    connection *line = self->connection;
    *is_done = 0;
    if (self != &line->requests[line->ended % REQUESTS]) {
        return 0;
    }
    while (self->moved < sizeof(int) + (size_t)self->bytes) {
        const bool is_size = self->moved < sizeof(int);
        REQUIRE(is_size || self->bytes <= self->room);
        char *place = is_size ? (char *)&self->bytes + self->moved : self->data + (self->moved - sizeof(int));
        const size_t left = sizeof(int) + (is_size ? 0 : (size_t)self->bytes) - self->moved;
        const ssize_t moved = line->sends ? send(line->socket, place, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                          : recv(line->socket, place, left, MSG_DONTWAIT);
        if (moved <= 0) {
            return moved < 0 && errno == EAGAIN ? 0 : SYSTEM_ERROR;
        }
        self->moved += (size_t)moved;
    }
    line->ended++;
    *is_done = 1;
    *bytes = self->bytes;
    return 0;
}

static int close_connection(connection *self)
{
    REQUIRE(self->regions == 0);
    close(self->socket);
    free(self);
    return 0;
}

#define ENTRY(function) ((void (*)(void))(function))
#define JOIN(name, version) name##version
#define TABLE(version) JOIN(ncclNetPlugin_v, version)

const struct {
    const char *name;
    void (*entries[21])(void);
} TABLE(VERSION) = {"Socket",
                    {ENTRY(start), ENTRY(count_devices), ENTRY(describe), ENTRY(listen_on), ENTRY(connect_to),
                     ENTRY(accept_from), ENTRY(pin), NULL, ENTRY(unpin), ENTRY(send_to), ENTRY(receive_from), NULL,
                     ENTRY(test), ENTRY(close_connection), ENTRY(close_connection), ENTRY(close_connection)}};
