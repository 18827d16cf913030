#pragma once

#include "kernels/program.hpp"

namespace tutti::cpu {

// Runs a launch on this thread. Its blocks take turns, each until it must wait.
void run(const kernels::Launch& launch);

}  // namespace tutti::cpu
