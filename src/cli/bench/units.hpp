// Sizes as people write them.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace tutti::cli {

// The whole of `text` as a decimal number that is not negative.
std::optional<int> parse_natural(std::string_view text);

// Reads "4096", "4K", "4kB" or "4KiB"; also M, G and T. All are powers of 1024.
std::size_t parse_size(std::string_view text);

// In the largest unit that divides it, such as "32 KiB".
std::string format_size(std::size_t bytes);

}  // namespace tutti::cli
