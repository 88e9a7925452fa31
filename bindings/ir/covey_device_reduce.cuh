/* Reductions by a scope. The code is written once, for any type and op, so that the library stays small; the link folds
 * it to the pair that a kernel names. */
#ifndef COVEY_DEVICE_REDUCE_CUH
#define COVEY_DEVICE_REDUCE_CUH

/* The running reduction of one packet. Type and op are not members: beside an array they would lie in memory, where the
 * link cannot see that they are constants. */
class Sums
{
    u64 sums[PACKET_BYTES]; /* the bits of a float, a double or a 64-bit integer */

    COVEY_INLINE u64 added(int type, int op, bool first, u64 sum, u64 bits)
    {
        if (type == TYPE_FLOAT64) {
            return __double_as_longlong(accumulate(type, op, first, __longlong_as_double(sum), bits, 0));
        }
        if (class_of(type) == COVEY_CLASS_FLOAT) {
            return __float_as_uint(accumulate(type, op, first, __uint_as_float(static_cast<unsigned>(sum)), bits, 0));
        }
        return class_of(type) == COVEY_CLASS_SIGNED ? accumulate(type, op, first, static_cast<long long>(sum), bits, 0)
                                                    : accumulate(type, op, first, sum, bits, 0);
    }

    COVEY_INLINE u64 concluded(int type, int op, u64 sum, int inputs)
    {
        if (type == TYPE_FLOAT64) {
            return conclude(type, op, __longlong_as_double(sum), inputs);
        }
        if (class_of(type) == COVEY_CLASS_FLOAT) {
            return conclude(type, op, __uint_as_float(static_cast<unsigned>(sum)), inputs);
        }
        return class_of(type) == COVEY_CLASS_SIGNED ? conclude(type, op, static_cast<long long>(sum), inputs)
                                                    : conclude(type, op, sum, inputs);
    }

  public:
    __device__ __forceinline__ void add(int type, int op, bool first, const Packet &packet)
    {
        const unsigned bytes = bytes_of(type);
        for (unsigned lane = 0; lane < PACKET_BYTES / bytes; lane++) {
            const u64 bits = half_of(packet, lane * bytes >= 8) >> lane * bytes % 8 * 8;
            sums[lane] = added(type, op, first, sums[lane], bits);
        }
    }

    __device__ __forceinline__ Packet result(int type, int op, int inputs) const
    {
        const unsigned bytes = bytes_of(type);
        u64 lower = 0, upper = 0;
        for (unsigned lane = 0; lane < PACKET_BYTES / bytes; lane++) {
            const u64 bits = concluded(type, op, sums[lane], inputs);
            lower |= lane * bytes < 8 ? bits << lane * bytes % 8 * 8 : 0;
            upper |= lane * bytes < 8 ? 0 : bits << lane * bytes % 8 * 8;
        }
        return packet_of(lower, upper);
    }
};

/* For whole, aligned packets. Its loads are under way together because no branch lies between them: a row past the end
 * loads the first one again. The loops up to `rows` unroll only once the type is known, which keeps the link quick. */
template <class Source>
COVEY_INLINE void reduce_aligned(void *const *outputs, int output_count, u64 offset, Source source, int input_count,
                                 u64 bytes, int type, int op, Scope scope)
{
    constexpr unsigned MOST_ROWS = 4;
    const unsigned rows = min(bytes_of(type), MOST_ROWS); /* packets from each input; narrow types have more sums */
    const unsigned row_bytes = scope.threads * PACKET_BYTES;
#pragma unroll 1
    for (u64 start = scope.thread * PACKET_BYTES; start < bytes; start += rows * row_bytes) {
        const unsigned span = static_cast<unsigned>(min(bytes - start, static_cast<u64>(rows * row_bytes)));
        const auto has = [&](unsigned row) { return row == 0 || (row < rows && row * row_bytes < span); };
        Sums sums[MOST_ROWS] = {};
        for (int input = 0; input < input_count; input++) {
            Packet packets[MOST_ROWS];
#pragma unroll
            for (unsigned row = 0; row < MOST_ROWS; row++) {
                packets[row] = fetch_aligned(source(input) + start + (has(row) ? row * row_bytes : 0));
            }
            for (unsigned row = 0; row < rows; row++) {
                sums[row].add(type, op, input == 0, packets[row]);
            }
        }
        Packet results[MOST_ROWS] = {};
        for (unsigned row = 0; row < rows; row++) {
            results[row] = sums[row].result(type, op, input_count);
        }
        for (int output = 0; output < output_count; output++) {
#pragma unroll
            for (unsigned row = 0; row < MOST_ROWS; row++) {
                if (has(row)) {
                    place_aligned(static_cast<char *>(outputs[output]) + offset + start + row * row_bytes,
                                  results[row]);
                }
            }
        }
    }
}

/* Reduces `bytes` from each source(i) to that offset of the outputs. It does not meet. */
template <class Source>
COVEY_INLINE void reduce_by_threads(void *const *outputs, int output_count, u64 offset, Source source, int input_count,
                                    u64 bytes, int type, int op, Scope scope)
{
    unsigned skew = 0;
    for (int input = 0; input < input_count; input++) {
        skew |= misalignment(source(input));
    }
    for (int output = 0; output < output_count; output++) {
        skew |= misalignment(static_cast<char *>(outputs[output]) + offset);
    }
    const u64 aligned = skew == 0 ? bytes / PACKET_BYTES * PACKET_BYTES : 0;
    reduce_aligned(outputs, output_count, offset, source, input_count, aligned, type, op, scope);
#pragma unroll 1
    for (u64 i = aligned + scope.thread * PACKET_BYTES; i < bytes; i += scope.threads * PACKET_BYTES) {
        Sums sums = {};
        for (int input = 0; input < input_count; input++) {
            sums.add(type, op, input == 0, fetch(source(input) + i, bytes - i));
        }
        const Packet result = sums.result(type, op, input_count);
        for (int output = 0; output < output_count; output++) {
            place(static_cast<char *>(outputs[output]) + offset + i, result, bytes - i);
        }
    }
}

/* With TMA the scratch has two halves, each with a tile of every input: one is loaded while the other is reduced. */
COVEY_DEVICE_FOLDED void covey_device_reduce_copy(void *const *outputs, int output_count, const void *const *inputs,
                                                  int input_count, unsigned long long count, covey_device_type type,
                                                  covey_device_op op, covey_device_scope kind, void *scratch,
                                                  unsigned scratch_bytes)
{
    const Scope scope(kind);
    const u64 bytes = input_count > 0 ? count * bytes_of(type) : 0;
    unsigned tile = tile_in(scratch, scratch_bytes, 2 * input_count, bytes, scope);
    for (int input = 0; input < input_count && tile != 0; input++) {
        tile = tma_reaches(inputs[input]) ? tile : 0;
    }
    const u64 bulk = tile != 0 ? bytes / PACKET_BYTES * PACKET_BYTES : 0;
    const u64 tiles = tile != 0 ? (bulk + tile - 1) / tile : 0;
    covey_word *turnstiles = static_cast<covey_word *>(scratch);
    const auto length = [&](u64 i) { return static_cast<unsigned>(min(bulk - i * tile, static_cast<u64>(tile))); };
    const auto buffer = [&](u64 i, int input) {
        return static_cast<char *>(scratch) + SCRATCH_HEADER + (i % 2 * input_count + input) * tile;
    };
    const auto load = [&](u64 i) {
        if (i < tiles && scope.leads()) {
            turnstile_expect(&turnstiles[i % 2], length(i) * input_count);
            for (int input = 0; input < input_count; input++) {
                tma_load(buffer(i, input), static_cast<const char *>(inputs[input]) + i * tile, length(i),
                         &turnstiles[i % 2]);
            }
        }
    };

    scope.meet();
    if (tiles != 0) {
        if (scope.leads()) {
            turnstile_open(&turnstiles[0]);
            turnstile_open(&turnstiles[1]);
        }
        tma_fence();
        scope.meet();
        load(0);
    }
    /* The last round takes what TMA does not, which may be everything. */
#pragma unroll 1
    for (u64 i = 0; i <= tiles; i++) {
        const bool tiled = i < tiles;
        if (tiled) {
            load(i + 1);
            turnstile_wait(&turnstiles[i % 2], static_cast<unsigned>(i / 2));
        } else if (tiles != 0 && scope.leads()) {
            turnstile_close(&turnstiles[0]);
            turnstile_close(&turnstiles[1]);
        }
        const auto source = [&](int input) -> const char * {
            return tiled ? buffer(i, input) : static_cast<const char *>(inputs[input]) + bulk;
        };
        reduce_by_threads(outputs, output_count, tiled ? i * tile : bulk, source, input_count,
                          tiled ? length(i) : bytes - bulk, type, op, scope);
        scope.meet();
    }
}

#endif
