/* Entry points for the built-in kernels. */
#include "api/arguments.h"
#include "collective/engine.h"

const char *covey_kernel_name(int index)
{
    return index < 0 ? NULL : covey_gpu_kernel_name(index);
}

static covey_status check_kernel(const char *function, const char *name, int arch)
{
    if (!name) {
        return COVEY_REFUSE("%s: the name is NULL; covey_kernel_name lists the kernels", function);
    }
    if (arch <= 0) {
        return COVEY_REFUSE("%s: arch is %d; pass 90 for sm_90", function, arch);
    }
    return COVEY_OK;
}

covey_status covey_kernel_precompile(const char *name, int arch, const char *directory)
{
    COVEY_TRY(check_kernel("kernel_precompile", name, arch));
    if (directory && !directory[0]) {
        return COVEY_REFUSE("kernel_precompile: the directory is empty text; pass NULL for the writable cache");
    }
    return covey_gpu_kernel_precompile(name, arch, directory);
}

covey_status covey_kernel_write_ptx(const char *name, int arch, const char *path)
{
    COVEY_TRY(check_kernel("kernel_write_ptx", name, arch));
    if (!path || !path[0]) {
        return COVEY_REFUSE("kernel_write_ptx: there is no path to write to");
    }
    return covey_gpu_kernel_write_ptx(name, arch, path);
}
