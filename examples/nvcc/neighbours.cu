/* Built ahead of time and launched with <<<>>>: each rank puts its number into the next rank's window.
 * Ranks are threads, and take the GPUs in turn. docs/toolchains.md has the command that builds it.
 */
#include <covey.h>
#include <covey_device.h>

#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

constexpr int RANKS = 2;

__global__ void greet_next(covey_device_comm *comm, covey_device_window *window)
{
    const int rank = covey_device_rank(comm), next = (rank + 1) % covey_device_size(comm);
    covey_device_put_value(window, next, 0, 100 + rank, sizeof(int));
    covey_device_signal(window, next, 0, 1, COVEY_DEVICE_SIGNAL_ADD, COVEY_DEVICE_THREAD);
    covey_device_signal_wait(window, 0, 1, COVEY_DEVICE_THREAD);
}

static void check(covey_status status)
{
    if (status != COVEY_OK) {
        fprintf(stderr, "%s\n", covey_error_message());
        _Exit(EXIT_FAILURE);
    }
}

static void check(cudaError_t error)
{
    if (error != cudaSuccess) {
        fprintf(stderr, "%s\n", cudaGetErrorString(error));
        _Exit(EXIT_FAILURE);
    }
}

static void run_rank(covey_comm *comm, int device)
{
    /* Loading waits for the kernels that run on the GPU, so it must come before any rank's kernel can wait. */
    cudaFuncAttributes attributes;
    cudaStream_t stream;
    check(cudaSetDevice(device));
    check(cudaFuncGetAttributes(&attributes, greet_next));
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));

    covey_window *window;
    void *device_comm, *device_window;
    check(covey_window_allocate(comm, sizeof(int), device, &window));
    check(covey_comm_device_handle(comm, &device_comm));
    check(covey_window_device_handle(window, &device_window));
    check(covey_barrier(comm, nullptr));

    greet_next<<<1, 1, 0, stream>>>((covey_device_comm *)device_comm, (covey_device_window *)device_window);
    check(cudaGetLastError());
    check(cudaStreamSynchronize(stream));
    check(covey_comm_check(comm));

    int received = 0;
    check(cudaMemcpyAsync(&received, covey_window_local(window), sizeof received, cudaMemcpyDeviceToHost, stream));
    check(cudaStreamSynchronize(stream));
    printf("rank %d received %d\n", covey_comm_rank(comm), received);
    check(covey_barrier(comm, nullptr));
    check(cudaStreamDestroy(stream));
    check(covey_comm_close(comm));
}

int main()
{
    int gpus = 0, devices[RANKS];
    check(covey_gpu_count(&gpus));
    for (int rank = 0; rank < RANKS; rank++) {
        devices[rank] = rank % gpus;
    }
    covey_comm *comms[RANKS];
    check(covey_comm_create_all(RANKS, devices, nullptr, comms));
    std::vector<std::thread> threads;
    for (int rank = 0; rank < RANKS; rank++) {
        threads.emplace_back(run_rank, comms[rank], devices[rank]);
    }
    for (std::thread &thread : threads) {
        thread.join();
    }
}
