/* What the stand-in NVRTC gives as LTO-IR or PTX: the magic with its NUL, then an object file of the host. */
#ifndef COVEY_SIMULATOR_PACKAGE_H
#define COVEY_SIMULATOR_PACKAGE_H

#define API extern "C" __attribute__((visibility("default")))

constexpr char package_magic[] = "covey simulator package";

#endif
