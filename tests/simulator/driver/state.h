/* The simulated driver's objects. One mutex guards them all: an entry point holds it except while it waits, and a
 * stream's thread holds it except while it runs work. Inside an entry point, errors travel as exceptions. */
#ifndef COVEY_SIMULATOR_STATE_H
#define COVEY_SIMULATOR_STATE_H

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "machine.h"

extern "C" {
#include "../simulator.h"

/* A definition that differs from its row in these tables does not compile. */
#define SIMULATOR_DECLARE(name, symbol, parameters) __attribute__((visibility("default"))) CUresult symbol parameters;
COVEY_CUDA_FUNCTIONS(SIMULATOR_DECLARE)
COVEY_CUDA_OPTIONAL_FUNCTIONS(SIMULATOR_DECLARE)
SIMULATOR_USER_FUNCTIONS(SIMULATOR_DECLARE)
SIMULATOR_OWN_FUNCTIONS(SIMULATOR_DECLARE)
}

#define API extern "C" __attribute__((visibility("default"))) CUresult

#define SIMULATOR_ERRORS(X)                \
    X(INVALID_VALUE, 1)                    \
    X(OUT_OF_MEMORY, 2)                    \
    X(NOT_INITIALIZED, 3)                  \
    X(NO_DEVICE, 100)                      \
    X(INVALID_DEVICE, 101)                 \
    X(INVALID_IMAGE, 200)                  \
    X(INVALID_CONTEXT, 201)                \
    X(PEER_ACCESS_UNSUPPORTED, 217)        \
    X(OPERATING_SYSTEM, 304)               \
    X(INVALID_HANDLE, 400)                 \
    X(ILLEGAL_STATE, 401)                  \
    X(NOT_FOUND, 500)                      \
    X(NOT_READY, 600)                      \
    X(PEER_ACCESS_ALREADY_ENABLED, 704)    \
    X(CONTEXT_IS_DESTROYED, 709)           \
    X(HOST_MEMORY_ALREADY_REGISTERED, 712) \
    X(HOST_MEMORY_NOT_REGISTERED, 713)     \
    X(NOT_PERMITTED, 800)                  \
    X(NOT_SUPPORTED, 801)                  \
    X(SYSTEM_NOT_READY, 802)               \
    X(STREAM_CAPTURE_UNSUPPORTED, 900)     \
    X(STREAM_CAPTURE_INVALIDATED, 901)     \
    X(STREAM_CAPTURE_MERGE, 902)           \
    X(STREAM_CAPTURE_UNMATCHED, 903)       \
    X(STREAM_CAPTURE_UNJOINED, 904)        \
    X(STREAM_CAPTURE_ISOLATION, 905)       \
    X(STREAM_CAPTURE_IMPLICIT, 906)        \
    X(CAPTURED_EVENT, 907)                 \
    X(STREAM_CAPTURE_WRONG_THREAD, 908)

namespace simulator
{

#define SIMULATOR_ENUMERATE(name, code) name = code,
enum Error { SIMULATOR_ERRORS(SIMULATOR_ENUMERATE) };

inline void require(bool condition, Error error = INVALID_VALUE)
{
    if (!condition) {
        throw error;
    }
}

struct Stream;
struct Capture;
struct Physical;
using Action = std::function<void()>;

struct Gpu {
    int index; /* on the machine, whatever CUDA_VISIBLE_DEVICES says */
    int ordinal;
    struct Context *primary = nullptr;
    int primary_references = 0;
    size_t used_bytes = 0;
    long multicast_bindings = 0;
    std::atomic<int> free_threads{multiprocessors * threads_per_multiprocessor};
    simulator_counters counters{};
};

/* Never freed, so that a stale handle gives an error. */
struct Context {
    Gpu *gpu;
    bool active = false;
    std::shared_ptr<Stream> legacy;
    std::set<const Context *> peers;
};

/* A place in a stream's queue. */
struct Mark {
    std::shared_ptr<Stream> stream;
    uint64_t position = 0;
};

struct Work {
    std::vector<Mark> after;
    Action action;
};

struct Stream : std::enable_shared_from_this<Stream> {
    Context *context;
    uint64_t id;
    bool blocking;
    bool closing = false;
    std::deque<Work> queue;
    uint64_t submitted = 0, completed = 0;
    std::condition_variable has_work, has_progressed;
    std::thread thread;
    std::shared_ptr<Capture> capture;
    std::set<size_t> frontier; /* the captured nodes that the next one follows */
};

struct Event {
    Context *context;
    bool timed;
    Mark mark;
    std::shared_ptr<uint64_t> nanoseconds;
    std::shared_ptr<Capture> capture; /* if its latest record was captured */
    std::set<size_t> frontier;
};

enum class Kind { allocated, pooled, managed, imported, mapped, pinned, registered };

struct Region {
    uintptr_t base;
    size_t bytes;
    Kind kind;
    int gpu; /* the owner's index, or -1 for the host */
    Context *context;
    uint64_t id = 0;
    size_t arena_offset = 0;
    int exporter = 0;    /* if imported: the process */
    uint64_t access = 0; /* if mapped: a bit for each GPU that may touch it */
    std::shared_ptr<Physical> physical = nullptr;
};

/* Never destroyed, because streams may outlive main. */
struct State {
    std::mutex mutex;
    Machine machine;
    std::deque<Gpu> gpus; /* the visible ones */
    std::set<Context *> contexts;
    std::map<const void *, std::shared_ptr<Stream>> streams;
    std::map<uintptr_t, Region> regions;
    uint64_t next_id = 1;
    uint64_t handles = 0; /* of every `Handles` */
};

extern State *state;

/* ---- context.cpp ---- */

CUresult admit();

/* The body of an entry point. */
template <class Body> CUresult enter(Body body)
{
    if (CUresult refusal = admit()) {
        return refusal;
    }
    std::lock_guard<std::mutex> guard(state->mutex);
    try {
        body();
        return CUDA_SUCCESS;
    } catch (Error error) {
        return static_cast<CUresult>(error);
    }
}

/* Lets go of the mutex for a scope. */
struct Unlocked {
    Unlocked()
    {
        state->mutex.unlock();
    }
    ~Unlocked()
    {
        state->mutex.lock();
    }
};

/* The live objects of one type, by their handles. */
template <class Object> class Handles
{
  public:
    template <class Handle> void add(Handle *handle, Object object)
    {
        require(handle);
        auto owned = std::make_unique<Object>(std::move(object));
        *handle = reinterpret_cast<Handle>(owned.get());
        objects[*handle] = std::move(owned);
        state->handles++;
    }
    Object &operator[](const void *handle)
    {
        auto found = objects.find(handle);
        require(found != objects.end(), INVALID_HANDLE);
        return *found->second;
    }
    void remove(const void *handle)
    {
        require(objects.erase(handle), INVALID_HANDLE);
        state->handles--;
    }

  private:
    std::map<const void *, std::unique_ptr<Object>> objects;
};

Context &current_context();
Gpu &gpu_of(int ordinal);
int ordinal_of(int gpu_index); /* -1 if it is hidden */
bool can_reach(int gpu_index, int other_index);
uint64_t now_nanoseconds();
[[noreturn]] __attribute__((format(printf, 1, 2))) void fault(const char *format, ...);

/* Set while a host function runs, which may not call CUDA. */
extern thread_local bool in_host_function;

/* ---- stream.cpp ---- */

std::shared_ptr<Stream> open_stream(Context &context, bool blocking);
void close_stream(std::shared_ptr<Stream> stream);
Stream &stream_of(CUstream handle);
Mark submit(Stream &stream, Action action, std::vector<Mark> after = {}); /* or captures it */
void await(Mark mark);
void drain(const Context &context);
Event &event_of(CUevent handle);
void record_event(CUevent handle, Stream &stream, bool timing_allowed);
void rest(unsigned idle_rounds); /* gives the core away, for longer as the rounds go by */

/* ---- graph.cpp ---- */

void capture_action(Stream &stream, Action action);
void capture_wait(Stream &stream, const Event &event);
void capture_external(Stream &stream, CUevent awaited);
[[noreturn]] void invalidate(Capture &capture, Error error);
bool is_invalid(const Capture &capture);
void refuse_if_capturing(const Context &context, bool only_blocking_streams, Error error);
void refuse_if_unsafe(); /* for the calls that the capture modes are about */

/* ---- memory.cpp ---- */

Region *find_region(uintptr_t address);
Region &add_region(Region region);
bool can_touch(const Context &context, const Region &region);
void charge(Gpu &gpu, size_t bytes);
void poison(void *memory, size_t bytes);
void free_regions(const Context &context);

inline void *pointer_to(uintptr_t address)
{
    return reinterpret_cast<void *>(address);
}

} // namespace simulator

#endif
