#include "core/device_facts.h"

#include <charconv>

#include "core/messages.h"

namespace tgemm {
namespace {

constexpr int kKiB = 1024;
constexpr int kMiB = kKiB * kKiB;

constexpr DeviceFacts kDevices[] = {
    {61, 48 * kKiB, 2816 * kKiB, 1582, 0.484e6, {0, 28}},                              // GTX 1080 Ti
    {70, 96 * kKiB, 6 * kMiB, 1530, 0.9e6, {0, 80}},                                   // V100
    {72, 96 * kKiB, 512 * kKiB, 1377, 0.137e6, {0, 8}},                                // Jetson Xavier
    {75, 64 * kKiB, 4 * kMiB, 1590, 0.32e6, {0, 40}},                                  // T4
    {80, 163 * kKiB, 40 * kMiB, 1410, 2.039e6, {0, 108}},                              // A100
    {86, 99 * kKiB, 6 * kMiB, 1695, 0.936e6, {0, 82}},                                 // RTX 3090
    {87, 163 * kKiB, 4 * kMiB, 1300, 0.205e6, {0, 16}},                                // Jetson Orin
    {89, 99 * kKiB, 72 * kMiB, 2520, 1.008e6, {0, 128}},                               // RTX 4090
    {90, 227 * kKiB, 50 * kMiB, 1980, 3352320, {0, 132, 66, 39, 30, 22, 17, 15, 15}},  // H100 SXM
    {100, 227 * kKiB, 126 * kMiB, 1965, 7.7e6, {0, 148}},                              // B200
    {110, 227 * kKiB, 32 * kMiB, 1575, 0.273e6, {0, 20}},                              // Jetson Thor
    {120, 99 * kKiB, 96 * kMiB, 2407, 1.792e6, {0, 170}},                              // RTX 5090
};

}  // namespace

int parse_architecture(const char* argument, const std::string& text) {
  int architecture = 0;
  if (text.starts_with("sm_")) std::from_chars(text.data() + 3, text.data() + text.size(), architecture);
  const std::string name = "sm_" + std::to_string(architecture);
  if (architecture >= 10 && architecture < 1000 && (text == name || text == name + "a")) return architecture;
  fail(argument, " is '", text, "', expected a name such as 'sm_90'");
}

// An H20 has 148 TFLOP/s on 78 SMs.
double tensor_rate_of(std::string_view gpu) {
  return gpu.ends_with(" H20") || gpu.find(" H20-") != gpu.npos ? 0.25 : 1;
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
