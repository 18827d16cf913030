// `tutti doctor`: what this host has, what is wrong with it, and whether its links carry data.
#pragma once

namespace tutti::cli::doctor {

struct Options {
  bool json = false;
  double timeout = 30;  // seconds for each step of a trial
};

// Returns the exit status, which is 1 if there is a problem. Warnings do not count.
int examine(const Options& options);

}  // namespace tutti::cli::doctor
