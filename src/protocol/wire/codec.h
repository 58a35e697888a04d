// Encodes and decodes frames and their fields. docs/reference/formats.md has the specification.
//
// A message lists its fields once, with TIFFIN_FIELDS, for both directions. A decoded string_view
// points into the frame.
#pragma once

#include <algorithm>
#include <bit>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace tiffin::wire {

static_assert(std::endian::native == std::endian::little);

inline constexpr std::size_t kMaxListItems = 4096;
inline constexpr std::size_t kMaxBodyBytes = std::size_t{16} << 20U;

enum class Type : std::uint32_t;

struct FrameHeader {
  std::uint32_t body_bytes;
  Type type;
  std::uint64_t id;  // Chosen by the client, and repeated in the reply.
};
static_assert(sizeof(FrameHeader) == 16);

struct Frame {
  Type type;
  std::uint64_t id;
  std::string_view body;
};

template <class T>
concept Scalar = std::is_integral_v<T> || std::is_enum_v<T>;

class Encoder {
 public:
  explicit Encoder(std::string& out) : out_(out) {}

  // Appending each field to the string would cost a call. So the string is extended in large steps,
  // and cut to its size when the outermost message ends.
  template <class... Fields>
  void operator()(const Fields&... fields) {
    if (depth_++ == 0) size_ = out_.size();
    (put(fields), ...);
    if (--depth_ == 0) out_.resize(size_);
  }

 private:
  char* extend(std::size_t bytes) {
    constexpr std::size_t kStepBytes = 512;
    if (size_ + bytes > out_.size()) out_.resize(size_ + bytes + std::min(size_, kStepBytes));
    size_ += bytes;
    return out_.data() + size_ - bytes;
  }

  template <Scalar T>
  void put(const T& value) {
    std::memcpy(extend(sizeof value), &value, sizeof value);
  }

  void put(std::string_view text) {
    put(static_cast<std::uint32_t>(text.size()));
    text.copy(extend(text.size()), text.size());
  }

  template <class T>
  void put(const std::vector<T>& items) {
    put(static_cast<std::uint32_t>(items.size()));
    for (const T& item : items) put(item);
  }

  template <class T>
    requires requires(const T& message, Encoder& self) { T::fields(message, self); }
  void put(const T& message) {
    T::fields(message, *this);
  }

  std::string& out_;
  std::size_t size_ = 0;
  unsigned depth_ = 0;
};

// Each enum on the wire needs an overload of wire_limit(), which returns its largest value.
class Decoder {
 public:
  explicit Decoder(std::string_view in) : in_(in) {}

  template <class... Fields>
  void operator()(Fields&... fields) {
    (get(fields), ...);
  }

  bool ok() const { return ok_; }

 private:
  std::string_view consume(std::size_t bytes) {
    ok_ = ok_ && bytes <= in_.size();
    if (!ok_) return {};
    const std::string_view consumed = in_.substr(0, bytes);
    in_.remove_prefix(bytes);
    return consumed;
  }

  template <std::integral T>
  void get(T& value) {
    const std::string_view bytes = consume(sizeof value);
    if (ok_) std::memcpy(&value, bytes.data(), bytes.size());
  }

  void get(bool& value) {
    std::uint8_t byte = 0;
    get(byte);
    value = byte != 0;
  }

  template <class T>
    requires std::is_enum_v<T>
  void get(T& value) {
    std::underlying_type_t<T> number{};
    get(number);
    value = static_cast<T>(number);
    ok_ = ok_ && value <= wire_limit(value, *this);
  }

  void get(std::string_view& text) {
    std::uint32_t size = 0;
    get(size);
    text = consume(size);
  }

  void get(std::string& text) {
    std::string_view borrowed;
    get(borrowed);
    text = borrowed;
  }

  template <class T>
  void get(std::vector<T>& items) {
    std::uint32_t count = 0;
    get(count);
    ok_ = ok_ && count <= kMaxListItems;
    if (!ok_) return;
    items.resize(count);
    for (T& item : items) get(item);
  }

  template <class T>
    requires requires(T& message, Decoder& self) { T::fields(message, self); }
  void get(T& message) {
    T::fields(message, *this);
  }

  std::string_view in_;
  bool ok_ = true;
};

template <class Message>
void append_frame(std::string& out, std::uint64_t id, const Message& message) {
  const std::size_t start = out.size();
  out.resize(start + sizeof(FrameHeader));
  Encoder encoder(out);
  encoder(message);
  const auto body_bytes = static_cast<std::uint32_t>(out.size() - start - sizeof(FrameHeader));
  const FrameHeader header{body_bytes, Message::kType, id};
  std::memcpy(&out[start], &header, sizeof header);
}

template <class Message>
std::string encode_frame(std::uint64_t id, const Message& message) {
  std::string frame;
  append_frame(frame, id, message);
  return frame;
}

// Ignores bytes after the last field, so the version can be read from the start of any greeting.
template <class Message>
std::optional<Message> decode(std::string_view body) {
  Message message{};
  Decoder decoder(body);
  decoder(message);
  if (!decoder.ok()) return std::nullopt;
  return message;
}

}  // namespace tiffin::wire
