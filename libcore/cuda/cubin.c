/* NVIDIA's sections are read as `cuobjdump -elf` shows them. Every read is bounded, and needs no alignment. */
#include "cuda/cubin.h"

#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SYMBOL_IS_KERNEL 0x10 /* in st_other */

/* .nv.info.<kernel> is a row of attributes. Those of this format are followed by `value` bytes. */
#define FORMAT_SIZED 4
#define ATTRIBUTE_PARAMETER 0x17
#define ATTRIBUTE_WIDE_PARAMETER 0x45

typedef struct attribute {
    uint8_t format, kind;
    uint16_t value;
} attribute;

typedef struct parameter_attribute {
    uint32_t index;
    uint16_t ordinal, offset;
    uint32_t bits; /* the size is the top 14 of them, or if it is wide the low 16 */
} parameter_attribute;

/* .nv.callgraph is a row of these, in parts that each start with a negative callee. Those after the first two describe
 * calls through pointers. */
typedef struct call {
    int32_t caller, callee;
} call;

#define DIRECT_CALLS (-1)
#define ADDRESSES_TAKEN (-2)

typedef struct elf {
    const covey_jit_image *image;
    Elf64_Ehdr header;
    Elf64_Shdr symbols;
    size_t symbol_count;
} elf;

static const char *bytes_at(const elf *file, uint64_t offset, uint64_t size)
{
    const bool inside = offset <= file->image->size && size <= file->image->size - offset;
    return inside ? (const char *)file->image->bytes + offset : NULL;
}

/* What lies outside the file reads as zeroes. */
static void read_at(const elf *file, uint64_t offset, void *value, size_t size)
{
    const char *bytes = bytes_at(file, offset, size);
    if (bytes) {
        memcpy(value, bytes, size);
    } else {
        memset(value, 0, size);
    }
}

static Elf64_Shdr section_at(const elf *file, size_t index)
{
    Elf64_Shdr section = {0};
    if (index < file->header.e_shnum) {
        read_at(file, file->header.e_shoff + (index * sizeof section), &section, sizeof section);
    }
    return bytes_at(file, section.sh_offset, section.sh_size) ? section : (Elf64_Shdr){0};
}

static const char *string_at(const elf *file, size_t table, size_t offset)
{
    const Elf64_Shdr section = section_at(file, table);
    const char *strings = bytes_at(file, section.sh_offset, section.sh_size);
    return offset < section.sh_size && memchr(strings + offset, 0, section.sh_size - offset) ? strings + offset : "";
}

static bool find_section(const elf *file, const char *prefix, const char *rest, Elf64_Shdr *section)
{
    for (size_t index = 0; index < file->header.e_shnum; index++) {
        *section = section_at(file, index);
        const char *name = string_at(file, file->header.e_shstrndx, section->sh_name);
        if (strncmp(name, prefix, strlen(prefix)) == 0 && strcmp(name + strlen(prefix), rest) == 0) {
            return true;
        }
    }
    return false;
}

static elf open_elf(const covey_jit_image *image)
{
    elf file = {.image = image};
    read_at(&file, 0, &file.header, sizeof file.header);
    if (memcmp(file.header.e_ident, ELFMAG, SELFMAG) == 0 && find_section(&file, ".symtab", "", &file.symbols)) {
        file.symbol_count = file.symbols.sh_size / sizeof(Elf64_Sym);
    }
    return file;
}

static const char *symbol_at(const elf *file, size_t index, Elf64_Sym *symbol)
{
    read_at(file, file->symbols.sh_offset + (index * sizeof *symbol), symbol, sizeof *symbol);
    return symbol->st_shndx == SHN_UNDEF ? "" : string_at(file, file->symbols.sh_link, symbol->st_name);
}

/* Gives its index, or 0. */
static size_t find_symbol(const elf *file, const char *name, Elf64_Sym *symbol)
{
    for (size_t index = 1; index < file->symbol_count; index++) {
        if (strcmp(symbol_at(file, index, symbol), name) == 0) {
            return index;
        }
    }
    return 0;
}

/* An image for another machine, as the simulator's are, marks its kernels only by exporting them. */
static bool is_kernel(const elf *file, const Elf64_Sym *symbol)
{
    if (file->header.e_machine != EM_CUDA) {
        return ELF64_ST_BIND(symbol->st_info) != STB_LOCAL;
    }
    return ELF64_ST_TYPE(symbol->st_info) == STT_FUNC && (symbol->st_other & SYMBOL_IS_KERNEL);
}

static bool is_mangled_from(const char *symbol, const char *name)
{
    char *rest = NULL;
    return strncmp(symbol, "_Z", 2) == 0 && strtoul(symbol + 2, &rest, 10) == strlen(name) &&
           strncmp(rest, name, strlen(name)) == 0;
}

const char *covey_cubin_find_kernel(const covey_jit_image *cubin, const char *name)
{
    const elf file = open_elf(cubin);
    const char *mangled = NULL;
    int mangled_count = 0;
    for (size_t index = 1; index < file.symbol_count; index++) {
        Elf64_Sym symbol;
        const char *found = symbol_at(&file, index, &symbol);
        if (is_kernel(&file, &symbol) && strcmp(found, name) == 0) {
            return found;
        }
        if (is_kernel(&file, &symbol) && is_mangled_from(found, name)) {
            mangled = found;
            mangled_count++;
        }
    }
    return mangled_count == 1 ? mangled : NULL;
}

const char *covey_cubin_find_only_kernel_with(const covey_jit_image *cubin, const char *part)
{
    const elf file = open_elf(cubin);
    const char *only = NULL;
    for (size_t index = 1; index < file.symbol_count; index++) {
        Elf64_Sym symbol;
        const char *found = symbol_at(&file, index, &symbol);
        if (!is_kernel(&file, &symbol) || !strstr(found, part)) {
            continue;
        }
        if (only) {
            return NULL;
        }
        only = found;
    }
    return only;
}

void covey_cubin_list_kernels(const covey_jit_image *cubin, char *text, size_t capacity)
{
    static const char more[] = ", ...";
    const elf file = open_elf(cubin);
    size_t length = 0;
    text[0] = '\0';
    for (size_t index = 1; index < file.symbol_count; index++) {
        Elf64_Sym symbol;
        const char *name = symbol_at(&file, index, &symbol);
        if (!name[0] || !is_kernel(&file, &symbol)) {
            continue;
        }
        if (length + 2 + strlen(name) + sizeof more > capacity) {
            snprintf(text + length, capacity - length, "%s", length ? more : more + 2);
            return;
        }
        length += (size_t)snprintf(text + length, capacity - length, "%s%s", length ? ", " : "", name);
    }
}

const void *covey_cubin_variable(const covey_jit_image *cubin, const char *name, size_t *size)
{
    const elf file = open_elf(cubin);
    Elf64_Sym symbol;
    if (!find_symbol(&file, name, &symbol)) {
        return NULL;
    }
    const Elf64_Shdr section = section_at(&file, symbol.st_shndx);
    const uint64_t offset = symbol.st_value - section.sh_addr;
    if (section.sh_type == SHT_NOBITS || offset > section.sh_size || symbol.st_size > section.sh_size - offset) {
        return NULL;
    }
    *size = symbol.st_size;
    return bytes_at(&file, section.sh_offset + offset, symbol.st_size);
}

/* Marks the symbols that those already marked can call. False if there are calls through pointers. */
static bool follow_calls(const elf *file, const Elf64_Shdr *graph, bool *reached)
{
    for (bool grew = true; grew;) {
        grew = false;
        int32_t part = DIRECT_CALLS;
        for (uint64_t offset = 0; offset + sizeof(call) <= graph->sh_size; offset += sizeof(call)) {
            call edge;
            read_at(file, graph->sh_offset + offset, &edge, sizeof edge);
            if (edge.callee < 0) {
                part = edge.callee;
            } else if (part == ADDRESSES_TAKEN) {
                continue;
            } else if (part != DIRECT_CALLS || (size_t)edge.caller >= file->symbol_count ||
                       (size_t)edge.callee >= file->symbol_count) {
                return false;
            } else if (reached[edge.caller] && !reached[edge.callee]) {
                reached[edge.callee] = grew = true;
            }
        }
    }
    return true;
}

/* A function that was compiled with its caller has no edge in the graph: a copy, $caller$function, lies in the
 * caller's section. */
static bool lies_with_reached(const elf *file, const Elf64_Sym *function, const bool *reached)
{
    for (size_t index = 1; index < file->symbol_count; index++) {
        Elf64_Sym symbol;
        if (reached[index] && symbol_at(file, index, &symbol)[0] && symbol.st_shndx == function->st_shndx) {
            return true;
        }
    }
    return false;
}

/* What may be reached when the graph does not tell: all but the other kernels, and what lies with them. */
static void assume_calls(const elf *file, bool *reached)
{
    for (size_t index = 1; index < file->symbol_count; index++) {
        Elf64_Sym symbol;
        const bool is_copy = symbol_at(file, index, &symbol)[0] == '$';
        const bool is_other_kernel = file->header.e_machine == EM_CUDA && is_kernel(file, &symbol);
        reached[index] |= ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && !is_copy && !is_other_kernel;
    }
}

bool covey_cubin_reaches(const covey_jit_image *cubin, const char *kernel, const char *part)
{
    const elf file = open_elf(cubin);
    bool *reached = calloc(file.symbol_count + 1, sizeof *reached);
    if (!reached) {
        return true;
    }
    Elf64_Sym symbol;
    Elf64_Shdr graph;
    reached[find_symbol(&file, kernel, &symbol)] = true;
    const bool exact = find_section(&file, ".nv.callgraph", "", &graph) && follow_calls(&file, &graph, reached);
    if (!exact) {
        assume_calls(&file, reached);
    }
    bool found = false;
    for (size_t index = 1; !found && index < file.symbol_count; index++) {
        found = strstr(symbol_at(&file, index, &symbol), part) && ELF64_ST_TYPE(symbol.st_info) == STT_FUNC &&
                lies_with_reached(&file, &symbol, reached);
    }
    free(reached);
    return found;
}

int covey_cubin_parameters(const covey_jit_image *cubin, const char *kernel, covey_parameter *parameters, int capacity)
{
    const elf file = open_elf(cubin);
    Elf64_Shdr section;
    if (!find_section(&file, ".nv.info.", kernel, &section)) {
        return -1;
    }
    int count = 0;
    for (uint64_t offset = 0; offset + sizeof(attribute) <= section.sh_size;) {
        attribute next;
        read_at(&file, section.sh_offset + offset, &next, sizeof next);
        offset += sizeof next;
        if (next.format != FORMAT_SIZED) {
            continue;
        }
        if (next.kind == ATTRIBUTE_PARAMETER || next.kind == ATTRIBUTE_WIDE_PARAMETER) {
            parameter_attribute found;
            read_at(&file, section.sh_offset + offset, &found, sizeof found);
            count = found.ordinal < count ? count : found.ordinal + 1;
            if (found.ordinal < capacity) {
                const uint32_t bytes = next.kind == ATTRIBUTE_PARAMETER ? found.bits >> 18 : found.bits & 0xffff;
                parameters[found.ordinal] = (covey_parameter){.bytes = bytes, .type = COVEY_TYPE_NONE};
            }
        }
        offset += next.value;
    }
    return count;
}
