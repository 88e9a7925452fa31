#include "covey.h"

int covey_version(void)
{
    return COVEY_VERSION_MAJOR * 10000 + COVEY_VERSION_MINOR * 100 + COVEY_VERSION_PATCH;
}
