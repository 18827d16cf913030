// Replaces operator new in this test program, so that a test can make one allocation fail.
#pragma once

namespace tutti::bootstrap {

// Lets `count` allocations succeed, on whichever threads, and fails the next.
void fail_allocation_after(int count);
// Ends that, and says whether the allocation was reached.
bool has_allocation_failed();

}  // namespace tutti::bootstrap
