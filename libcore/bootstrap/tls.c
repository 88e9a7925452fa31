#include "bootstrap/tls.h"

#include "base/error.h"

#if !defined(COVEY_WITHOUT_OPENSSL) && __has_include(<openssl/ssl.h>) && __has_include(<openssl/configuration.h>)

#include <dlfcn.h>
#include <errno.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#define IDENTITY "covey"
#define READ_BUFFER_BYTES (64 << 10)

#define FUNCTIONS(X)                       \
    X(BIO_clear_flags)                     \
    X(BIO_get_data)                        \
    X(BIO_meth_new)                        \
    X(BIO_meth_set_ctrl)                   \
    X(BIO_meth_set_read)                   \
    X(BIO_meth_set_write)                  \
    X(BIO_new)                             \
    X(BIO_set_data)                        \
    X(BIO_set_flags)                       \
    X(BIO_set_init)                        \
    X(ERR_clear_error)                     \
    X(SSL_CTX_ctrl)                        \
    X(SSL_CTX_new)                         \
    X(SSL_CTX_set_ciphersuites)            \
    X(SSL_CTX_set_default_read_buffer_len) \
    X(SSL_CTX_set_num_tickets)             \
    X(SSL_CTX_set_psk_client_callback)     \
    X(SSL_CTX_set_psk_server_callback)     \
    X(SSL_do_handshake)                    \
    X(SSL_free)                            \
    X(SSL_get_error)                       \
    X(SSL_get_rbio)                        \
    X(SSL_new)                             \
    X(SSL_read_ex)                         \
    X(SSL_session_reused)                  \
    X(SSL_set_accept_state)                \
    X(SSL_set_bio)                         \
    X(SSL_set_connect_state)               \
    X(SSL_write_ex)                        \
    X(TLS_method)                          \
    X(OPENSSL_init_ssl)

#define MEMBER(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */

static struct {
    FUNCTIONS(MEMBER)
} openssl;

static pthread_once_t load_once = PTHREAD_ONCE_INIT;
static SSL_CTX *context; /* NULL unless all has loaded */
static BIO_METHOD *socket_method;

struct covey_tls {
    SSL *session;
    int socket;
    int error; /* the socket's errno, once it has failed */
    covey_digest key;
};

/* OpenSSL's own socket layer would raise SIGPIPE. */
static int report(BIO *bio, ssize_t moved, int direction)
{
    openssl.BIO_clear_flags(bio, BIO_FLAGS_RWS | BIO_FLAGS_SHOULD_RETRY);
    if (moved < 0 && (errno == EAGAIN || errno == EINTR)) {
        openssl.BIO_set_flags(bio, direction | BIO_FLAGS_SHOULD_RETRY);
    } else if (moved <= 0) {
        ((covey_tls *)openssl.BIO_get_data(bio))->error = moved < 0 ? errno : 0;
    }
    return (int)moved;
}

static int read_socket(BIO *bio, char *bytes, int count)
{
    const covey_tls *tls = openssl.BIO_get_data(bio);
    return report(bio, recv(tls->socket, bytes, (size_t)count, MSG_DONTWAIT), BIO_FLAGS_READ);
}

static int write_socket(BIO *bio, const char *bytes, int count)
{
    const covey_tls *tls = openssl.BIO_get_data(bio);
    return report(bio, send(tls->socket, bytes, (size_t)count, MSG_DONTWAIT | MSG_NOSIGNAL), BIO_FLAGS_WRITE);
}

static long control_socket(BIO *bio, int command, long number, void *pointer)
{
    (void)bio, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

static unsigned give_key(const SSL *session, unsigned char *key, unsigned capacity)
{
    const covey_tls *tls = openssl.BIO_get_data(openssl.SSL_get_rbio(session));
    if (capacity < sizeof tls->key) {
        return 0;
    }
    memcpy(key, &tls->key, sizeof tls->key);
    return sizeof tls->key;
}

static unsigned give_dialer_key(SSL *session, const char *hint, char *identity, unsigned identity_capacity,
                                unsigned char *key, unsigned capacity)
{
    (void)hint;
    if (identity_capacity < sizeof IDENTITY) {
        return 0;
    }
    memcpy(identity, IDENTITY, sizeof IDENTITY);
    return give_key(session, key, capacity);
}

static unsigned give_listener_key(SSL *session, const char *identity, unsigned char *key, unsigned capacity)
{
    (void)identity;
    return give_key(session, key, capacity);
}

static bool bind_functions(void *library)
{
    bool has_all = true;
#define BIND(name)                                   \
    *(void **)&openssl.name = dlsym(library, #name); \
    has_all &= openssl.name != NULL;
    FUNCTIONS(BIND)
    return has_all;
}

static void load(void)
{
    void *library = dlopen("libssl.so.3", RTLD_NOW | RTLD_LOCAL);
    /* Its exit handler would free what Covey's threads still use. */
    if (library == NULL || !bind_functions(library) || !openssl.OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, NULL)) {
        return;
    }
    socket_method = openssl.BIO_meth_new(BIO_TYPE_SOURCE_SINK, IDENTITY);
    SSL_CTX *made = socket_method != NULL ? openssl.SSL_CTX_new(openssl.TLS_method()) : NULL;
    if (made == NULL || !openssl.SSL_CTX_ctrl(made, SSL_CTRL_SET_MIN_PROTO_VERSION, TLS1_3_VERSION, NULL) ||
        !openssl.SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256")) {
        return;
    }
    openssl.BIO_meth_set_read(socket_method, read_socket);
    openssl.BIO_meth_set_write(socket_method, write_socket);
    openssl.BIO_meth_set_ctrl(socket_method, control_socket);
    openssl.SSL_CTX_ctrl(made, SSL_CTRL_MODE, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER,
                         NULL);
    openssl.SSL_CTX_ctrl(made, SSL_CTRL_SET_READ_AHEAD, 1, NULL);
    openssl.SSL_CTX_set_default_read_buffer_len(made, READ_BUFFER_BYTES);
    openssl.SSL_CTX_set_num_tickets(made, 0);
    openssl.SSL_CTX_set_psk_client_callback(made, give_dialer_key);
    openssl.SSL_CTX_set_psk_server_callback(made, give_listener_key);
    context = made;
}

covey_status covey_tls_load(void)
{
    pthread_once(&load_once, load);
    if (context == NULL) {
        return covey_fail(COVEY_ERROR_UNAVAILABLE,
                          "COVEY_TLS=on needs OpenSSL 3 with TLS 1.3, and libssl.so.3 is missing or "
                          "cannot start; install it (on Debian, libssl3)");
    }
    return COVEY_OK;
}

covey_tls *covey_tls_create(int socket, const covey_digest *key, bool dials)
{
    covey_tls *tls = malloc(sizeof *tls);
    if (tls == NULL) {
        return NULL;
    }
    *tls = (covey_tls){.session = openssl.SSL_new(context), .socket = socket, .error = EPROTO, .key = *key};
    BIO *bio = tls->session != NULL ? openssl.BIO_new(socket_method) : NULL;
    if (bio == NULL) {
        covey_tls_free(tls);
        return NULL;
    }
    openssl.BIO_set_data(bio, tls);
    openssl.BIO_set_init(bio, 1);
    openssl.SSL_set_bio(tls->session, bio, bio);
    (dials ? openssl.SSL_set_connect_state : openssl.SSL_set_accept_state)(tls->session);
    return tls;
}

void covey_tls_free(covey_tls *tls)
{
    if (tls != NULL) {
        openssl.SSL_free(tls->session);
        free(tls);
    }
}

/* The thread's queue of OpenSSL errors may be the program's too, so none of ours is left in it. */
static ssize_t explain(const covey_tls *tls, int result)
{
    const int reason = openssl.SSL_get_error(tls->session, result);
    if (reason == SSL_ERROR_WANT_READ || reason == SSL_ERROR_WANT_WRITE) {
        return 0;
    }
    openssl.ERR_clear_error();
    errno = tls->error;
    return COVEY_CONNECTION_ENDED;
}

ssize_t covey_tls_shake_hands(covey_tls *tls)
{
    openssl.ERR_clear_error();
    const int result = openssl.SSL_do_handshake(tls->session);
    if (result != 1) {
        return explain(tls, result);
    }
    errno = EPROTO;
    return openssl.SSL_session_reused(tls->session) ? 1 : COVEY_CONNECTION_ENDED; /* the key, and no certificate */
}

ssize_t covey_tls_read(covey_tls *tls, void *bytes, size_t count)
{
    size_t moved = 0;
    openssl.ERR_clear_error();
    return openssl.SSL_read_ex(tls->session, bytes, count, &moved) ? (ssize_t)moved : explain(tls, 0);
}

ssize_t covey_tls_write(covey_tls *tls, const void *bytes, size_t count)
{
    size_t moved = 0;
    openssl.ERR_clear_error();
    return openssl.SSL_write_ex(tls->session, bytes, count, &moved) ? (ssize_t)moved : explain(tls, 0);
}

#else

covey_status covey_tls_load(void)
{
    return covey_fail(COVEY_ERROR_UNAVAILABLE, "COVEY_TLS=on needs OpenSSL 3, and Covey was built without its headers; "
                                               "install them (on Debian, libssl-dev), and build Covey again");
}

/* Since loading fails, no session exists for the others to be called with. */
covey_tls *covey_tls_create(int socket, const covey_digest *key, bool dials)
{
    (void)socket, (void)key, (void)dials;
    return NULL;
}

void covey_tls_free(covey_tls *tls)
{
    (void)tls;
}

ssize_t covey_tls_shake_hands(covey_tls *tls)
{
    (void)tls;
    return COVEY_CONNECTION_ENDED;
}

ssize_t covey_tls_read(covey_tls *tls, void *bytes, size_t count)
{
    return covey_tls_write(tls, bytes, count);
}

ssize_t covey_tls_write(covey_tls *tls, const void *bytes, size_t count)
{
    (void)tls, (void)bytes, (void)count;
    return COVEY_CONNECTION_ENDED;
}

#endif
