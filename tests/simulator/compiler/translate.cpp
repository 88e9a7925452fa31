/* builtins.h turns the keywords that a macro cannot handle into the marks below, so that a string is never taken for
 * one. */
#include "translate.h"

#include <algorithm>
#include <sstream>
#include <stdexcept>

#include "../device/abi.h"
#include "../elf_file.h"

using namespace simulator;

namespace
{

const std::string global_mark = "__simulator_global__";
const std::string bounds_mark = "__simulator_bounds__";
const std::string constant_mark = "__simulator_grid_constant__";
const std::string shared_mark = "__simulator_shared__";
constexpr size_t none = std::string::npos;

/* Where the identifier that ends before `end`, white space apart, begins. */
size_t identifier_before(const std::string &text, size_t end)
{
    size_t at = text.find_last_not_of(" \t\n", end - 1);
    while (isalnum(static_cast<unsigned char>(text.at(at))) || text[at] == '_') {
        at--;
    }
    return at + 1;
}

/* The first of `wanted` from `at` on that is inside no `open` and `close` begun since. */
size_t find_outside(const std::string &text, size_t at, const std::string &wanted, char open, char close)
{
    for (int depth = 0; at < text.size(); at++) {
        if (depth == 0 && wanted.find(text[at]) != none) {
            return at;
        }
        depth += (text[at] == open) - (text[at] == close);
    }
    throw std::runtime_error("error: a kernel's declaration does not end");
}

size_t closing(const std::string &text, size_t open)
{
    return find_outside(text, open + 1, ")", '(', ')');
}

/* What is between the parentheses, on one line and without line markers. */
std::string inside(const std::string &text, size_t open)
{
    std::istringstream lines(text.substr(open + 1, closing(text, open) - open - 1));
    std::string joined;
    for (std::string line; getline(lines, line);) {
        joined += line[0] == '#' ? "" : line + " ";
    }
    return joined;
}

/* Such a parameter becomes a reference, so that threads share one copy. */
void translate_grid_constants(std::string &text)
{
    for (size_t at = text.find(constant_mark); at != none; at = text.find(constant_mark, at)) {
        text.insert(identifier_before(text, find_outside(text, at, ",)", '<', '>')), "&");
        text.erase(at, constant_mark.size());
    }
}

size_t parameters_after(const std::string &text, size_t at)
{
    for (;; at = closing(text, at)) {
        at = find_outside(text, at, "(", '<', '>');
        size_t name = identifier_before(text, at);
        if (text.compare(name, 13, "__attribute__") != 0 && text.compare(name, bounds_mark.size(), bounds_mark) != 0) {
            return at;
        }
    }
}

/* Each kernel's body begins by describing the kernel, which serves every instance of a template too. */
void translate_kernels(std::string &text)
{
    for (size_t at = text.find(global_mark); at != none; at = text.find(global_mark, at)) {
        size_t open = parameters_after(text, at);
        size_t body = find_outside(text, open, "{;", '(', ')');
        size_t bounds = text.find(bounds_mark, text.find_last_of(";{}", at) + 1);
        if (text[body] == '{') {
            std::string threads = bounds < body ? inside(text, text.find('(', bounds)) : "1024";
            text.insert(body + 1, "static constexpr simulator::Entry simulator_entry = simulator::entry_of(+[](" +
                                      inside(text, open) + ") {}, " + threads +
                                      "); asm volatile(\"\" : : \"r\"(&simulator_entry));");
        }
        text.replace(at, global_mark.size(), "__attribute__((visibility(\"default\")))");
    }
    for (size_t at = text.find(bounds_mark); at != none; at = text.find(bounds_mark, at)) {
        size_t length = closing(text, text.find('(', at)) + 1 - at;
        std::string erased = text.substr(at, length);
        text.replace(at, length, std::count(erased.begin(), erased.end(), '\n'), '\n');
    }
}

void translate_shared(std::string &text)
{
    bool any_dynamic = false;
    for (size_t at = text.find(shared_mark); at != none; at = text.find(shared_mark, at)) {
        size_t statement = text.find_last_of(";{}", at) + 1;
        bool dynamic = text.substr(statement, at - statement).find("extern ") != none;
        text.replace(at, shared_mark.size(), dynamic ? "__thread" : "thread_local");
        any_dynamic |= dynamic;
    }
    if (any_dynamic) {
        text += "\n__attribute__((weak, aligned(128))) __thread char " + std::string(dynamic_shared_name) + "[" +
                std::to_string(dynamic_shared_capacity) + "];\n";
    }
}

} // namespace

std::string simulator::translate(std::string text)
{
    translate_grid_constants(text);
    translate_kernels(text);
    translate_shared(text);
    return text;
}

void simulator::join_dynamic_shared(std::string &object)
{
    std::vector<Symbol> symbols = symbols_of(object);
    const Symbol *array = find_symbol(symbols, dynamic_shared_name);
    for (const Symbol &symbol : symbols) {
        if (array && symbol.st_shndx == SHN_UNDEF && ELF64_ST_TYPE(symbol.st_info) == STT_TLS) {
            memcpy(&object[symbol.position + offsetof(Elf64_Sym, st_name)], &array->st_name, sizeof array->st_name);
        }
    }
}
