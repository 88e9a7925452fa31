/* Streams, each a thread that runs its queue in order, and events. */
#include <csignal>
#include <sys/prctl.h>

#include "state.h"

using namespace simulator;

namespace
{

Handles<Event> &events = *new Handles<Event>;

template <class Condition> void wait_until(std::condition_variable &variable, Condition condition)
{
    std::unique_lock<std::mutex> held(state->mutex, std::adopt_lock);
    variable.wait(held, condition);
    held.release();
}

bool is_reached(const Mark &mark)
{
    return !mark.stream || mark.stream->completed >= mark.position;
}

Mark end_of(Stream &stream)
{
    return {stream.shared_from_this(), stream.submitted};
}

void serve(const std::shared_ptr<Stream> &stream)
{
    prctl(PR_SET_NAME, "gpu-stream");
    prctl(PR_SET_TIMERSLACK, 1000);
    std::lock_guard<std::mutex> guard(state->mutex);
    for (;;) {
        wait_until(stream->has_work, [&] { return !stream->queue.empty() || stream->closing; });
        if (stream->queue.empty()) {
            state->streams.erase(stream.get());
            return;
        }
        Work work = std::move(stream->queue.front());
        stream->queue.pop_front();
        for (const Mark &mark : work.after) {
            await(mark);
        }
        if (work.action) {
            Unlocked unlocked;
            work.action();
        }
        stream->completed++;
        stream->has_progressed.notify_all();
    }
}

/* The legacy stream and the blocking streams of its context take turns. */
void add_implicit_order(Stream &stream, std::vector<Mark> &after)
{
    Context &context = *stream.context;
    if (&stream != context.legacy.get()) {
        if (stream.blocking) {
            after.push_back(end_of(*context.legacy));
        }
        return;
    }
    refuse_if_capturing(context, true, STREAM_CAPTURE_IMPLICIT);
    for (auto &[handle, other] : state->streams) {
        if (other->context == &context && other->blocking && other.get() != &stream) {
            after.push_back(end_of(*other));
        }
    }
}

Mark observe(Stream &stream)
{
    if (stream.capture) {
        invalidate(*stream.capture, STREAM_CAPTURE_UNSUPPORTED);
    }
    refuse_if_unsafe();
    return &stream == stream.context->legacy.get() ? submit(stream, nullptr) : end_of(stream);
}

Mark observe(const Event &event)
{
    if (event.capture) {
        invalidate(*event.capture, CAPTURED_EVENT);
    }
    refuse_if_unsafe();
    return event.mark;
}

struct PerThreadStreams {
    std::map<const Context *, std::shared_ptr<Stream>> streams;

    ~PerThreadStreams()
    {
        enter([&] {
            for (auto &[context, stream] : streams) {
                close_stream(stream);
            }
        });
    }
};

} // namespace

std::shared_ptr<Stream> simulator::open_stream(Context &context, bool blocking)
{
    auto stream = std::make_shared<Stream>();
    stream->context = &context;
    stream->id = state->next_id++;
    stream->blocking = blocking;
    state->streams[stream.get()] = stream;

    /* The program's signal handlers must not run on a fiber's small stack. */
    sigset_t blocked, previous;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    stream->thread = std::thread(serve, stream);
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
    return stream;
}

void simulator::close_stream(std::shared_ptr<Stream> stream)
{
    if (stream->closing) {
        return;
    }
    stream->closing = true;
    stream->has_work.notify_one();
    if (stream->completed < stream->submitted) {
        stream->thread.detach();
        return;
    }
    /* Joined, so that a test which counts threads sees it gone. */
    Unlocked unlocked;
    stream->thread.join();
}

Stream &simulator::stream_of(CUstream handle)
{
    if (!handle || handle == CU_STREAM_LEGACY) {
        return *current_context().legacy;
    }
    if (handle == CU_STREAM_PER_THREAD) {
        thread_local PerThreadStreams mine;
        std::shared_ptr<Stream> &stream = mine.streams[&current_context()];
        if (!stream || stream->closing) {
            stream = open_stream(current_context(), true);
        }
        return *stream;
    }
    auto found = state->streams.find(handle);
    require(found != state->streams.end() && !found->second->closing, INVALID_HANDLE);
    return *found->second;
}

Mark simulator::submit(Stream &stream, Action action, std::vector<Mark> after)
{
    if (stream.capture) {
        capture_action(stream, std::move(action));
        return {};
    }
    add_implicit_order(stream, after);
    after.erase(std::remove_if(after.begin(), after.end(), is_reached), after.end());
    if (action || !after.empty()) {
        stream.queue.push_back({std::move(after), std::move(action)});
        stream.submitted++;
        stream.has_work.notify_one();
    }
    return end_of(stream);
}

void simulator::await(Mark mark)
{
    if (!is_reached(mark)) {
        wait_until(mark.stream->has_progressed, [&] { return is_reached(mark); });
    }
}

void simulator::drain(const Context &context)
{
    std::vector<Mark> ends;
    for (auto &[handle, stream] : state->streams) {
        if (stream->context == &context) {
            ends.push_back(end_of(*stream));
        }
    }
    for (const Mark &end : ends) {
        await(end);
    }
}

/* It never merely yields: beside a busy process, each yield would cost a whole time slice. */
void simulator::rest(unsigned idle_rounds)
{
    std::this_thread::sleep_for(std::chrono::microseconds(std::min(20 + 5 * idle_rounds, 1000U)));
}

Event &simulator::event_of(CUevent handle)
{
    return events[handle];
}

void simulator::record_event(CUevent handle, Stream &stream, bool timing_allowed)
{
    Event &event = events[handle];
    require(event.context == stream.context, INVALID_HANDLE);
    require(timing_allowed || !event.timed);
    Action stamp;
    std::shared_ptr<uint64_t> nanoseconds;
    if (event.timed && !stream.capture) {
        nanoseconds = std::make_shared<uint64_t>();
        stamp = [nanoseconds] { *nanoseconds = now_nanoseconds(); };
    }
    event.mark = submit(stream, stamp);
    event.nanoseconds = nanoseconds;
    event.capture = stream.capture;
    event.frontier = stream.frontier;
}

API cuStreamCreate(CUstream *handle, unsigned flags)
{
    return enter([&] {
        require(handle && flags <= CU_STREAM_NON_BLOCKING);
        *handle = reinterpret_cast<CUstream>(open_stream(current_context(), flags == CU_STREAM_DEFAULT).get());
    });
}

API cuStreamCreateWithPriority(CUstream *handle, unsigned flags, int)
{
    return cuStreamCreate(handle, flags);
}

API cuStreamDestroy_v2(CUstream handle)
{
    return enter([&] {
        require(handle > CU_STREAM_PER_THREAD, INVALID_HANDLE);
        close_stream(stream_of(handle).shared_from_this());
    });
}

API cuStreamSynchronize(CUstream handle)
{
    return enter([&] { await(observe(stream_of(handle))); });
}

API cuStreamQuery(CUstream handle)
{
    bool ready = true;
    CUresult result = enter([&] { ready = is_reached(observe(stream_of(handle))); });
    return ready ? result : CUDA_ERROR_NOT_READY;
}

API cuStreamGetId(CUstream handle, unsigned long long *id)
{
    return enter([&] { *id = stream_of(handle).id; });
}

API cuStreamGetCtx(CUstream handle, CUcontext *context)
{
    return enter([&] {
        const Stream &stream = stream_of(handle);
        require(!stream.capture || !is_invalid(*stream.capture), STREAM_CAPTURE_INVALIDATED);
        *context = reinterpret_cast<CUcontext>(stream.context);
    });
}

API cuStreamWaitEvent(CUstream handle, CUevent event_handle, unsigned flags)
{
    return enter([&] {
        Stream &stream = stream_of(handle);
        const Event &event = events[event_handle];
        require(flags <= CU_EVENT_WAIT_EXTERNAL);
        if (flags == CU_EVENT_WAIT_EXTERNAL) {
            capture_external(stream, event_handle);
        } else if (stream.capture || event.capture) {
            capture_wait(stream, event);
        } else {
            submit(stream, nullptr, {event.mark});
        }
    });
}

API cuLaunchHostFunc(CUstream handle, void (*function)(void *), void *argument)
{
    return enter([&] {
        require(function);
        submit(stream_of(handle), [=] {
            in_host_function = true;
            function(argument);
            in_host_function = false;
        });
    });
}

API cuEventCreate(CUevent *handle, unsigned flags)
{
    return enter([&] { events.add(handle, {&current_context(), !(flags & CU_EVENT_DISABLE_TIMING), {}, {}, {}, {}}); });
}

API cuEventDestroy_v2(CUevent handle)
{
    return enter([&] { events.remove(handle); });
}

API cuEventRecord(CUevent handle, CUstream stream)
{
    return enter([&] { record_event(handle, stream_of(stream), true); });
}

API cuEventQuery(CUevent handle)
{
    bool ready = true;
    CUresult result = enter([&] { ready = is_reached(observe(events[handle])); });
    return ready ? result : CUDA_ERROR_NOT_READY;
}

API cuEventSynchronize(CUevent handle)
{
    return enter([&] { await(observe(events[handle])); });
}

API cuEventElapsedTime(float *milliseconds, CUevent start_handle, CUevent end_handle)
{
    return enter([&] {
        const Event &start = events[start_handle];
        const Event &end = events[end_handle];
        require(start.nanoseconds && end.nanoseconds, INVALID_HANDLE);
        require(is_reached(start.mark) && is_reached(end.mark), NOT_READY);
        *milliseconds = static_cast<float>(static_cast<int64_t>(*end.nanoseconds - *start.nanoseconds)) / 1e6F;
    });
}
