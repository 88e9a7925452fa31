/* A temporary folder, and the host's C++ compiler at work in it. Failures travel as exceptions. */
#ifndef COVEY_SIMULATOR_WORKSHOP_H
#define COVEY_SIMULATOR_WORKSHOP_H

#include <string>
#include <vector>

namespace simulator
{

using Words = std::vector<std::string>;

inline bool starts_with(const std::string &text, const char *prefix)
{
    return text.rfind(prefix, 0) == 0;
}

/* Paths count from the folder. */
class Workshop
{
  public:
    Workshop();
    Workshop(const Workshop &) = delete;
    ~Workshop();
    std::string read(const std::string &path) const;
    void write(const std::string &path, const std::string &text) const;
    void run_compiler(const Words &arguments) const; /* throws what the compiler said */

  private:
    std::string folder;
};

} // namespace simulator

#endif
