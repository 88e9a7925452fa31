#include "base/types.h"

#define LENGTH(array) (sizeof(array) / sizeof *(array))

typedef struct type_facts {
    const char *name;
    size_t bytes;
    enum covey_type_class type_class;
    covey_type real;
} type_facts;

typedef struct op_facts {
    const char *name;
    unsigned classes;
} op_facts;

#define SAME_VALUE(value, suffix, ...) _Static_assert(COVEY_##suffix == (value), "the table follows covey.h");
COVEY_REAL_TYPES(SAME_VALUE)
COVEY_COMPLEX_TYPES(SAME_VALUE)
COVEY_OPS(SAME_VALUE)

#define REAL_TYPE(value, suffix, name, bytes, type_class, nan) \
    [value] = {#name, bytes, COVEY_CLASS_##type_class, COVEY_##suffix},
#define COMPLEX_TYPE(value, suffix, name, bytes, parts) [value] = {#name, bytes, COVEY_CLASS_COMPLEX, COVEY_##parts},
#define OP(value, suffix, name, classes) [value] = {name, classes},

static const type_facts types[] = {COVEY_REAL_TYPES(REAL_TYPE) COVEY_COMPLEX_TYPES(COMPLEX_TYPE)};
static const op_facts ops[] = {COVEY_OPS(OP)};

static const type_facts *facts_of(covey_type type)
{
    static const type_facts unknown = {0};
    return (size_t)type < LENGTH(types) ? &types[type] : &unknown;
}

size_t covey_type_size(covey_type type)
{
    return facts_of(type)->bytes;
}

const char *covey_type_name(covey_type type)
{
    return facts_of(type)->name;
}

enum covey_type_class covey_type_class_of(covey_type type)
{
    return facts_of(type)->type_class;
}

covey_type covey_type_real(covey_type type)
{
    return covey_type_class_of(type) == COVEY_CLASS_COMPLEX ? facts_of(type)->real : type;
}

size_t covey_type_alignment(covey_type type)
{
    const type_facts *facts = facts_of(type);
    return facts->type_class == COVEY_CLASS_COMPLEX ? facts->bytes / 2 : facts->bytes;
}

covey_type covey_type_widened(covey_type type)
{
    return covey_type_class_of(type) == COVEY_CLASS_FLOAT && covey_type_size(type) < 4 ? COVEY_FLOAT32 : type;
}

const char *covey_builtin_op_name(covey_op op)
{
    return (size_t)op < LENGTH(ops) ? ops[op].name : NULL;
}

bool covey_builtin_op_supports(covey_op op, covey_type type)
{
    return (size_t)op < LENGTH(ops) && (ops[op].classes & (unsigned)covey_type_class_of(type)) != 0;
}
