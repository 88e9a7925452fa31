/* Fits a compiler's log into an error message. */
#ifndef COVEY_CUDA_DIAGNOSTICS_H
#define COVEY_CUDA_DIAGNOSTICS_H

#define COVEY_DIAGNOSTICS_BYTES 1500

/* Keeps the first errors, each with the line that it is about, and drops warnings. Where the compiler quotes no line of
 * the file `name`, it is taken from `text`. Both may be NULL. */
void covey_diagnostics_summarise(const char *log, const char *name, const char *text,
                                 char summary[COVEY_DIAGNOSTICS_BYTES]);

#endif
