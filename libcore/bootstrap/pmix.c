/* The little of the PMIx standard's ABI that passes one string from rank 0 to all. */
#include <dlfcn.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/integer.h"
#include "base/os.h"
#include "base/parse.h"
#include "base/settings.h"
#include "bootstrap/process_manager.h"

enum { PMIX_BOOL = 1, PMIX_STRING = 3, PMIX_INT = 6, PMIX_GLOBAL = 3, PMIX_ERR_TIMEOUT = -24 };

typedef struct pmix_process {
    char job[256];
    uint32_t rank;
} pmix_process;

typedef struct pmix_value {
    uint16_t type;
    union {
        bool flag;
        int integer;
        char *string;
        uint64_t widest[3];
    } data;
} pmix_value;

typedef struct pmix_info {
    char key[512];
    uint32_t flags;
    pmix_value value;
} pmix_info;

typedef struct pmix {
    int (*init)(pmix_process *own, pmix_info *options, size_t count);
    int (*put)(uint8_t scope, const char *key, pmix_value *value);
    int (*commit)(void);
    int (*fence)(const pmix_process *members, size_t member_count, const pmix_info *options, size_t count);
    int (*get)(const pmix_process *owner, const char *key, const pmix_info *options, size_t count, pmix_value **value);
    int (*finalize)(const pmix_info *options, size_t count);
} pmix;

static const char id_key[512] = "covey.id";

static int (*finalize)(const pmix_info *options, size_t count);
static pid_t initialized_in;

/* mpirun wants each init matched, but MPI cannot start once the last one has been. */
static void end_session(void)
{
    if (initialized_in == getpid()) {
        finalize(NULL, 0);
    }
}

static bool find(void *library, const char *name, void *function)
{
    void *symbol = dlsym(library, name);
    memcpy(function, (const void *)&symbol, sizeof symbol);
    return symbol != NULL;
}

/* It stays loaded, since MPI may share it. */
static bool load(pmix *api)
{
    void *library = dlopen("libpmix.so.2", RTLD_NOW | RTLD_GLOBAL);
    return library != NULL && find(library, "PMIx_Init", (void *)&api->init) &&
           find(library, "PMIx_Put", (void *)&api->put) && find(library, "PMIx_Commit", (void *)&api->commit) &&
           find(library, "PMIx_Fence", (void *)&api->fence) && find(library, "PMIx_Get", (void *)&api->get) &&
           find(library, "PMIx_Finalize", (void *)&api->finalize);
}

/* Gives a PMIx status. */
static int trade_id(const pmix *api, pmix_process own, int seconds, covey_unique_id *id)
{
    char text[COVEY_ID_TEXT];
    covey_id_format(id, text);
    const pmix_info options[] = {{"pmix.timeout", 0, {PMIX_INT, {.integer = seconds}}},
                                 {"pmix.collect", 0, {PMIX_BOOL, {.flag = true}}}};
    int code = own.rank == 0 ? api->put(PMIX_GLOBAL, id_key, &(pmix_value){PMIX_STRING, {.string = text}}) : 0;
    code = code == 0 ? api->commit() : code;
    code = code == 0 ? api->fence(NULL, 0, options, 2) : code;
    if (code != 0 || own.rank == 0) {
        return code;
    }
    own.rank = 0;
    pmix_value *value = NULL;
    code = api->get(&own, id_key, options, 1, &value);
    if (code != 0 || value == NULL || value->type != PMIX_STRING) {
        free(value);
        return code != 0 ? code : -1;
    }
    const bool is_id = value->data.string != NULL && covey_parse_hex(value->data.string, id->bytes, sizeof id->bytes);
    free(value->data.string);
    free(value);
    return is_id ? 0 : -1;
}

covey_status covey_pmix_broadcast(int rank, covey_unique_id *id)
{
    covey_settings settings;
    COVEY_TRY(covey_settings_read(&settings));
    pmix api;
    if (getenv("PMIX_NAMESPACE") == NULL || getenv("PMIX_RANK") == NULL || !load(&api)) {
        return covey_fail(COVEY_ERROR_UNAVAILABLE,
                          "mpirun spread this job over several hosts, but its PMIx is not at hand: put the folder of "
                          "Open MPI's libpmix.so.2 on LD_LIBRARY_PATH, or connect by address");
    }
    pmix_process own;
    int code = api.init(&own, NULL, 0);
    if (code == 0) {
        code = trade_id(&api, own, (int)covey_smaller(settings.connect_timeout / COVEY_SECOND + 1, INT_MAX), id);
        finalize = api.finalize;
        initialized_in = getpid();
        (void)atexit(end_session);
    }
    if (code == PMIX_ERR_TIMEOUT) {
        return covey_fail(COVEY_ERROR_TIMEOUT, "not all ranks of mpirun's job began to create a communicator in time: "
                                               "if they are only slow to start, raise COVEY_CONNECT_TIMEOUT");
    }
    return code == 0 ? COVEY_OK
                     : covey_fail(COVEY_ERROR_SYSTEM,
                                  "mpirun did not tell rank %d where rank 0 is (PMIx error %d): connect by address",
                                  rank, code);
}
