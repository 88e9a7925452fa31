/* The C side of launching: what only a C caller can get wrong, and threads that share kernels. */
#include "api/launch_arguments.h"
#include "base/error.h"
#include "collective/gpu_store.h"
#include "tests/c/api_kernel_check.h"
#include "tests/c/collective_gpu_messages_check.h"

#define STREAMS 12 /* more than a rank keeps marks for before it reuses them */

static void test_handles_and_configs_are_checked(void)
{
    covey_kernel *kernel = NULL;
    const void *bytes = NULL;
    size_t size = 0;
    CHECK_ERROR(covey_kernel_create(NULL, &kernel), COVEY_ERROR_ARGUMENT, "config is NULL");
    CHECK_ERROR(covey_kernel_create(&(covey_kernel_config){0}, &kernel), COVEY_ERROR_ARGUMENT, "CONFIG_INIT");
    CHECK_ERROR(covey_kernel_compile(NULL, 90), COVEY_ERROR_ARGUMENT, "kernel is NULL");
    CHECK_ERROR(covey_kernel_load(NULL, 0), COVEY_ERROR_ARGUMENT, "kernel is NULL");
    CHECK_ERROR(covey_kernel_code(NULL, 90, COVEY_CODE_PTX, &bytes, &size), COVEY_ERROR_ARGUMENT, "kernel is NULL");
    CHECK_ERROR(covey_kernel_launch(NULL, NULL, NULL, 0), COVEY_ERROR_ARGUMENT, "kernel is NULL");
    covey_kernel_free(NULL);

    kernel = make_counting_kernel();
    CHECK_STATUS(covey_kernel_compile(kernel, 0), COVEY_ERROR_ARGUMENT);
    CHECK_ERROR(covey_kernel_code(kernel, 90, COVEY_CODE_PTX, NULL, &size), COVEY_ERROR_ARGUMENT, "NULL");
    CHECK_ERROR(covey_kernel_load(kernel, COVEY_DEVICE_HOST), COVEY_ERROR_ARGUMENT, "CUDA ordinal");
    CHECK_ERROR(covey_kernel_launch(kernel, NULL, NULL, 4), COVEY_ERROR_ARGUMENT, "arguments are NULL");
    CHECK_ERROR(covey_kernel_launch(kernel, NULL, NULL, SIZE_MAX), COVEY_ERROR_ARGUMENT, "too many");
    covey_launch_config config = COVEY_LAUNCH_CONFIG_INIT;
    config.flags = 64;
    CHECK_ERROR(covey_kernel_launch(kernel, &config, NULL, 0), COVEY_ERROR_ARGUMENT, "flags 0x40");
    config.size = 0;
    CHECK_ERROR(covey_kernel_launch(kernel, &config, NULL, 0), COVEY_ERROR_ARGUMENT, "COVEY_LAUNCH_CONFIG_INIT");
    const struct {
        covey_argument argument;
        const char *text;
    } mistakes[] = {{{.kind = 9}, "argument 1 has the kind 9"},
                    {{COVEY_ARGUMENT_SCALAR, COVEY_TYPE_NONE, &size, 0}, "no covey_type"},
                    {{COVEY_ARGUMENT_ARRAY, 99, &size, 0}, "no covey_type"},
                    {{COVEY_ARGUMENT_ARRAY, COVEY_UINT8, NULL, 8}, "its size is 8"},
                    {{.kind = COVEY_ARGUMENT_COMM}, "NULL"},
                    {{.kind = COVEY_ARGUMENT_WINDOW}, "NULL"},
                    {{.kind = COVEY_ARGUMENT_FLOW}, "NULL"}};
    for (size_t i = 0; i < sizeof mistakes / sizeof *mistakes; i++) {
        CHECK_ERROR(covey_kernel_launch(kernel, NULL, &mistakes[i].argument, 1), COVEY_ERROR_ARGUMENT,
                    mistakes[i].text);
    }
    covey_kernel_free(kernel);
}

/* Binds to a parameter of which only the size is known. */
static covey_status bind_by_size(covey_type type, const void *value, uint32_t bytes, uint64_t *bits)
{
    static covey_binary binary = {.parameter_count = 1};
    static covey_bound_arguments bound;
    binary.parameters[0] = (covey_parameter){.bytes = bytes, .type = COVEY_TYPE_NONE};
    covey_gpu_order order = {.name = "foreign"};
    const covey_argument argument = {COVEY_ARGUMENT_SCALAR, type, value, 0};
    const covey_code code = {.kind = COVEY_CODE_PTX, .bytes = ""};
    covey_program *program = NULL;
    CHECK_OK(covey_program_create(&(covey_kernel_config){0, "foreign", &code, 1, NULL, 0}, &program));
    const covey_status status = covey_launch_bind(program, &binary, &argument, 1, &bound, &order);
    covey_program_free(program);
    COVEY_TRY(status);
    *bits = 0;
    memcpy(bits, order.parameters[0], bytes);
    return COVEY_OK;
}

static void test_a_number_takes_the_size_of_an_unknown_parameter(void)
{
    uint64_t bits = 0;
    CHECK_OK(bind_by_size(COVEY_INT64, &(int64_t){-7}, 4, &bits));
    CHECK_EQUAL(bits, 0xfffffff9);
    CHECK_OK(bind_by_size(COVEY_INT64, &(int64_t){UINT32_MAX}, 4, &bits));
    CHECK_EQUAL(bits, UINT32_MAX);
    CHECK_OK(bind_by_size(COVEY_FLOAT64, &(double){1.5}, 4, &bits));
    CHECK_EQUAL(bits, 0x3fc00000);
    CHECK_OK(bind_by_size(COVEY_BOOL, &(bool){true}, 8, &bits));
    CHECK_EQUAL(bits, 1);
    CHECK_ERROR(bind_by_size(COVEY_INT64, &(int64_t){1 << 16}, 2, &bits), COVEY_ERROR_ARGUMENT, "foreign: argument 1");
    CHECK_ERROR(bind_by_size(COVEY_FLOAT64, &(double){1.5}, 2, &bits), COVEY_ERROR_ARGUMENT, "2 bytes");
}

static covey_kernel *common; /* of all threads */

static void launch(const rank_state *self, covey_kernel *kernel, void *stream, int step, bool meets)
{
    const covey_argument arguments[] = {{.kind = COVEY_ARGUMENT_COMM, .value = self->comm},
                                        {COVEY_ARGUMENT_ARRAY, COVEY_UINT32, self->output, sizeof(uint32_t)},
                                        {COVEY_ARGUMENT_SCALAR, COVEY_INT32, &step, 0},
                                        {COVEY_ARGUMENT_SCALAR, COVEY_BOOL, &meets, 0}};
    covey_launch_config config = COVEY_LAUNCH_CONFIG_INIT;
    config.stream = stream;
    CHECK_OK(covey_kernel_launch(kernel, &config, arguments, 4));
}

static void expect_total(const rank_state *self, int steps)
{
    CHECK_OK(covey_comm_synchronize(self->comm));
    download(self, self->output, sizeof(uint32_t));
    uint32_t total = 0;
    memcpy(&total, self->host, sizeof total);
    CHECK_EQUAL(total, (long long)steps * (self->rank + 1));
}

static void launch_on_streams_that_are_soon_gone(const rank_state *self)
{
    for (int i = 0; i < STREAMS; i++) {
        CUstream stream = NULL;
        CHECK_CUDA(covey_cuda.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
        launch(self, common, stream, 1, false);
        CHECK_CUDA(covey_cuda.cuStreamDestroy(stream));
    }
}

/* Padding gives a cubin another digest. There are more of them than the store keeps once they are released. */
static void load_by_content(const rank_state *self)
{
    enum { VARIANTS = 20 };
    covey_cuda_device *device = NULL;
    CHECK_OK(covey_cuda_device_acquire(self->device, &device));
    const void *cubin = NULL;
    size_t size = 0;
    CHECK_OK(covey_kernel_code(common, device->identity.arch, COVEY_CODE_CUBIN, &cubin, &size));
    covey_jit_image image = {calloc(1, size + VARIANTS), size};
    CHECK(image.bytes);
    memcpy(image.bytes, cubin, size);
    covey_gpu_stored *held = NULL;
    CHECK_OK(covey_gpu_store_load(device, &image, "count", COVEY_GPU_LOAD_ANYWAY, &held));
    for (size_t padding = 0; padding < VARIANTS; padding++) {
        covey_gpu_stored *loaded = NULL;
        image.size = size + padding;
        CHECK_OK(covey_gpu_store_load(device, &image, "count", COVEY_GPU_LOAD_ANYWAY, &loaded));
        CHECK_EQUAL(loaded == held, padding == 0);
        covey_gpu_stored_release(loaded);
    }
    covey_gpu_stored_release(held);
    free(image.bytes);
    covey_cuda_device_release(device);
}

static void run(rank_state *self)
{
    memset(self->host, 0, sizeof(uint32_t));
    upload(self, self->output, sizeof(uint32_t));
    covey_kernel *own = make_counting_kernel();
    launch(self, common, self->options.stream, 1, true);
    launch(self, own, self->options.stream, 2, true);
    covey_kernel_free(own);
    expect_total(self, 3);
    launch(self, common, NULL, 4, true);
    expect_total(self, 7);
    launch_on_streams_that_are_soon_gone(self);
    expect_total(self, 7 + STREAMS);
    meet_on_host(self->comm);
    load_by_content(self);
    meet_on_host(self->comm);
    launch(self, common, self->options.stream, 1, true);
    expect_total(self, 8 + STREAMS);
}

int main(int argc, char **argv)
{
    static const placement places[] = {{"threads on one GPU", CHECK_THREADS, 3, true, true, NULL, NULL},
                                       {"threads on a GPU each", CHECK_THREADS, 2, false, false, NULL, NULL}};
    check_timeout(240);
    CHECK_RUN(test_handles_and_configs_are_checked);
    CHECK_RUN(test_a_number_takes_the_size_of_an_unknown_parameter);
    common = make_counting_kernel();
    run_placements(places, sizeof places / sizeof *places, argc > 1 ? argv[1] : NULL, run, 64);
    covey_kernel_free(common);
    return 0;
}
