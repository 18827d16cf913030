#include "transport/registration/net_regions.hpp"

#include <utility>

#include "base/fallback.hpp"

namespace tutti::transport {

NetRegions::NetRegions(Context context, Net& net, const RankActivity& rank, WindowRow* table)
    : context_(std::move(context)),
      net_(net),
      table_(table),
      registry_(context_.device, rank, *this, thread_, {.automatic_bytes = 0}) {}

NetRegions::~NetRegions() { thread_.stop(); }

void NetRegions::attach(Attachment attachment, std::function<void(bool)> done) {
  const UserBuffer bytes = attachment.region->bytes();
  const int rank = context_.mesh.rank();
  try {
    std::shared_ptr<void> key = net_.register_region(bytes);
    set_own_word(attachment.row, 0);
    keys_.emplace(attachment.serial, std::move(key));
    log::info(log::Subsystem::reg, "The NICs of rank {} can use {} bytes at {}", rank, bytes.size(),
              static_cast<const void*>(bytes.data()));
  } catch (const std::exception& error) {
    log::fallback("Rank {} stages a registered buffer on the network: {}", rank, error.what());
  }
  done(keys_.contains(attachment.serial));
}

void NetRegions::set_own_word(std::size_t row, std::uint64_t value) const {
  context_.device.copy_now(&table_[row][kernels::own_window_word(context_.mesh.rank())], &value,
                           sizeof value);
}

}  // namespace tutti::transport
