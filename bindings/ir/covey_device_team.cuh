/* Ranks, teams and barriers.
 *
 * For each barrier index a pair of ranks counts its meetings, in whatever team they were. A rank keeps its own count,
 * and stores it in the peer's arena as it arrives. So a barrier needs no atomic, and never has to be reset. */
#ifndef COVEY_DEVICE_TEAM_CUH
#define COVEY_DEVICE_TEAM_CUH

COVEY_INLINE bool check_team(const covey_device_comm *comm, covey_device_function function, covey_device_team team)
{
    return check_use(static_cast<unsigned>(team) < COVEY_TEAMS, comm, function, COVEY_MISUSE_TEAM, team);
}

COVEY_INLINE int team_peer(const covey_device_comm *comm, covey_device_team team, int member)
{
    return team == COVEY_DEVICE_WORLD ? member : fixed(comm->teams[team].peers[member]);
}

COVEY_DEVICE_API int covey_device_rank(const covey_device_comm *comm)
{
    return fixed(comm->view.rank);
}

COVEY_DEVICE_API int covey_device_size(const covey_device_comm *comm)
{
    return fixed(comm->view.size);
}

COVEY_DEVICE_API int covey_device_team_size(const covey_device_comm *comm, covey_device_team team)
{
    return check_team(comm, COVEY_FUNCTION_TEAM_SIZE, team) ? fixed(comm->teams[team].size) : 0;
}

COVEY_DEVICE_API int covey_device_team_rank(const covey_device_comm *comm, covey_device_team team)
{
    return check_team(comm, COVEY_FUNCTION_TEAM_RANK, team) ? fixed(comm->teams[team].rank) : 0;
}

COVEY_DEVICE_API int covey_device_team_peer(const covey_device_comm *comm, covey_device_team team, int member)
{
    const bool valid = check_team(comm, COVEY_FUNCTION_TEAM_PEER, team) &&
                       check_rank(comm, COVEY_FUNCTION_TEAM_PEER, member, fixed(comm->teams[team].size));
    return valid ? team_peer(comm, team, member) : covey_device_rank(comm);
}

COVEY_INLINE covey_device_status barrier(covey_device_comm *comm, covey_device_team team, int index,
                                         covey_device_order order, Scope scope, bool arrives, bool waits)
{
    if (!check_scope(comm, COVEY_FUNCTION_BARRIER, scope) || !check_team(comm, COVEY_FUNCTION_BARRIER, team) ||
        !check_index(comm, COVEY_FUNCTION_BARRIER, index, COVEY_DEVICE_BARRIERS)) {
        return COVEY_DEVICE_FAILED;
    }
    const int rank = fixed(comm->view.rank), row = index * fixed(comm->view.size);
    const int members = fixed(comm->teams[team].size);
    covey_barrier_pair *own = at<covey_barrier_pair>(fixed(comm->own_barriers)) + row;
    covey_word count = 0; /* with this thread's last peer */
    if (arrives) {
        scope.meet();
#pragma unroll 1
        for (int member = scope.thread; member < members; member += scope.threads) {
            const int peer = team_peer(comm, team, member);
            if (peer == rank) {
                continue;
            }
            covey_barrier_pair *theirs = at<covey_barrier_pair>(fixed(comm->barriers[peer])) + row;
            count = load_relaxed(&own[peer].own_count) + 1;
            if (order & COVEY_DEVICE_RELEASE) {
                store_release(&theirs[rank].peer_count, count); /* pairs with the acquire below */
            } else {
                store_relaxed(&theirs[rank].peer_count, count);
            }
            store_relaxed(&own[peer].own_count, count);
        }
    }
    if (!waits) {
        return COVEY_DEVICE_OK;
    }
    bool ok = true;
#pragma unroll 1
    for (int member = scope.thread; member < members && ok; member += scope.threads) {
        const int peer = team_peer(comm, team, member);
        if (peer == rank) {
            continue;
        }
        if (!arrives || members > static_cast<int>(scope.threads)) {
            count = load_relaxed(&own[peer].own_count);
        }
        const covey_word *word = &own[peer].peer_count;
        Patience patience = {};
        while (ok && (order & COVEY_DEVICE_ACQUIRE ? load_acquire(word) : load_relaxed(word)) < count) {
            ok = keep_waiting(comm, patience, {COVEY_FUNCTION_BARRIER, peer, index, count});
        }
    }
    return status_of(scope.all(ok));
}

COVEY_DEVICE_FOLDED covey_device_status covey_device_barrier(covey_device_comm *comm, covey_device_team team, int index,
                                                             covey_device_order order, covey_device_scope scope)
{
    return barrier(comm, team, index, order, Scope(scope), true, true);
}

COVEY_DEVICE_FOLDED covey_device_status covey_device_barrier_arrive(covey_device_comm *comm, covey_device_team team,
                                                                    int index, covey_device_order order,
                                                                    covey_device_scope scope)
{
    return barrier(comm, team, index, order, Scope(scope), true, false);
}

COVEY_DEVICE_FOLDED covey_device_status covey_device_barrier_wait(covey_device_comm *comm, covey_device_team team,
                                                                  int index, covey_device_order order,
                                                                  covey_device_scope scope)
{
    return barrier(comm, team, index, order, Scope(scope), false, true);
}

#endif
