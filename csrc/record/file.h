// An owned file descriptor, reading a file, and errno as an exception.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <string>
#include <system_error>
#include <utility>

namespace stepwatch {

template <class Result>
Result CheckErrno(Result result, const std::string& what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), what);
  return result;
}

class File {
 public:
  explicit File(int fd = -1) : fd_(fd) {}
  File(File&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  File& operator=(File&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~File() {
    if (fd_ >= 0) close(fd_);
  }

  int fd() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_;
};

// Up to `size` bytes from `offset` on.
inline std::string ReadPart(const std::filesystem::path& path, size_t offset, size_t size) {
  const std::string what = "read " + path.string();
  const File file(CheckErrno(open(path.c_str(), O_RDONLY | O_CLOEXEC), what));
  std::string bytes(size, '\0');
  size_t done = 0;
  while (
      const ssize_t count = CheckErrno(
          TEMP_FAILURE_RETRY(pread(file.fd(), &bytes[done], size - done, offset + done)), what)) {
    done += count;
  }
  bytes.resize(done);
  return bytes;
}

// Throws std::system_error, with EFBIG past the limit, and for anything but a regular file.
inline std::string ReadFile(const std::filesystem::path& path, uintmax_t largest_bytes) {
  const uintmax_t size = std::filesystem::file_size(path);
  if (size > largest_bytes) {
    throw std::system_error(EFBIG, std::generic_category(), "read " + path.string());
  }
  return ReadPart(path, 0, size);
}

}  // namespace stepwatch
