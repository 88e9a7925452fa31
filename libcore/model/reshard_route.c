#include "model/reshard_route.h"

#include <string.h>

#include "base/integer.h"

#define CUT_GRAIN 256 /* a multiple of every element and of the GPU's widest access */

uint64_t covey_route_place(const covey_route *route, int side, uint64_t x)
{
    uint64_t place = route->offsets[side] + x;
    for (int level = 0; level < route->level_count; level++) {
        place += x / route->levels[level].span * route->levels[level].gaps[side];
    }
    return place;
}

covey_route covey_route_between(const covey_box *from, const covey_box *to, uint64_t element_bytes)
{
    const covey_box both = covey_box_intersect(from, to);
    covey_route route = {0};
    if (covey_box_count(&both) == 0) {
        return route;
    }
    const covey_box *const boxes[2] = {from, to};
    uint64_t strides[2] = {element_bytes, element_bytes};
    uint64_t offsets[2] = {0, 0};
    route.bytes = element_bytes;
    for (int dimension = both.dimensions - 1; dimension >= 0; dimension--) {
        covey_route_level level = {.span = route.bytes};
        for (int side = 0; side < 2; side++) {
            level.gaps[side] = strides[side] - covey_route_place(&route, side, level.span);
            offsets[side] += (both.starts[dimension] - boxes[side]->starts[dimension]) * strides[side];
            strides[side] *= boxes[side]->extents[dimension];
        }
        if (both.extents[dimension] > 1 && (level.gaps[COVEY_FROM] | level.gaps[COVEY_TO]) != 0) {
            route.levels[route.level_count++] = level;
        }
        route.bytes *= both.extents[dimension];
    }
    memcpy(route.offsets, offsets, sizeof offsets);
    return route;
}

/* The first x of the range that lands at or after `place`, or the range's end. */
static uint64_t first_from(const covey_route *route, uint64_t place)
{
    uint64_t low = route->first;
    uint64_t high = route->first + route->bytes;
    while (low < high) {
        const uint64_t middle = low + (high - low) / 2;
        if (covey_route_place(route, COVEY_TO, middle) < place) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

void covey_route_clip(covey_route *route, uint64_t begin, uint64_t end)
{
    const uint64_t first = first_from(route, begin);
    route->bytes = first_from(route, end) - first;
    route->first = first;
}

static uint64_t start_of_share(uint64_t bytes, uint64_t index, uint64_t count)
{
    const uint64_t grains = covey_divide_up(bytes, CUT_GRAIN);
    return covey_smaller((grains / count * index + grains % count * index / count) * CUT_GRAIN, bytes);
}

void covey_route_divide(covey_route *route, uint64_t index, uint64_t count)
{
    const uint64_t begin = start_of_share(route->bytes, index, count);
    route->bytes = start_of_share(route->bytes, index + 1, count) - begin;
    route->first += begin;
}

uint64_t covey_route_longest_share(uint64_t bytes, uint64_t count)
{
    return covey_round_up(covey_divide_up(bytes, count), CUT_GRAIN);
}

bool covey_route_is_dense(const covey_route *route, int side)
{
    const uint64_t last = route->bytes - 1;
    return covey_route_place(route, side, route->first + last) - covey_route_place(route, side, route->first) == last;
}

void covey_route_pack(covey_route *route, int side, uint64_t place)
{
    int kept = 0;
    for (int level = 0; level < route->level_count; level++) {
        route->levels[level].gaps[side] = 0;
        if (route->levels[level].gaps[!side] != 0) {
            route->levels[kept++] = route->levels[level];
        }
    }
    route->level_count = kept;
    route->offsets[side] = place - route->first; /* it may wrap, and adding x unwraps it */
}

static inline void copy_runs(char *to, const char *from, uint64_t count, uint64_t span, const uint64_t gaps[2])
{
    const uint64_t from_stride = span + gaps[COVEY_FROM];
    const uint64_t to_stride = span + gaps[COVEY_TO];
    for (uint64_t run = 0; run < count; run++) {
        memcpy(to + run * to_stride, from + run * from_stride, span);
    }
}

/* A constant size turns the copy of a single element into one load and one store. */
static void copy_level(char *to, const char *from, uint64_t count, const covey_route_level *level)
{
    switch (level->span) {
    case 2:
        copy_runs(to, from, count, 2, level->gaps);
        break;
    case 4:
        copy_runs(to, from, count, 4, level->gaps);
        break;
    default:
        copy_runs(to, from, count, level->span, level->gaps);
    }
}

void covey_route_copy(const covey_route *route, const void *from, void *to)
{
    const uint64_t end = route->first + route->bytes;
    const uint64_t span = route->level_count > 0 ? route->levels[0].span : UINT64_MAX;
    const uint64_t sheet = route->level_count > 1 ? route->levels[1].span : UINT64_MAX;
    for (uint64_t x = route->first; x < end;) {
        const char *source = (const char *)from + covey_route_place(route, COVEY_FROM, x);
        char *target = (char *)to + covey_route_place(route, COVEY_TO, x);
        const uint64_t runs = x % span == 0 ? covey_smaller(end - x, sheet - x % sheet) / span : 0;
        if (runs > 0) {
            copy_level(target, source, runs, &route->levels[0]);
            x += runs * span;
        } else {
            const uint64_t bytes = covey_smaller(end - x, span - x % span);
            memcpy(target, source, bytes);
            x += bytes;
        }
    }
}

covey_reshard_route *covey_route_encode(const covey_route *route, covey_reshard_routes *routes)
{
    if (routes->count == COVEY_RESHARD_ROUTES ||
        routes->level_count + (unsigned)route->level_count > COVEY_RESHARD_LEVELS) {
        return NULL;
    }
    covey_reshard_route *encoded = &routes->routes[routes->count++];
    *encoded = (covey_reshard_route){.offsets = {route->offsets[COVEY_FROM], route->offsets[COVEY_TO]},
                                     .first = route->first,
                                     .bytes = route->bytes,
                                     .first_level = (unsigned char)routes->level_count,
                                     .level_count = (unsigned char)route->level_count};
    for (int index = 0; index < route->level_count; index++) {
        const covey_route_level *level = &route->levels[index];
        routes->levels[routes->level_count++] = (covey_reshard_level){
            level->span, UINT64_MAX / level->span, {level->gaps[COVEY_FROM], level->gaps[COVEY_TO]}};
        for (int side = 0; side < 2; side++) {
            if (level->gaps[side] != 0) {
                encoded->low_bits[side] |= (unsigned char)(route->first | level->span | level->gaps[side]);
            }
        }
    }
    return encoded;
}
