/* Links object files into a shared object, which serves as a cubin. */
#ifndef COVEY_SIMULATOR_LINK_H
#define COVEY_SIMULATOR_LINK_H

#include "workshop.h"

namespace simulator
{

/* With no `kernels_used` it keeps all kernels. */
std::string link_objects(const std::vector<std::string> &objects, const Words &kernels_used);

} // namespace simulator

#endif
