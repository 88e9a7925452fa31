/* The local steps of a composed call on a list of arrays: into scratch memory, out of it, and the marks of a failure.
 */
#include "lists_tiles.cuh"

extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS, 2)
    covey_list_copy(const __grid_constant__ covey_list_copy_arguments arguments)
{
    const covey_list_batch &batch = arguments.batch;
    if (arguments.task == COVEY_LIST_MARK) {
        const u64 *word = reinterpret_cast<const u64 *>(arguments.failure_word);
        if (__syncthreads_or(threadIdx.x == 0 && covey_device_word_poll(word) != 0)) {
            mark_outputs(batch);
        }
        return;
    }
    Cursor cursor = {0};
#pragma unroll 1
    for (unsigned job = blockIdx.x * WARPS + threadIdx.x / WARP; job < arguments.tiles * arguments.pieces;
         job += gridDim.x * WARPS) {
        const unsigned index = job / arguments.pieces, piece = job % arguments.pieces;
        char *place = reinterpret_cast<char *>(arguments.scratch) +
                      static_cast<u64>(piece * arguments.tiles + index) * TILE_BYTES;
        unsigned tile = arguments.first + index;
        const covey_list_array &array = cursor.seek(batch, tile, false);
        if (arguments.task == COVEY_LIST_PACK) {
            pack_tile(array, piece, tile, array.output_type, array.output_shift, place, {}, batch.streams);
        } else {
            unpack_tile(array, piece, tile, place, batch.streams);
        }
    }
}
