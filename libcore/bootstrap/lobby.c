#include "bootstrap/lobby.h"

#include <errno.h>
#include <string.h>

#include "base/error.h"
#include "base/os.h"

int covey_lobby_watch(const covey_lobby *lobby, struct pollfd *watches)
{
    watches[0] = (struct pollfd){.fd = lobby->listener.socket, .events = POLLIN};
    for (int index = 0; index < lobby->waiting_count; index++) {
        watches[1 + index] = (struct pollfd){.fd = lobby->waiting[index], .events = POLLIN};
    }
    return 1 + lobby->waiting_count;
}

static int take(covey_lobby *lobby, int index)
{
    const int connection = lobby->waiting[index];
    lobby->waiting_count--;
    memmove(&lobby->waiting[index], &lobby->waiting[index + 1], (size_t)(lobby->waiting_count - index) * sizeof(int));
    return connection;
}

static int take_speaker(covey_lobby *lobby, int first, void *message, size_t capacity)
{
    for (int index = first; index < lobby->waiting_count;) {
        const ssize_t length = covey_socket_receive(lobby->waiting[index], message, capacity, NULL);
        if (length > 0) {
            memset((char *)message + length, 0, capacity - (size_t)length);
            return take(lobby, index);
        }
        if (length == COVEY_SOCKET_CLOSED) {
            covey_descriptor_close(take(lobby, index));
        } else {
            index++;
        }
    }
    return -1;
}

covey_status covey_lobby_next(covey_lobby *lobby, void *message, size_t capacity, int *connection)
{
    *connection = take_speaker(lobby, 0, message, capacity);
    if (*connection >= 0) {
        return COVEY_OK;
    }
    const int accepted = covey_socket_accept(&lobby->listener);
    if (accepted < 0 && errno == EAGAIN) {
        return COVEY_OK;
    }
    if (accepted < 0 && lobby->waiting_count == 0) {
        return covey_fail_errno("cannot accept a connection from another rank");
    }
    if (accepted < 0 || lobby->waiting_count == COVEY_LOBBY_ROOM) {
        covey_descriptor_close(take(lobby, 0));
    }
    if (accepted >= 0) {
        lobby->waiting[lobby->waiting_count++] = accepted;
        *connection = take_speaker(lobby, lobby->waiting_count - 1, message, capacity);
    }
    return COVEY_OK;
}

void covey_lobby_close(covey_lobby *lobby)
{
    covey_socket_stop_listening(&lobby->listener);
    while (lobby->waiting_count > 0) {
        covey_descriptor_close(take(lobby, 0));
    }
}
