// The text behind ncclGetLastError. It is the process's, since a program may fail on one thread and ask on
// another.
#pragma once

#include <string_view>

#include "base/error.hpp"

namespace tutti::api {

void set_last_error(std::string_view text);

// Only in a catch block: the exception as an Error, whatever its type.
Error current_error();

// Only in a catch block: logs the exception as a failure of `function`, and makes it the last error.
Status report_current_error(const char* function) noexcept;

}  // namespace tutti::api
