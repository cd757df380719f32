#pragma once

#include <cstdlib>
#include <iostream>

// Ends the program unless `holds`, printing what was being checked.
template <class... Context>
void expect(bool holds, const Context&... context) {
  if (holds) return;
  ((std::cerr << context << ' '), ...) << '\n';
  std::exit(EXIT_FAILURE);
}
