#include "bootstrap/endpoint.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/parse.h"

#define IPV4_OFFSET 12

static const uint8_t ipv4_prefix[IPV4_OFFSET] = {[10] = 0xff, 0xff};

bool covey_address_is_ipv4(const covey_address *address)
{
    return memcmp(address->bytes, ipv4_prefix, sizeof ipv4_prefix) == 0;
}

bool covey_address_is_loopback(const covey_address *address)
{
    return covey_address_is_ipv4(address) ? address->bytes[IPV4_OFFSET] == IN_LOOPBACKNET
                                          : memcmp(address->bytes, &in6addr_loopback, sizeof address->bytes) == 0;
}

/* These mean something only together with an interface of the host that uses them. */
static bool is_link_local(const covey_address *address)
{
    return address->bytes[0] == 0xfe && (address->bytes[1] & 0xc0) == 0x80;
}

bool covey_address_from_socket(const struct sockaddr *socket_address, covey_address *address, uint16_t *port)
{
    uint16_t found = 0;
    if (socket_address != NULL && socket_address->sa_family == AF_INET) {
        struct sockaddr_in four;
        memcpy(&four, socket_address, sizeof four);
        memcpy(address->bytes, ipv4_prefix, sizeof ipv4_prefix);
        memcpy(address->bytes + IPV4_OFFSET, &four.sin_addr, sizeof four.sin_addr);
        found = four.sin_port;
    } else if (socket_address != NULL && socket_address->sa_family == AF_INET6) {
        struct sockaddr_in6 six;
        memcpy(&six, socket_address, sizeof six);
        memcpy(address->bytes, &six.sin6_addr, sizeof address->bytes);
        found = six.sin6_port;
    } else {
        return false;
    }
    if (port != NULL) {
        *port = ntohs(found);
    }
    return true;
}

socklen_t covey_address_to_socket(const covey_address *address, uint16_t port, struct sockaddr_storage *socket_address)
{
    if (covey_address_is_ipv4(address)) {
        struct sockaddr_in four = {.sin_family = AF_INET, .sin_port = htons(port)};
        memcpy(&four.sin_addr, address->bytes + IPV4_OFFSET, sizeof four.sin_addr);
        memcpy(socket_address, &four, sizeof four);
        return sizeof four;
    }
    struct sockaddr_in6 six = {.sin6_family = AF_INET6, .sin6_port = htons(port)};
    memcpy(&six.sin6_addr, address->bytes, sizeof address->bytes);
    memcpy(socket_address, &six, sizeof six);
    return sizeof six;
}

const char *covey_address_format(char text[COVEY_ADDRESS_TEXT], const covey_address *address, uint16_t port)
{
    const bool is_short = covey_address_is_ipv4(address);
    char host[INET6_ADDRSTRLEN] = "";
    inet_ntop(is_short ? AF_INET : AF_INET6, address->bytes + (is_short ? IPV4_OFFSET : 0), host, sizeof host);
    (void)snprintf(text, COVEY_ADDRESS_TEXT, "%s%s%s:%u", is_short ? "" : "[", host, is_short ? "" : "]", port);
    return text;
}

enum { NO_PORTS = -1 };

/* An entry that names one port does not exclude its whole device. */
static bool has_port(const char *entry, size_t *length, int port, bool excludes)
{
    const char *colon = port == NO_PORTS ? NULL : memchr(entry, ':', *length);
    if (colon == NULL) {
        return true;
    }
    *length = (size_t)(colon - entry);
    const long named = strtol(colon + 1, NULL, 10); /* 0 if it is left out, as NCCL allows in "mlx5_0::2" */
    return named == 0 || (port == COVEY_ANY_PORT ? !excludes : named == port);
}

bool covey_name_is_chosen(const char *list, const char *name)
{
    return covey_port_is_chosen(list, name, NO_PORTS);
}

bool covey_port_is_chosen(const char *list, const char *name, int port)
{
    list += strspn(list, " ");
    const bool excludes = *list == '^';
    list += excludes;
    const bool is_exact = *list == '=';
    list += is_exact;
    bool has_entry = false;
    for (; *list != '\0'; list += *list == ',') {
        size_t length = strcspn(list, ",");
        const char *end = list + length;
        const char *entry = covey_parse_trim(list, &length);
        if (has_port(entry, &length, port, excludes) && length > 0 && strncmp(entry, name, length) == 0 &&
            (!is_exact || name[length] == '\0')) {
            return !excludes;
        }
        has_entry |= length > 0;
        list = end;
    }
    return excludes || !has_entry;
}

static bool has_address(const covey_endpoint *endpoint, const covey_address *address)
{
    for (int index = 0; index < endpoint->count; index++) {
        if (memcmp(&endpoint->addresses[index], address, sizeof *address) == 0) {
            return true;
        }
    }
    return false;
}

static void add_address(covey_endpoint *endpoint, const covey_address *address)
{
    if (endpoint->count < COVEY_ENDPOINT_ADDRESSES && !is_link_local(address) && !has_address(endpoint, address)) {
        endpoint->addresses[endpoint->count++] = *address;
    }
}

enum { PLAIN_IPV4, PLAIN_IPV6, VIRTUAL, LOOPBACK, LIKELIHOODS };

static int likelihood_of(const struct ifaddrs *interface, const covey_address *address)
{
    if (interface->ifa_flags & IFF_LOOPBACK) {
        return LOOPBACK;
    }
    if (covey_name_is_chosen("docker,virbr,br-,cni,flannel,podman,lxc,kube", interface->ifa_name)) {
        return VIRTUAL;
    }
    return covey_address_is_ipv4(address) ? PLAIN_IPV4 : PLAIN_IPV6;
}

static void add_interfaces(const struct ifaddrs *interfaces, const char *list, int likelihood, covey_endpoint *endpoint)
{
    for (const struct ifaddrs *next = interfaces; next != NULL; next = next->ifa_next) {
        covey_address address;
        if ((next->ifa_flags & IFF_UP) && (next->ifa_flags & IFF_RUNNING) &&
            covey_address_from_socket(next->ifa_addr, &address, NULL) && likelihood_of(next, &address) == likelihood &&
            covey_name_is_chosen(list, next->ifa_name)) {
            add_address(endpoint, &address);
        }
    }
}

covey_status covey_endpoint_of_host(const char *interfaces, covey_endpoint *endpoint)
{
    *endpoint = (covey_endpoint){0};
    struct ifaddrs *all = NULL;
    if (getifaddrs(&all) != 0) {
        return covey_fail_errno("cannot list this host's network interfaces");
    }
    /* No interface has an empty name, so only a list that chooses by default chooses that. */
    const bool names_some = !covey_name_is_chosen(interfaces, "");
    for (int likelihood = 0; likelihood < LIKELIHOODS; likelihood++) {
        if (likelihood != LOOPBACK || names_some || endpoint->count == 0) {
            add_interfaces(all, interfaces, likelihood, endpoint);
        }
    }
    char names[256] = "";
    for (const struct ifaddrs *next = all; next != NULL && endpoint->count == 0; next = next->ifa_next) {
        covey_address address;
        if (covey_address_from_socket(next->ifa_addr, &address, NULL) && strstr(names, next->ifa_name) == NULL) {
            const size_t length = strlen(names);
            (void)snprintf(names + length, sizeof names - length, "%s%s", length > 0 ? ", " : "", next->ifa_name);
        }
    }
    freeifaddrs(all);
    if (endpoint->count == 0) {
        return covey_fail(COVEY_ERROR_UNAVAILABLE,
                          "COVEY_INTERFACE=\"%.200s\" chooses no network interface that is up and "
                          "has an address; this host has: %s",
                          interfaces, names[0] != '\0' ? names : "none");
    }
    return COVEY_OK;
}

covey_status covey_endpoint_of_loopback(covey_endpoint *endpoint)
{
    COVEY_TRY(covey_endpoint_of_host("=lo", endpoint));
    endpoint->count = 1;
    return COVEY_OK;
}

covey_status covey_endpoint_resolve(const char *host, uint16_t port, covey_endpoint *endpoint)
{
    *endpoint = (covey_endpoint){.port = port};
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM};
    struct addrinfo *entries = NULL;
    const int error = getaddrinfo(host, NULL, &hints, &entries);
    if (error != 0) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "cannot resolve the host \"%.300s\": %s; give its address instead",
                          host, gai_strerror(error));
    }
    for (const struct addrinfo *entry = entries; entry != NULL; entry = entry->ai_next) {
        covey_address address;
        if (covey_address_from_socket(entry->ai_addr, &address, NULL)) {
            add_address(endpoint, &address);
        }
    }
    freeaddrinfo(entries);
    if (endpoint->count == 0) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "the host \"%.300s\" has only link-local addresses; give another",
                          host);
    }
    return COVEY_OK;
}

enum { NEIGHBOUR, ROUTED, OWN, DISTANCES };

static int distance_of(const struct ifaddrs *interfaces, const covey_address *address)
{
    int distance = ROUTED;
    for (const struct ifaddrs *next = interfaces; next != NULL; next = next->ifa_next) {
        covey_address own;
        covey_address mask;
        if (!covey_address_from_socket(next->ifa_addr, &own, NULL) ||
            !covey_address_from_socket(next->ifa_netmask, &mask, NULL)) {
            continue;
        }
        if (memcmp(&own, address, sizeof own) == 0) {
            return OWN;
        }
        bool is_inside =
            (next->ifa_flags & IFF_RUNNING) && covey_address_is_ipv4(&own) == covey_address_is_ipv4(address);
        for (size_t byte = 0; byte < sizeof own.bytes; byte++) {
            is_inside &= ((own.bytes[byte] ^ address->bytes[byte]) & mask.bytes[byte]) == 0;
        }
        distance = is_inside ? NEIGHBOUR : distance;
    }
    return distance;
}

void covey_endpoint_sort(covey_endpoint *endpoint)
{
    endpoint->count = endpoint->count < COVEY_ENDPOINT_ADDRESSES ? endpoint->count : COVEY_ENDPOINT_ADDRESSES;
    struct ifaddrs *interfaces = NULL;
    if (endpoint->count < 2 || getifaddrs(&interfaces) != 0) {
        return;
    }
    covey_endpoint sorted = {.port = endpoint->port};
    for (int distance = 0; distance < DISTANCES; distance++) {
        for (int index = 0; index < endpoint->count; index++) {
            if (distance_of(interfaces, &endpoint->addresses[index]) == distance) {
                sorted.addresses[sorted.count++] = endpoint->addresses[index];
            }
        }
    }
    freeifaddrs(interfaces);
    *endpoint = sorted;
}
