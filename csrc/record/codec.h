// Turns the record's structs into little-endian bytes and back.
//
// A struct that lists its fields is length-prefixed, and fields that the bytes lack keep their
// defaults. So a later release may append fields and still read older records.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <variant>
#include <vector>

#define STEPWATCH_FIELDS(...)                     \
  auto Fields() { return std::tie(__VA_ARGS__); } \
  auto Fields() const { return std::tie(__VA_ARGS__); }

namespace stepwatch {

static_assert(std::endian::native == std::endian::little);

struct MalformedBytes : std::runtime_error {
  MalformedBytes() : std::runtime_error("malformed bytes") {}
};

template <class T>
concept HasFields = requires(T value) { value.Fields(); };
template <class T>
concept Plain = std::is_trivially_copyable_v<T> && !HasFields<T>;

class Encoder {
 public:
  explicit Encoder(std::string& out) : out_(out) {}

  template <Plain T>
  void Put(const T& value) {
    out_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  void Put(const std::string& text) {
    Put(static_cast<uint32_t>(text.size()));
    out_ += text;
  }
  template <class T>
  void Put(const std::vector<T>& items) {
    Put(static_cast<uint32_t>(items.size()));
    if constexpr (Plain<T>) {
      out_.append(reinterpret_cast<const char*>(items.data()), items.size() * sizeof(T));
    } else {
      for (const T& item : items) Put(item);
    }
  }
  template <class T>
  void Put(const std::optional<T>& value) {
    Put(value.has_value());
    if (value) Put(*value);
  }
  template <class... T>
  void Put(const std::variant<T...>& value) {
    Put(static_cast<uint8_t>(value.index()));
    std::visit([this](const auto& held) { Put(held); }, value);
  }
  template <HasFields T>
  void Put(const T& value) {
    const size_t length_at = out_.size();
    Put(uint32_t{0});
    std::apply([this](const auto&... field) { (Put(field), ...); }, value.Fields());
    const auto length = static_cast<uint32_t>(out_.size() - length_at - sizeof(uint32_t));
    std::memcpy(&out_[length_at], &length, sizeof length);
  }

 private:
  std::string& out_;
};

// Throws MalformedBytes rather than read past its input.
class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : rest_(bytes) {}

  bool done() const { return rest_.empty(); }

  template <class T>
  T Read() {
    T value{};
    Get(value);
    return value;
  }

 private:
  std::string_view Take(size_t size) {
    if (size > rest_.size()) throw MalformedBytes();
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  template <Plain T>
  void Get(T& value) {
    Take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
  }
  void Get(bool& value) { value = Read<uint8_t>() != 0; }
  void Get(std::string& text) { text = Take(Read<uint32_t>()); }
  template <class T>
  void Get(std::vector<T>& items) {
    const size_t count = Read<uint32_t>();
    if constexpr (Plain<T>) {
      const std::string_view bytes = Take(count * sizeof(T));
      items.resize(count);
      if (count > 0) std::memcpy(items.data(), bytes.data(), bytes.size());
    } else {
      for (size_t i = 0; i < count; ++i) items.push_back(Read<T>());
    }
  }
  template <class T>
  void Get(std::optional<T>& value) {
    if (Read<bool>()) Get(value.emplace());
  }
  template <class... T>
  void Get(std::variant<T...>& value) {
    const size_t wanted = Read<uint8_t>();
    if (wanted >= sizeof...(T)) throw MalformedBytes();
    size_t index = 0;
    ((index++ == wanted ? Get(value.template emplace<T>()) : void()), ...);
  }
  template <HasFields T>
  void Get(T& value) {
    Decoder body(Take(Read<uint32_t>()));
    std::apply([&body](auto&... field) { ((body.done() ? void() : body.Get(field)), ...); },
               value.Fields());
  }

  std::string_view rest_;
};

}  // namespace stepwatch
