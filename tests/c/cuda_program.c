/* What a launch is told about the caller's kernels. It takes NVIDIA's compiler where that is found, or else the
 * simulator's. */
#include <ftw.h>

#include "check.h"
#include "cuda/compiler.h"
#include "cuda/program.h"
#include "tests/simulator/check_gpu.h"

#define ARCH 90
#define NONE COVEY_TYPE_NONE
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

static const char source[] =
    "\xef\xbb\xbf#include <covey_device.h>\n"
    "#define T 3\n"
    "enum class Side : short { left, right };\n"
    "struct Box { int corners[25]; };\n"
    "namespace space { template <class Element> __global__ void every(covey_device_comm *,\n"
    "    const covey_device_window *, covey_device_flow *, const __grid_constant__ covey_device_launch launch,\n"
    "    const Element *__restrict__, volatile unsigned long *, void *, Box *, char, bool, Side, const double,\n"
    "    Box) {} }\n"
    "__device__ __noinline__ void meet(covey_device_window *window)\n"
    "{ covey_device_signal_wait(window, 0, 1, COVEY_DEVICE_THREAD); }\n"
    "extern \"C\" __global__ void put_and_wait(covey_device_window *window, short, Box) { meet(window); }\n"
    "extern \"C\" __global__ void put() {}\n";

static covey_settings settings;
static bool is_simulated;

/* NVIDIA's linker leaks a few bytes in each run. */
/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
const char *__lsan_default_suppressions(void);
__attribute__((visibility("default"))) const char *__lsan_default_suppressions(void)
{
    return "leak:libnvJitLink.so\n";
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static covey_binary build(const char *name, covey_code code, uint64_t flags, covey_jit_image *ir)
{
    const covey_kernel_config config = {sizeof config, name, &code, 1, NULL, flags};
    covey_program *program = NULL;
    covey_binary binary;
    CHECK_OK(covey_program_create(&config, &program));
    CHECK_OK(covey_program_build(&settings, program, ARCH, &binary));
    if (ir) {
        CHECK_OK(covey_program_code(&settings, program, ARCH, COVEY_CODE_LTO_IR, ir));
    }
    covey_program_free(program);
    return binary;
}

static void expect(covey_binary binary, bool waits, const covey_parameter *parameters, int count)
{
    CHECK(binary.waits == waits);
    CHECK(binary.parameter_count == count);
    for (int i = 0; i < count; i++) {
        CHECK(binary.parameters[i].bytes == parameters[i].bytes);
        CHECK(binary.parameters[i].kind == parameters[i].kind);
        CHECK(binary.parameters[i].type == parameters[i].type);
    }
    covey_binary_release(&binary);
}

static void source_gives_every_kind_of_parameter_and_so_do_the_cache_and_its_ir(void)
{
    static const covey_parameter every[] = {
        {8, COVEY_PARAMETER_COMM, NONE},
        {8, COVEY_PARAMETER_WINDOW, NONE},
        {8, COVEY_PARAMETER_FLOW, NONE},
        {96, COVEY_PARAMETER_LAUNCH, NONE},
        {8, COVEY_PARAMETER_POINTER, COVEY_FLOAT32},
        {8, COVEY_PARAMETER_POINTER, COVEY_UINT64},
        {8, COVEY_PARAMETER_POINTER, NONE},
        {8, COVEY_PARAMETER_POINTER, NONE},
        {1, COVEY_PARAMETER_SCALAR, COVEY_INT8},
        {1, COVEY_PARAMETER_SCALAR, COVEY_BOOL},
        {2, COVEY_PARAMETER_SCALAR, COVEY_INT16},
        {8, COVEY_PARAMETER_SCALAR, COVEY_FLOAT64},
        {100, COVEY_PARAMETER_STRUCT, NONE},
    };
    for (int round = 0; round < 2; round++) {
        expect(build("space::every<float>", (covey_code){.bytes = source}, 0, NULL), false, every, COUNT(every));
    }
    if (!is_simulated) {
        covey_jit_image own;
        expect(build("space::every<float>", (covey_code){.bytes = source}, 0, &own), false, every, COUNT(every));
        expect(build("space::every<float>", (covey_code){COVEY_CODE_LTO_IR, NULL, own.bytes, own.size}, 0, NULL), false,
               every, COUNT(every));
        free(own.bytes);
    }
    static const covey_parameter three[] = {{8, COVEY_PARAMETER_WINDOW, NONE},
                                            {2, COVEY_PARAMETER_SCALAR, COVEY_INT16},
                                            {100, COVEY_PARAMETER_STRUCT, NONE}};
    covey_jit_image ir;
    expect(build("put_and_wait", (covey_code){.bytes = source}, 0, &ir), true, three, COUNT(three));
    expect(build("put_and_wait", (covey_code){COVEY_CODE_LTO_IR, NULL, ir.bytes, ir.size}, 0, NULL), true, three, 3);
    free(ir.bytes);
}

/* The linker keeps every kernel whose name holds the entry's, so put_and_wait is in the cubin too. */
static void only_the_entry_decides_whether_it_waits(void)
{
    covey_jit_image ir;
    expect(build("put", (covey_code){.bytes = source}, 0, &ir), false, NULL, 0);
    if (!is_simulated) {
        static const covey_parameter sizes[] = {{8, 0, NONE}, {2, 0, NONE}, {100, 0, NONE}};
        expect(build("put_and_wait", (covey_code){COVEY_CODE_LTO_IR, NULL, ir.bytes, ir.size}, 0, NULL), true, sizes,
               3);
        expect(build("put", (covey_code){.bytes = source}, COVEY_BUILD_INLINE, NULL), false, NULL, 0);
    }
    free(ir.bytes);
}

static void ptx_gives_sizes_and_its_calls_are_followed(void)
{
    static const char ptx[] = ".version 8.0\n.target sm_90\n.address_size 64\n"
                              ".extern .func (.param .b32 r) covey_device_signal_wait\n"
                              "    (.param .b64 a, .param .b32 b, .param .b64 c, .param .b32 d);\n"
                              ".visible .entry idle() { ret; }\n"
                              ".visible .entry idle_until(.param .u64 window, .param .align 4 .b8 box[12]) {\n"
                              "    .param .b64 a; .param .b32 b; .param .b64 c; .param .b32 d; .param .b32 r;\n"
                              "    call.uni (r), covey_device_signal_wait, (a, b, c, d); ret; }\n";
    static const covey_parameter sizes[] = {{8, 0, NONE}, {12, 0, NONE}};
    expect(build("idle", (covey_code){.kind = COVEY_CODE_PTX, .bytes = ptx}, 0, NULL), false, NULL, 0);
    expect(build("idle_until", (covey_code){.kind = COVEY_CODE_PTX, .bytes = ptx}, 0, NULL), true, sizes, 2);
}

static void nvidias_narrow_floats_have_their_types(void)
{
    static const char narrow[] = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n#include <cuda_fp8.h>\n"
                                 "__global__ void narrow(half *, __nv_bfloat16, const __nv_fp8_e4m3 *) {}";
    static const covey_parameter types[] = {{8, COVEY_PARAMETER_POINTER, COVEY_FLOAT16},
                                            {2, COVEY_PARAMETER_SCALAR, COVEY_BFLOAT16},
                                            {8, COVEY_PARAMETER_POINTER, COVEY_FLOAT8_E4M3}};
    expect(build("narrow", (covey_code){.bytes = narrow}, 0, NULL), false, types, COUNT(types));
}

static void a_bad_config_is_refused(void)
{
    const covey_code codes[] = {{.bytes = ""},
                                {.kind = COVEY_CODE_CUBIN, .bytes = "x"},
                                {.kind = COVEY_CODE_LTO_IR, .bytes = "x"},
                                {.bytes = "a\0b", .size = 3},
                                {.bytes = NULL},
                                {.name = "two\nlines", .bytes = ""},
                                {.kind = COVEY_CODE_PTX, .bytes = ""}};
    const covey_kernel_config configs[] = {{0, NULL, codes, 1, NULL, 0},
                                           {0, "a\nb", codes, 1, NULL, 0},
                                           {0, "k", codes, 0, NULL, 0},
                                           {0, "k", codes, 1, NULL, 64},
                                           {0, "k", codes + 1, 1, NULL, 0},
                                           {0, "k", codes + 2, 1, NULL, 0},
                                           {0, "k", codes + 3, 1, NULL, 0},
                                           {0, "k", codes + 4, 1, NULL, 0},
                                           {0, "k", codes + 5, 1, NULL, 0},
                                           {0, "k", codes + 6, 1, NULL, COVEY_BUILD_INLINE},
                                           {0, "k", codes, 1, (const char *const[]){"-arch=native", NULL}, 0},
                                           {0, "k", codes, 1, (const char *const[]){"-DA", "-I", NULL}, 0}};
    for (int i = 0; i < COUNT(configs); i++) {
        covey_program *program = NULL;
        CHECK(covey_program_create(&configs[i], &program) == COVEY_ERROR_ARGUMENT && !program);
    }
}

static void a_declaration_is_quoted_only_if_it_is_plain(void)
{
    static const struct {
        const char *text, *second;
    } cases[] = {
        {"__global__ void k(int a, const float *\n   in /* a, b */ , int c) {}", "const float * in"},
        {"__global__ void __launch_bounds__(64, 2) k (P<1, 2> a, // one, two\n void (*f)(int, int), int c);",
         "void (*f)(int, int)"},
        {"__global__ void kk(int a, int b, int c) { k(1, 2, 3); } __global__ void k(int x, int y, int z) {}", "int y"},
        {"__global__ void k(int a, int b, int c) {} __global__ void k(long x, long y, long z) {}", NULL},
        {"__global__ void k(BOTH, int c) {}", NULL},
        {"__global__ void k(int a,\n#if A\nint b,\n#endif\nint c) {}", NULL},
        {"__global__ void k(int a, int b, /* int c", NULL},
        {"__global__", NULL}};
    for (int i = 0; i < COUNT(cases); i++) {
        char second[COVEY_DECLARATION_BYTES];
        const bool found = covey_declaration_find(cases[i].text, "k", 1, 1, 3, second);
        CHECK(cases[i].second ? found && strcmp(second, cases[i].second) == 0 : !found);
    }
}

static int remove_file(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

int main(void)
{
    check_timeout(120);
    a_bad_config_is_refused();
    a_declaration_is_quoted_only_if_it_is_plain();
    CHECK_OK(covey_settings_read(&settings));
    const covey_compiler *compiler = NULL;
    if (covey_compiler_find(&settings, ARCH, COVEY_CUDA_NEWEST_MAJOR, &compiler) != COVEY_OK) {
        check_gpu_select_simulator();
        is_simulated = true;
    }
    char folder[] = "/tmp/covey-program-XXXXXX";
    CHECK(mkdtemp(folder));
    CHECK(setenv("COVEY_CACHE_DIR", folder, 1) == 0);
    CHECK_OK(covey_settings_read(&settings));
    source_gives_every_kind_of_parameter_and_so_do_the_cache_and_its_ir();
    only_the_entry_decides_whether_it_waits();
    if (!is_simulated) {
        ptx_gives_sizes_and_its_calls_are_followed();
    }
    if (compiler && compiler->header_options[0]) {
        nvidias_narrow_floats_have_their_types();
    }
    CHECK(nftw(folder, remove_file, 4, FTW_DEPTH | FTW_PHYS) == 0);
}
