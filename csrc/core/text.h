// Reading a caller's text: of a plan, or of an epilogue.
#pragma once

#include <algorithm>
#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace tgemm {

// What stands before and after the first `separator`.
inline std::pair<std::string_view, std::optional<std::string_view>> cut(std::string_view text, char separator) {
  const size_t at = text.find(separator);
  if (at == std::string_view::npos) return {text, std::nullopt};
  return {text.substr(0, at), text.substr(at + 1)};
}

// Nothing unless all of the text is one number.
template <class Number>
std::optional<Number> number_in(std::string_view text) {
  Number number{};
  const char* const end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, number);
  return result.ec == std::errc() && result.ptr == end ? std::optional(number) : std::nullopt;
}

// Its start, for a message. The cut may fall inside a character, and the message must stay valid text.
inline std::string printable(std::string_view text) {
  constexpr size_t kMaxQuoted = 120;
  std::string quoted(text.substr(0, kMaxQuoted));
  std::replace_if(
      quoted.begin(), quoted.end(), [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  return quoted;
}

}  // namespace tgemm
