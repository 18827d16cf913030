// Reads the files that describe a machine.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace tutti::topology {

// Nothing, with the cause in errno, if the file is unreadable or too large for a description.
std::optional<std::string> read_file(const std::string& path);

// Sorted, and without hidden entries. Empty if the folder is unreadable.
std::vector<std::string> list_folder(const std::string& path);

}  // namespace tutti::topology
