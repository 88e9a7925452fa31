/* Covey: collectives shaped like models.
 *
 * The conventions are covey.h's. Each call is collective, works on host or GPU memory within and across hosts, can be
 * captured in a graph, and takes a request. None may be part of a group.
 */
#ifndef COVEY_MODELS_H
#define COVEY_MODELS_H

#include "covey.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- All-reduce, residual and RMSNorm -------------------------------------------------------------------------- */

/* ---- An all-to-all whose counts lie with its data -------------------------------------------------------------- */

/* ---- Expert dispatch and combine ------------------------------------------------------------------------------- */

/* ---- Lists of arrays ------------------------------------------------------------------------------------------- */

/* ---- Resharding ------------------------------------------------------------------------------------------------ */

#ifdef __cplusplus
}
#endif

#endif
