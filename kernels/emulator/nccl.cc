// A stand-in for the part of NCCL that Baton uses, between the GPUs of one process.
//
// As with the real one, a gather waits for its peers until its communicator is aborted, and an
// abort does not return while a graph that has captured the communicator exists.
#include <algorithm>
#include <cstring>
#include <memory>
#include <set>

#include "gpu.h"

using namespace emulator;

namespace {

constexpr int SUCCESS = 0;
constexpr int UNHANDLED_CUDA_ERROR = 1;
constexpr int INVALID_ARGUMENT = 4;
constexpr int BYTES = 1;
// A communicator's buffers, which it allocates at its first gather: a share of the GPU, at most.
constexpr size_t BUFFER_SHARE = 64;
constexpr size_t BUFFER_BYTES = 512 << 20;

// What one rank has brought to an exchange.
struct Part {
  std::vector<char> bytes;
  size_t size;
  // Which of its communicator's captures the gather is from, or 0.
  size_t capture;
};

using Round = std::map<int, Part>;

struct Group {
  // How many gathers each rank has launched.
  std::vector<size_t> launched;
  // For each rank, the gathers that it has launched and not begun: a stream, and how far to run it.
  std::vector<std::deque<std::pair<CUstream, size_t>>> queued;
  bool is_aborted = false;
  std::shared_ptr<Round> open = std::make_shared<Round>();
};

struct Communicator {
  std::shared_ptr<Group> group;
  int rank;
  CUcontext gpu;
  bool is_connected = false;
  bool is_aborted = false;
  // The captures that have had one of its gathers, by their numbers on the stream.
  std::set<size_t> captures = {};
  // Each captured gather holds a copy.
  std::shared_ptr<int> graphs = std::make_shared<int>();
};

// EMULATED_DEAD_LINK names what hangs: `init`, `gather`, or `abort` for a gather that none ends.
bool is_dead(std::string_view part) { return text_setting("EMULATED_DEAD_LINK") == part; }

// A real GPU reaches its gather whether or not its host waits for it. This runs the stream of one
// rank that is missing from the round that far, and says whether there was one.
bool run_a_missing_rank(Group& group, const Round& round, Lock& lock) {
  for (size_t rank = 0; rank < group.queued.size(); ++rank) {
    if (round.contains(int(rank)) || group.queued[rank].empty()) continue;
    const auto [stream, count] = group.queued[rank].front();
    if (stream->is_running || stream->done >= count) continue;
    stream->run_until(count, lock);
    return true;
  }
  return false;
}

void gather(const Communicator& own, const char* from, char* to, Part part, Lock& lock) {
  Group& group = *own.group;
  const size_t ranks = group.launched.size();
  const size_t bytes = part.size;
  const size_t capture = part.capture;
  group.queued[own.rank].pop_front();
  if (!own.gpu->check(from, bytes) || !own.gpu->check(to, ranks * bytes)) return;
  if (execution() == Execution::All) part.bytes.assign(from, from + bytes);
  const std::shared_ptr<Round> round = group.open;
  round->emplace(own.rank, std::move(part));
  if (round->size() == ranks) group.open = std::make_shared<Round>();
  CUctx_st::close();
  progress.notify_all();
  const auto is_whole = [&] { return round->size() == ranks && !is_dead("gather"); };
  while ((!is_whole() && !own.is_aborted) || is_dead("abort")) {
    if (!run_a_missing_rank(group, *round, lock)) progress.wait(lock);
  }
  if (own.is_aborted) return;
  own.gpu->open();
  own.gpu->ledger.peer_bytes += (ranks - 1) * bytes;
  for (const auto& [rank, other] : *round) {
    if (other.size != bytes) return own.gpu->fail("an exchange", "the ranks' sizes differ");
    if (other.capture != capture) {
      return own.gpu->fail("an exchange", "the ranks' graphs are not of one collective capture");
    }
    std::copy(other.bytes.begin(), other.bytes.end(), to + rank * bytes);
  }
}

}  // namespace

extern "C" int ncclCommInitAll(void** communicators, int ranks, const int* devices) {
  Lock lock(everything);
  progress.wait(lock, [] { return !is_dead("init"); });
  const auto group = std::make_shared<Group>(Group{std::vector<size_t>(ranks), {}});
  group->queued.resize(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    if (std::count(devices, devices + ranks, devices[rank]) > 1) return INVALID_ARGUMENT;
    CUctx_st& gpu = gpus.at(devices[rank]);
    gpu.is_mid_gather = [group] {
      const auto [least, most] =
          std::minmax_element(group->launched.begin(), group->launched.end());
      return *least != *most && !group->is_aborted;
    };
    communicators[rank] = new Communicator{group, rank, &gpu};
  }
  return SUCCESS;
}

extern "C" int ncclAllGather(const char* from, char* to, size_t count, int type, void* communicator,
                             CUstream stream) {
  Communicator& own = *static_cast<Communicator*>(communicator);
  if (enter(__func__) != CUDA_SUCCESS) return UNHANDLED_CUDA_ERROR;
  const Lock lock(everything);
  if (own.is_aborted) std::abort();
  if (type != BYTES || own.gpu != stream->gpu) return INVALID_ARGUMENT;
  if (!own.is_connected) {
    own.is_connected = own.gpu->charge(std::min(BUFFER_BYTES, own.gpu->bytes / BUFFER_SHARE));
    if (!own.is_connected) return UNHANDLED_CUDA_ERROR;
  }
  stream->has_gathers = true;
  if (stream->captured) own.captures.insert(stream->captures);
  const Part part = {{}, count, stream->captured ? own.captures.size() : 0};
  const auto held = stream->captured ? own.graphs : nullptr;
  stream->push({[=, &own](Lock& own_lock) { gather(own, from, to, part, own_lock); },
                [&own, held, stream] {
                  ++own.group->launched[own.rank];
                  own.group->queued[own.rank].emplace_back(stream, stream->queued + 1);
                  progress.notify_all();
                }});
  return SUCCESS;
}

// The communicator is leaked, so that a use after this is caught.
extern "C" int ncclCommAbort(void* communicator) {
  Communicator& own = *static_cast<Communicator*>(communicator);
  Lock lock(everything);
  own.is_aborted = own.group->is_aborted = true;
  progress.notify_all();
  progress.wait(lock, [&] { return own.graphs.use_count() == 1; });
  return SUCCESS;
}
