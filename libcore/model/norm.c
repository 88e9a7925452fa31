#include "model/norm.h"

#include "base/integer.h"

/* Tokens are taken in pieces, which bounds the scratch memory and the kernels' indices. Ranks must cut alike, so a
 * piece's size does not depend on whether this rank needs scratch memory. */
#define COMPOSED_PIECE_BYTES (UINT64_C(16) << 20)
#define MAX_PIECE_TOKENS (UINT64_C(1) << 22)

static covey_norm piece_of(const covey_norm *whole, uint64_t first, uint64_t most)
{
    covey_norm piece = *whole;
    piece.tokens = covey_smaller(whole->tokens - first, most);
    if (first != 0) {
        piece.input += first * covey_norm_row_bytes(whole);
        piece.residual += first * covey_norm_row_bytes(whole);
        piece.output += first * whole->hidden * covey_type_size(whole->output_type);
        piece.token_scales = whole->token_scales != NULL ? whole->token_scales + first : NULL;
    }
    return piece;
}

static covey_status compose(covey_model_run *run, covey_norm *piece)
{
    void *sums = piece->output;
    if (piece->output_type != piece->type && piece->tokens != 0) {
        COVEY_TRY(covey_model_scratch(run, COVEY_NORM_SLOT_SUMS, piece->tokens * covey_norm_row_bytes(piece), &sums));
    }
    if (run->on_gpu && piece->tokens != 0) {
        COVEY_TRY(covey_norm_prepare_on_gpu(run, piece));
    }
    const covey_model_step step = {.verb = COVEY_VERB_ALL_REDUCE,
                                   .input = piece->input,
                                   .output = sums,
                                   .type = piece->type,
                                   .op = COVEY_SUM,
                                   .count = piece->tokens * piece->hidden};
    COVEY_TRY(covey_model_collective(run, &step));
    if (piece->tokens == 0) {
        return COVEY_OK;
    }
    piece->input = sums;
    return run->on_gpu ? covey_norm_finish_on_gpu(run, piece) : covey_norm_finish_on_host(run, piece);
}

covey_status covey_norm_run(covey_model_run *run, const void *arguments)
{
    const covey_norm *norm = arguments;
    const uint64_t most = run->can_fuse
                              ? MAX_PIECE_TOKENS
                              : covey_smaller(COMPOSED_PIECE_BYTES / covey_norm_row_bytes(norm), MAX_PIECE_TOKENS);
    uint64_t first = 0;
    do {
        covey_norm piece = piece_of(norm, first, most);
        COVEY_TRY(run->can_fuse ? covey_norm_fuse(run, &piece) : compose(run, &piece));
        first += most;
    } while (first < norm->tokens);
    return COVEY_OK;
}
