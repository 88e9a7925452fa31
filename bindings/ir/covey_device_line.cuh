/* Lines and words, for kernels that have a protocol of their own. */
#ifndef COVEY_DEVICE_LINE_CUH
#define COVEY_DEVICE_LINE_CUH

COVEY_DEVICE_API unsigned long long covey_device_count(unsigned long long *counter)
{
    return add_to_own_counter(counter, 1);
}

/* The top bit keeps a flag from being 0, which is what a fresh mailbox holds. */
COVEY_DEVICE_API void covey_device_line_send(covey_device_line *line, unsigned flag, unsigned long long value)
{
    const covey_word mark = static_cast<covey_word>(flag | 0x80000000u) << 32;
    store_pair_relaxed(reinterpret_cast<ulonglong2 *>(line),
                       make_ulonglong2(mark | static_cast<unsigned>(value), mark | value >> 32));
}

COVEY_DEVICE_API covey_device_line covey_device_line_poll(const covey_device_line *line)
{
    const ulonglong2 seen = load_pair_relaxed(reinterpret_cast<const ulonglong2 *>(line));
    return {{seen.x, seen.y}};
}

COVEY_DEVICE_API int covey_device_line_has_flag(covey_device_line seen, unsigned flag)
{
    const unsigned mark = flag | 0x80000000u;
    return (static_cast<unsigned>(seen.opaque[0] >> 32) == mark) &
           (static_cast<unsigned>(seen.opaque[1] >> 32) == mark);
}

COVEY_DEVICE_API unsigned long long covey_device_line_value(covey_device_line seen)
{
    return data_of(make_ulonglong2(seen.opaque[0], seen.opaque[1]));
}

COVEY_DEVICE_API void covey_device_word_store(unsigned long long *word, unsigned long long value)
{
    store_relaxed(word, value);
}

COVEY_DEVICE_API void covey_device_word_release(unsigned long long *word, unsigned long long value)
{
    store_release(word, value);
}

COVEY_DEVICE_API unsigned long long covey_device_word_poll(const unsigned long long *word)
{
    return load_relaxed(word);
}

COVEY_DEVICE_API unsigned long long covey_device_word_acquire(const unsigned long long *word)
{
    return load_acquire(word);
}

COVEY_DEVICE_API void covey_device_fence(void)
{
    fence_acquire_release();
}

COVEY_DEVICE_API unsigned long long covey_device_clock(void)
{
    return clock_nanoseconds();
}

COVEY_DEVICE_API void covey_device_sleep(unsigned nanoseconds)
{
    sleep_nanoseconds(nanoseconds);
}

#endif
