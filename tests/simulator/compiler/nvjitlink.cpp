/* Stands in for nvJitLink. It compiles the packages of the stand-in NVRTC with the host's C++ compiler, into a shared
 * object that serves as the cubin. */
#include <cstring>
#include <fcntl.h>
#include <filesystem>
#include <fstream>
#include <spawn.h>
#include <sstream>
#include <string>
#include <sys/wait.h>
#include <unistd.h>
#include <vector>

#include "package.h"

namespace fs = std::filesystem;

namespace
{

enum Result { success = 0, invalid_input = 3, compile_failed = 5 };

using Words = std::vector<std::string>;

struct Link {
    std::vector<std::string> packages;
    int arch = 90;
    std::string cubin;
    std::string log;
};

std::string read_file(const fs::path &path)
{
    std::ostringstream text;
    text << std::ifstream(path, std::ios::binary).rdbuf();
    return text.str();
}

void write_file(const fs::path &path, const std::string &text)
{
    fs::create_directories(path.parent_path());
    std::ofstream file(path, std::ios::binary);
    file.exceptions(std::ios::failbit | std::ios::badbit);
    file << text;
}

std::vector<char *> pointers_to(Words &words)
{
    std::vector<char *> pointers;
    for (std::string &word : words) {
        pointers.push_back(word.data());
    }
    pointers.push_back(nullptr);
    return pointers;
}

void run_compiler(const fs::path &folder, const Words &arguments)
{
    Words command = {SIMULATOR_COMPILER, "-std=c++17", "-w", "-pipe", "-fmax-errors=10"};
    command.insert(command.end(), arguments.begin(), arguments.end());
    /* Nothing else is inherited: a preloaded sanitizer would run inside the compiler. */
    Words environment = {std::string("PATH=") + (getenv("PATH") ? getenv("PATH") : "/usr/bin:/bin"),
                         "TMPDIR=" + folder.string()};
    fs::path log = folder / "log";

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600);
    pid_t child;
    int error = posix_spawn(&child, SIMULATOR_COMPILER, &actions, nullptr, pointers_to(command).data(),
                            pointers_to(environment).data());
    posix_spawn_file_actions_destroy(&actions);
    if (error) {
        throw std::runtime_error(std::string("cannot run " SIMULATOR_COMPILER ": ") + strerror(error));
    }
    int status = 0;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
    }
    if (status != 0) {
        throw std::runtime_error(read_file(log));
    }
}

/* Where the identifier that ends before `end`, white space apart, begins. */
size_t identifier_before(const std::string &text, size_t end)
{
    size_t at = text.find_last_not_of(" \t\n", end - 1);
    while (isalnum(static_cast<unsigned char>(text[at])) || text[at] == '_') {
        at--;
    }
    return at + 1;
}

/* Makes each kernel take its parameter by reference, so that threads share one copy, and exports its size. */
std::string adapt_kernels(std::string text)
{
    const std::string global = "__global__";
    const std::string constant = "__grid_constant__";
    std::string sizes;
    for (size_t at = text.find(global); at != std::string::npos; at = text.find(global, at)) {
        size_t open = text.find('(', at);
        size_t close = text.find(')', open);
        size_t start = identifier_before(text, open);
        std::string name = text.substr(start, text.find_first_of(" \t\n(", start) - start);
        size_t mark = text.find(constant, open);
        if (mark > close || text.find(',', open) < close) {
            throw std::runtime_error("kernel " + name + " must have exactly one const __grid_constant__ parameter");
        }
        if (text[text.find_first_not_of(" \t\n", close + 1)] != ';') {
            sizes += "extern \"C\" __attribute__((visibility(\"default\"))) const size_t " + name +
                     "_parameter_bytes = sizeof(simulator::parameter_of(" + name + "));\n";
        }
        text.insert(identifier_before(text, close), "&");
        text.erase(mark, constant.size());
        text.replace(at, global.size(), "__attribute__((visibility(\"default\")))");
    }
    return text + sizes;
}

std::string stand_in_for(const fs::path &header, const std::string &text)
{
    const std::string suffix = "_ptx.cuh";
    std::string name = header.filename();
    if (name.size() < suffix.size() || name.compare(name.size() - suffix.size(), suffix.size(), suffix) != 0) {
        return text;
    }
    return "#include \"" SIMULATOR_DEVICE_DIRECTORY "/" + name + "\"\n";
}

/* Unpacks a package into `folder`, and gives the file of preprocessed C++ that it becomes. */
fs::path preprocess(const std::string &package, const fs::path &folder, int arch)
{
    fs::path files = folder / "files";
    fs::path output = folder / "unit.ii";
    Words arguments = {
        "-E", "-nostdinc", "-xc++", "-I", files, "-include", fs::path(SIMULATOR_DEVICE_DIRECTORY) / "builtins.h"};
    arguments.insert(arguments.end(), {"-D__CUDACC__", "-D__CUDACC_RTC__", "-D__CUDACC_VER_MAJOR__=13",
                                       "-D__CUDA_ARCH__=" + std::to_string(arch * 10), "-o", output});
    std::istringstream fields(package.substr(sizeof package_magic));
    std::string kind, name, text;
    while (getline(fields, kind, '\0') && getline(fields, name, '\0') && getline(fields, text, '\0')) {
        if (kind == "source") {
            write_file(folder / "source" / fs::path(name).filename(), text);
            arguments.push_back(folder / "source" / fs::path(name).filename());
        } else if (kind == "header") {
            write_file(files / fs::path(name).relative_path(), stand_in_for(name, text));
        } else if (text.rfind("-D", 0) == 0 || arguments.back() == "-D") {
            arguments.push_back(text);
        } else if (text.rfind("--define-macro=", 0) == 0) {
            arguments.push_back("-D" + text.substr(text.find('=') + 1));
        }
    }
    run_compiler(folder, arguments);
    write_file(output, adapt_kernels(read_file(output)));
    return output;
}

std::string build(const Link &link, const fs::path &folder)
{
    const char *debug = getenv("SIMULATOR_DEBUG");
    std::istringstream flags("-shared -fPIC -nostdlib -fvisibility=hidden -fno-gnu-unique -fno-exceptions -fno-rtti "
                             "-ffp-contract=off -fno-strict-aliasing -fsigned-char -fno-stack-protector " +
                             std::string(debug && *debug == '1' ? "-O0 -g" : "-Og -fno-asynchronous-unwind-tables"));
    Words arguments = {"-o", folder / "module.so"};
    for (std::string flag; flags >> flag;) {
        arguments.push_back(flag);
    }
    for (size_t i = 0; i < link.packages.size(); i++) {
        arguments.push_back(preprocess(link.packages[i], folder / std::to_string(i), link.arch));
    }
    arguments.insert(arguments.end(), {"-Wl,--no-undefined", "-lgcc", "-lc"});
    run_compiler(folder, arguments);
    return read_file(folder / "module.so");
}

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
        if (strncmp(options[i], "-arch=sm_", 9) == 0) {
            (*link)->arch = std::stoi(options[i] + 9);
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
    link->packages.emplace_back(static_cast<const char *>(data), size);
    return success;
}

API Result __nvJitLinkComplete_13_0(Link *link)
{
    std::error_code ignored;
    std::string folder = fs::temp_directory_path(ignored) / "covey-simulator-XXXXXX";
    if (!mkdtemp(folder.data())) {
        link->log = "cannot create " + folder + ": " + strerror(errno);
        return compile_failed;
    }
    try {
        link->cubin = build(*link, folder);
    } catch (const std::exception &error) {
        link->log = error.what();
    }
    fs::remove_all(folder, ignored);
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
