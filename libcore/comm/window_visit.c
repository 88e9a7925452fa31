/* One-sided calls on memory that a peer registered, and that ends when it leaves. region_state.h has the protocol. */
#include "comm/health.h"
#include "comm/window_state.h"

/* That rank's board if it can take its part away from under this one, and else NULL. */
static covey_board *board_if_mortal(const covey_window *window, int rank)
{
    const covey_window_part *part = &window->parts[rank];
    const bool is_durable = part->view && part->view->is_durable;
    const bool is_mortal = window->is_shared && part->place >= 0 && rank != window->rank && !is_durable;
    return is_mortal ? covey_regions_board(covey_regions_of(window->local), part->place) : NULL;
}

covey_status covey_window_check_part(const covey_window *window, int rank, const char *function)
{
    covey_comm *comm = window->comm;
    const covey_board *board = board_if_mortal(window, rank);
    if (!board) {
        return COVEY_OK;
    }
    if (!board->has_unmapped_all && !covey_health_has_closed(comm, rank)) {
        /* Across hosts the owner may learn of a failure sooner than this rank's own word does. */
        COVEY_TRY(covey_health_check(window->local));
        return covey_health_check(comm);
    }
    return covey_health_fail(comm,
                             covey_fail_ranks(COVEY_ERROR_PEER_LOST, &rank, 1,
                                              "%s: rank %d needs the memory that rank %d registered, but that rank "
                                              "%s; free the window first, which waits for all ranks",
                                              function, window->rank, rank, covey_health_departure(comm, rank)));
}

covey_status covey_window_begin_visit(const covey_window *window, int rank, const char *function)
{
    covey_board *board = board_if_mortal(window, rank);
    if (!board) {
        return COVEY_OK;
    }
    board->visitors++;
    const covey_status status = covey_window_check_part(window, rank, function);
    if (status != COVEY_OK) {
        board->visitors--;
    }
    return status;
}

void covey_window_end_visit(const covey_window *window, int rank)
{
    covey_board *board = board_if_mortal(window, rank);
    if (board) {
        board->visitors--;
    }
}

/* Visitors are threads of this process that wait for nothing, so this needs no deadline. */
void covey_window_await_visitors(const covey_window *window)
{
    const covey_board *board = covey_regions_board(covey_regions_of(window->local), window->parts[window->rank].place);
    const bool leaves_alone = board->has_unmapped_all || *covey_health_word(window->local) != 0;
    while (leaves_alone && board->visitors != 0) {
        covey_sleep(COVEY_MILLISECOND / 10);
    }
}
