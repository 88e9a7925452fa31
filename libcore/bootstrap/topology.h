/* A host's GPUs and NICs, and where they hang in its PCIe tree. docs/planning.md describes the file. */
#ifndef COVEY_BOOTSTRAP_TOPOLOGY_H
#define COVEY_BOOTSTRAP_TOPOLOGY_H

#include "base/settings.h"

enum { COVEY_TOPOLOGY_DEVICES = 32, COVEY_TOPOLOGY_NAME = 64, COVEY_TOPOLOGY_PATH = 192 };

typedef struct covey_topology_device {
    char name[COVEY_TOPOLOGY_NAME];
    char path[COVEY_TOPOLOGY_PATH]; /* from its root complex down, as in sysfs; "-" if it is not on PCIe */
    int numa;                       /* or -1 */
    uint64_t megabits;              /* of a NIC's port or a GPU's PCIe link; 0 if unknown */
    bool has_rdma;
} covey_topology_device;

typedef struct covey_topology {
    covey_topology_device gpus[COVEY_TOPOLOGY_DEVICES]; /* in PCI order */
    covey_topology_device nics[COVEY_TOPOLOGY_DEVICES];
    int gpu_count, nic_count;
    uint64_t nvlink_megabits; /* from each GPU; 0 if there is no NVLink */
    int nvlink_domain;        /* how many GPUs it joins, on this host and others */
} covey_topology;

/* Reads a sysfs tree, such as "/sys". It touches no device, and what it cannot read it leaves out. */
void covey_topology_discover(const char *sysfs, covey_topology *topology);

/* Adds what only NVML knows, if there is more than one GPU. That wakes the GPUs, but starts no context. */
void covey_topology_ask_nvml(const covey_settings *settings, covey_topology *topology);

covey_status covey_topology_read(const char *path, covey_topology *topology);
covey_status covey_topology_format(const covey_topology *topology, char *text, size_t capacity);

/* From COVEY_TOPOLOGY_FILE, or else discovered. The caller frees it. */
covey_status covey_topology_load(const covey_settings *settings, bool may_ask_nvml, covey_topology **topology);

/* Whether a NIC is among the best: it does RDMA if any does, and none of its kind is faster. */
bool covey_topology_nic_is_best(const covey_topology *topology, int nic);

/* Gives each GPU the nearest of the best NICs, or -1. GPUs that are equally near to several share them out. */
void covey_topology_pair(const covey_topology *topology, int nics[COVEY_TOPOLOGY_DEVICES]);

/* For covey_network_site.nearest_nics: the RDMA device of the GPU that has the local rank's number. Returns `text`, or
 * NULL if there is none, or if ranks are fewer than GPUs and so may sit anywhere. */
const char *covey_topology_nearest_nic(const covey_settings *settings, int local_rank, int local_size,
                                       char text[COVEY_TOPOLOGY_NAME + 1]);

#endif
