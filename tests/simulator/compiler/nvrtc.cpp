/* Stands in for NVRTC. It compiles nothing: it packs its input for the stand-in nvJitLink. */
#include <cstring>
#include <iterator>
#include <string>

#include "package.h"

namespace
{

enum Result { success = 0, invalid_input = 3, invalid_program = 4 };

struct Program {
    std::string files;
    std::string package;
};

constexpr int architectures[] = {75, 80, 86, 87, 89, 90, 100, 103, 120};

std::string record(const char *kind, const char *name, const char *text)
{
    return std::string(kind) + '\0' + name + '\0' + text + '\0';
}

} // namespace

API Result nvrtcVersion(int *major, int *minor)
{
    *major = 13;
    *minor = 0;
    return success;
}

API const char *nvrtcGetErrorString(Result result)
{
    return result == success ? "NVRTC_SUCCESS" : "NVRTC_ERROR_INVALID_INPUT";
}

API Result nvrtcGetNumSupportedArchs(int *count)
{
    *count = static_cast<int>(std::size(architectures));
    return success;
}

API Result nvrtcGetSupportedArchs(int *list)
{
    memcpy(list, architectures, sizeof architectures);
    return success;
}

API Result nvrtcCreateProgram(Program **program, const char *source, const char *name, int header_count,
                              const char *const *headers, const char *const *header_names)
{
    if (!program || !source || (header_count > 0 && (!headers || !header_names))) {
        return invalid_input;
    }
    *program = new Program{record("source", name && *name ? name : "default_program", source), ""};
    for (int i = 0; i < header_count; i++) {
        (*program)->files += record("header", header_names[i], headers[i]);
    }
    return success;
}

API Result nvrtcDestroyProgram(Program **program)
{
    if (!program || !*program) {
        return invalid_program;
    }
    delete *program;
    *program = nullptr;
    return success;
}

API Result nvrtcCompileProgram(Program *program, int option_count, const char *const *options)
{
    program->package = std::string(package_magic) + '\0' + program->files;
    for (int i = 0; i < option_count; i++) {
        program->package += record("option", "", options[i]);
    }
    program->package += '\0';
    return success;
}

API Result nvrtcGetProgramLogSize(Program *, size_t *size)
{
    *size = 1;
    return success;
}

API Result nvrtcGetProgramLog(Program *, char *log)
{
    *log = '\0';
    return success;
}

API Result nvrtcGetLTOIRSize(Program *program, size_t *size)
{
    *size = program->package.size();
    return success;
}

API Result nvrtcGetLTOIR(Program *program, char *bytes)
{
    program->package.copy(bytes, program->package.size());
    return success;
}

API Result nvrtcAddNameExpression(Program *, const char *)
{
    return success;
}

API Result nvrtcGetLoweredName(Program *, const char *expression, const char **name)
{
    *name = expression;
    return success;
}

API decltype(nvrtcGetLTOIRSize) nvrtcGetPTXSize __attribute__((alias("nvrtcGetLTOIRSize")));
API decltype(nvrtcGetLTOIR) nvrtcGetPTX __attribute__((alias("nvrtcGetLTOIR")));
API decltype(nvrtcGetLTOIRSize) nvrtcGetCUBINSize __attribute__((alias("nvrtcGetLTOIRSize")));
API decltype(nvrtcGetLTOIR) nvrtcGetCUBIN __attribute__((alias("nvrtcGetLTOIR")));
