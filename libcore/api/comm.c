/* Entry points that create, inspect and close communicators. */
#include "api/comm.h"

#include "api/arguments.h"
#include "api/group.h"
#include "api/record.h"
#include "base/os.h"
#include "collective/cluster_engine.h"
#include "collective/cluster_gpu.h"
#include "collective/engine.h"
#include "collective/gpu_suspend.h"
#include "collective/relay.h"
#include "collective/tuner.h"
#include "comm/cluster.h"
#include "comm/forum.h"
#include "comm/health.h"
#include "comm/region.h"
#include "model/frame.h"

#define KNOWN_FLAGS                                                                                               \
    ((uint64_t)(COVEY_CONFIG_NONBLOCKING | COVEY_CONFIG_SHARE | COVEY_CONFIG_COPY_ENGINE | COVEY_CONFIG_LENIENT | \
                COVEY_CONFIG_ORDER_REPLAYS))

static const covey_module_ops *const modules[COVEY_MODULE_COUNT] = {
    [COVEY_MODULE_FORUM] = &covey_forum_module,     [COVEY_MODULE_CALLS] = &covey_calls_module,
    [COVEY_MODULE_REGIONS] = &covey_regions_module, [COVEY_MODULE_TUNER] = &covey_tuner_module,
    [COVEY_MODULE_HOST] = &covey_host_module,       [COVEY_MODULE_GPU] = &covey_gpu_module,
    [COVEY_MODULE_RELAY] = &covey_relay_module,     [COVEY_MODULE_MODEL] = &covey_model_module,
};

static const covey_module_ops *const cluster_modules[COVEY_MODULE_COUNT] = {
    [COVEY_MODULE_FORUM] = &covey_forum_module,         [COVEY_MODULE_TUNER] = &covey_tuner_module,
    [COVEY_MODULE_HOST] = &covey_cluster_engine_module, [COVEY_MODULE_GPU] = &covey_cluster_gpu_module,
    [COVEY_MODULE_RELAY] = &covey_relay_module,         [COVEY_MODULE_MODEL] = &covey_model_module,
};

static void note_failure(covey_comm *comm)
{
    if (covey_comm_is_open(comm) && covey_comm_device(comm) >= 0) {
        const covey_error cause = *covey_error_current();
        covey_gpu_note_failure(covey_comm_is_cluster(comm) ? covey_cluster_local(comm) : comm);
        covey_error_restore(&cause);
    }
}

static covey_status check_device(const char *function, int device)
{
    if (device < COVEY_DEVICE_AUTO) {
        return COVEY_REFUSE("%s: the device is %d; pass a CUDA ordinal, or COVEY_DEVICE_AUTO, which also serves a rank "
                            "with no GPU",
                            function, device);
    }
    return COVEY_OK;
}

covey_status covey_blueprint_configure(const char *function, const covey_config *given, covey_blueprint *blueprint)
{
    covey_config config = COVEY_CONFIG_INIT;
    COVEY_TRY(covey_read_struct(function, "COVEY_CONFIG_INIT", given, &config, sizeof config));
    covey_settings *settings = &blueprint->settings;
    COVEY_TRY(covey_read_seconds(function, "timeout", config.timeout, &settings->timeout));
    COVEY_TRY(covey_read_seconds(function, "connect_timeout", config.connect_timeout, &settings->connect_timeout));
    COVEY_TRY(check_device(function, config.device));
    if (config.max_blocks < 0) {
        return COVEY_REFUSE("%s: max_blocks is %d; pass a positive bound, or 0 for the default", function,
                            config.max_blocks);
    }
    if (config.flags & ~KNOWN_FLAGS) {
        return COVEY_REFUSE("%s: unknown flags 0x%llx; pass covey_config_flag bits", function,
                            (unsigned long long)(config.flags & ~KNOWN_FLAGS));
    }
    blueprint->flags |= config.flags;
    if (config.name) {
        blueprint->name = config.name;
    }
    if (config.interrupt) {
        blueprint->interrupt = config.interrupt;
        blueprint->interrupt_context = config.interrupt_context;
    }
    if (config.device != COVEY_DEVICE_AUTO) {
        blueprint->device = config.device;
    }
    if (config.max_blocks > 0) {
        settings->max_blocks = config.max_blocks;
    }
    return COVEY_OK;
}

covey_status covey_clear_result(const char *function, covey_comm **comm)
{
    if (!comm) {
        return COVEY_REFUSE("%s: the place for the new communicator is NULL", function);
    }
    *comm = NULL;
    return COVEY_OK;
}

covey_status covey_blueprint_prepare(const char *function, const covey_config *config, covey_comm **comm,
                                     covey_blueprint *blueprint)
{
    COVEY_TRY(covey_clear_result(function, comm));
    *blueprint = (covey_blueprint){.name = "",
                                   .device = COVEY_DEVICE_AUTO,
                                   .badge = covey_environment_badge(),
                                   .modules = modules,
                                   .cluster_modules = cluster_modules,
                                   .attach = covey_gpu_attach,
                                   .note_failure = note_failure};
    COVEY_TRY(covey_settings_read(&blueprint->settings));
    return covey_blueprint_configure(function, config, blueprint);
}

static covey_status check_place(const char *function, int rank, int size)
{
    if (size < 1) {
        return COVEY_REFUSE("%s: size is %d; a communicator has at least one rank", function, size);
    }
    if (rank < 0 || rank >= size) {
        return COVEY_REFUSE("%s: rank %d is outside 0 to %d", function, rank, size - 1);
    }
    return COVEY_OK;
}

covey_status covey_unique_id_create(covey_unique_id *id)
{
    return id ? covey_bootstrap_public_id(id) : COVEY_REFUSE("unique_id_create: the place for the id is NULL");
}

covey_status covey_unique_id_create_local(covey_unique_id *id)
{
    return id ? covey_bootstrap_unique_id(id) : COVEY_REFUSE("unique_id_create_local: the place for the id is NULL");
}

covey_status covey_unique_id_create_brokered(covey_unique_id *id)
{
    return id ? covey_bootstrap_brokered_id(id)
              : COVEY_REFUSE("unique_id_create_brokered: the place for the id is NULL");
}

covey_status covey_comm_create(const covey_unique_id *id, int rank, int size, const covey_config *config,
                               covey_comm **comm)
{
    covey_blueprint blueprint;
    COVEY_TRY(covey_blueprint_prepare("comm_create", config, comm, &blueprint));
    COVEY_TRY(check_place("comm_create", rank, size));
    if (!id) {
        return COVEY_REFUSE("comm_create: the id is NULL; make one with covey_unique_id_create");
    }
    covey_rendezvous rendezvous;
    COVEY_TRY(covey_rendezvous_from_id(id, rank, size, &rendezvous));
    return covey_comm_start(&blueprint, &rendezvous, comm);
}

covey_status covey_comm_connect(const char *address, int rank, int size, const covey_config *config, covey_comm **comm)
{
    covey_blueprint blueprint;
    COVEY_TRY(covey_blueprint_prepare("comm_connect", config, comm, &blueprint));
    COVEY_TRY(check_place("comm_connect", rank, size));
    if (!address) {
        return COVEY_REFUSE("comm_connect: the address is NULL; pass \"host:port\"");
    }
    covey_rendezvous rendezvous;
    COVEY_TRY(covey_rendezvous_from_address(address, rank, size, &rendezvous));
    return covey_comm_start(&blueprint, &rendezvous, comm);
}

covey_status covey_comm_create_from_environment(const covey_config *config, covey_comm **comm)
{
    covey_blueprint blueprint;
    COVEY_TRY(covey_blueprint_prepare("comm_create_from_environment", config, comm, &blueprint));
    covey_rendezvous rendezvous;
    const covey_launcher_wait wait = {covey_deadline(blueprint.settings.connect_timeout), blueprint.interrupt,
                                      blueprint.interrupt_context};
    COVEY_TRY(covey_rendezvous_from_environment(&wait, &rendezvous));
    return covey_comm_start(&blueprint, &rendezvous, comm);
}

covey_status covey_comm_create_from_callback(covey_all_gather_callback all_gather, void *context, int rank, int size,
                                             const covey_config *config, covey_comm **comm)
{
    covey_blueprint blueprint;
    COVEY_TRY(covey_blueprint_prepare("comm_create_from_callback", config, comm, &blueprint));
    COVEY_TRY(check_place("comm_create_from_callback", rank, size));
    if (!all_gather) {
        return COVEY_REFUSE("comm_create_from_callback: the callback is NULL");
    }
    covey_rendezvous rendezvous;
    COVEY_TRY(covey_rendezvous_from_callback(all_gather, context, rank, size, &rendezvous));
    return covey_comm_start(&blueprint, &rendezvous, comm);
}

static covey_status start_all(covey_blueprint *blueprint, int size, const int *devices, covey_comm **comms)
{
    covey_unique_id id;
    COVEY_TRY(covey_bootstrap_unique_id(&id));
    blueprint->flags |= COVEY_CONFIG_NONBLOCKING;
    for (int rank = 0; rank < size; rank++) {
        covey_rendezvous rendezvous;
        COVEY_TRY(covey_rendezvous_from_id(&id, rank, size, &rendezvous));
        if (devices) {
            blueprint->device = devices[rank];
        }
        const covey_status status = covey_comm_start(blueprint, &rendezvous, &comms[rank]);
        if (status != COVEY_IN_PROGRESS) {
            return status;
        }
    }
    return COVEY_OK;
}

covey_status covey_comm_create_all(int size, const int *devices, const covey_config *config, covey_comm **comms)
{
    COVEY_TRY(check_place("comm_create_all", 0, size));
    if (!comms) {
        return COVEY_REFUSE("comm_create_all: the array for the new communicators is NULL");
    }
    for (int rank = 0; rank < size; rank++) {
        comms[rank] = NULL;
    }
    covey_blueprint blueprint;
    COVEY_TRY(covey_blueprint_prepare("comm_create_all", config, comms, &blueprint));
    for (int rank = 0; devices && rank < size; rank++) {
        COVEY_TRY(check_device("comm_create_all", devices[rank]));
    }

    const bool blocking = !(blueprint.flags & COVEY_CONFIG_NONBLOCKING);
    covey_status status = start_all(&blueprint, size, devices, comms);
    for (int rank = 0; blocking && status == COVEY_OK && rank < size; rank++) {
        status = covey_comm_enter(comms[rank]);
    }
    if (status == COVEY_OK) {
        return blocking ? COVEY_OK : COVEY_IN_PROGRESS;
    }
    const covey_error cause = *covey_error_current();
    for (int rank = 0; rank < size && comms[rank]; rank++) {
        covey_comm_destroy(comms[rank]);
        comms[rank] = NULL;
    }
    return covey_error_restore(&cause);
}

covey_status covey_comm_split(covey_comm *comm, int color, int key, const covey_config *config, covey_comm **child)
{
    COVEY_TRY(covey_clear_result("comm_split", child));
    COVEY_TRY(covey_comm_validate(comm, "comm_split"));
    COVEY_TRY(covey_group_forbid("comm_split"));
    if (color < COVEY_COLOR_NONE) {
        return COVEY_REFUSE("comm_split: color is %d; pass 0 or more, or COVEY_COLOR_NONE", color);
    }
    COVEY_TRY(covey_comm_enter(comm));
    covey_blueprint blueprint;
    covey_comm_blueprint(comm, &blueprint);
    COVEY_TRY(covey_blueprint_configure("comm_split", config, &blueprint));
    return covey_comm_start_split(&blueprint, comm, color, key, child);
}

static covey_status pass_to_gpu(covey_comm *comm, covey_status status)
{
    if (status != COVEY_OK) {
        note_failure(comm);
    }
    return status;
}

static covey_status check_held(covey_comm *comm)
{
    COVEY_TRY(covey_comm_validate(comm, "comm_check"));
    COVEY_TRY(covey_comm_check_birth(comm));
    const bool creating = covey_comm_is_creating(comm); /* read first: a failure is set before creation ends */
    covey_gpu_notice_replay(comm);
    covey_health_catch_up(comm);
    const bool is_lenient = (covey_comm_flags(comm) & COVEY_CONFIG_LENIENT) != 0; /* only calls miss a peer */
    COVEY_TRY(pass_to_gpu(comm, is_lenient ? covey_health_check(comm) : covey_comm_inspect(comm)));
    return creating ? COVEY_IN_PROGRESS : COVEY_OK;
}

covey_status covey_comm_check(covey_comm *comm)
{
    COVEY_TRY(covey_comm_validate(comm, "comm_check"));
    covey_comm_hold_open(comm);
    const covey_status status = check_held(comm);
    covey_comm_let_close(comm);
    return status;
}

covey_status covey_comm_synchronize(covey_comm *comm)
{
    COVEY_TRY(covey_comm_validate(comm, "comm_synchronize"));
    COVEY_TRY(covey_group_forbid("comm_synchronize"));
    covey_ring *ring = covey_record_synchronize(comm);
    const covey_status status = covey_comm_drain(comm);
    if (ring) {
        covey_ring_leave(ring);
    }
    return *covey_health_word(comm) ? pass_to_gpu(comm, status) : status;
}

/* With a reason it abandons, and with NULL it aborts. */
static covey_status give_up(const char *function, covey_comm *comm, const char *reason)
{
    COVEY_TRY(covey_comm_validate_handle(comm, function));
    if (covey_comm_is_closed(comm)) {
        return COVEY_OK;
    }
    const covey_error earlier = *covey_error_current();
    /* The failure may be what lets another thread's close finish. */
    covey_comm_hold_open(comm);
    if (!covey_comm_is_closed(comm)) {
        covey_comm_withdraw(comm, reason != NULL);
        if (reason) {
            covey_comm_desert(comm, reason);
        } else {
            covey_comm_give_up(comm);
        }
        pass_to_gpu(comm, COVEY_ERROR_ABORTED);
    }
    covey_comm_let_close(comm);
    return covey_error_keep(&earlier, COVEY_OK);
}

covey_status covey_comm_abort(covey_comm *comm)
{
    return give_up("comm_abort", comm, NULL);
}

covey_status covey_comm_abandon(covey_comm *comm, const char *reason)
{
    return give_up("comm_abandon", comm, reason ? reason : "");
}

covey_status covey_comm_close(covey_comm *comm)
{
    if (!comm || covey_comm_is_inherited(comm)) {
        return COVEY_OK;
    }
    const covey_error earlier = *covey_error_current();
    return covey_error_keep(&earlier, covey_comm_destroy(comm));
}
