/* What can be said of GPUs without touching one. */
#include "check.h"
#include "cuda/library.h"
#include "cuda/memory.h"

static void asking_about_a_pointer_loads_no_driver(void)
{
    int value = 0;
    CHECK_EQUAL(covey_cuda_pointer_kind(&value, NULL), COVEY_POINTER_PAGEABLE);
    CHECK(!covey_cuda_free(&value));
    CHECK(!covey_library_open_loaded("libcuda.so.1"));
}

static void check_can_map(const covey_cuda_identity *a, const covey_cuda_identity *b, bool expected)
{
    CHECK_EQUAL(covey_cuda_can_map(a, b), expected);
    CHECK_EQUAL(covey_cuda_can_map(b, a), expected);
}

static void mapping_needs_both_sides(void)
{
    covey_cuda_identity a = {.gpu = 1, .process = 1, .context = 1, .can_share = true};
    covey_cuda_identity b = {.gpu = 2, .process = 2, .context = 1, .can_share = true};
    check_can_map(&a, &b, false);
    a.reachable[a.reachable_count++] = b.gpu;
    check_can_map(&a, &b, false);
    b.reachable[b.reachable_count++] = a.gpu;
    check_can_map(&a, &b, true);
    b.can_share = false;
    check_can_map(&a, &b, false);
    check_can_map(&b, &b, true);
}

static void bad_arguments_are_refused(void)
{
    CHECK_ERROR(covey_gpu_count(NULL), COVEY_ERROR_ARGUMENT, "covey_gpu_count");
    CHECK_ERROR(covey_library_path_add(NULL), COVEY_ERROR_ARGUMENT, "directory");
    CHECK_ERROR(covey_library_path_add(""), COVEY_ERROR_ARGUMENT, "directory");
}

static void a_directory_is_added_once(void)
{
    static const covey_settings settings;
    const int before = covey_library_place_count(&settings);
    CHECK_OK(covey_library_path_add("/missing"));
    CHECK_OK(covey_library_path_add("/missing"));
    CHECK_EQUAL(covey_library_place_count(&settings), before + 1);
}

int main(void)
{
    check_timeout(30);
    CHECK_RUN(asking_about_a_pointer_loads_no_driver);
    CHECK_RUN(mapping_needs_both_sides);
    CHECK_RUN(bad_arguments_are_refused);
    CHECK_RUN(a_directory_is_added_once);
}
