#include "workshop.h"

#include <cstring>
#include <fcntl.h>
#include <filesystem>
#include <fstream>
#include <spawn.h>
#include <sstream>
#include <sys/wait.h>
#include <unistd.h>

namespace fs = std::filesystem;
using namespace simulator;

namespace
{

std::vector<char *> pointers_to(Words &words)
{
    std::vector<char *> pointers;
    for (std::string &word : words) {
        pointers.push_back(word.data());
    }
    pointers.push_back(nullptr);
    return pointers;
}

} // namespace

Workshop::Workshop() : folder(fs::absolute(fs::temp_directory_path()) / "covey-simulator-XXXXXX")
{
    if (!mkdtemp(folder.data())) {
        throw std::runtime_error("cannot create " + folder + ": " + strerror(errno));
    }
}

Workshop::~Workshop()
{
    std::error_code ignored;
    fs::remove_all(folder, ignored);
}

std::string Workshop::read(const std::string &path) const
{
    std::ostringstream text;
    text << std::ifstream(folder + "/" + path, std::ios::binary).rdbuf();
    return text.str();
}

void Workshop::write(const std::string &path, const std::string &text) const
{
    fs::path whole = folder + "/" + path;
    fs::create_directories(whole.parent_path());
    std::ofstream file(whole, std::ios::binary);
    file.exceptions(std::ios::failbit | std::ios::badbit);
    file << text;
}

void Workshop::run_compiler(const Words &arguments) const
{
    Words command = {SIMULATOR_COMPILER, "-w", "-pipe", "-fmax-errors=10"};
    command.insert(command.end(), arguments.begin(), arguments.end());
    /* Nothing else is inherited: a preloaded sanitizer would run inside the compiler. */
    Words environment = {std::string("PATH=") + (getenv("PATH") ? getenv("PATH") : "/usr/bin:/bin"),
                         "TMPDIR=" + folder};

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addchdir_np(&actions, folder.c_str());
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, ".log", O_WRONLY | O_CREAT | O_TRUNC, 0600);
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
        throw std::runtime_error(read(".log"));
    }
}
