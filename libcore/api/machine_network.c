/* Interfaces and RDMA ports, and whether each transport between hosts could be used. */
#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "api/machine.h"
#include "base/error.h"
#include "bootstrap/endpoint.h"
#include "bootstrap/tls.h"
#include "transport/fabric.h"
#include "transport/verbs_device.h"

/* A bridge, a bond and a VLAN each link to the interfaces under them. */
static void write_lower(const void *context, const char *path, const char *name)
{
    const covey_machine *machine = context;
    (void)path;
    if (strncmp(name, "lower_", strlen("lower_")) == 0) {
        covey_json_string(machine->json, NULL, name + strlen("lower_"));
    }
}

static void write_interface(const void *context, const char *path, const char *name)
{
    const covey_machine *machine = context;
    covey_json *json = machine->json;
    if (!covey_file_exists(path, "operstate")) {
        return;
    }
    const int64_t flags = covey_file_number(path, "flags");
    covey_json_open_object(json, NULL);
    covey_json_string(json, "name", name);
    covey_json_bool(json, "is_chosen", covey_name_is_chosen(machine->settings->interface, name));
    covey_json_bool(json, "is_physical", covey_file_exists(path, "device"));
    covey_json_bool(json, "is_bridge", covey_file_exists(path, "bridge"));
    covey_json_bool(json, "is_up", flags >= 0 && (flags & IFF_UP));
    covey_fact_line(json, "state", path, "operstate");
    covey_fact_number(json, "mtu", path, "mtu");
    covey_fact_number(json, "megabits", path, "speed");
    covey_fact_line(json, "duplex", path, "duplex");
    covey_fact_number(json, "crc_errors", path, "statistics/rx_crc_errors");
    covey_json_open_array(json, "lower");
    covey_folder_visit(path, write_lower, machine);
    covey_json_close_array(json);
    covey_machine_pci(json, "pci", covey_path_join(path, "device").text);
    covey_json_close_object(json);
}

/* sysfs may show the interfaces of another network namespace, so this asks the kernel. */
static int64_t mtu_of(const char *name)
{
    struct ifreq request = {0};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    const int asker = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    const bool is_known = asker >= 0 && ioctl(asker, SIOCGIFMTU, &request) == 0;
    if (asker >= 0) {
        close(asker);
    }
    return is_known ? request.ifr_mtu : -1;
}

static int place_in(const covey_endpoint *offered, const covey_address *address)
{
    for (int index = 0; index < offered->count; index++) {
        if (memcmp(&offered->addresses[index], address, sizeof *address) == 0) {
            return index;
        }
    }
    return -1;
}

static void write_address(covey_json *json, const struct ifaddrs *entry, const covey_endpoint *offered)
{
    covey_address address;
    if (!covey_address_from_socket(entry->ifa_addr, &address, NULL)) {
        return;
    }
    char text[COVEY_ADDRESS_TEXT];
    covey_address_format(text, &address, 0);
    const char *bare = text + (text[0] == '[');
    const bool is_live = (entry->ifa_flags & IFF_UP) && (entry->ifa_flags & IFF_RUNNING);
    covey_json_open_object(json, NULL);
    covey_json_string(json, "interface", entry->ifa_name);
    covey_json_bytes(json, "address", bare, strcspn(bare, bare == text ? ":" : "]"));
    covey_json_bool(json, "is_loopback", entry->ifa_flags & IFF_LOOPBACK);
    covey_json_bool(json, "is_live", is_live);
    covey_fact_count(json, "mtu", mtu_of(entry->ifa_name));
    covey_fact_count(json, "preference", is_live ? place_in(offered, &address) : -1);
    covey_json_close_object(json);
}

static void write_addresses(const covey_machine *machine)
{
    covey_endpoint offered;
    covey_fact_error(machine->json, "error", covey_endpoint_of_host(machine->settings->interface, &offered));
    covey_json_open_array(machine->json, "addresses");
    struct ifaddrs *all = NULL;
    if (getifaddrs(&all) == 0) {
        for (const struct ifaddrs *entry = all; entry != NULL; entry = entry->ifa_next) {
            write_address(machine->json, entry, &offered);
        }
        freeifaddrs(all);
    }
    covey_json_close_array(machine->json);
}

static void write_port(const void *context, const char *path, const char *name)
{
    covey_json *json = ((const covey_machine *)context)->json;
    covey_json_open_object(json, NULL);
    covey_json_string(json, "number", name);
    covey_fact_line(json, "state", path, "state");
    covey_fact_line(json, "physical_state", path, "phys_state");
    covey_fact_line(json, "link_layer", path, "link_layer");
    covey_fact_number(json, "gigabits", path, "rate");
    covey_fact_number(json, "times_down", path, "counters/link_downed");
    covey_fact_number(json, "symbol_errors", path, "counters/symbol_error");
    covey_fact_number(json, "receive_errors", path, "counters/port_rcv_errors");
    covey_json_close_object(json);
}

static void write_rdma_device(const void *context, const char *path, const char *name)
{
    const covey_machine *machine = context;
    covey_json *json = machine->json;
    covey_json_open_object(json, NULL);
    covey_json_string(json, "name", name);
    covey_json_bool(json, "is_chosen", covey_port_is_chosen(machine->settings->verbs_devices, name, COVEY_ANY_PORT));
    covey_fact_line(json, "model", path, "hca_type");
    covey_fact_line(json, "firmware", path, "fw_ver");
    covey_machine_pci(json, "pci", covey_path_join(path, "device").text);
    covey_json_open_array(json, "ports");
    covey_folder_visit(covey_path_join(path, "ports").text, write_port, machine);
    covey_json_close_array(json);
    covey_json_close_object(json);
}

void covey_machine_network(const covey_machine *machine)
{
    covey_json *json = machine->json;
    write_addresses(machine);
    covey_json_open_array(json, "interfaces");
    const int count =
        covey_folder_visit(covey_path_join(machine->root, "sys/class/net").text, write_interface, machine);
    covey_json_close_array(json);
    covey_json_bool(json, "has_sysfs", count >= 0);
    covey_json_open_array(json, "rdma_devices");
    covey_folder_visit(covey_path_join(machine->root, "sys/class/infiniband").text, write_rdma_device, machine);
    covey_json_close_array(json);
}

/* As a rank of a job on several hosts would ask. Nothing is connected. */
static void write_offer(const covey_machine *machine, const covey_network_driver *driver)
{
    const covey_network_site site = {
        .size = 2, .access.uses_tls = machine->settings->tls, .purpose = "doctor", .settings = machine->settings};
    covey_network_offer offer = {0};
    driver->probe(&site, &offer);
    covey_json_bool(machine->json, "is_present", offer.is_present);
    covey_fact_error(machine->json, "error", offer.is_usable ? COVEY_OK : COVEY_ERROR_UNAVAILABLE);
}

void covey_machine_transports(const covey_machine *machine)
{
    covey_json *json = machine->json;
    covey_json_open_object(json, "verbs");
    write_offer(machine, &covey_verbs_driver);
#ifdef COVEY_HAS_VERBS
    covey_json_bool(json, "is_built", true);
    covey_json_bool(json, "has_dma_buf", covey_verbs.reg_dmabuf_mr != NULL);
#else
    covey_json_bool(json, "is_built", false);
    covey_json_bool(json, "has_dma_buf", false);
#endif
    covey_json_close_object(json);

    covey_json_open_object(json, "plugin");
    write_offer(machine, &covey_plugin_driver);
    covey_json_close_object(json);

    covey_json_open_object(json, "tls");
    covey_fact_error(json, "error", covey_tls_load());
    covey_json_close_object(json);
}
