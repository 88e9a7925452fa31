/* What a stream does to memory without a kernel: copies, fills, and waiting for and writing words. */
#include <sys/mman.h>

#include "state.h"

using namespace simulator;

namespace
{

constexpr int host = -1;
constexpr int pageable = -2;

/* The GPU that owns a range, or one of the two above. Only neighbouring cuMem mappings may be spanned. */
int owner_of(uintptr_t address, size_t bytes)
{
    const Region *first = find_region(address);
    if (!first) {
        require(address != 0);
        return pageable;
    }
    for (const Region *region = first;; region = find_region(region->base + region->bytes)) {
        require(region && (region->kind == Kind::mapped ? region->access != 0 : region == first));
        if (bytes <= region->base + region->bytes - address) {
            return first->gpu;
        }
    }
}

void count(Gpu &gpu, int owner, bool written, size_t bytes)
{
    simulator_counters &counters = gpu.counters;
    if (owner < 0) {
        (written ? counters.host_written : counters.host_read) += bytes;
    } else if (owner != gpu.index) {
        (written ? counters.peer_written : counters.peer_read) += bytes;
    }
}

enum Sides { any_sides = 0, to_device = 1, from_device = 2 };

CUresult copy(uintptr_t to, uintptr_t from, size_t bytes, int sides, CUstream handle, bool blocking)
{
    return enter([&] {
        Stream &stream = stream_of(handle);
        if (bytes == 0) {
            return;
        }
        int target = owner_of(to, bytes);
        int source = owner_of(from, bytes);
        require(!(sides & to_device && target == pageable) && !(sides & from_device && source == pageable));

        /* As in CUDA, pageable memory is done with when the call returns, and a copy between GPUs never blocks. */
        blocking = target == pageable || (blocking && (target < 0 || source < 0));
        std::shared_ptr<std::string> snapshot;
        if (source == pageable && !blocking && !stream.capture) {
            snapshot = std::make_shared<std::string>(static_cast<const char *>(pointer_to(from)), bytes);
        }
        Mark done = submit(stream, [=, gpu = stream.context->gpu] {
            memmove(pointer_to(to), snapshot ? snapshot->data() : pointer_to(from), bytes);
            std::lock_guard<std::mutex> guard(state->mutex);
            count(*gpu, target, true, bytes);
            count(*gpu, source, false, bytes);
            gpu->counters.copies++;
        });
        if (blocking) {
            await(done);
        }
    });
}

/* Zeroes GPU memory by dropping its pages, so that staging which no test touches costs nothing. */
bool drop_pages(uintptr_t base, size_t bytes)
{
    constexpr size_t largest_page = 64 << 10;
    return base % largest_page == 0 && bytes % largest_page == 0 && madvise(pointer_to(base), bytes, MADV_REMOVE) == 0;
}

template <class T> CUresult fill(uintptr_t to, T value, size_t length, CUstream handle)
{
    return enter([&] {
        Stream &stream = stream_of(handle);
        size_t bytes = length * sizeof(T);
        if (bytes == 0) {
            return;
        }
        int target = owner_of(to, bytes);
        require(target != pageable && to % sizeof(T) == 0);
        submit(stream, [=, gpu = stream.context->gpu] {
            if (value != 0 || target == host || !drop_pages(to, bytes)) {
                std::fill_n(static_cast<T *>(pointer_to(to)), length, value);
            }
            std::lock_guard<std::mutex> guard(state->mutex);
            count(*gpu, target, true, bytes);
        });
    });
}

template <class T> T *word_at(const Stream &stream, uintptr_t address)
{
    const Region *region = find_region(address);
    require(region && can_touch(*stream.context, *region) && region->kind != Kind::managed && address % sizeof(T) == 0);
    return static_cast<T *>(pointer_to(address));
}

template <class T> bool satisfies(T seen, T value, unsigned condition)
{
    switch (condition) {
    case CU_STREAM_WAIT_VALUE_GEQ:
        return static_cast<std::make_signed_t<T>>(seen - value) >= 0;
    case CU_STREAM_WAIT_VALUE_EQ:
        return seen == value;
    case CU_STREAM_WAIT_VALUE_AND:
        return (seen & value) != 0;
    default:
        return static_cast<T>(~(seen | value)) != 0;
    }
}

template <class T> Action waiting(const Stream &stream, uintptr_t address, T value, unsigned flags)
{
    require(flags <= 3, NOT_SUPPORTED);
    return [=, word = word_at<T>(stream, address)] {
        for (unsigned round = 0; !satisfies(__atomic_load_n(word, __ATOMIC_SEQ_CST), value, flags); round++) {
            rest(round);
        }
    };
}

template <class T> Action writing(const Stream &stream, uintptr_t address, T value)
{
    T *word = word_at<T>(stream, address);
    return [=, gpu = stream.context->gpu, owner = find_region(address)->gpu] {
        __atomic_store_n(word, value, __ATOMIC_SEQ_CST);
        std::lock_guard<std::mutex> guard(state->mutex);
        count(*gpu, owner, true, sizeof(T));
    };
}

Action action_for(const Stream &stream, const CUstreamBatchMemOpParams &step)
{
    switch (step.operation) {
    case CU_STREAM_MEM_OP_WAIT_VALUE_32:
        return waiting(stream, step.waitValue.address, step.waitValue.value, step.waitValue.flags);
    case CU_STREAM_MEM_OP_WAIT_VALUE_64:
        return waiting(stream, step.waitValue.address, step.waitValue.value64, step.waitValue.flags);
    case CU_STREAM_MEM_OP_WRITE_VALUE_32:
        return writing(stream, step.writeValue.address, step.writeValue.value);
    case CU_STREAM_MEM_OP_WRITE_VALUE_64:
        return writing(stream, step.writeValue.address, step.writeValue.value64);
    default:
        throw INVALID_VALUE;
    }
}

uintptr_t address_of(const void *pointer)
{
    return reinterpret_cast<uintptr_t>(pointer);
}

} // namespace

API cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t bytes)
{
    return copy(to, from, bytes, any_sides, nullptr, true);
}

API cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t bytes)
{
    return copy(to, address_of(from), bytes, to_device, nullptr, true);
}

API cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t bytes)
{
    return copy(address_of(to), from, bytes, from_device, nullptr, true);
}

API cuMemcpyDtoD_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes)
{
    return copy(to, from, bytes, to_device | from_device, nullptr, true);
}

API cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream)
{
    return copy(to, from, bytes, any_sides, stream, false);
}

API cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t bytes, CUstream stream)
{
    return copy(to, address_of(from), bytes, to_device, stream, false);
}

API cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t bytes, CUstream stream)
{
    return copy(address_of(to), from, bytes, from_device, stream, false);
}

API cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream)
{
    return copy(to, from, bytes, to_device | from_device, stream, false);
}

API cuMemsetD8_v2(CUdeviceptr to, unsigned char value, size_t length)
{
    return fill(to, value, length, nullptr);
}

API cuMemsetD16_v2(CUdeviceptr to, unsigned short value, size_t length)
{
    return fill(to, value, length, nullptr);
}

API cuMemsetD32_v2(CUdeviceptr to, unsigned value, size_t length)
{
    return fill(to, value, length, nullptr);
}

API cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t length, CUstream stream)
{
    return fill(to, value, length, stream);
}

API cuMemsetD16Async(CUdeviceptr to, unsigned short value, size_t length, CUstream stream)
{
    return fill(to, value, length, stream);
}

API cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t length, CUstream stream)
{
    return fill(to, value, length, stream);
}

API cuStreamWaitValue32_v2(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned flags)
{
    return enter([&] { submit(stream_of(stream), waiting(stream_of(stream), address, value, flags)); });
}

API cuStreamWaitValue64_v2(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned flags)
{
    return enter([&] { submit(stream_of(stream), waiting(stream_of(stream), address, value, flags)); });
}

API cuStreamWriteValue32_v2(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned)
{
    return enter([&] { submit(stream_of(stream), writing(stream_of(stream), address, value)); });
}

API cuStreamWriteValue64_v2(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned)
{
    return enter([&] { submit(stream_of(stream), writing(stream_of(stream), address, value)); });
}

API cuStreamBatchMemOp_v2(CUstream handle, unsigned length, CUstreamBatchMemOpParams *steps, unsigned flags)
{
    return enter([&] {
        Stream &stream = stream_of(handle);
        require(length > 0 && length < 256 && steps && flags == 0);
        std::vector<Action> actions;
        for (unsigned i = 0; i < length; i++) {
            actions.push_back(action_for(stream, steps[i]));
        }
        submit(stream, [actions] {
            for (const Action &action : actions) {
                action();
            }
        });
    });
}
