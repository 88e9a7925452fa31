/* Checks of arguments. Each is true at no cost in the ordinary build. In the checked build it fails the communicator
 * before it gives false. */
#ifndef COVEY_DEVICE_CHECK_CUH
#define COVEY_DEVICE_CHECK_CUH

#ifdef COVEY_DEVICE_CHECKED
constexpr bool CHECKED = true;
#else
constexpr bool CHECKED = false;
#endif

COVEY_INLINE bool check(bool ok, const covey_device_comm *comm, covey_complaint kind, covey_device_function function,
                        covey_word second = 0, covey_word third = 0, covey_word fourth = 0, covey_word fifth = 0,
                        covey_word sixth = 0)
{
    if (CHECKED && !ok) {
        complain(const_cast<covey_device_comm *>(comm), kind, function, second, third, fourth, fifth, sixth);
    }
    return !CHECKED || ok;
}

COVEY_INLINE bool check_rank(const covey_device_comm *comm, covey_device_function function, int rank, int size)
{
    return check(rank >= 0 && rank < size, comm, COVEY_COMPLAINT_RANK, function, rank, size);
}

COVEY_INLINE bool check_index(const covey_device_comm *comm, covey_device_function function, int index, int count)
{
    return check(index >= 0 && index < count, comm, COVEY_COMPLAINT_INDEX, function, index, count);
}

COVEY_INLINE bool check_use(bool ok, const covey_device_comm *comm, covey_device_function function, covey_misuse misuse,
                            covey_word value)
{
    return check(ok, comm, COVEY_COMPLAINT_MISUSE, function, misuse, value);
}

/* The missing threads of a block's last warp would leave their share of the work undone. */
COVEY_INLINE bool check_scope(const covey_device_comm *comm, covey_device_function function, Scope scope)
{
    const Scope block(COVEY_DEVICE_BLOCK);
    const unsigned present = block.threads - (block.thread - scope.thread);
    return check_use(static_cast<unsigned>(scope.kind) <= COVEY_DEVICE_BLOCK, comm, function, COVEY_MISUSE_SCOPE,
                     scope.kind) &&
           check_use(present >= scope.threads, comm, function, COVEY_MISUSE_WARP, present);
}

#endif
