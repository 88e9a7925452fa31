/* Stands in for kernels/convert_ptx.cuh. A NaN comes out as a GPU gives it, with all mantissa bits set. */
#ifndef COVEY_KERNELS_CONVERT_PTX_CUH
#define COVEY_KERNELS_CONVERT_PTX_CUH

static inline float float16_to_float(unsigned short bits)
{
    unsigned sign = (bits & 0x8000u) << 16;
    unsigned magnitude = bits & 0x7fffu;
    if (magnitude >= 0x7c00) {
        return __uint_as_float(magnitude == 0x7c00 ? sign | 0x7f800000 : 0x7fffffff);
    }
    if (magnitude < 0x400) {
        return __uint_as_float(sign | __float_as_uint((float)magnitude * 0x1p-24f));
    }
    return __uint_as_float(sign | ((magnitude << 13) + (112u << 23)));
}

static inline unsigned short float_to_float16(float value)
{
    unsigned sign = __float_as_uint(value) >> 16 & 0x8000;
    unsigned magnitude = __float_as_uint(value) & 0x7fffffff;
    if (magnitude > 0x7f800000) {
        return 0x7fff;
    }
    if (magnitude >= __float_as_uint(65520.0f)) {
        return sign | 0x7c00;
    }
    if (magnitude < __float_as_uint(0x1p-14f)) {
        /* Floats from 0.5 to 1 are 2^-24 apart, as subnormal halves are, so the addition does the rounding. */
        return sign | (__float_as_uint(__uint_as_float(magnitude) + 0.5f) - __float_as_uint(0.5f));
    }
    return sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

#endif
