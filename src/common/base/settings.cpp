#include "base/settings.hpp"

namespace tutti {

Settings Settings::read() { return {}; }

}  // namespace tutti
