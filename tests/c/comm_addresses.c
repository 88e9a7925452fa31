/* Meeting by address on an odd host. It lives in network and host-name namespaces of its own, which lead nowhere. */
#include <net/if.h>
#include <netinet/in.h>
#include <sched.h>
#include <sys/ioctl.h>

#include "comm_check.h"

#define HOST_NAME "unknown-to-any-resolver.invalid"

static void connect_by_address(int rank, int size, void *addresses)
{
    covey_comm *comm = NULL;
    CHECK_OK(covey_comm_connect(((const char **)addresses)[rank], rank, size, NULL, &comm));
    check_works(comm, 1);
    CHECK_OK(covey_comm_close(comm));
}

static void connect_as_torchrun_would(int rank, int size, void *master)
{
    setenv("RANK", rank == 0 ? "0" : "1", 1);
    setenv("WORLD_SIZE", "2", 1);
    setenv("MASTER_ADDR", master, 1);
    setenv("MASTER_PORT", "29500", 1);
    covey_comm *comm = NULL;
    CHECK_OK(covey_comm_create_from_environment(NULL, &comm));
    CHECK_EQUAL(covey_comm_size(comm), size);
    check_works(comm, 2);
    CHECK_OK(covey_comm_close(comm));
}

static void a_host_whose_name_does_not_resolve_works(void)
{
    CHECK_EQUAL(sethostname(HOST_NAME, strlen(HOST_NAME)), 0);
    check_ranks(CHECK_PROCESSES, 2, connect_by_address, (const char *[]){HOST_NAME ":29400", HOST_NAME ":29400"});
    check_ranks(CHECK_PROCESSES, 2, connect_as_torchrun_would, HOST_NAME);
}

/* Brings the loopback up, and takes its IPv4 address away. */
static void keep_only_ipv6(void)
{
    const int control = socket(AF_INET, SOCK_DGRAM, 0);
    const int probe = socket(AF_INET6, SOCK_DGRAM, 0);
    struct ifreq request = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    const struct sockaddr_in6 loopback = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    if (ioctl(control, SIOCSIFFLAGS, &request) != 0 ||
        bind(probe, (const struct sockaddr *)&loopback, sizeof loopback) != 0) {
        check_skip("the last part needs IPv6");
    }
    request.ifr_addr = (struct sockaddr){.sa_family = AF_INET};
    CHECK_EQUAL(ioctl(control, SIOCSIFADDR, &request), 0);
    CHECK(ioctl(control, SIOCGIFADDR, &request) != 0);
    close(probe);
    close(control);
}

static void a_host_with_only_ipv6_works(void)
{
    keep_only_ipv6();
    check_ranks(CHECK_PROCESSES, 3, connect_by_address,
                (const char *[]){"[::1]:29400", "localhost:29400", "[::]:29400"});
    check_ranks(CHECK_PROCESSES, 2, connect_as_torchrun_would, "::1");
}

static void on_an_odd_host(int rank, int size, void *context)
{
    (void)rank, (void)size, (void)context;
    if (unshare(CLONE_NEWNET | CLONE_NEWUTS) != 0 && unshare(CLONE_NEWUSER | CLONE_NEWNET | CLONE_NEWUTS) != 0) {
        check_skip("this process may not create namespaces");
    }
    CHECK_RUN(a_host_whose_name_does_not_resolve_works);
    CHECK_RUN(a_host_with_only_ipv6_works);
}

int main(void)
{
    check_timeout(30);
    check_ranks(CHECK_PROCESSES, 1, on_an_odd_host, NULL);
}
