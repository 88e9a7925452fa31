/* The argument of the kernel that ends a composed call. */
#ifndef COVEY_KERNELS_MARK_ARGUMENTS_H
#define COVEY_KERNELS_MARK_ARGUMENTS_H

#define COVEY_MARK_OUTPUTS 3

typedef struct covey_mark_arguments {
    unsigned long long failure_word;
    struct {
        unsigned long long address, bytes;
        int type;
    } outputs[COVEY_MARK_OUTPUTS];
} covey_mark_arguments;

#endif
