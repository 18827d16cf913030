// The driver's streams, events and graphs.
#include <algorithm>

#include "simulator/core/address_space.hpp"
#include "simulator/core/capture.hpp"
#include "simulator/core/work.hpp"
#include "simulator/cuda/context.hpp"

using namespace tutti::simulator;

// The entry points of CUDA 12.0, to which newer headers no longer bind these names.
#pragma GCC visibility push(default)
CUresult event_elapsed_time(float* milliseconds, CUevent start, CUevent end) __asm__("cuEventElapsedTime");
CUresult stream_capture_info(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, Graph** graph,
                             Node* const** last_nodes,
                             std::size_t* count) __asm__("cuStreamGetCaptureInfo_v2");
CUresult node_dependencies(const Node* node, Node** nodes,
                           std::size_t* count) __asm__("cuGraphNodeGetDependencies");
CUresult add_dependencies(CUgraph graph, Node* const* from, Node* const* to,
                          std::size_t count) __asm__("cuGraphAddDependencies");
CUresult remove_dependencies(CUgraph graph, Node* const* from, Node* const* to,
                             std::size_t count) __asm__("cuGraphRemoveDependencies");
#pragma GCC visibility pop

namespace {

Event& event_of(CUevent handle) {
  require(handle != nullptr, Code::invalid_handle);
  return *reinterpret_cast<Event*>(handle);
}

Graph& graph_of(CUgraph handle) { return *reinterpret_cast<Graph*>(handle); }

}  // namespace

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return driver_call([&] {
    *stream = reinterpret_cast<CUstream>(current_device().create_stream(flags != CU_STREAM_NON_BLOCKING));
  });
}

CUresult cuStreamDestroy(CUstream handle) {
  return driver_call([&] {
    Stream& stream = live_stream(handle);
    device(stream.gpu).destroy_stream(&stream);
  });
}

CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  return driver_call([&] { *id = stream_of(stream).number; });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return driver_call([&] { synchronize(stream_of(stream)); });
}

CUresult cuStreamQuery(CUstream stream) {
  return driver_call([&] { require(is_idle(stream_of(stream)), Code::not_ready); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return driver_call([&] { wait_for(event_of(event), stream_of(stream), flags == CU_EVENT_WAIT_EXTERNAL); });
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr word, cuuint32_t value, unsigned /*flags*/) {
  return driver_call([&] { write_value(pointer_to(word), value, current_stream(stream)); });
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr word, cuuint32_t value, unsigned flags) {
  return driver_call([&] {
    require(flags == CU_STREAM_WAIT_VALUE_EQ, Code::not_supported);
    wait_for_value(pointer_to(word), value, current_stream(stream));
  });
}

CUresult cuStreamBatchMemOp(CUstream stream, unsigned count, CUstreamBatchMemOpParams* batch,
                            unsigned flags) {
  CUresult result = flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  for (unsigned index = 0; index < count && result == CUDA_SUCCESS; ++index) {
    const auto& write = batch[index].writeValue;
    const auto& wait = batch[index].waitValue;
    if (batch[index].operation == CU_STREAM_MEM_OP_WRITE_VALUE_32) {
      result = cuStreamWriteValue32(stream, write.address, write.value, write.flags);
    } else if (batch[index].operation == CU_STREAM_MEM_OP_WAIT_VALUE_32) {
      result = cuStreamWaitValue32(stream, wait.address, wait.value, wait.flags);
    } else {
      result = CUDA_ERROR_NOT_SUPPORTED;
    }
  }
  return result;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  return driver_call([&] { call_host(function, argument, current_stream(stream)); });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return driver_call([&] {
    *event = reinterpret_cast<CUevent>(
        create_event(current_device().gpu(), (flags & CU_EVENT_DISABLE_TIMING) == 0));
  });
}

CUresult cuEventDestroy(CUevent event) {
  return driver_call([&] { delete &event_of(event); });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return driver_call([&] { record(*event_of(event), stream_of(stream)); });
}

CUresult cuEventQuery(CUevent event) {
  return driver_call([&] { require(is_reached(*event_of(event)), Code::not_ready); });
}

CUresult event_elapsed_time(float* milliseconds, CUevent start, CUevent end) {
  return driver_call([&] { *milliseconds = milliseconds_between(*event_of(start), *event_of(end)); });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return driver_call([&] { begin_capture(stream_of(stream), static_cast<CaptureMode>(mode)); });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  *graph = nullptr;
  return driver_call([&] { *graph = reinterpret_cast<CUgraph>(end_capture(stream_of(stream))); });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return driver_call([&] {
    *mode = static_cast<CUstreamCaptureMode>(exchange_capture_mode(static_cast<CaptureMode>(*mode)));
  });
}

CUresult stream_capture_info(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, Graph** graph,
                             Node* const** last_nodes, std::size_t* count) {
  return driver_call([&] {
    const CaptureInfo info = capture_info(stream_of(stream));
    *status = static_cast<CUstreamCaptureStatus>(info.status);
    if (info.status != CaptureStatus::active) return;
    if (id != nullptr) *id = info.id;
    if (graph != nullptr) *graph = info.graph;
    if (last_nodes != nullptr) *last_nodes = info.last_nodes->data();
    if (count != nullptr) *count = info.last_nodes->size();
  });
}

CUresult cuGraphAddBatchMemOpNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                                  std::size_t count, const CUDA_BATCH_MEM_OP_NODE_PARAMS* params) {
  return driver_call([&] {
    require(params->ctx != nullptr, Code::invalid_value);
    require(params->count == 1 && params->paramArray->operation == CU_STREAM_MEM_OP_WRITE_VALUE_32,
            Code::not_supported);
    const auto& write = params->paramArray->writeValue;
    const auto store = [word = reinterpret_cast<std::uint32_t*>(pointer_to(write.address)),
                        value = write.value] { std::atomic_ref(*word).store(value); };
    const auto* first = reinterpret_cast<Node* const*>(after);
    *node = reinterpret_cast<CUgraphNode>(
        add_node(graph_of(graph), {.operation = store, .after = {first, first + count}}));
  });
}

CUresult cuGraphAddEventRecordNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                                   std::size_t count, CUevent event) {
  return driver_call([&] {
    const auto* first = reinterpret_cast<Node* const*>(after);
    *node = reinterpret_cast<CUgraphNode>(
        add_node(graph_of(graph), {.recorded = event_of(event), .after = {first, first + count}}));
  });
}

CUresult node_dependencies(const Node* node, Node** nodes, std::size_t* count) {
  return driver_call([&] {
    *count = nodes == nullptr ? node->after.size() : std::min(*count, node->after.size());
    if (nodes != nullptr) std::copy_n(node->after.begin(), *count, nodes);
  });
}

CUresult add_dependencies(CUgraph /*graph*/, Node* const* from, Node* const* to, std::size_t count) {
  return driver_call([&] {
    for (std::size_t i = 0; i < count; ++i) {
      require(std::ranges::count(to[i]->after, from[i]) == 0, Code::invalid_value);
      to[i]->after.push_back(from[i]);
    }
  });
}

CUresult remove_dependencies(CUgraph /*graph*/, Node* const* from, Node* const* to, std::size_t count) {
  return driver_call([&] {
    for (std::size_t i = 0; i < count; ++i)
      require(std::erase(to[i]->after, from[i]) == 1, Code::invalid_value);
  });
}

CUresult cuUserObjectCreate(CUuserObject* object, void* argument, CUhostFn destroy, unsigned references,
                            unsigned /*flags*/) {
  return driver_call([&] {
    require(references == 1, Code::not_supported);
    *object = reinterpret_cast<CUuserObject>(new std::shared_ptr(make_user_object(argument, destroy)));
  });
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned references, unsigned flags) {
  return driver_call([&] {
    require(references == 1 && flags == CU_GRAPH_USER_OBJECT_MOVE, Code::not_supported);
    const std::unique_ptr<std::shared_ptr<void>> moved(reinterpret_cast<std::shared_ptr<void>*>(object));
    graph_of(graph).objects.push_back(*moved);
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return driver_call([&] { delete &graph_of(graph); });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long /*flags*/) {
  return driver_call(
      [&] { *executable = reinterpret_cast<CUgraphExec>(new ExecutableGraph(graph_of(graph))); });
}

CUresult cuGraphUpload(CUgraphExec /*executable*/, CUstream stream) {
  return driver_call([&] { current_stream(stream); });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return driver_call([&] { reinterpret_cast<ExecutableGraph*>(executable)->launch(current_stream(stream)); });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return driver_call([&] { delete reinterpret_cast<ExecutableGraph*>(executable); });
}
