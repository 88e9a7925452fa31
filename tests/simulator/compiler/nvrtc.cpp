/* Stands in for NVRTC. It compiles a program with the host's C++ compiler, into an object file. */
#include <filesystem>
#include <map>
#include <sstream>

#include "../elf_file.h"
#include "link.h"
#include "package.h"
#include "translate.h"
#include "workshop.h"

namespace fs = std::filesystem;
using namespace simulator;

namespace
{

enum Result { success = 0, invalid_input = 3, invalid_program = 4, compile_failed = 6, unknown_expression = 10 };

struct Program {
    std::string source, name;
    std::map<std::string, std::string> headers = {};
    std::map<std::string, std::string> lowered_names = {}; /* by expression */
    std::string package = {}, cubin = {}, log = {};
};

struct Options {
    Words preprocessor;
    std::string standard = "-std=c++17";
    int arch = 90;
    bool names_gpu = false, is_linked_later = false;
};

constexpr char builtins[] = SIMULATOR_DEVICE_DIRECTORY "/builtins.h";
constexpr int architectures[] = {75, 80, 86, 87, 89, 90, 100, 103, 120};

/* Whether words[at] is the option, in either spelling. If its value is the next word, `at` moves on to that. */
bool take(const Words &words, size_t &at, const char *brief, const char *whole, std::string &value)
{
    for (const char *name : {whole, brief}) {
        if (starts_with(words[at], name)) {
            value = words[at].substr(strlen(name));
            value = value.empty() && at + 1 < words.size() ? words[++at] : value.substr(value[0] == '=');
            return true;
        }
    }
    return false;
}

Options parse(const Words &words)
{
    Options options;
    Words &flags = options.preprocessor;
    std::string value;
    for (size_t at = 0; at < words.size(); at++) {
        if (take(words, at, "-D", "--define-macro", value)) {
            flags.push_back("-D" + value);
        } else if (take(words, at, "-U", "--undefine-macro", value)) {
            flags.push_back("-U" + value);
        } else if (take(words, at, "-I", "--include-path", value)) {
            flags.push_back("-I" + fs::absolute(value).string());
        } else if (take(words, at, "-include", "--pre-include", value)) {
            flags.insert(flags.end(), {"-include", value});
        } else if (take(words, at, "-arch", "--gpu-architecture", value)) {
            options.arch = std::stoi(value.substr(value.find('_') + 1));
            options.names_gpu = starts_with(value, "sm_");
        } else if (words[at] == "-dlto" || words[at] == "-rdc=true") {
            options.is_linked_later = true;
        } else if (take(words, at, "-std", "--std", value) && value == "c++20") {
            options.standard = "-std=c++20";
        }
    }
    return options;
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

std::string pointer_name(size_t index)
{
    return "simulator_name_" + std::to_string(index);
}

/* Each name expression initialises a pointer, whose relocation then names the symbol. */
std::string name_pointers(const Program &program)
{
    std::string text = "\n#line 1 \"__nv_name_map\"\n";
    size_t index = 0;
    for (const auto &[expression, name] : program.lowered_names) {
        text += "__attribute__((weak)) auto *" + pointer_name(index++) + " = " + expression + ";\n";
    }
    return text;
}

std::string target_of(const std::string &object, const std::string &pointer)
{
    std::vector<Symbol> symbols = symbols_of(object);
    const Symbol *holder = find_symbol(symbols, pointer);
    for (const Elf64_Shdr &section : sections_of(object)) {
        if (!holder || section.sh_type != SHT_RELA || section.sh_info != holder->st_shndx) {
            continue;
        }
        const Symbol &target = symbols.at(ELF64_R_SYM(record_at<Elf64_Rela>(object, section.sh_offset).r_info));
        if (ELF64_ST_TYPE(target.st_info) != STT_SECTION) {
            return target.name;
        }
        for (const Symbol &symbol : symbols) { /* a static one, alone in its section */
            if (symbol.st_shndx == target.st_shndx && symbol.st_size > 0) {
                return symbol.name;
            }
        }
    }
    throw std::runtime_error("error: a name expression names neither a kernel nor a variable");
}

std::string compile(const Program &program, const Options &options)
{
    Workshop workshop;
    for (const auto &[name, text] : program.headers) {
        workshop.write(".headers/" + name, stand_in_for(name, text));
    }
    /* The compiler quotes a faulty line from the file that its line marker names. */
    fs::path name = program.name;
    workshop.write(name.filename(), program.source);
    std::ostringstream unit;
    unit << "#line 1 " << name.filename() << "\n" << program.source << name_pointers(program);
    workshop.write(".unit/unit.cu", unit.str());

    Words arguments = {"-E", "-nostdinc", "-xc++", options.standard, ".unit/unit.cu", "-o.unit/cuda.ii", "-I.headers"};
    arguments.insert(arguments.end(),
                     {"-include", builtins, "-D__CUDACC__", "-D__CUDACC_RTC__", "-D__CUDACC_VER_MAJOR__=13",
                      "-D__CUDACC_VER_MINOR__=0", "-D__CUDA_ARCH__=" + std::to_string(options.arch * 10)});
    if (name.has_parent_path()) {
        arguments.push_back("-I" + fs::absolute(name).parent_path().string());
    }
    arguments.insert(arguments.end(), options.preprocessor.begin(), options.preprocessor.end());
    workshop.run_compiler(arguments);
    workshop.write(".unit/unit.ii", translate(workshop.read(".unit/cuda.ii")));

    const char *debug = getenv("SIMULATOR_DEBUG");
    std::istringstream flags("-c .unit/unit.ii -o.unit/unit.o -fPIC -fvisibility=hidden -fno-gnu-unique "
                             "-ffunction-sections -fdata-sections -fno-exceptions -fno-rtti -fno-math-errno "
                             "-ffp-contract=off -fno-strict-aliasing -fsigned-char -fno-stack-protector " +
                             std::string(debug && *debug == '1' ? "-O0 -g" : "-Og -fno-asynchronous-unwind-tables"));
    arguments = {options.standard};
    for (std::string flag; flags >> flag;) {
        arguments.push_back(flag);
    }
    workshop.run_compiler(arguments);
    std::string object = workshop.read(".unit/unit.o");
    join_dynamic_shared(object);
    return object;
}

/* GCC writes "file:3:7: error", and NVRTC "file(3): error". */
std::string in_nvrtc_form(const std::string &log)
{
    std::istringstream lines(log);
    std::string result;
    for (std::string line; getline(lines, line); result += line + "\n") {
        size_t colon = line.find(':');
        char number[16];
        int length = 0;
        if (colon != std::string::npos && sscanf(&line[colon], ":%15[0-9]:%*[0-9]:%n", number, &length) == 1 &&
            length) {
            line.replace(colon, length, "(" + std::string(number) + "):");
        }
    }
    return result;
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
    *program = new Program{source, name && *name ? name : "default_program"};
    for (int i = 0; i < header_count; i++) {
        (*program)->headers[header_names[i]] = headers[i];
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

API Result nvrtcAddNameExpression(Program *program, const char *expression)
{
    program->lowered_names[expression];
    return success;
}

API Result nvrtcCompileProgram(Program *program, int option_count, const char *const *words)
{
    try {
        Options options = parse(Words(words, words + option_count));
        std::string object = compile(*program, options);
        size_t index = 0;
        for (auto &[expression, name] : program->lowered_names) {
            name = target_of(object, pointer_name(index++));
        }
        program->package = std::string(package_magic, sizeof package_magic) + object;
        if (options.names_gpu && !options.is_linked_later) {
            program->cubin = link_objects({object}, {});
        }
        return success;
    } catch (const std::exception &error) {
        program->log = in_nvrtc_form(error.what());
        return compile_failed;
    }
}

API Result nvrtcGetLoweredName(Program *program, const char *expression, const char **name)
{
    auto found = program->lowered_names.find(expression);
    if (found == program->lowered_names.end() || found->second.empty()) {
        return unknown_expression;
    }
    *name = found->second.c_str();
    return success;
}

API Result nvrtcGetProgramLogSize(Program *program, size_t *size)
{
    *size = program->log.size() + 1;
    return success;
}

API Result nvrtcGetProgramLog(Program *program, char *log)
{
    memcpy(log, program->log.c_str(), program->log.size() + 1);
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

API decltype(nvrtcGetLTOIRSize) nvrtcGetPTXSize __attribute__((alias("nvrtcGetLTOIRSize")));
API decltype(nvrtcGetLTOIR) nvrtcGetPTX __attribute__((alias("nvrtcGetLTOIR")));

API Result nvrtcGetCUBINSize(Program *program, size_t *size)
{
    *size = program->cubin.size();
    return success;
}

API Result nvrtcGetCUBIN(Program *program, char *bytes)
{
    program->cubin.copy(bytes, program->cubin.size());
    return success;
}
