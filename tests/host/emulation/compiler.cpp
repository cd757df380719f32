// In place of jit/compiler.cpp: the host's compiler builds a kernel, with checks of bounds and alignment. The "cubin"
// is the path of a library, whose `launch` the mock driver calls.
#include "jit/compiler.h"

#include <fstream>
#include <regex>

#include "../expect.h"
#include "core/messages.h"

tgemm::Binary tgemm::compile(const std::string& source, int /*architecture*/, Output /*output*/) {
  static int count = 0;
  const std::string stem = str(std::getenv("EMULATION_FOLDER"), "/kernel", count++);
  std::smatch entry;
  expect(std::regex_search(source, entry, std::regex(R"((\w+)\(TGEMM_ARGUMENT (\w+))")), "no kernel in", source);
  std::ofstream(stem + ".cpp")
      << source << "static void thread(void* params) { " << entry[1] << "(*static_cast<" << entry[2]
      << "*>(params)); }\n"
      << "extern \"C\" void launch(unsigned ctas, unsigned threads, unsigned bytes, void* params) {"
      << "  emulation::run_grid(ctas, threads, bytes, thread, params); }\n";
  const std::string command = str(std::getenv("EMULATION_COMPILER"), " '", stem, ".cpp' -o '", stem, ".so'");
  expect(std::system(command.c_str()) == 0, source);
  return {stem + ".so", ""};
}
