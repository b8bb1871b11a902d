// The driver's calls for streams, events and graphs.
#include <chrono>
#include <memory>
#include <thread>

#include "gpu.h"

using namespace emulator;
using Clock = std::chrono::steady_clock;

struct CUevent_st {
  CUstream stream = nullptr;
  size_t count = 0;
  // When a stream last reached it. Null if it was made without timing.
  std::shared_ptr<std::optional<Clock::time_point>> time;
};

struct CUgraph_st {
  std::vector<Node> nodes;
};

struct CUgraphExec_st {
  std::vector<Node> nodes;
  size_t bytes;
  CUcontext gpu;
};

namespace {

// What NVIDIA's CCCL budgets for a node of an instantiated graph.
constexpr size_t NODE_BYTES = 10240;

}  // namespace

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  return on(__func__, nullptr, [&](Lock&) {
    *stream = current->streams.emplace_back(new CUstream_st);
    (*stream)->gpu = current;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return on(__func__, stream, [&](Lock& lock) {
    if (stream->captured) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    current->ledger.note_wait(stream);
    return stream->run_until(stream->queued, lock);
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return on(__func__, stream, [&](Lock& lock) {
    const CUresult result = stream->run_until(stream->queued, lock);
    std::erase(current->streams, stream);
    delete stream;
    return result;
  });
}

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback callback, void* data,
                             unsigned /*flags*/) {
  callback(stream, cuStreamSynchronize(stream), data);
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  *event = new CUevent_st;
  if ((flags & CU_EVENT_DISABLE_TIMING) == 0) {
    (*event)->time = std::make_shared<std::optional<Clock::time_point>>();
  }
  return enter(__func__);
}

CUresult cuEventDestroy(CUevent event) {
  delete event;
  return enter(__func__);
}

// In a capture, only an external event becomes a node that the host can read.
CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
  return on(__func__, stream, [&](Lock&) {
    const bool is_external = flags == CU_EVENT_RECORD_EXTERNAL;
    if (is_external != stream->captured.has_value()) return CUDA_ERROR_ILLEGAL_STATE;
    if (event->time) stream->push({[time = event->time](Lock&) { *time = Clock::now(); }});
    event->stream = stream;
    event->count = stream->queued;
    return CUDA_SUCCESS;
  });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return cuEventRecordWithFlags(event, stream, CU_EVENT_RECORD_DEFAULT);
}

CUresult cuEventSynchronize(CUevent event) {
  return on(__func__, event->stream, [&](Lock& lock) {
    current->ledger.note_wait(event->stream);
    return event->stream ? event->stream->run_until(event->count, lock) : CUDA_SUCCESS;
  });
}

CUresult cuEventQuery(CUevent event) {
  Lock lock(everything);
  return event->stream ? event->stream->run_until(event->count, lock) : CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return on(__func__, nullptr, [&](Lock&) {
    if (!start->time || !end->time) return CUDA_ERROR_INVALID_HANDLE;
    if (!*start->time || !*end->time) return CUDA_ERROR_NOT_READY;
    *milliseconds = std::chrono::duration<float, std::milli>(**end->time - **start->time).count();
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  const auto follow = [other = event->stream, count = event->count](Lock& lock) {
    if (other) other->run_until(count, lock);
  };
  return on(__func__, stream, [&](Lock&) { return stream->push({follow}); });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  return on(__func__, stream, [&](Lock&) {
    if (stream->captured) return CUDA_ERROR_ILLEGAL_STATE;
    stream->captured.emplace();
    ++stream->captures;
    Ledger::note_event(*current, "capture");
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return on(__func__, stream, [&](Lock&) {
    if (!stream->captured) return CUDA_ERROR_ILLEGAL_STATE;
    *graph = new CUgraph_st{std::move(*stream->captured)};
    stream->captured.reset();
    return CUDA_SUCCESS;
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* ready, CUgraph graph,
                                     unsigned long long /*flags*/) {
  return on(__func__, nullptr, [&](Lock&) {
    if (const CUresult failure = current->block("instantiating a graph")) return failure;
    if (!current->charge(NODE_BYTES * graph->nodes.size())) return CUDA_ERROR_OUT_OF_MEMORY;
    *ready = new CUgraphExec_st{graph->nodes, NODE_BYTES * graph->nodes.size(), current};
    // Nothing could tell whether these ran, and the host's own time would be lost among them.
    if (execution() == Execution::None && text_setting("EMULATED_LEDGER").empty()) {
      (*ready)->nodes.clear();
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuGraphUpload(CUgraphExec /*graph*/, CUstream stream) {
  return on(__func__, stream, [](Lock&) { return current->block("uploading a graph"); });
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  static const std::chrono::milliseconds pause(setting("EMULATED_GRAPH_MS", 0));
  std::this_thread::sleep_for(pause);
  return on(__func__, stream, [&](Lock&) {
    current->ledger.graph_stream = stream;
    stream->push({[=](Lock&) { stream->gpu->ledger.runs_graph = true; }});
    for (const Node& node : graph->nodes) stream->push(node);
    stream->push({[=](Lock&) { stream->gpu->ledger.runs_graph = false; }});
    return stream->gpu->failure;
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  delete graph;
  return enter(__func__);
}

CUresult cuGraphExecDestroy(CUgraphExec graph) {
  const Lock lock(everything);
  graph->gpu->free_bytes += graph->bytes;
  delete graph;
  progress.notify_all();
  return CUDA_SUCCESS;
}
