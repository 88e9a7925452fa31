#include <stdlib.h>

#include "base/error.h"
#include "base/parse.h"
#include "collective/cost.h"
#include "comm/cluster.h"

covey_status covey_planner_open(covey_comm *cluster, covey_planner **planner)
{
    *planner = calloc(1, sizeof **planner);
    if (!*planner) {
        return covey_fail_memory();
    }
    (*planner)->layout = covey_cluster_layout(cluster);
    (*planner)->rank = covey_comm_rank(cluster);
    (*planner)->facts = (covey_facts){.nic_rate = 12500000000, .gpu_rate = 25000000000, .nic_count = 1};
    (*planner)->allows_any_order = covey_comm_settings(cluster)->order == COVEY_ORDER_ANY;
    int forced = -1;
    covey_parse_choice(covey_comm_settings(cluster)->algorithm, covey_pattern_names, &forced);
    (*planner)->forced = forced + 1;
    return COVEY_OK;
}

void covey_planner_close(covey_planner *planner)
{
    free(planner);
}
