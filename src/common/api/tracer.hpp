// Lets a profiler show each call of the API as a range.
#pragma once

namespace tutti::api {

struct Tracer {
  void (*begin)(const char* name);
  void (*end)();
};

// Only while the library loads.
void set_tracer(const Tracer* tracer);

}  // namespace tutti::api
