// CUDA's graphs.
#include <utility>
#include <vector>

#include "backend/shared/vendor.hpp"

// CUDA 13 gave these calls an argument for the data of edges.
#if CUDART_VERSION >= 13000
#define NO_EDGE_DATA nullptr,
#else
#define NO_EDGE_DATA
#endif

namespace tutti::vendor {

Capture capture_of(Stream stream) {
  Capture capture;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamGetCaptureInfo(stream, &status, &capture.id, &capture.graph, &capture.last_nodes,
                                 NO_EDGE_DATA & capture.last_node_count),
        "use the stream");
  if (status == cudaStreamCaptureStatusInvalidated)
    fail(Status::invalid_usage, "the stream's capture has failed");
  return status == cudaStreamCaptureStatusActive ? capture : Capture{};
}

void hold(Graph graph, std::shared_ptr<void> owner) {
  auto held = std::make_unique<std::shared_ptr<void>>(std::move(owner));
  cudaUserObject_t object = nullptr;
  check(cudaUserObjectCreate(
            &object, held.get(), [](void* it) { delete static_cast<std::shared_ptr<void>*>(it); }, 1,
            cudaUserObjectNoDestructorSync),
        "tie a communicator to a graph");
  static_cast<void>(held.release());
  check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove),
        "tie a communicator to a graph");
}

bool wait_on_replay(Stream stream, Event event) {
  check(cudaStreamWaitEvent(stream, event, cudaEventWaitExternal), "make a graph wait for an event");
  return true;
}

// The node stays outside the capture, so that later work need not wait for it.
void record_on_replay(const Capture& capture, Event event, cudaGraphNode_t& node) {
  constexpr const char* kWhat = "make a graph record an event";
  if (node == nullptr) {
    return check(
        cudaGraphAddEventRecordNode(&node, capture.graph, capture.last_nodes, capture.last_node_count, event),
        kWhat);
  }
  std::size_t count = 0;
  check(cudaGraphNodeGetDependencies(node, nullptr, NO_EDGE_DATA & count), kWhat);
  std::vector<cudaGraphNode_t> earlier(count);
  check(cudaGraphNodeGetDependencies(node, earlier.data(), NO_EDGE_DATA & count), kWhat);
  for (cudaGraphNode_t& from : earlier)
    check(cudaGraphRemoveDependencies(capture.graph, &from, &node, NO_EDGE_DATA 1), kWhat);
  for (std::size_t i = 0; i < capture.last_node_count; ++i) {
    check(cudaGraphAddDependencies(capture.graph, capture.last_nodes + i, &node, NO_EDGE_DATA 1), kWhat);
  }
}

void upload(cudaGraphExec_t graph, Stream stream) { check(cudaGraphUpload(graph, stream), "upload a graph"); }

}  // namespace tutti::vendor
