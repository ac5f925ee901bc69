#include "core/platform/mapped_file.h"

#include <sys/mman.h>

#include <cerrno>
#include <system_error>

#include "core/error.h"
#include "core/platform/files.h"

namespace firstdiff {

MappedFile::MappedFile(const std::filesystem::path& path) {
  const platform::InputFile file(path);
  if (file.size() == 0) return;
  data_ = mmap(nullptr, file.size(), PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (data_ == MAP_FAILED) throw InputError(path, "cannot map: " + std::generic_category().message(errno));
  size_ = file.size();
}

MappedFile::~MappedFile() {
  if (size_ > 0) munmap(data_, size_);
}

}  // namespace firstdiff
