/* For extension modules that share communicators and windows with the Python package `covey`.
 *
 * Such a module links no core. It finds the functions of covey.h through the capsule below, so that it uses the core
 * that the package has loaded:
 *
 *     const covey_python_api *api = covey_python_import();
 *     if (!api) return NULL;
 *     covey_comm *comm = api->comm_handle(object);
 *     if (!comm) return NULL;
 *     int rank = COVEY_PYTHON_FUNCTION(api, covey_comm_rank)(comm);
 *
 * Conventions
 *   - Unless its comment says otherwise, a function here needs the GIL, and fails with NULL or -1 and an exception set.
 *   - A PyObject that is returned is a new reference. A `stream_owner` keeps its stream valid, and may be NULL.
 *   - Python may use or close a communicator whenever the module lets it run. So the module holds a reference to the
 *     object while it uses the handle, calls covey_comm_retain if it keeps the handle while Python runs, and puts its
 *     calls between covey_comm_claim and covey_comm_unclaim. Only the object closes or frees what it owns.
 *   - If covey_group_depth is not 0, Python has a group open on this thread, which would defer the module's calls.
 *     Once a module has looked up covey_group_begin, Python in turn refuses calls in any group that is not its own.
 */
#ifndef COVEY_PYTHON_H
#define COVEY_PYTHON_H

#include <Python.h>

#include "covey.h"

#ifdef __cplusplus
extern "C" {
#endif

#define COVEY_PYTHON_CAPSULE "covey._C_API"

/* It changes only if a field changes its meaning. Otherwise later releases append fields, which `size` tells of. */
#define COVEY_PYTHON_VERSION 1

typedef struct covey_python_api {
    size_t size;
    uint32_t version;     /* COVEY_PYTHON_VERSION */
    int32_t core_version; /* as covey_version gives it */

    /* The function of covey.h that has this name, or NULL if the core has none. It needs no GIL and sets no exception.
     */
    void *(*lookup)(const char *name);

    /* For covey_config.interrupt, with any context: it runs Python's signal handlers while the main thread waits. What
     * a handler raises is given by `exception`, or else is raised as soon as that thread runs Python code again. */
    int (*interrupt)(void *context);

    /* The exception that the package would raise for a failure. It is returned, and not set. */
    PyObject *(*exception)(covey_status status, const char *message, const int *ranks, int rank_count);

    /* The handle of an open covey.Communicator. */
    covey_comm *(*comm_handle)(PyObject *comm);

    /* The covey.Communicator that owns an open handle. If there is none yet, a new one takes it over. */
    PyObject *(*comm_object)(covey_comm *comm);

    /* The handle of a covey.Window that has not been freed, and in *comm its communicator. Every rank's part must hold
     * elements of `type`, unless that is COVEY_TYPE_NONE. */
    covey_window *(*window_handle)(PyObject *window, int32_t type, PyObject **comm);

    /* Stores the stream that a call on a GPU window would take by default now, and returns what keeps it valid. */
    PyObject *(*window_stream)(PyObject *window, void **stream);

    /* Makes a GPU window's free() wait for `stream`, where work that is no call may use it, such as a graph's replays.
     * The window holds `stream_owner`. */
    int (*window_watch)(PyObject *window, void *stream, PyObject *stream_owner);

    /* A new covey.Window, which takes over a window of `comm` that no object owns yet. It is not collective. Each part
     * has one axis, of `type`. Memory that was registered must have a covey_window_config.release. On a GPU, `stream`
     * becomes the default one of its calls and its own array, which hold `stream_owner`. */
    PyObject *(*window_object)(PyObject *comm, covey_window *window, covey_type type, void *stream,
                               PyObject *stream_owner);
} covey_python_api;

/* A function of covey.h, with its type. The search is slow, so keep the result. */
#define COVEY_PYTHON_FUNCTION(api, name) ((__typeof__(&name))(api)->lookup(#name))

/* Imports the package. One that is missing, or does not fit this header, raises ImportError. */
static inline const covey_python_api *covey_python_import(void)
{
    PyObject *package = PyImport_ImportModule("covey");
    if (!package) {
        return NULL;
    }
    Py_DECREF(package);
    const covey_python_api *api = (const covey_python_api *)PyCapsule_Import(COVEY_PYTHON_CAPSULE, 0);
    if (api && api->version == COVEY_PYTHON_VERSION && api->size >= sizeof *api &&
        api->core_version >= COVEY_VERSION_MAJOR * 10000 + COVEY_VERSION_MINOR * 100) {
        return api;
    }
    PyErr_Format(PyExc_ImportError,
                 "this module was built for covey %d.%d, which the installed package does not fit; install that "
                 "release, or rebuild the module",
                 COVEY_VERSION_MAJOR, COVEY_VERSION_MINOR);
    return NULL;
}

#ifdef __cplusplus
}
#endif

#endif
