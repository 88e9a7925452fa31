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

#endif
