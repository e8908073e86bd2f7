#include "record/chunks.h"

#include <cstring>
#include <optional>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "absl/strings/str_cat.h"

namespace stepwatch {
namespace {

constexpr std::string_view kFileMagic = "STEPWTCH";
constexpr std::string_view kChunkMagic = "\xc5SWC";

struct ChunkHeader {
  char magic[4];
  uint32_t size;
  uint64_t size_check;  // lets the search for the next chunk reject a false start at once
  uint64_t checksum;
};

std::string HeaderFor(uint32_t version) {
  std::string header(kFileMagic);
  Encoder(header).Put(version);
  Encoder(header).Put(~version);  // tells a newer version from a corrupt one
  return header;
}

// Returns the header's size, or 0 if it is damaged.
size_t CheckHeader(std::string_view file) {
  if (file.size() < FileHeader().size()) return 0;
  const auto version = Decoder(file.substr(kFileMagic.size())).Read<uint32_t>();
  if (!file.starts_with(HeaderFor(version))) return 0;
  if (version > kFormatVersion) {
    throw NewerFormat(absl::StrCat("has format version ", version, ", and this stepwatch reads ",
                                   "up to ", kFormatVersion, ": upgrade stepwatch to read it"));
  }
  return FileHeader().size();
}

std::optional<Chunk> Decode(const ChunkHeader& header, std::string_view body) {
  if (XXH3_64bits(body.data(), body.size()) != header.checksum) return std::nullopt;
  try {
    return Decoder(body).Read<Chunk>();
  } catch (const MalformedBytes&) {
    return std::nullopt;
  }
}

}  // namespace

std::string FileHeader() { return HeaderFor(kFormatVersion); }

void AppendChunk(const Chunk& chunk, std::string& out) {
  const size_t header_at = out.size();
  const size_t body_at = header_at + sizeof(ChunkHeader);
  out.resize(body_at);
  Encoder(out).Put(chunk);
  ChunkHeader header{};
  kChunkMagic.copy(header.magic, sizeof header.magic);
  header.size = static_cast<uint32_t>(out.size() - body_at);
  header.size_check = Mix(header.size);
  header.checksum = XXH3_64bits(&out[body_at], header.size);
  std::memcpy(&out[header_at], &header, sizeof header);
}

Damage ParseChunks(std::string_view file, const std::function<void(Chunk&&, bool)>& visit) {
  Damage damage;
  damage.cut_short = file.size() <= FileHeader().size();
  std::string_view rest = file.substr(CheckHeader(file));
  bool after_damage = false;
  const auto skip = [&](size_t size) {
    damage.corrupt_bytes += size;
    after_damage = true;
    rest.remove_prefix(size);
  };
  while (rest.size() >= sizeof(ChunkHeader)) {
    const auto header = Decoder(rest).Read<ChunkHeader>();
    if (!rest.starts_with(kChunkMagic) || header.size_check != Mix(header.size)) {
      skip(std::min(rest.find(kChunkMagic, 1), rest.size()));
      continue;
    }
    const size_t size = sizeof header + header.size;
    if (size > rest.size()) break;
    if (std::optional<Chunk> chunk = Decode(header, rest.substr(sizeof header, header.size))) {
      visit(std::move(*chunk), std::exchange(after_damage, false));
      rest.remove_prefix(size);
    } else {
      skip(size);
    }
  }
  damage.cut_short |= !rest.empty();
  return damage;
}

}  // namespace stepwatch
