// Errors and warnings. Each begins with "tgemm: ".
#pragma once

#include <cstdio>
#include <sstream>
#include <stdexcept>
#include <string>

namespace tgemm {

template <class... Words>
std::string str(const Words&... words) {
  std::ostringstream text;
  (text << ... << words);
  return text.str();
}

template <class... Words>
[[noreturn]] void fail(const Words&... words) {
  throw std::runtime_error(str("tgemm: ", words...));
}

// torch/ puts PyTorch's own here as the library loads.
inline void (*warning_handler)(const std::string&) = [](const std::string& text) {
  std::fprintf(stderr, "%s\n", text.c_str());
};

template <class... Words>
void warn(const Words&... words) {
  warning_handler(str("tgemm: ", words...));
}

}  // namespace tgemm
