# cython: language_level=3, binding=False, auto_pickle=False, annotation_typing=False
# cython: cdivision=True, autotestdict=False
"""Covey's hot path. One extension, so that its parts inline into each other; each included file holds one concept.

State that several threads reach is guarded by the GIL.
"""

cimport cython
from cpython.buffer cimport PyObject_CheckBuffer
from cpython.exc cimport PyErr_CheckSignals
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from cpython.number cimport PyNumber_Index
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject
from libc.stdint cimport INT64_MAX, INT64_MIN, int32_t, int64_t, intptr_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp, memcpy, memset, strcmp, strncmp
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport close as close_descriptor, getpid, write as write_descriptor

from array_abi cimport *
from covey_abi cimport *

cdef extern from "<stdatomic.h>":
    pass

cdef extern from "Python.h":
    int Py_AddPendingCall(int (*)(void *) except -1, void *) nogil

cdef extern from "Python.h" nogil:
    void *PyGILState_GetThisThreadState()
    bint Py_IsInitialized()
    unsigned long PyThread_get_thread_ident()

import array
import collections.abc
import itertools
import math
import operator
import os
import sys
import threading
import weakref

from covey import _errors, _experts, _frameworks, _streams, _types

include "status.pxi"
include "plugins.pxi"
include "view.pxi"
include "call.pxi"
include "request.pxi"
include "group.pxi"
include "rows.pxi"
include "communicator.pxi"
include "reshard.pxi"
include "norm.pxi"
include "lists.pxi"
include "creation.pxi"
include "membership.pxi"
include "suspension.pxi"
include "region.pxi"
include "segments.pxi"
include "window.pxi"
include "flow.pxi"
include "arguments.pxi"
include "kernel.pxi"
include "op.pxi"
include "export.pxi"
include "tools.pxi"
include "settings.pxi"
include "trace.pxi"
include "streams.pxi"
include "capsule.pxi"
include "all_to_all_dynamic.pxi"
include "experts.pxi"
