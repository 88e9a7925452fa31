"""The library of XLA handlers."""

import ctypes
import os

import jax

from covey import _core

TARGET = "covey_call"
Connector = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_int64,
    ctypes.c_int64,
    ctypes.c_int32,
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_void_p,
    ctypes.c_size_t,
)

# It finds the core that the package has loaded, whose functions it also leads to.
library = ctypes.CDLL(os.path.join(os.path.dirname(_core.__file__), "lib", "libcovey_xla.so"))
library.covey_xla_set_connector.argtypes = [Connector]
library.covey_xla_attach.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int32, ctypes.c_void_p]
library.covey_xla_detach.argtypes = [ctypes.c_void_p]
library.covey_status_name.restype = library.covey_op_name.restype = ctypes.c_char_p

jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.covey_xla_host), platform="cpu")
jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.covey_xla_gpu), platform="CUDA")
