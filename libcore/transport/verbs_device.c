#include "transport/verbs_device.h"

#include <glob.h>

#include "base/error.h"
#include "transport/fabric.h"

/* A container may show devices in sysfs that it cannot open, so the device files decide. */
static bool host_has_device(void)
{
    glob_t found;
    const bool has_device = glob("/dev/infiniband/uverbs*", GLOB_NOSORT, NULL, &found) == 0;
    globfree(&found);
    return has_device;
}

#ifndef COVEY_HAS_VERBS

static void probe(const covey_network_site *site, covey_network_offer *offer)
{
    offer->is_present = !covey_fabric_stays_on_loopback(site) && host_has_device();
    (void)covey_fail(COVEY_ERROR_UNAVAILABLE,
                     "Covey was built without verbs; install libibverbs-dev and build it again");
}

const covey_network_driver covey_verbs_driver = {.name = "verbs", .probe = probe};

#else

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/integer.h"
#include "base/log.h"
#include "base/os.h"
#include "cuda/library.h"

enum { FABRIC_INFINIBAND = 1, FABRIC_ROCE_IPV4, FABRIC_ROCE_IPV6 };
enum { ACK_TIMEOUT = 18 /* about 1 s */, RETRIES = 7, RETRY_FOREVER = 7, NOT_READY_DELAY = 12 /* 0.64 ms */ };
enum { MOST_READS = 16, SUBNET_PREFIX_BYTES = 8, FORK_NEEDS_NOTHING = 2, SOFT_ROCE_VENDOR = 0xffffff };

struct covey_verbs_library covey_verbs;
static pthread_once_t load_once = PTHREAD_ONCE_INIT;
static bool is_loaded;

static void load(void)
{
    void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
    if (library == NULL) {
        return;
    }
    is_loaded = true;
#define BIND(name) is_loaded &= covey_library_bind(library, "ibv_" #name, (void *)&covey_verbs.name);
    COVEY_VERBS_FUNCTIONS(BIND)
    covey_library_bind(library, "ibv_reg_dmabuf_mr", (void *)&covey_verbs.reg_dmabuf_mr);
    /* Before Linux 5.12 a fork could take registered pages from the parent. The cure takes them from the child. */
    int (*fork_status)(void) = NULL;
    covey_library_bind(library, "ibv_is_fork_initialized", (void *)&fork_status);
    if (is_loaded && (fork_status == NULL || fork_status() != FORK_NEEDS_NOTHING)) {
        covey_verbs.fork_init();
    }
}

static bool is_roce_v2(const covey_rail *rail, int index)
{
    char path[256];
    char type[16] = "";
    snprintf(path, sizeof path, "/sys/class/infiniband/%s/ports/%d/gid_attrs/types/%d", rail->name, rail->port, index);
    FILE *file = fopen(path, "re");
    if (file == NULL) {
        return false;
    }
    const bool is_read = fgets(type, sizeof type, file) != NULL;
    fclose(file);
    return is_read && strstr(type, "v2") != NULL;
}

static bool is_ipv4(const union ibv_gid *gid)
{
    covey_address address;
    memcpy(address.bytes, gid->raw, sizeof address.bytes);
    return covey_address_is_ipv4(&address);
}

/* RoCE v2 before v1, and then IPv4, global IPv6 and link-local addresses. 0 for an empty entry. */
static int merit_of_gid(const covey_rail *rail, int index, union ibv_gid *gid)
{
    if (covey_verbs.query_gid(rail->context, rail->port, index, gid) != 0 || gid->global.interface_id == 0) {
        return 0;
    }
    const bool is_link_local = gid->raw[0] == 0xfe && (gid->raw[1] & 0xc0) == 0x80;
    return (is_roce_v2(rail, index) ? 4 : 1) + (is_ipv4(gid) ? 2 : !is_link_local);
}

/* Returns the port's fabric, or 0 if it cannot be used. */
static uint32_t examine_port(covey_rail *rail, int wanted_gid)
{
    memset(&rail->attributes, 0, sizeof rail->attributes);
    if (covey_verbs.query_port(rail->context, rail->port, (void *)&rail->attributes) != 0 ||
        rail->attributes.state != IBV_PORT_ACTIVE) {
        return 0;
    }
    const bool is_roce = rail->attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
    if (!is_roce && rail->attributes.link_layer != IBV_LINK_LAYER_INFINIBAND) {
        return 0;
    }
    const int first = wanted_gid < 0 ? 0 : wanted_gid;
    const int last = wanted_gid < 0 && is_roce ? UINT8_MAX : first;
    int best = 0;
    for (int index = first; index <= last && index < rail->attributes.gid_tbl_len; index++) {
        union ibv_gid gid;
        const int merit = merit_of_gid(rail, index, &gid);
        if (merit > best) {
            best = merit;
            rail->gid = gid;
            rail->gid_index = (uint8_t)index;
        }
    }
    if (best == 0) {
        return 0;
    }
    if (!is_roce) {
        return FABRIC_INFINIBAND;
    }
    return is_ipv4(&rail->gid) ? FABRIC_ROCE_IPV4 : FABRIC_ROCE_IPV6;
}

static void close_rail(covey_rail *rail)
{
    if (rail->domain != NULL) {
        covey_verbs.dealloc_pd(rail->domain);
    }
    covey_fork_block();
    covey_descriptor_disown(rail->context->cmd_fd);
    covey_descriptor_disown(rail->context->async_fd);
    covey_verbs.close_device(rail->context);
    covey_fork_allow();
}

/* Opens a port of the device. Returns its fabric, or 0. Sets how many ports the device has. */
static uint32_t open_rail(struct ibv_device *device, int port, int wanted_gid, covey_rail *rail, int *ports)
{
    *rail = (covey_rail){.context = covey_verbs.open_device(device), .port = (uint8_t)port};
    if (rail->context == NULL) {
        return 0;
    }
    covey_descriptor_adopt(rail->context->cmd_fd);
    covey_descriptor_adopt(rail->context->async_fd);
    snprintf(rail->name, sizeof rail->name, "%s", covey_verbs.get_device_name(device));
    struct ibv_device_attr limits;
    uint32_t fabric = 0;
    if (covey_verbs.query_device(rail->context, &limits) == 0 && limits.max_srq > 0) {
        *ports = limits.phys_port_cnt;
        /* Soft-RoCE lets a window's key reach the whole registration. */
        rail->has_windows =
            (limits.device_cap_flags & IBV_DEVICE_MEM_WINDOW) != 0 && limits.vendor_id != SOFT_ROCE_VENDOR;
        rail->reads = (uint8_t)covey_smaller(
            MOST_READS, covey_smaller((uint64_t)limits.max_qp_rd_atom, (uint64_t)limits.max_qp_init_rd_atom));
        fabric = examine_port(rail, wanted_gid);
    }
    rail->domain = fabric != 0 ? covey_verbs.alloc_pd(rail->context) : NULL;
    if (rail->domain == NULL) {
        close_rail(rail);
        return 0;
    }
    return fabric;
}

/* Keeps the ports of the best fabric among the devices that both lists choose. */
static uint32_t open_chosen(struct ibv_device **devices, const covey_settings *settings, const char *preferred,
                            covey_rails *rails)
{
    uint32_t best = 0;
    for (; *devices != NULL; devices++) {
        const char *name = covey_verbs.get_device_name(*devices);
        if ((*devices)->transport_type != IBV_TRANSPORT_IB ||
            !covey_port_is_chosen(settings->verbs_devices, name, COVEY_ANY_PORT) ||
            !covey_name_is_chosen(preferred, name)) {
            continue;
        }
        for (int port = 1, ports = 1; port <= ports; port++) {
            covey_rail rail;
            const uint32_t fabric = open_rail(*devices, port, settings->verbs_gid, &rail, &ports);
            if (fabric == 0) {
                continue;
            }
            if (!covey_port_is_chosen(settings->verbs_devices, name, port)) { /* opening it has counted the ports */
                close_rail(&rail);
                continue;
            }
            if (best == 0 || fabric < best) {
                covey_rails_close(rails);
                best = fabric;
            }
            if (fabric == best && rails->count < COVEY_VERBS_RAILS) {
                rails->of[rails->count++] = rail;
            } else {
                close_rail(&rail);
            }
        }
    }
    return best;
}

/* As a list for covey_name_is_chosen, which chooses all if it has no name. The planner reports a bad topology. */
static void name_nearest(const covey_network_site *site, char *list, size_t capacity)
{
    covey_writer out = covey_writer_on(list, capacity);
    covey_write(&out, "=");
    covey_topology *topology = NULL;
    if (covey_topology_load(site->settings, false, &topology) == COVEY_OK) {
        covey_topology_allow(topology, site->settings->verbs_devices);
        covey_topology_write_nics(topology, covey_topology_nics_of(topology, &site->seat), &out);
    }
    free(topology);
}

static void warn_of_far_nics(int rank, const char *nearest, const covey_rails *rails)
{
    static atomic_flag has_warned = ATOMIC_FLAG_INIT;
    if (rails->count > 0 && !atomic_flag_test_and_set(&has_warned)) {
        covey_log(COVEY_LOG_SLOW,
                  "rank %d cannot use its nearest NICs (%s), and falls back to %s, which may be slower; see `covey "
                  "topology`, and name those that work in COVEY_VERBS_DEVICES",
                  rank, nearest, rails->of[0].name);
    }
}

covey_status covey_rails_open(const covey_network_site *site, covey_rails *rails, covey_network_offer *offer)
{
    rails->count = 0;
    offer->is_present = host_has_device();
    if (!offer->is_present) {
        return covey_fail(COVEY_ERROR_UNAVAILABLE, "this host has no RDMA device in /dev/infiniband");
    }
    pthread_once(&load_once, load);
    if (!is_loaded) {
        return covey_fail(COVEY_ERROR_UNAVAILABLE, "libibverbs.so.1 cannot be loaded; install rdma-core");
    }
    struct ibv_device **devices = covey_verbs.get_device_list(NULL);
    if (devices == NULL) {
        return covey_fail_errno("cannot list the RDMA devices");
    }
    char nearest[COVEY_VERBS_RAILS * COVEY_TOPOLOGY_NAME + 1];
    name_nearest(site, nearest, sizeof nearest);
    offer->fabric = open_chosen(devices, site->settings, nearest, rails);
    if (rails->count == 0) {
        offer->fabric = open_chosen(devices, site->settings, "", rails);
        warn_of_far_nics(site->rank, nearest + 1, rails);
    }
    covey_verbs.free_device_list(devices);
    if (rails->count == 0) {
        return covey_fail(COVEY_ERROR_UNAVAILABLE,
                          "no InfiniBand or RoCE port is active, has an address and is allowed by "
                          "COVEY_VERBS_DEVICES ('%s') and COVEY_VERBS_GID; see ibv_devinfo -v",
                          site->settings->verbs_devices);
    }
    return COVEY_OK;
}

void covey_rails_close(covey_rails *rails)
{
    while (rails->count > 0) {
        close_rail(&rails->of[--rails->count]);
    }
}

static covey_status modify(const covey_rail *rail, struct ibv_qp *pair, struct ibv_qp_attr *attributes, int mask)
{
    errno = covey_verbs.modify_qp(pair, attributes, mask | IBV_QP_STATE);
    return errno == 0 ? COVEY_OK
                      : covey_fail_errno("cannot connect through %s port %d with GID %d (see COVEY_VERBS_DEVICES and "
                                         "COVEY_VERBS_GID)",
                                         rail->name, rail->port, rail->gid_index);
}

covey_status covey_rail_create_pair(const covey_rail *rail, struct ibv_cq *completions, struct ibv_srq *receives,
                                    struct ibv_qp **pair, covey_rail_address *address)
{
    struct ibv_qp_init_attr shape = {
        .send_cq = completions,
        .recv_cq = completions,
        .srq = receives,
        .cap = {.max_send_wr = COVEY_VERBS_QUEUE_DEPTH, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = IBV_QPT_RC,
        .sq_sig_all = 1};
    *pair = covey_verbs.create_qp(rail->domain, &shape);
    if (*pair == NULL) {
        return covey_fail_errno("cannot create a queue pair on %s (see ulimit -l)", rail->name);
    }
    *address = (covey_rail_address){.number = (*pair)->qp_num,
                                    .most_bytes = rail->attributes.max_msg_sz,
                                    .lid = rail->attributes.lid,
                                    .mtu = (uint8_t)rail->attributes.active_mtu,
                                    .reads = rail->reads};
    memcpy(address->gid, rail->gid.raw, sizeof address->gid);
    COVEY_TRY(covey_random(&address->first_packet, sizeof address->first_packet));
    address->first_packet &= 0xffffff;
    struct ibv_qp_attr start = {.qp_state = IBV_QPS_INIT,
                                .port_num = rail->port,
                                .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE};
    return modify(rail, *pair, &start, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
}

covey_status covey_rail_join(const covey_rail *rail, struct ibv_qp *pair, const covey_rail_address *own,
                             const covey_rail_address *peer)
{
    const uint8_t reads = (uint8_t)covey_smaller(own->reads, peer->reads);
    struct ibv_qp_attr receive = {.qp_state = IBV_QPS_RTR,
                                  .path_mtu = (enum ibv_mtu)covey_smaller(own->mtu, peer->mtu),
                                  .dest_qp_num = peer->number,
                                  .rq_psn = peer->first_packet,
                                  .max_dest_rd_atomic = reads,
                                  .min_rnr_timer = NOT_READY_DELAY,
                                  .ah_attr = {.dlid = peer->lid, .port_num = rail->port}};
    if (rail->attributes.link_layer == IBV_LINK_LAYER_ETHERNET ||
        memcmp(own->gid, peer->gid, SUBNET_PREFIX_BYTES) != 0) {
        receive.ah_attr.is_global = 1;
        receive.ah_attr.grh = (struct ibv_global_route){.sgid_index = rail->gid_index, .hop_limit = UINT8_MAX};
        memcpy(receive.ah_attr.grh.dgid.raw, peer->gid, sizeof peer->gid);
    }
    COVEY_TRY(modify(rail, pair, &receive,
                     IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                         IBV_QP_MIN_RNR_TIMER));
    struct ibv_qp_attr send = {.qp_state = IBV_QPS_RTS,
                               .sq_psn = own->first_packet,
                               .timeout = ACK_TIMEOUT,
                               .retry_cnt = RETRIES,
                               .rnr_retry = RETRY_FOREVER,
                               .max_rd_atomic = reads};
    return modify(rail, pair, &send,
                  IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}

covey_status covey_rail_loop_open(const covey_rail *rail, covey_rail_loop *loop)
{
    loop->completions = covey_verbs.create_cq(rail->context, COVEY_VERBS_QUEUE_DEPTH, NULL, NULL, 0);
    if (loop->completions == NULL) {
        return covey_fail_errno("cannot create a completion queue on %s", rail->name);
    }
    covey_rail_address address = {0};
    COVEY_TRY(covey_rail_create_pair(rail, loop->completions, NULL, &loop->pair, &address));
    return covey_rail_join(rail, loop->pair, &address, &address);
}

void covey_rail_loop_close(covey_rail_loop *loop)
{
    if (loop->pair != NULL) {
        covey_verbs.destroy_qp(loop->pair);
    }
    if (loop->completions != NULL) {
        covey_verbs.destroy_cq(loop->completions);
    }
    *loop = (covey_rail_loop){0};
}

covey_status covey_rail_loop_await(const covey_rail *rail, const covey_rail_loop *loop)
{
    const uint64_t deadline = covey_deadline(2 * COVEY_SECOND);
    struct ibv_wc completion = {.status = IBV_WC_RESP_TIMEOUT_ERR};
    for (bool is_late = false; ibv_poll_cq(loop->completions, 1, &completion) == 0 && !is_late;) {
        is_late = covey_now() > deadline; /* a thread that was held up still looks once more */
    }
    return completion.status == IBV_WC_SUCCESS ? COVEY_OK
                                               : covey_fail(COVEY_ERROR_UNAVAILABLE, "%s gave \"%s\"", rail->name,
                                                            covey_verbs.wc_status_str(completion.status));
}

#endif
