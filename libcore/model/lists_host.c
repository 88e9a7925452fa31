/* Moves tiles of a list between its arrays and scratch memory, on the host. */
#include <string.h>

#include "base/integer.h"
#include "cpu/float_mode.h"
#include "model/lists.h"

/* Elements `at` to `at + count` of a piece, which may reach past its end, and their place in the scratch memory. */
typedef struct stretch {
    uint64_t piece, at, count;
    char *place;
} stretch;

/* How many of them a buffer of `held` elements has. */
static uint64_t count_held(const covey_list_array *array, stretch part, uint64_t held)
{
    const uint64_t first = part.piece * array->count + part.at;
    const uint64_t end = covey_smaller(held, (part.piece + 1) * array->count);
    return first < end ? covey_smaller(end - first, part.count) : 0;
}

static char *address_of(const covey_list_array *array, stretch part, uint64_t buffer, unsigned shift)
{
    return (char *)(uintptr_t)(buffer + ((part.piece * array->count + part.at) << shift));
}

static void pack(covey_simd simd, const covey_list_array *array, stretch part)
{
    const uint64_t count = count_held(array, part, array->input_count);
    const char *from = address_of(array, part, array->input, array->input_shift);
    if (count != 0 && array->input_type == array->output_type) {
        memcpy(part.place, from, count << array->output_shift);
    } else if (count != 0 && array->input_type == COVEY_FLOAT32) {
        covey_cpu_narrow(simd, (covey_type)array->output_type, false, part.place, from, count);
    } else if (count != 0) {
        covey_cpu_widen(simd, (covey_type)array->input_type, false, part.place, from, count);
    }
    memset(part.place + (count << array->output_shift), 0, (part.count - count) << array->output_shift);
}

static void unpack(const covey_list_array *array, stretch part)
{
    const uint64_t count = count_held(array, part, array->output_count);
    if (count != 0) {
        memcpy(address_of(array, part, array->output, array->output_shift), part.place, count << array->output_shift);
    }
}

void covey_list_copy_on_host(covey_simd simd, const covey_list_copy_arguments *copy)
{
    const covey_float_mode mode = covey_float_mode_enter();
    for (unsigned index = 0; index < copy->batch.count; index++) {
        const covey_list_array *array = &copy->batch.arrays[index];
        const uint64_t start = index != 0 ? array[-1].end : 0;
        const uint64_t first = covey_larger(start, copy->first);
        const uint64_t end = covey_smaller(array->end, (uint64_t)copy->first + copy->tiles);
        const uint64_t per_tile = COVEY_LIST_TILE_BYTES >> array->output_shift;
        for (uint64_t piece = 0; first < end && piece < copy->pieces; piece++) {
            const uint64_t tile = piece * copy->tiles + first - copy->first;
            const stretch part = {piece, (first - start) * per_tile, (end - first) * per_tile,
                                  (char *)(uintptr_t)copy->scratch + tile * COVEY_LIST_TILE_BYTES};
            if (copy->task == COVEY_LIST_PACK) {
                pack(simd, array, part);
            } else {
                unpack(array, part);
            }
        }
    }
    covey_float_mode_leave(mode);
}
