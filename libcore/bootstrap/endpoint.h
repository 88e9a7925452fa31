/* Where a TCP listener can be reached: its port, and the addresses of its host. */
#ifndef COVEY_BOOTSTRAP_ENDPOINT_H
#define COVEY_BOOTSTRAP_ENDPOINT_H

#include <stdbool.h>
#include <sys/socket.h>

#include "covey.h"

#define COVEY_ENDPOINT_ADDRESSES 8
#define COVEY_ADDRESS_TEXT 56 /* "[ipv6]:port" and a NUL */

/* IPv6, or IPv4 mapped into it. */
typedef struct covey_address {
    uint8_t bytes[16];
} covey_address;

/* Plain data with no padding, which travels as it lies. A `count` that is too large counts as the most. */
typedef struct covey_endpoint {
    uint16_t port;
    uint16_t count;
    covey_address addresses[COVEY_ENDPOINT_ADDRESSES];
} covey_endpoint;

bool covey_address_is_ipv4(const covey_address *address);
bool covey_address_is_loopback(const covey_address *address);

/* False for a socket address of another family. `port` may be NULL. */
bool covey_address_from_socket(const struct sockaddr *socket_address, covey_address *address, uint16_t *port);
socklen_t covey_address_to_socket(const covey_address *address, uint16_t port, struct sockaddr_storage *socket_address);
const char *covey_address_format(char text[COVEY_ADDRESS_TEXT], const covey_address *address, uint16_t port);

/* Whether a name is chosen by a list such as "eth,ib0". Entries are prefixes; after a leading "=" they are whole names.
 * A leading "^" chooses all but those. An empty list chooses all. */
bool covey_name_is_chosen(const char *list, const char *name);

#define COVEY_ANY_PORT 0

/* The same for a port of an RDMA device, where an entry may end in a port's number, as "mlx5_0:1" does. */
bool covey_port_is_chosen(const char *list, const char *name, int port);

/* Gives the addresses of this host's live interfaces that the list chooses, the likeliest first, and port 0. Loopback
 * counts only if the list names it, or if there is nothing else. A list that chooses none is refused. */
covey_status covey_endpoint_of_host(const char *interfaces, covey_endpoint *endpoint);

/* The one address 127.0.0.1, or ::1 on a host without IPv4. */
covey_status covey_endpoint_of_loopback(covey_endpoint *endpoint);

/* It may wait for the resolver. */
covey_status covey_endpoint_resolve(const char *host, uint16_t port, covey_endpoint *endpoint);

/* Sorts a peer's addresses into the order in which to try them: first those on a network of this host's, and last those
 * that this host has too, such as a container bridge's, unless it has all of them. */
void covey_endpoint_sort(covey_endpoint *endpoint);

#endif
