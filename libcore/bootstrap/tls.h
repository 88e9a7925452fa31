/* TLS 1.3 with a pre-shared key and forward secrecy, so that a job needs no certificate. OpenSSL 3 is loaded when first
 * wanted. */
#ifndef COVEY_BOOTSTRAP_TLS_H
#define COVEY_BOOTSTRAP_TLS_H

#include "base/digest.h"
#include "bootstrap/connection.h"
#include "covey.h"

typedef struct covey_tls covey_tls;

/* COVEY_ERROR_UNAVAILABLE says what to install. */
covey_status covey_tls_load(void);

/* After load. The socket stays the caller's. NULL if memory ran out. */
covey_tls *covey_tls_create(int socket, const covey_digest *key, bool dials);
void covey_tls_free(covey_tls *tls);

/* Each never waits, and returns as covey_connection_read does. The first gives 1 once the handshake is over. */
ssize_t covey_tls_shake_hands(covey_tls *tls);
ssize_t covey_tls_read(covey_tls *tls, void *bytes, size_t count);
ssize_t covey_tls_write(covey_tls *tls, const void *bytes, size_t count);

#endif
