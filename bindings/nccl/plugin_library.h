/* Finds NCCL's plugins, by NCCL's rules. A library that has been opened is never closed. */
#ifndef COVEY_NCCL_PLUGIN_LIBRARY_H
#define COVEY_NCCL_PLUGIN_LIBRARY_H

typedef void (*nccl_plugin_logger)(int level, unsigned long subsystems, const char *file, int line, const char *format,
                                   ...);

typedef struct nccl_plugin_kind {
    const char *variable; /* that names the library */
    const char *stem;     /* of the default names, such as "libnccl-tuner" */
    const char *symbol;   /* of its table, without the version */
    int oldest, newest;
} nccl_plugin_kind;

typedef struct nccl_plugin {
    const void *table; /* NULL if there is none */
    const char *name;
    int version;
} nccl_plugin;

/* The newest table of the library. It warns if one was named or is there, but is of no use. */
nccl_plugin nccl_plugin_find(const nccl_plugin_kind *kind);

/* Through Covey's log, which shows warnings without NCCL_DEBUG. */
__attribute__((format(printf, 2, 3))) void nccl_plugin_warn(const char *name, const char *format, ...);

#endif
