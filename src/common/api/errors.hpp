// Turns exceptions into codes and texts.
#pragma once

#include "base/error.hpp"

namespace tutti::api {

// Only in a catch block: the exception as an Error, whatever its type.
Error current_error();

// Only in a catch block: logs the exception as a failure of `function`, and makes it the last error.
Status report_current_error(const char* function) noexcept;

}  // namespace tutti::api
