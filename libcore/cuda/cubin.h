/* Reads what a cubin, which is an ELF file, says about its kernels. */
#ifndef COVEY_CUDA_CUBIN_H
#define COVEY_CUDA_CUBIN_H

#include "cuda/program.h"

/* The symbol of the kernel `name`, inside the image, or NULL. A plain name also finds the one C++ kernel that has it.
 */
const char *covey_cubin_find_kernel(const covey_jit_image *cubin, const char *name);

/* Likewise, if just one kernel has `part` in its symbol. */
const char *covey_cubin_find_only_kernel_with(const covey_jit_image *cubin, const char *part);

/* Writes as many of its kernels' symbols as fit, between commas. */
void covey_cubin_list_kernels(const covey_jit_image *cubin, char *text, size_t capacity);

/* The first value of a variable, inside the image, or NULL. */
const void *covey_cubin_variable(const covey_jit_image *cubin, const char *name, size_t *size);

/* Whether the kernel may come to call a function with `part` in its name. */
bool covey_cubin_reaches(const covey_jit_image *cubin, const char *kernel, const char *part);

/* Sets only the sizes of as many as fit. Gives the number of parameters, or -1 if the image does not say. */
int covey_cubin_parameters(const covey_jit_image *cubin, const char *kernel, covey_parameter *parameters, int capacity);

#endif
