// Reads and writes, past the page cache where the file system allows that: it costs a tenth of the
// CPU, and evicts nothing that the job needs.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "record/file.h"

namespace stepwatch::checkpoint {

// Addresses, offsets and sizes are whole pages, and several threads may use one at once.
class OutputFile {
 public:
  // It must not exist yet.
  OutputFile(const std::filesystem::path& path, int64_t bytes);

  void Write(std::string_view bytes, int64_t offset) const;
  // A failure is final: the kernel forgets it, so a second try would seem to succeed.
  void Sync() const;

 private:
  std::string name_;
  File file_;
};

class InputFile {
 public:
  // Throws Damaged if it is missing or has another size.
  InputFile(const std::filesystem::path& path, int64_t bytes);

  void Read(char* to, int64_t bytes, int64_t offset) const;

 private:
  bool IsCached(int64_t bytes, int64_t offset) const;

  std::string name_;
  File buffered_;
  File direct_;
};

// These throw Damaged. `found` is empty for a file that is missing.
void CheckSize(const std::filesystem::path& path, int64_t bytes);
void CheckSize(const std::string& name, std::optional<int64_t> found, int64_t bytes);
std::string ReadWhole(const std::filesystem::path& path);
// `path` appears whole or not at all. The caller syncs the folder.
void Publish(std::string_view bytes, const std::filesystem::path& draft,
             const std::filesystem::path& path);

}  // namespace stepwatch::checkpoint
