// The environment variables that shape the emulated GPUs. docs/emulator.md lists them.
#pragma once

#include <cstdlib>
#include <string>
#include <string_view>

namespace emulator {

inline size_t setting(const char* name, size_t otherwise) {
  const char* value = std::getenv(name);
  return value ? std::strtoull(value, nullptr, 10) : otherwise;
}

inline std::string_view text_setting(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// Which launches run.
enum class Execution {
  All,
  // The first launch of each shape, with its loads counted. Memory starts as zeros.
  Once,
  // No launch and no copy, so no memory is ever backed. The host reads zeros.
  None,
};

inline Execution execution() {
  static const std::string_view name = text_setting("EMULATED_EXECUTION");
  static const Execution chosen = name == "none"   ? Execution::None
                                  : name == "once" ? Execution::Once
                                                   : Execution::All;
  return chosen;
}

}  // namespace emulator
