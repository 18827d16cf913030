// Copies of an exception share its text through a count inside the C++ runtime, which race detectors cannot
// see. An error that is kept for other threads is handed out with a text of its own.
#pragma once

#include "base/error.hpp"

namespace tutti {

inline Error unshared(const Error& error) { return {error.status(), error.what()}; }

}  // namespace tutti
