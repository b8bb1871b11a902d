// A stand-in for NVRTC, which compiles the same sources for this machine with g++.
// The build defines DEVICE_HEADER, the path of `device.h`, and REVISION, which changes with it.
#include <dlfcn.h>
#include <fcntl.h>
#include <nvrtc.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "settings.h"

namespace fs = std::filesystem;

// NOLINTNEXTLINE(bugprone-reserved-identifier): the name is NVRTC's.
struct _nvrtcProgram {
  std::string name;
  std::map<std::string, std::string> files;
  std::string log;
  std::string library;
};

namespace {

bool counts_loads() { return emulator::execution() == emulator::Execution::Once; }

std::string contents(const fs::path& path) {
  return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
}

bool succeeds(std::vector<std::string> command, const fs::path& log) {
  std::vector<char*> words(command.size() + 1);
  for (size_t at = 0; at < command.size(); ++at) words[at] = command[at].data();
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  pid_t child = 0;
  int status = -1;
  if (posix_spawnp(&child, words[0], &actions, nullptr, words.data(), environ) == 0) {
    waitpid(child, &status, 0);
  }
  posix_spawn_file_actions_destroy(&actions);
  return status == 0;
}

}  // namespace

// No real minor version is this large, so a cache never mixes this code with a GPU's.
nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = int(emulator::setting("EMULATED_NVRTC", 0));
  *minor = int(1000 + REVISION % 1000000 * 2 + counts_loads());
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* name,
                               int count, const char* const* headers, const char* const* names) {
  *program = new _nvrtcProgram{name, {{name, source}}, "", ""};
  for (int at = 0; at < count; ++at) (*program)->files[names[at]] = headers[at];
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  std::string name = fs::temp_directory_path() / "baton-kernels-XXXXXX";
  Dl_info own;
  if (!mkdtemp(name.data()) || !dladdr((void*)nvrtcVersion, &own))
    return NVRTC_ERROR_INTERNAL_ERROR;
  const fs::path folder = name;
  for (const auto& [file, text] : program->files) std::ofstream(folder / file) << text;

  // A GPU faults on a load that is not aligned, and so must this.
  std::string flags =
      "g++ -std=c++20 -O2 -march=x86-64-v3 -shared -fPIC -fvisibility-inlines-hidden "
      "-fno-gnu-unique -Wl,-Bsymbolic -fno-strict-aliasing -ffp-contract=off -fno-math-errno "
      "-fsanitize=alignment -fsanitize-undefined-trap-on-error -DEMULATED_MODULE";
  if (counts_loads()) {
    flags +=
        " -fsanitize=kernel-address --param=asan-instrumentation-with-call-threshold=0"
        " --param=asan-stack=0 --param=asan-globals=0";
  }
  std::istringstream words(flags);
  std::vector<std::string> command(std::istream_iterator<std::string>(words), {});
  for (int at = 0; at < count; ++at) {
    const std::string option = options[at];
    if (option.starts_with("-D")) command.push_back(option);
    if (option.starts_with("-arch=sm_")) {
      command.push_back("-D__CUDA_ARCH__=" + std::to_string(10 * std::stoi(option.substr(9))));
    }
  }
  command.insert(command.end(), {"-o", folder / "out", "-include", DEVICE_HEADER, "-xc++",
                                 folder / program->name, "-xnone", own.dli_fname});
  const bool compiled = succeeds(command, folder / "log");
  program->log = contents(folder / "log");
  program->library = contents(folder / "out");
  fs::remove_all(folder);
  return compiled ? NVRTC_SUCCESS : NVRTC_ERROR_COMPILATION;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* bytes) {
  *bytes = program->log.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* to) {
  to[program->log.copy(to, std::string::npos)] = 0;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* bytes) {
  *bytes = program->library.size();
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* to) {
  program->library.copy(to, std::string::npos);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete *program;
  return NVRTC_SUCCESS;
}
