#include "checkpoint/files.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <span>
#include <vector>

#include "absl/strings/str_cat.h"
#include "checkpoint/manifest.h"

namespace stepwatch::checkpoint {
namespace {

namespace fs = std::filesystem;

File Open(const fs::path& path, int flags) {
  return File(CheckErrno(open(path.c_str(), flags | O_CLOEXEC, 0666), "open " + path.string()));
}

bool IsDirect(const File& file) { return (fcntl(file.fd(), F_GETFL) & O_DIRECT) != 0; }

// Moves all the bytes, or as many as the file has. Some file systems take the flag for direct I/O
// and refuse the transfers.
template <class Byte>
int64_t Transfer(auto call, const File& file, std::span<Byte> data, int64_t offset,
                 const std::string& what) {
  const int64_t bytes = std::ssize(data);
  int64_t done = 0;
  bool tried_buffered = false;
  while (done < bytes) {
    const ssize_t count = call(file.fd(), &data[done], bytes - done, offset + done);
    if (count == 0) break;
    if (count < 0 && errno == EINVAL && !std::exchange(tried_buffered, true)) {
      fcntl(file.fd(), F_SETFL, 0);
    } else if (count > 0 || errno != EINTR) {
      done += CheckErrno(count, what);
    }
  }
  return done;
}

void WriteAll(const File& file, std::string_view bytes, int64_t offset, const std::string& name) {
  const std::string what = "write " + name;
  if (Transfer(pwrite, file, std::span(bytes), offset, what) < std::ssize(bytes)) {
    throw std::system_error(EIO, std::generic_category(), what);
  }
}

// For calls that a file system need not support.
void CheckStorage(int result, const std::string& what) {
  if (result != 0 && (errno == EIO || errno == ENOSPC || errno == EDQUOT || errno == EFBIG)) {
    CheckErrno(result, what);
  }
}

}  // namespace

OutputFile::OutputFile(const fs::path& path, int64_t bytes)
    : name_(path), file_(Open(path, O_WRONLY | O_CREAT | O_EXCL)) {
  fcntl(file_.fd(), F_SETFL, O_DIRECT);
  CheckStorage(fallocate(file_.fd(), 0, 0, bytes), "make room for " + name_);
}

void OutputFile::Write(std::string_view bytes, int64_t offset) const {
  WriteAll(file_, bytes, offset, name_);
  if (IsDirect(file_)) return;
  // Or the whole file would wait in memory for one long, silent sync.
  constexpr unsigned kAndWait =
      SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
  CheckStorage(sync_file_range(file_.fd(), offset, std::ssize(bytes), kAndWait), "write " + name_);
  posix_fadvise(file_.fd(), offset, std::ssize(bytes), POSIX_FADV_DONTNEED);
}

void OutputFile::Sync() const { CheckErrno(fdatasync(file_.fd()), "sync " + name_); }

InputFile::InputFile(const fs::path& path, int64_t bytes) : name_(path.filename()) {
  CheckSize(path, bytes);
  buffered_ = Open(path, O_RDONLY);
  direct_ = Open(path, O_RDONLY);
  fcntl(direct_.fd(), F_SETFL, O_DIRECT);
}

bool InputFile::IsCached(int64_t bytes, int64_t offset) const {
  void* mapping = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, buffered_.fd(), offset);
  if (mapping == MAP_FAILED) return false;
  std::vector<unsigned char> resident(bytes / kPageBytes);
  mincore(mapping, bytes, resident.data());
  munmap(mapping, bytes);
  return std::ranges::all_of(resident, [](unsigned char page) { return (page & 1) != 0; });
}

void InputFile::Read(char* to, int64_t bytes, int64_t offset) const {
  const File& file = IsCached(bytes, offset) ? buffered_ : direct_;
  try {
    if (Transfer(pread, file, std::span(to, bytes), offset, "read " + name_) == bytes) return;
  } catch (const std::system_error& error) {
    if (error.code().value() == EIO) throw Damaged(error.what());
    throw;
  }
  throw Damaged(name_ + " is cut short");
}

void CheckSize(const fs::path& path, int64_t bytes) {
  std::optional<int64_t> found;
  if (fs::exists(path)) found = static_cast<int64_t>(fs::file_size(path));
  CheckSize(path.filename(), found, bytes);
}

void CheckSize(const std::string& name, std::optional<int64_t> found, int64_t bytes) {
  if (!found) throw Damaged(name + " is missing");
  if (*found == bytes) return;
  throw Damaged(absl::StrCat(name, *found < bytes ? " is cut short" : " has grown", ": it has ",
                             *found, " bytes, not ", bytes));
}

std::string ReadWhole(const fs::path& path) {
  constexpr uintmax_t kLargestBytes = uintmax_t{16} << 30;
  const std::string name = path.filename();
  if (!fs::exists(path)) throw Damaged(name + " is missing");
  if (fs::file_size(path) > kLargestBytes) throw Damaged(name + " is larger than 16 GB");
  std::string bytes(fs::file_size(path), '\0');
  bytes.resize(Transfer(pread, Open(path, O_RDONLY), std::span(bytes), 0, "read " + name));
  return bytes;
}

void Publish(std::string_view bytes, const fs::path& draft, const fs::path& path) {
  const File file = Open(draft, O_WRONLY | O_CREAT | O_EXCL);
  WriteAll(file, bytes, 0, draft);
  CheckErrno(fdatasync(file.fd()), "sync " + draft.string());
  fs::rename(draft, path);
}

}  // namespace stepwatch::checkpoint
