/* What the stand-in NVRTC gives as LTO-IR: a list of strings, each of which ends in a NUL.
 *
 *   magic, then records of (kind, name, text), then an empty string
 *
 * The kinds are "source" (the first record), "header" and "option", which has no name. */
#ifndef COVEY_SIMULATOR_PACKAGE_H
#define COVEY_SIMULATOR_PACKAGE_H

#define API extern "C" __attribute__((visibility("default")))

constexpr char package_magic[] = "covey simulator package";

#endif
