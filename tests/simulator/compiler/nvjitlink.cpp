/* Stands in for nvJitLink. It links the object files of the stand-in NVRTC into a shared object, which serves as the
 * cubin. */
#include <atomic>
#include <cstdint>
#include <cstring>
#include <stdexcept>

#include "../driver/machine.h"
#include "link.h"
#include "package.h"

using namespace simulator;

namespace
{

enum Result { success = 0, invalid_input = 3, compile_failed = 5 };

struct Link {
    std::vector<std::string> objects;
    Words kernels_used;
    std::string cubin;
    std::string log;
};

} // namespace

API Result nvJitLinkVersion(unsigned *major, unsigned *minor)
{
    *major = 13;
    *minor = 0;
    return success;
}

API Result __nvJitLinkCreate_13_0(Link **link, uint32_t option_count, const char **options)
{
    *link = new Link;
    for (uint32_t i = 0; i < option_count; i++) {
        if (starts_with(options[i], "-kernels-used=")) {
            (*link)->kernels_used.push_back(strchr(options[i], '=') + 1);
        }
    }
    return success;
}

API Result __nvJitLinkDestroy_13_0(Link **link)
{
    delete *link;
    *link = nullptr;
    return success;
}

API Result __nvJitLinkAddData_13_0(Link *link, int, const void *data, size_t size, const char *)
{
    if (size < sizeof package_magic || memcmp(data, package_magic, sizeof package_magic) != 0) {
        link->log = "the input is not from the simulator's NVRTC";
        return invalid_input;
    }
    link->objects.emplace_back(static_cast<const char *>(data) + sizeof package_magic, size - sizeof package_magic);
    return success;
}

API Result __nvJitLinkComplete_13_0(Link *link)
{
    static std::atomic<long> links;
    if (links++ < planted("failing_links", 0, 0)) {
        link->log = "ptxas fatal   : Internal compiler error, please report";
        return compile_failed;
    }
    try {
        link->cubin = link_objects(link->objects, link->kernels_used);
    } catch (const std::exception &error) {
        link->log = error.what();
    }
    return link->cubin.empty() ? compile_failed : success;
}

API Result __nvJitLinkGetLinkedCubinSize_13_0(Link *link, size_t *size)
{
    *size = link->cubin.size();
    return success;
}

API Result __nvJitLinkGetLinkedCubin_13_0(Link *link, void *cubin)
{
    memcpy(cubin, link->cubin.data(), link->cubin.size());
    return success;
}

API Result __nvJitLinkGetLinkedPtxSize_13_0(Link *link, size_t *)
{
    link->log = "the simulator makes no PTX";
    return invalid_input;
}

API Result __nvJitLinkGetLinkedPtx_13_0(Link *, char *)
{
    return invalid_input;
}

API Result __nvJitLinkGetErrorLogSize_13_0(Link *link, size_t *size)
{
    *size = link->log.size() + 1;
    return success;
}

API Result __nvJitLinkGetErrorLog_13_0(Link *link, char *log)
{
    memcpy(log, link->log.c_str(), link->log.size() + 1);
    return success;
}

/* The real library has each function under a plain name too. */
#define PLAIN_NAME(name) API decltype(__##name##_13_0) name __attribute__((alias("__" #name "_13_0")))
PLAIN_NAME(nvJitLinkCreate);
PLAIN_NAME(nvJitLinkDestroy);
PLAIN_NAME(nvJitLinkAddData);
PLAIN_NAME(nvJitLinkComplete);
PLAIN_NAME(nvJitLinkGetLinkedCubinSize);
PLAIN_NAME(nvJitLinkGetLinkedCubin);
PLAIN_NAME(nvJitLinkGetLinkedPtxSize);
PLAIN_NAME(nvJitLinkGetLinkedPtx);
PLAIN_NAME(nvJitLinkGetErrorLogSize);
PLAIN_NAME(nvJitLinkGetErrorLog);
