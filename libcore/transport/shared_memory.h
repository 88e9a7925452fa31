/* The transport between the ranks of one host. */
#ifndef COVEY_TRANSPORT_SHARED_MEMORY_H
#define COVEY_TRANSPORT_SHARED_MEMORY_H

#include "transport/transport.h"

size_t covey_shared_transport_bytes(int size);

/* `area` is zeroed shared memory of that many bytes, aligned to a page. */
covey_status covey_shared_transport_open(const covey_transport_site *site, void *area, covey_transport **transport);

#endif
