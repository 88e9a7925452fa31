#include "link.h"

#include "../elf_file.h"

using namespace simulator;

/* Unused code is dropped, as by the real linker. What the host reads of a cubin stays, though nothing refers to it. */
static bool is_read_by_host(const Symbol &symbol)
{
    return starts_with(symbol.name, "covey_signature_") || starts_with(symbol.name, "simulator_name_");
}

std::string simulator::link_objects(const std::vector<std::string> &objects, const Words &kernels_used)
{
    Workshop workshop;
    Words arguments = {"-shared", "-nostdlib", "-omodule.so", "-Wl,--gc-sections,--no-undefined"};
    for (size_t i = 0; i < objects.size(); i++) {
        std::string name = std::to_string(i) + ".o";
        workshop.write(name, objects[i]);
        arguments.push_back(name);
        for (const Symbol &symbol : symbols_of(objects[i])) {
            if (is_read_by_host(symbol)) {
                arguments.insert(arguments.end(), {"-u", symbol.name});
            }
        }
    }
    if (!kernels_used.empty()) {
        std::string exports = "{ global: simulator_self; ";
        for (const std::string &kernel : kernels_used) {
            exports += kernel + "; ";
        }
        workshop.write("exports", exports + "local: *; };");
        arguments.push_back("-Wl,--version-script=exports");
    }
    arguments.insert(arguments.end(), {"-lgcc", "-lm", "-lc"});
    workshop.run_compiler(arguments);
    return workshop.read("module.so");
}
