/* A communicator as a transport sees it. */
#ifndef COVEY_COLLECTIVE_HOST_SITE_H
#define COVEY_COLLECTIVE_HOST_SITE_H

#include "transport/transport.h"

covey_transport_site covey_host_site(covey_comm *comm);

#endif
