/* NCCL's tuner plugin, as a tuner of the core. */
#ifndef COVEY_NCCL_TUNER_H
#define COVEY_NCCL_TUNER_H

/* Before a communicator is created. Only the first call looks for the plugin, and the others wait for that one. */
void nccl_tuner_load(void);

#endif
