/* Making and freeing custom ops, their parameters and arguments, and what is refused. */
#include "check.h"
#include "collective/custom_op_parameters.h"

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define SCALAR(TYPE, type, value) {COVEY_ARGUMENT_SCALAR, COVEY_##TYPE, &(type){value}, 0}

static float same(float x)
{
    return x;
}

static covey_op make(const covey_op_config *config)
{
    covey_op op;
    CHECK_OK(covey_op_create(config, &op));
    return op;
}

static covey_op_config with_prologue(const char *parameters)
{
    covey_op_config config = COVEY_OP_CONFIG_INIT;
    config.name = "scale";
    config.parameters = parameters;
    config.scalar_prologue = (covey_host_scalar)same;
    config.element_type = COVEY_FLOAT32;
    return config;
}

static void parameters_are_read_as_c_reads_them(void)
{
    static const struct {
        const char *text;
        int32_t type;
        bool is_pointer;
    } known[] = {
        {"float v", COVEY_FLOAT32, false},
        {"\n const\tdouble  v ", COVEY_FLOAT64, false},
        {"unsigned v", COVEY_UINT32, false},
        {"long unsigned long int v", COVEY_UINT64, false},
        {"signed char v", COVEY_INT8, false},
        {"short int v", COVEY_INT16, false},
        {"size_t v", COVEY_UINT64, false},
        {"bool v", COVEY_BOOL, false},
        {"float const*__restrict__ v", COVEY_FLOAT32, true},
        {"const __half *v", COVEY_FLOAT16, true},
        {"void *v", COVEY_TYPE_NONE, true},
        {"struct state *v", COVEY_TYPE_NONE, true},
        {"float **v", COVEY_TYPE_NONE, true},
    };
    covey_parameters parsed;
    for (size_t index = 0; index < COUNT_OF(known); index++) {
        CHECK_OK(covey_parameters_parse("op", known[index].text, &parsed));
        CHECK_THAT(parsed.count == 1 && parsed.each[0].type == known[index].type &&
                       parsed.each[0].is_pointer == known[index].is_pointer,
                   "%s", known[index].text);
        CHECK_STRING(parsed.each[0].name, "v");
    }
    static const char *const wrong[] = {"float",
                                        "unsigned int",
                                        "float v,",
                                        ",",
                                        "float v[3]",
                                        "float v = 1",
                                        "float &v",
                                        "long double v",
                                        "short long v",
                                        "struct state v",
                                        "__half v",
                                        "float x",
                                        "int i",
                                        "int v, float v",
                                        "float *",
                                        "*v",
                                        "float * v w",
                                        "float 2v",
                                        "int v) {",
                                        "a b c d e f g h j *v",
                                        "int a123456789012345678901234567890123456789012345678901234567890123"};
    for (size_t index = 0; index < COUNT_OF(wrong); index++) {
        CHECK_ERROR(covey_parameters_parse("mine", wrong[index], &parsed), COVEY_ERROR_ARGUMENT,
                    "op mine: the parameter");
    }
    CHECK_ERROR(covey_parameters_parse("mine",
                                       "int a,int b,int c,int d,int e,int f,int g,int h,int j,int k,int l,int m,"
                                       "int n,int o,int p,int q,int r",
                                       &parsed),
                COVEY_ERROR_ARGUMENT, "more than 16");
}

static void count_release(void *context)
{
    ++*(int *)context;
}

static void a_bad_config_is_refused(void)
{
    int releases = 0;
    covey_op op;
    covey_op_config good = with_prologue(NULL);
    good.release = count_release;
    good.context = &releases;
#define REFUSES(field, value, part)                                             \
    do {                                                                        \
        covey_op_config config = good;                                          \
        config.field = value;                                                   \
        CHECK_ERROR(covey_op_create(&config, &op), COVEY_ERROR_ARGUMENT, part); \
    } while (0)
    REFUSES(size, 3, "COVEY_OP_CONFIG_INIT");
    REFUSES(base, COVEY_OP_FIRST_CUSTOM, "built-in");
    REFUSES(base, COVEY_PREMUL_SUM, "multiply in a prologue");
    REFUSES(output_type, 99, "output_type is 99");
    REFUSES(element_type, COVEY_TYPE_NONE, "element_type");
    REFUSES(combine, " ", "the combine is blank");
    REFUSES(input_type, COVEY_COMPLEX64, "host_prologue");
    REFUSES(parameters, "float", "a type and a name");
    CHECK_ERROR(covey_op_create(NULL, &op), COVEY_ERROR_ARGUMENT, "NULL");
    CHECK(covey_op_name(op) == NULL && releases == 0);
}

static void outlives_its_handle(covey_comm *comm, void *context)
{
    (void)context;
    int releases = 0;
    char name[] = "mine";
    covey_op_config config = with_prologue(NULL);
    config.name = name;
    config.release = count_release;
    config.context = &releases;
    const covey_op op = make(&config);
    name[0] = 'w';
    CHECK_STRING(covey_op_name(op), "mine");
    CHECK(covey_op_supports(op, COVEY_BFLOAT16) && !covey_op_supports(op, COVEY_FLOAT64));
    float value = 1;
    CHECK_OK(covey_group_begin());
    CHECK_OK(covey_all_reduce(comm, &value, &value, 1, COVEY_FLOAT32, op, NULL));
    CHECK_OK(covey_op_free(op));
    CHECK_EQUAL(releases, 0);
    CHECK_OK(covey_group_end(NULL));
    CHECK(releases == 1 && value == (float)covey_comm_size(comm));

    const covey_op next = make(&config);
    CHECK(next != op && covey_op_name(op) == NULL && !covey_op_supports(op, COVEY_FLOAT32));
    CHECK_ERROR(covey_all_reduce(comm, &value, &value, 1, COVEY_FLOAT32, op, NULL), COVEY_ERROR_ARGUMENT,
                "covey_op_free");
    CHECK_ERROR(covey_op_free(op), COVEY_ERROR_ARGUMENT, "is not a covey_op");
    CHECK_ERROR(covey_op_free(COVEY_SUM), COVEY_ERROR_ARGUMENT, "built in");
    CHECK_OK(covey_op_free(next));
}

static void an_op_lasts_while_a_call_uses_it_and_its_value_is_never_reused(void)
{
    check_comms(CHECK_THREADS, 4, NULL, outlives_its_handle, NULL);
}

static covey_status reduce_with(covey_comm *comm, const covey_op_config *config, covey_type type,
                                const covey_argument *arguments, size_t count)
{
    const covey_op op = make(config);
    covey_options options = COVEY_OPTIONS_INIT;
    options.arguments = arguments;
    options.argument_count = count;
    double data[4] = {0};
    const covey_status status = covey_all_reduce(comm, data, data, 2, type, op, &options);
    CHECK_OK(covey_op_free(op));
    return status;
}

static void refuses_calls(covey_comm *comm, void *context)
{
    (void)context;
    float data[4] = {0};
    covey_op_config config = with_prologue("uint8_t step, const float *bias");
    const covey_argument good[] = {SCALAR(INT64, int64_t, 255), {COVEY_ARGUMENT_ARRAY, COVEY_FLOAT32, data, 0}};
    const struct {
        covey_argument arguments[2];
        const char *part;
    } wrong[] = {
        {{SCALAR(INT64, int64_t, 256), good[1]}, "\"uint8_t step\" of the op scale is 256"},
        {{SCALAR(FLOAT64, double, 1), good[1]}, "float64"},
        {{good[1], good[1]}, "must be a scalar"},
        {{good[0], good[0]}, "must be an array"},
        {{good[0], {COVEY_ARGUMENT_ARRAY, COVEY_INT32, data, 0}}, "pass an array of float32"},
        {{good[0], {COVEY_ARGUMENT_ARRAY, COVEY_FLOAT32, (char *)data + 1, 0}}, "not aligned"},
        {{good[0], {COVEY_ARGUMENT_WINDOW, COVEY_FLOAT32, NULL, 0}}, "window"},
    };
    for (size_t index = 0; index < COUNT_OF(wrong); index++) {
        CHECK_ERROR(reduce_with(comm, &config, COVEY_FLOAT32, wrong[index].arguments, 2), COVEY_ERROR_ARGUMENT,
                    wrong[index].part);
    }
    CHECK_ERROR(reduce_with(comm, &config, COVEY_FLOAT32, good, 1), COVEY_ERROR_ARGUMENT, "takes 2 arguments");
    CHECK_ERROR(reduce_with(comm, &config, COVEY_FLOAT32, NULL, 2), COVEY_ERROR_ARGUMENT, "passes 0");
    CHECK_ERROR(reduce_with(comm, &config, COVEY_INT32, good, 2), COVEY_ERROR_ARGUMENT, "written for float32");
    CHECK_OK(reduce_with(comm, &config, COVEY_FLOAT32, good, 2));

    const covey_op op = make(&config);
    CHECK_ERROR(covey_reduce(comm, data, data, 1, COVEY_FLOAT32, op, 0, NULL), COVEY_ERROR_ARGUMENT, "use all_reduce");
    CHECK_ERROR(covey_op_compile(op, COVEY_FLOAT32, 90), COVEY_ERROR_ARGUMENT, "no source");
    CHECK_OK(covey_op_free(op));
    covey_options options = COVEY_OPTIONS_INIT;
    options.arguments = good;
    options.argument_count = 1;
    CHECK_ERROR(covey_all_reduce(comm, data, data, 1, COVEY_FLOAT32, COVEY_SUM, &options), COVEY_ERROR_ARGUMENT,
                "no arguments");

    config = (covey_op_config)COVEY_OP_CONFIG_INIT;
    config.output_type = COVEY_FLOAT16;
    CHECK_ERROR(reduce_with(comm, &config, COVEY_FLOAT32, NULL, 0), COVEY_ERROR_ARGUMENT, "differ in size");
    CHECK_ERROR(reduce_with(comm, &config, COVEY_INT16, NULL, 0), COVEY_ERROR_ARGUMENT, "an epilogue that converts");
    CHECK_OK(reduce_with(comm, &config, COVEY_BFLOAT16, NULL, 0));
    config.base = COVEY_XOR;
    CHECK_ERROR(reduce_with(comm, &config, COVEY_FLOAT16, NULL, 0), COVEY_ERROR_ARGUMENT, "xor, which is not defined");
    config.combine = "a + b";
    CHECK_ERROR(reduce_with(comm, &config, COVEY_FLOAT16, NULL, 0), COVEY_ERROR_ARGUMENT, "no host function");
    CHECK_OK(covey_barrier(comm, NULL));
}

static void a_bad_call_costs_nothing(void)
{
    check_comms(CHECK_THREADS, 2, NULL, refuses_calls, NULL);
}

/* Each has more of one kind than there are registers for, and the other kind between them. */
static int16_t many_floats(float x, uint64_t i, float a, double b, float c, double d, int8_t e, float f, double g,
                           float h, double j, int16_t k, float l, int m, int n, int o, int p, double q)
{
    CHECK(a == 1 && b == -2 && c == 3 && d == -4 && e == 5 && f == -6 && g == 7 && h == -8 && j == 9 && k == -10 &&
          l == 11 && m == -12 && n == 13 && o == -14 && p == 15 && q == -16);
    return (int16_t)(-x - (float)i);
}

static double many_integers(int16_t x, uint64_t i, int a, int8_t b, long c, short d, uint8_t e, int f, int g, long h,
                            int j, int8_t k, int l, int m, int n, int o, int p, int64_t q)
{
    CHECK(a == 1 && b == -2 && c == 3 && d == -4 && e == 5 && f == -6 && g == 7 && h == -8 && j == 9 && k == -10 &&
          l == 11 && m == -12 && n == 13 && o == -14 && p == 15 && q == -16);
    return x / 2.0 + (double)i;
}

static void passes_many(covey_comm *comm, void *context)
{
    (void)context;
    int64_t values[COVEY_OP_MAX_PARAMETERS];
    covey_argument arguments[COVEY_OP_MAX_PARAMETERS];
    for (int index = 0; index < COVEY_OP_MAX_PARAMETERS; index++) {
        values[index] = index % 2 == 0 ? index + 1 : -index - 1;
        arguments[index] = (covey_argument){COVEY_ARGUMENT_SCALAR, COVEY_INT64, &values[index], 0};
    }
    covey_options options = COVEY_OPTIONS_INIT;
    options.arguments = arguments;
    options.argument_count = COVEY_OP_MAX_PARAMETERS;
    covey_op_config config = COVEY_OP_CONFIG_INIT;
    config.element_type = COVEY_INT16;
    config.input_type = COVEY_FLOAT32;
    config.scalar_prologue = (covey_host_scalar)many_floats;
    config.parameters = "float a, double b, float c, double d, int8_t e, float f, double g, float h, double j, "
                        "int16_t k, float l, int m, int n, int o, int p, double q";
    covey_op op = make(&config);
    int16_t middle[2];
    CHECK_OK(covey_all_reduce(comm, (float[]){3, 4}, middle, 2, COVEY_INT16, op, &options));
    CHECK(middle[0] == -3 && middle[1] == -5);
    CHECK_OK(covey_op_free(op));

    config.input_type = COVEY_TYPE_NONE;
    config.output_type = COVEY_FLOAT64;
    config.scalar_prologue = NULL;
    config.scalar_epilogue = (covey_host_scalar)many_integers;
    config.parameters = "int a, int8_t b, long c, short d, uint8_t e, int f, int g, long h, int j, int8_t k, int l, "
                        "int m, int n, int o, int p, int64_t q";
    op = make(&config);
    double last[2];
    CHECK_OK(covey_all_reduce(comm, middle, last, 2, COVEY_INT16, op, &options));
    CHECK(last[0] == -1.5 && last[1] == -1.5);
    CHECK_OK(covey_op_free(op));
}

static void a_scalar_map_gets_its_arguments_as_c_passes_them(void)
{
    check_comms(CHECK_THREADS, 1, NULL, passes_many, NULL);
}

int main(void)
{
    check_timeout(60);
    CHECK_RUN(parameters_are_read_as_c_reads_them);
    CHECK_RUN(a_bad_config_is_refused);
    CHECK_RUN(an_op_lasts_while_a_call_uses_it_and_its_value_is_never_reused);
    CHECK_RUN(a_bad_call_costs_nothing);
    CHECK_RUN(a_scalar_map_gets_its_arguments_as_c_passes_them);
}
