/* The one table of types and ops. Host code and GPU kernels both expand it, so it includes nothing. */
#ifndef COVEY_BASE_TYPE_TABLE_H
#define COVEY_BASE_TYPE_TABLE_H

/* X(value of covey_type, ENUM suffix, name, bytes, class, bits of the canonical NaN)
 * Complex types are missing because they are reduced as pairs of their real type. */
#define COVEY_REAL_TYPES(X)                         \
    X(0, BOOL, bool, 1, BOOLEAN, 0)                 \
    X(1, INT8, int8, 1, SIGNED, 0)                  \
    X(2, UINT8, uint8, 1, UNSIGNED, 0)              \
    X(3, INT16, int16, 2, SIGNED, 0)                \
    X(4, UINT16, uint16, 2, UNSIGNED, 0)            \
    X(5, INT32, int32, 4, SIGNED, 0)                \
    X(6, UINT32, uint32, 4, UNSIGNED, 0)            \
    X(7, INT64, int64, 8, SIGNED, 0)                \
    X(8, UINT64, uint64, 8, UNSIGNED, 0)            \
    X(9, FLOAT8_E4M3, float8_e4m3, 1, FLOAT, 0x7f)  \
    X(10, FLOAT8_E5M2, float8_e5m2, 1, FLOAT, 0x7e) \
    X(11, FLOAT16, float16, 2, FLOAT, 0x7e00)       \
    X(12, BFLOAT16, bfloat16, 2, FLOAT, 0x7fc0)     \
    X(13, FLOAT32, float32, 4, FLOAT, 0x7fc00000)   \
    X(14, FLOAT64, float64, 8, FLOAT, 0x7ff8000000000000)

/* X(value of covey_type, ENUM suffix, name, bytes, ENUM suffix of its parts) */
#define COVEY_COMPLEX_TYPES(X)              \
    X(15, COMPLEX64, complex64, 8, FLOAT32) \
    X(16, COMPLEX128, complex128, 16, FLOAT64)

enum covey_type_class {
    COVEY_CLASS_BOOLEAN = 1,
    COVEY_CLASS_SIGNED = 2,
    COVEY_CLASS_UNSIGNED = 4,
    COVEY_CLASS_FLOAT = 8,
    COVEY_CLASS_COMPLEX = 16,
    COVEY_CLASS_INTEGER = COVEY_CLASS_SIGNED | COVEY_CLASS_UNSIGNED,
    COVEY_CLASS_BITS = COVEY_CLASS_BOOLEAN | COVEY_CLASS_INTEGER,
    COVEY_CLASS_NUMBER = COVEY_CLASS_INTEGER | COVEY_CLASS_FLOAT,
    COVEY_CLASS_ORDERED = COVEY_CLASS_BOOLEAN | COVEY_CLASS_NUMBER
};

/* X(value of covey_op, ENUM suffix, name, the classes that it takes) */
#define COVEY_OPS(X)                                            \
    X(0, SUM, "sum", COVEY_CLASS_ORDERED | COVEY_CLASS_COMPLEX) \
    X(1, PRODUCT, "product", COVEY_CLASS_ORDERED)               \
    X(2, MIN, "min", COVEY_CLASS_ORDERED)                       \
    X(3, MAX, "max", COVEY_CLASS_ORDERED)                       \
    X(4, AVG, "avg", COVEY_CLASS_NUMBER | COVEY_CLASS_COMPLEX)  \
    X(5, PREMUL_SUM, "premul_sum", COVEY_CLASS_NUMBER)          \
    X(6, AND, "and", COVEY_CLASS_BITS)                          \
    X(7, OR, "or", COVEY_CLASS_BITS)                            \
    X(8, XOR, "xor", COVEY_CLASS_BITS)

#endif
