#include "cli/bench/board.hpp"

#include <sys/mman.h>
#include <sys/stat.h>

#include <new>

namespace tutti::cli {
namespace {

Descriptor create_file() {
  Descriptor file(::memfd_create("tutti-bench", 0));  // NOLINT(android-cloexec-memfd-create): inherited
  if (!file || ::ftruncate(file.get(), sizeof(Board)) != 0) fail_errno("cannot make shared memory");
  return file;
}

Board* map(const Descriptor& file) {
  struct stat facts {};
  if (::fstat(file.get(), &facts) != 0 || facts.st_size != sizeof(Board)) {
    fail(Status::invalid_usage, "descriptor {} does not come from this version of tutti bench", file.get());
  }
  void* address = ::mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (address == MAP_FAILED) fail_errno("cannot map shared memory");
  return static_cast<Board*>(address);
}

}  // namespace

SharedBoard::SharedBoard() : SharedBoard(create_file()) { new (board_) Board; }

SharedBoard::SharedBoard(Descriptor inherited) : file_(std::move(inherited)), board_(map(file_)) {}

SharedBoard::~SharedBoard() { ::munmap(board_, sizeof(Board)); }

}  // namespace tutti::cli
