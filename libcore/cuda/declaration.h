/* Finds how a source declares a kernel's parameter, for errors: compiled code does not keep the names. */
#ifndef COVEY_CUDA_DECLARATION_H
#define COVEY_CUDA_DECLARATION_H

#include <stdbool.h>
#include <stddef.h>

#define COVEY_DECLARATION_BYTES 128

/* Writes parameter `index` on one line, if `text` plainly declares the function, whose name has `length` bytes, with
 * `count` of them. */
bool covey_declaration_find(const char *text, const char *function, size_t length, int index, int count,
                            char declaration[COVEY_DECLARATION_BYTES]);

#endif
