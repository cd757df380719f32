#include "core/device_facts.h"

#include <charconv>
#include <stdexcept>

namespace tgemm {
namespace {

constexpr int kKiB = 1024;

constexpr DeviceFacts kDevices[] = {
    {61, 48 * kKiB, {0, 28}},                                // GTX 1080 Ti
    {70, 96 * kKiB, {0, 80}},                                // V100
    {72, 96 * kKiB, {0, 8}},                                 // Jetson Xavier
    {75, 64 * kKiB, {0, 40}},                                // T4
    {80, 163 * kKiB, {0, 108}},                              // A100
    {86, 99 * kKiB, {0, 82}},                                // RTX 3090
    {87, 163 * kKiB, {0, 16}},                               // Jetson Orin
    {89, 99 * kKiB, {0, 128}},                               // RTX 4090
    {90, 227 * kKiB, {0, 132, 66, 39, 30, 22, 17, 15, 15}},  // H100 SXM
    {100, 227 * kKiB, {0, 148}},                             // B200
    {110, 227 * kKiB, {0, 20}},                              // Jetson Thor
    {120, 99 * kKiB, {0, 170}},                              // RTX 5090
};

}  // namespace

int parse_architecture(const char* argument, const std::string& text) {
  int architecture = 0;
  if (text.starts_with("sm_")) std::from_chars(text.data() + 3, text.data() + text.size(), architecture);
  const std::string name = "sm_" + std::to_string(architecture);
  if (architecture >= 10 && architecture < 1000 && (text == name || text == name + "a")) return architecture;
  throw std::runtime_error(std::string("tgemm: ") + argument + " is '" + text + "', expected a name such as 'sm_90'");
}

DeviceFacts typical_device(int architecture) {
  DeviceFacts nearest = kDevices[0];
  for (const DeviceFacts& device : kDevices) {
    if (device.architecture <= architecture) nearest = device;
  }
  nearest.architecture = architecture;
  return nearest;
}

}  // namespace tgemm
