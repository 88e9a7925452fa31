/* Stream capture, and graphs. A graph keeps the stream that each node came from as its lane, and lanes replay side by
 * side, because nodes on different branches may wait for each other through a peer. */
#include <numeric>

#include "state.h"

using namespace simulator;

namespace
{

struct Node {
    uint64_t lane;
    std::set<size_t> after; /* earlier nodes, unless it records */
    Action action;
    CUevent awaited = nullptr;  /* from outside the graph */
    CUevent recorded = nullptr; /* such a node is added, not captured: it may follow later ones, and stay unjoined */
};

using Graph = std::shared_ptr<const std::vector<Node>>;

struct Executable {
    Graph graph;
    Mark latest_launch;
};

} // namespace

struct simulator::Capture {
    uint64_t id;
    CUstreamCaptureMode mode;
    std::thread::id thread;
    const Stream *origin;
    std::vector<std::shared_ptr<Stream>> streams;
    std::vector<Node> nodes;
    bool invalid = false;
    std::vector<CUgraphNode> ends = {}; /* what cuStreamGetCaptureInfo last gave */
};

namespace
{

auto &captures = *new std::set<Capture *>; /* those under way */
auto &graphs = *new Handles<Graph>;
auto &executables = *new Handles<Executable>;
thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

Capture *capture_in(const Context &context, bool only_blocking_streams)
{
    for (Capture *capture : captures) {
        for (const auto &stream : capture->streams) {
            if (stream->context == &context && (stream->blocking || !only_blocking_streams)) {
                return capture;
            }
        }
    }
    return nullptr;
}

bool all_lead_to(const std::vector<Node> &nodes, std::set<size_t> reached)
{
    for (size_t i = nodes.size(); i-- > 0;) {
        if (nodes[i].recorded) {
            continue;
        }
        if (!reached.count(i)) {
            return false;
        }
        reached.insert(nodes[i].after.begin(), nodes[i].after.end());
    }
    return true;
}

/* Only a graph that is being captured can be read and edited. Its handle is its capture's id; a node's adds the index.
 */
constexpr unsigned index_bits = 24;

CUgraphNode handle_of(const Capture &capture, size_t index)
{
    return reinterpret_cast<CUgraphNode>(capture.id << index_bits | index); // NOLINT(performance-no-int-to-ptr)
}

Capture &capture_of(const void *handle)
{
    for (Capture *capture : captures) {
        if (capture->id == reinterpret_cast<uintptr_t>(handle) >> index_bits) {
            return *capture;
        }
    }
    throw INVALID_VALUE;
}

size_t index_of(CUgraph graph, CUgraphNode node)
{
    const size_t index = reinterpret_cast<uintptr_t>(node) ^ reinterpret_cast<uintptr_t>(graph);
    require(index < capture_of(graph).nodes.size());
    return index;
}

Node &node_of(CUgraphNode node)
{
    return capture_of(node).nodes.at(reinterpret_cast<uintptr_t>(node) % (1U << index_bits));
}

template <class Indexes> void list(const Capture &capture, const Indexes &indexes, CUgraphNode *nodes, size_t *count)
{
    *count = nodes ? std::min(*count, indexes.size()) : indexes.size();
    auto index = indexes.begin();
    for (size_t i = 0; nodes && i < *count; i++) {
        nodes[i] = handle_of(capture, *index++);
    }
}

void replay(const std::vector<Node> &nodes)
{
    std::mutex mutex;
    std::condition_variable progressed;
    std::vector<bool> done(nodes.size());
    auto run_lane = [&](uint64_t lane) {
        for (size_t i = 0; i < nodes.size(); i++) {
            if (nodes[i].lane != lane || nodes[i].recorded) {
                continue;
            }
            std::unique_lock<std::mutex> held(mutex);
            for (size_t earlier : nodes[i].after) {
                progressed.wait(held, [&] { return static_cast<bool>(done[earlier]); });
            }
            held.unlock();
            nodes[i].action();
            held.lock();
            done[i] = true;
            progressed.notify_all();
        }
    };
    if (nodes.empty()) {
        return;
    }
    std::set<uint64_t> lanes = {nodes[0].lane};
    std::vector<std::thread> threads;
    for (const Node &node : nodes) {
        if (lanes.insert(node.lane).second) {
            threads.emplace_back(run_lane, node.lane);
        }
    }
    run_lane(nodes[0].lane);
    for (std::thread &thread : threads) {
        thread.join();
    }
}

} // namespace

bool simulator::is_invalid(const Capture &capture)
{
    return capture.invalid;
}

void simulator::invalidate(Capture &capture, Error error)
{
    capture.invalid = true;
    throw error;
}

void simulator::capture_action(Stream &stream, Action action)
{
    Capture &capture = *stream.capture;
    require(!capture.invalid, STREAM_CAPTURE_INVALIDATED);
    if (action) {
        capture.nodes.push_back({stream.id, stream.frontier, std::move(action)});
        stream.frontier = {capture.nodes.size() - 1};
    }
}

void simulator::capture_external(Stream &stream, CUevent awaited)
{
    require(stream.capture != nullptr, ILLEGAL_STATE);
    capture_action(stream, [] {});
    stream.capture->nodes.back().awaited = awaited;
}

void simulator::capture_wait(Stream &stream, const Event &event)
{
    if (!event.capture) {
        if (event.mark.stream) {
            invalidate(*stream.capture, STREAM_CAPTURE_ISOLATION);
        }
        return;
    }
    Capture &capture = *event.capture;
    require(captures.count(&capture), CAPTURED_EVENT);
    require(!capture.invalid, STREAM_CAPTURE_INVALIDATED);
    if (&stream == stream.context->legacy.get()) {
        invalidate(capture, STREAM_CAPTURE_IMPLICIT);
    }
    if (!stream.capture) {
        stream.capture = event.capture;
        capture.streams.push_back(stream.shared_from_this());
    } else if (stream.capture != event.capture) {
        stream.capture->invalid = true;
        invalidate(capture, STREAM_CAPTURE_MERGE);
    }
    stream.frontier.insert(event.frontier.begin(), event.frontier.end());
}

void simulator::refuse_if_capturing(const Context &context, bool only_blocking_streams, Error error)
{
    if (Capture *capture = capture_in(context, only_blocking_streams)) {
        invalidate(*capture, error);
    }
}

void simulator::refuse_if_unsafe()
{
    for (Capture *capture : captures) {
        CUstreamCaptureMode strictest = std::max(thread_mode, capture->mode);
        bool mine = capture->thread == std::this_thread::get_id();
        if (strictest == CU_STREAM_CAPTURE_MODE_GLOBAL || (mine && strictest != CU_STREAM_CAPTURE_MODE_RELAXED)) {
            invalidate(*capture, STREAM_CAPTURE_UNSUPPORTED);
        }
    }
}

API cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    return enter([&] {
        require(mode && *mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
        std::swap(*mode, thread_mode);
    });
}

API cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode mode)
{
    return enter([&] {
        Stream &stream = stream_of(handle);
        require(&stream != stream.context->legacy.get(), STREAM_CAPTURE_UNSUPPORTED);
        require(!stream.capture, ILLEGAL_STATE);
        stream.capture = std::make_shared<Capture>(
            Capture{state->next_id++, mode, std::this_thread::get_id(), &stream, {stream.shared_from_this()}, {}});
        captures.insert(stream.capture.get());
    });
}

API cuStreamEndCapture(CUstream handle, CUgraph *graph)
{
    return enter([&] {
        Stream &origin = stream_of(handle);
        std::shared_ptr<Capture> capture = origin.capture;
        *graph = nullptr;
        require(capture != nullptr, ILLEGAL_STATE);
        if (capture->origin != &origin) {
            invalidate(*capture, STREAM_CAPTURE_UNMATCHED);
        }
        require(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->thread == std::this_thread::get_id(),
                STREAM_CAPTURE_WRONG_THREAD);
        bool joined = all_lead_to(capture->nodes, origin.frontier);
        for (const auto &stream : capture->streams) {
            stream->capture = nullptr;
            stream->frontier.clear();
        }
        capture->streams.clear();
        captures.erase(capture.get());
        require(!capture->invalid, STREAM_CAPTURE_INVALIDATED);
        require(joined, STREAM_CAPTURE_UNJOINED);
        graphs.add(graph, std::make_shared<const std::vector<Node>>(std::move(capture->nodes)));
    });
}

API cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                              const CUgraphNode **nodes, size_t *node_count)
{
    return enter([&] {
        const Stream &stream = stream_of(handle);
        require(&stream != stream.context->legacy.get() || !capture_in(*stream.context, true), STREAM_CAPTURE_IMPLICIT);
        if (!stream.capture) {
            *status = CU_STREAM_CAPTURE_STATUS_NONE;
            return;
        }
        *status = stream.capture->invalid ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
        if (id) {
            *id = stream.capture->id;
        }
        if (graph) {
            *graph = reinterpret_cast<CUgraph>(handle_of(*stream.capture, 0));
        }
        if (nodes && node_count) {
            *node_count = stream.frontier.size();
            stream.capture->ends.resize(*node_count);
            list(*stream.capture, stream.frontier, stream.capture->ends.data(), node_count);
            *nodes = stream.capture->ends.data();
        }
    });
}

API cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count)
{
    return enter([&] {
        std::vector<size_t> all(capture_of(graph).nodes.size());
        std::iota(all.begin(), all.end(), 0);
        list(capture_of(graph), all, nodes, count);
    });
}

API cuGraphNodeGetDependencies(CUgraphNode node, CUgraphNode *nodes, size_t *count)
{
    return enter([&] { list(capture_of(node), node_of(node).after, nodes, count); });
}

API cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType *type)
{
    return enter([&] { *type = node_of(node).recorded ? CU_GRAPH_NODE_TYPE_EVENT_RECORD : CU_GRAPH_NODE_TYPE_KERNEL; });
}

API cuGraphEventRecordNodeGetEvent(CUgraphNode node, CUevent *event)
{
    return enter([&] {
        *event = node_of(node).recorded;
        require(*event != nullptr);
    });
}

API cuGraphAddEventRecordNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count, CUevent event)
{
    return enter([&] {
        Capture &capture = capture_of(graph);
        Node added = {capture.origin->id, {}, nullptr, nullptr, event};
        for (size_t i = 0; i < count; i++) {
            added.after.insert(index_of(graph, after[i]));
        }
        *node = handle_of(capture, capture.nodes.size());
        capture.nodes.push_back(added);
    });
}

API cuGraphAddDependencies(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to, size_t count)
{
    return enter([&] {
        for (size_t i = 0; i < count; i++) {
            require(node_of(to[i]).recorded && !node_of(from[i]).recorded, NOT_SUPPORTED);
            require(node_of(to[i]).after.insert(index_of(graph, from[i])).second);
        }
    });
}

API cuGraphRemoveDependencies(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to, size_t count)
{
    return enter([&] {
        for (size_t i = 0; i < count; i++) {
            require(node_of(to[i]).after.erase(index_of(graph, from[i])));
        }
    });
}

API cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status)
{
    return cuStreamGetCaptureInfo_v2(handle, status, nullptr, nullptr, nullptr, nullptr);
}

API cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long)
{
    return enter([&] {
        current_context();
        executables.add(executable, {graphs[graph], {}});
    });
}

API cuGraphLaunch(CUgraphExec handle, CUstream stream_handle)
{
    return enter([&] {
        Executable &executable = executables[handle];
        Stream &stream = stream_of(stream_handle);
        if (stream.capture) {
            invalidate(*stream.capture, STREAM_CAPTURE_UNSUPPORTED);
        }
        /* Coarser than CUDA: the whole replay waits for its external events, and records them when it ends. */
        std::vector<Mark> after = {executable.latest_launch};
        for (const Node &node : *executable.graph) {
            if (node.awaited) {
                after.push_back(event_of(node.awaited).mark);
            }
        }
        executable.latest_launch = submit(stream, [graph = executable.graph] { replay(*graph); }, after);
        for (const Node &node : *executable.graph) {
            if (node.recorded) {
                event_of(node.recorded).mark = executable.latest_launch;
            }
        }
    });
}

API cuGraphExecDestroy(CUgraphExec handle)
{
    return enter([&] { executables.remove(handle); });
}

API cuGraphDestroy(CUgraph handle)
{
    return enter([&] { graphs.remove(handle); });
}
