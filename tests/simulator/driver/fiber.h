/* Stacks, and switching between them. A suspended fiber is its stack pointer. */
#ifndef COVEY_SIMULATOR_FIBER_H
#define COVEY_SIMULATOR_FIBER_H

#include <vector>

extern "C" void simulator_switch(void **suspend_here, void *resume);

namespace simulator
{

/* Lends stacks from a pool that all launches share, and gives them back when it is destroyed. */
class Stacks
{
  public:
    ~Stacks();
    char *take();
    bool give_back(char *stack); /* false if it overflowed */

  private:
    std::vector<char *> spare;
};

/* A fiber that calls `start` when it is first resumed. `start` must not return. */
void *prepare_fiber(char *stack, void (*start)(void *), void *argument);

} // namespace simulator

#endif
