/* The NCCL_* variables that this layer knows. All are declared in the table in variables.c. */
#ifndef COVEY_NCCL_VARIABLES_H
#define COVEY_NCCL_VARIABLES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define NCCL_VARIABLES_MAX 64

typedef enum nccl_variable_kind {
    NCCL_KIND_TEXT,
    NCCL_KIND_NUMBER,
    NCCL_KIND_SWITCH,     /* this and the rest are words */
    NCCL_KIND_LEVEL,      /* one word */
    NCCL_KIND_LEVELS,     /* a list, for 32 bits */
    NCCL_KIND_SUBSYSTEMS, /* a list, for 64 */
} nccl_variable_kind;

struct nccl_reading;

typedef struct nccl_variable_entry {
    const char *name;
    nccl_variable_kind kind;
    const char *default_value;
    const char *description;
    /* Says what a value means for Covey's settings. NULL if it is read where it is needed. */
    void (*translate)(struct nccl_reading *reading, const char *text);
    bool is_private; /* ncclParam* lists it only with NCCL_PARAM_DUMP_ALL */
} nccl_variable_entry;

extern const nccl_variable_entry nccl_variable_table[];
extern const int nccl_variable_count;

/* NULL if there is none of that name. */
const nccl_variable_entry *nccl_variable_find(const char *name);

/* From the environment or nccl.conf, as it is now. NULL if it is unset or empty. */
const char *nccl_variable(const char *name);

/* The same, with the default for one that is unset. */
const char *nccl_variable_text(const nccl_variable_entry *entry);

/* For a name in the table that is not of text. A number that is unset and has no default is NCCL_CONFIG_UNDEF_INT. As
 * under NCCL, a text that begins with no number is 0, and unknown words give the default. */
int64_t nccl_variable_value(const char *name);

/* What is wrong with the present value, or NULL. */
const char *nccl_variable_fault(const nccl_variable_entry *entry);

/* Writes the present value in its plainest spelling, unless it is text. */
void nccl_variable_spell(const nccl_variable_entry *entry, char *text, size_t capacity);

/* Whether the `length` characters at `text` are `word`, in any letter case and with any spaces around them. */
bool nccl_word_is(const char *text, size_t length, const char *word);

#endif
