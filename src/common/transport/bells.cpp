#include "transport/bells.hpp"

#include <utility>

namespace tutti::transport {

Bells::Bells(bootstrap::Mesh& mesh, gpu::Device& device) : rank_(mesh.rank()) {
  const std::size_t bytes = mesh.size() * sizeof(kernels::Mailbox::Signal);
  if (rank_ == 0) {
    memory_ = memory::SharedHostMemory::create(device, bytes, "the bells that streams wait on");
    for (int peer = 1; peer < mesh.size(); ++peer) {
      bootstrap::Message message;
      message.descriptors.push_back(memory_.descriptor().duplicate());
      mesh.send(peer, bootstrap::Topic::arena, std::move(message));
    }
    mesh.flush();
  } else {
    bootstrap::Message message = mesh.receive(0, bootstrap::Topic::arena);
    if (message.descriptors.empty()) fail(Status::remote_error, "rank 0 sent no memory for the bells");
    memory_ = memory::SharedHostMemory::open(device, std::move(message.descriptors.front()), bytes);
  }
  memory_.drop_descriptor();
}

void Bells::ring(int rank) const {
  auto* bells = reinterpret_cast<kernels::Mailbox::Signal*>(memory_.host());
  // Pairs with the stream's wait.
  if (bells != nullptr) __atomic_store_n(&bells[rank].word, 1, __ATOMIC_RELEASE);
}

}  // namespace tutti::transport
