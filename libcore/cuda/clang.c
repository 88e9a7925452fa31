/* Its input, output and log are nameless files in memory, so nothing is left on disk and no pipe can fill up. */
#include "cuda/clang.h"

#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "base/os.h"
#include "cuda/diagnostics.h"

#define OLDEST_CLANG 17 /* the first that knows PTX 8.1 */
#define NEWEST_CLANG 40
#define PATIENCE (120 * COVEY_SECOND)
#define POLL_INTERVAL (10 * COVEY_MILLISECOND)
#define STREAMS 3

static covey_status write_input(int file, const covey_jit_image *source)
{
    for (size_t done = 0; done < source->size;) {
        const ssize_t count = pwrite(file, (const char *)source->bytes + done, source->size - done, (off_t)done);
        if (count < 0 && errno != EINTR) {
            return covey_fail_errno("cannot hand the device library to clang");
        }
        done += count > 0 ? (size_t)count : 0;
    }
    return COVEY_OK;
}

/* The image is terminated. */
static covey_status read_output(int file, covey_jit_image *image)
{
    struct stat status;
    if (fstat(file, &status) != 0) {
        return covey_fail_errno("cannot read what clang wrote");
    }
    char *bytes = calloc((size_t)status.st_size + 1, 1);
    if (!bytes) {
        return covey_fail_memory();
    }
    if (pread(file, bytes, (size_t)status.st_size, 0) != status.st_size) {
        free(bytes);
        return covey_fail_errno("cannot read what clang wrote");
    }
    *image = (covey_jit_image){bytes, (size_t)status.st_size};
    return COVEY_OK;
}

/* Tries `clang`, and then the numbered names of Linux distributions, newest first. Gives an errno. */
static int spawn(const posix_spawn_file_actions_t *actions, int arch, pid_t *child)
{
    char name[24] = "clang";
    char target[48];
    snprintf(target, sizeof target, "--cuda-gpu-arch=sm_%d", arch);
    /* Without a toolkit clang assumes an ancient PTX, and multicast needs 8.1. */
    const char *const words[] = {name,
                                 "-xcuda",
                                 "--cuda-device-only",
                                 target,
                                 "-nocudainc",
                                 "-nocudalib",
                                 arch >= 100 ? "--cuda-feature=+ptx87" : "--cuda-feature=+ptx81",
                                 "-std=c++17",
                                 "-O2",
                                 "-ffp-contract=off",
                                 "-w",
                                 "-emit-llvm",
                                 "-c",
                                 "-o",
                                 "-",
                                 "-",
                                 NULL};
    int error = posix_spawnp(child, name, actions, NULL, (char *const *)words, environ);
    for (int version = NEWEST_CLANG; error == ENOENT && version >= OLDEST_CLANG; version--) {
        snprintf(name, sizeof name, "clang-%d", version);
        error = posix_spawnp(child, name, actions, NULL, (char *const *)words, environ);
    }
    return error;
}

static covey_status start(const int streams[STREAMS], int arch, pid_t *child)
{
    posix_spawn_file_actions_t actions;
    if (posix_spawn_file_actions_init(&actions) != 0) {
        return covey_fail_memory();
    }
    int error = 0;
    for (int stream = 0; !error && stream < STREAMS; stream++) {
        error = posix_spawn_file_actions_adddup2(&actions, streams[stream], stream);
    }
    error = error ? error : spawn(&actions, arch, child);
    posix_spawn_file_actions_destroy(&actions);
    if (error == ENOENT) {
        return covey_fail(COVEY_ERROR_UNAVAILABLE,
                          "LLVM bitcode needs clang %d or later, and PATH has no clang; "
                          "install it, or ask for LTO-IR or PTX",
                          OLDEST_CLANG);
    }
    errno = error;
    return error ? covey_fail_errno("cannot run clang") : COVEY_OK;
}

/* The application may reap the child itself, so success is judged by the output: clang writes none if it fails. */
static covey_status await(pid_t child, bool *killed)
{
    const uint64_t deadline = covey_deadline(PATIENCE);
    int status = 0;
    while (waitpid(child, &status, WNOHANG) == 0) {
        if (covey_now() > deadline) {
            kill(child, SIGKILL);
            waitpid(child, NULL, 0);
            return covey_fail(COVEY_ERROR_TIMEOUT, "clang did not end within %d s", (int)(PATIENCE / COVEY_SECOND));
        }
        covey_sleep(POLL_INTERVAL);
    }
    *killed = WIFSIGNALED(status);
    return COVEY_OK;
}

static covey_status run(const int streams[STREAMS], const covey_jit_image *source, int arch, covey_jit_image *bitcode)
{
    pid_t child = 0;
    bool killed = false;
    COVEY_TRY(write_input(streams[STDIN_FILENO], source));
    COVEY_TRY(start(streams, arch, &child));
    COVEY_TRY(await(child, &killed));
    if (!killed && lseek(streams[STDOUT_FILENO], 0, SEEK_END) > 0) {
        return read_output(streams[STDOUT_FILENO], bitcode);
    }
    covey_jit_image log = {0};
    COVEY_TRY(read_output(streams[STDERR_FILENO], &log));
    char summary[COVEY_DIAGNOSTICS_BYTES];
    covey_diagnostics_summarise(log.bytes, NULL, NULL, summary);
    free(log.bytes);
    return covey_fail(COVEY_ERROR_COMPILE,
                      "clang could not compile the device library for sm_%d; a newer clang may:\n%s", arch, summary);
}

covey_status covey_clang_compile(const covey_jit_image *source, int arch, covey_jit_image *bitcode)
{
    int streams[STREAMS];
    int count = 0;
    covey_status status = COVEY_OK;
    while (status == COVEY_OK && count < STREAMS) {
        status = covey_shared_memory_create("clang", 0, &streams[count]);
        count += status == COVEY_OK;
    }
    if (status == COVEY_OK) {
        status = run(streams, source, arch, bitcode);
    }
    while (count > 0) {
        covey_descriptor_close(streams[--count]);
    }
    return status;
}
