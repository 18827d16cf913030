// Where the program and the libraries that came with it are.
#pragma once

#include <string>

namespace tutti::cli {

std::string program_path();

// The folder of the drop-ins, found from the program so that a build or an installation can be moved.
std::string drop_in_folder();
// The drop-in through which the commands time Tutti.
std::string measured_library();

}  // namespace tutti::cli
