/* Reads the sections and symbols of an ELF file that the host's compiler made. */
#ifndef COVEY_SIMULATOR_ELF_FILE_H
#define COVEY_SIMULATOR_ELF_FILE_H

#include <cstring>
#include <elf.h>
#include <string>
#include <vector>

namespace simulator
{

struct Symbol : Elf64_Sym {
    std::string name;
    size_t position; /* of its record in the file */
};

template <class Record> Record record_at(const std::string &file, size_t position)
{
    Record record = {};
    file.copy(reinterpret_cast<char *>(&record), sizeof record, position);
    return record;
}

inline std::vector<Elf64_Shdr> sections_of(const std::string &file)
{
    auto header = record_at<Elf64_Ehdr>(file, 0);
    std::vector<Elf64_Shdr> sections;
    for (size_t i = 0; i < header.e_shnum; i++) {
        sections.push_back(record_at<Elf64_Shdr>(file, header.e_shoff + i * header.e_shentsize));
    }
    return sections;
}

inline std::vector<Symbol> symbols_of(const std::string &file)
{
    std::vector<Elf64_Shdr> sections = sections_of(file);
    std::vector<Symbol> symbols;
    for (const Elf64_Shdr &table : sections) {
        for (size_t at = 0; table.sh_type == SHT_SYMTAB && at < table.sh_size; at += sizeof(Elf64_Sym)) {
            auto symbol = record_at<Elf64_Sym>(file, table.sh_offset + at);
            const char *name = &file.at(sections.at(table.sh_link).sh_offset + symbol.st_name);
            symbols.push_back({symbol, name, table.sh_offset + at});
        }
    }
    return symbols;
}

inline const Symbol *find_symbol(const std::vector<Symbol> &symbols, const std::string &name)
{
    for (const Symbol &symbol : symbols) {
        if (symbol.name == name && symbol.st_shndx != SHN_UNDEF) {
            return &symbol;
        }
    }
    return nullptr;
}

} // namespace simulator

#endif
