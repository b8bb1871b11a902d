// A stand-in for the part of NCCL that Baton uses, between the GPUs of one process.
//
// As with the real one, a transfer waits for its peers until its communicator is aborted, and an
// abort does not return while a graph that has captured the communicator exists.
#include <algorithm>
#include <cstring>
#include <memory>
#include <set>
#include <utility>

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

// The sends from one rank to another.
struct Link {
  // Those that have begun, and have not been taken.
  std::deque<Part> parts;
  size_t sends_begun = 0;
  size_t receives_begun = 0;
  // The sends that have been launched, less the receives.
  long unmatched = 0;
};

struct Message {
  bool is_send;
  char* address;
  size_t bytes;
  int peer;
};

struct Group {
  // How many gathers each rank has launched.
  std::vector<size_t> launched;
  // For each rank, the transfers that it has launched and not begun: a stream, and how far to run
  // it.
  std::vector<std::deque<std::pair<CUstream, size_t>>> queued;
  std::map<std::pair<int, int>, Link> links = {};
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

// A real GPU reaches its transfer whether or not its host waits for it. This runs the stream of a
// rank that far, and says whether there was anything to run.
bool run_rank(Group& group, size_t rank, Lock& lock) {
  if (group.queued[rank].empty()) return false;
  const auto [stream, count] = group.queued[rank].front();
  if (stream->is_running || stream->done >= count) return false;
  stream->run_until(count, lock);
  return true;
}

bool run_a_missing_rank(Group& group, const Round& round, Lock& lock) {
  for (size_t rank = 0; rank < group.queued.size(); ++rank) {
    if (!round.contains(int(rank)) && run_rank(group, rank, lock)) return true;
  }
  return false;
}

Link& link_of(const Communicator& own, const Message& message) {
  return message.is_send ? own.group->links[{own.rank, message.peer}]
                         : own.group->links[{message.peer, own.rank}];
}

// The messages of one group. A send ends only once its receive has begun.
void exchange(const Communicator& own, const std::vector<Message>& messages, Lock& lock) {
  own.group->queued[own.rank].pop_front();
  for (const Message& message : messages) {
    if (!own.gpu->check(message.address, message.bytes)) return;
    Link& link = link_of(own, message);
    ++(message.is_send ? link.sends_begun : link.receives_begun);
    if (!message.is_send) continue;
    Part& part = link.parts.emplace_back(Part{{}, message.bytes, 0});
    if (execution() == Execution::All)
      part.bytes.assign(message.address, message.address + message.bytes);
  }
  CUctx_st::close();
  progress.notify_all();
  for (const Message& message : messages) {
    const Link& link = link_of(own, message);
    const auto is_met = [&] {
      return message.is_send ? link.receives_begun >= link.sends_begun : !link.parts.empty();
    };
    while ((!is_met() || is_dead("gather")) && !own.is_aborted) {
      if (is_met() || !run_rank(*own.group, message.peer, lock)) progress.wait(lock);
    }
  }
  if (own.is_aborted) return;
  own.gpu->open();
  if (messages.size() == 1 && !messages[0].is_send) own.gpu->ledger.note_handover(*own.gpu);
  for (const Message& message : messages) {
    if (message.is_send) continue;
    std::deque<Part>& parts = link_of(own, message).parts;
    if (parts.front().size != message.bytes)
      return own.gpu->fail("an exchange", "the ranks' sizes differ");
    std::copy(parts.front().bytes.begin(), parts.front().bytes.end(), message.address);
    parts.pop_front();
    if (message.peer != own.rank) own.gpu->ledger.peer_bytes += message.bytes;
  }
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

// Puts a transfer on the stream. `run` is told which of the communicator's captures it is from.
int launch(Communicator& own, CUstream stream, const std::function<void(size_t, Lock&)>& run,
           const std::function<void()>& on_launch) {
  const Lock lock(everything);
  if (own.is_aborted) std::abort();
  if (own.gpu != stream->gpu) return INVALID_ARGUMENT;
  if (!own.is_connected) {
    own.is_connected = own.gpu->charge(std::min(BUFFER_BYTES, own.gpu->bytes / BUFFER_SHARE));
    if (!own.is_connected) return UNHANDLED_CUDA_ERROR;
  }
  stream->has_gathers = true;
  if (stream->captured) own.captures.insert(stream->captures);
  const size_t capture = stream->captured ? own.captures.size() : 0;
  const auto held = stream->captured ? own.graphs : nullptr;
  stream->push({[=](Lock& own_lock) { run(capture, own_lock); },
                [&own, held, stream, on_launch] {
                  on_launch();
                  own.group->queued[own.rank].emplace_back(stream, stream->queued + 1);
                  progress.notify_all();
                }});
  return SUCCESS;
}

// What this thread has listed since ncclGroupStart.
struct Listed {
  bool is_open = false;
  Communicator* communicator = nullptr;
  CUstream stream = nullptr;
  std::vector<Message> messages;
};

thread_local Listed listed;

int launch_listed() {
  Communicator& own = *listed.communicator;
  const std::vector<Message> messages = std::exchange(listed.messages, {});
  return launch(
      own, listed.stream, [&own, messages](size_t, Lock& lock) { exchange(own, messages, lock); },
      [&own, messages] {
        for (const Message& message : messages)
          link_of(own, message).unmatched += message.is_send ? 1 : -1;
      });
}

int list(const char* call, const Message& message, int type, void* communicator, CUstream stream) {
  if (enter(call) != CUDA_SUCCESS) return UNHANDLED_CUDA_ERROR;
  listed.communicator = static_cast<Communicator*>(communicator);
  if (type != BYTES || size_t(message.peer) >= listed.communicator->group->launched.size())
    return INVALID_ARGUMENT;
  listed.stream = stream;
  listed.messages.push_back(message);
  return listed.is_open ? SUCCESS : launch_listed();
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
      const auto is_open = [](const auto& link) { return link.second.unmatched != 0; };
      return (*least != *most || std::any_of(group->links.begin(), group->links.end(), is_open)) &&
             !group->is_aborted;
    };
    communicators[rank] = new Communicator{group, rank, &gpu};
  }
  return SUCCESS;
}

extern "C" int ncclAllGather(const char* from, char* to, size_t count, int type, void* communicator,
                             CUstream stream) {
  Communicator& own = *static_cast<Communicator*>(communicator);
  if (enter(__func__) != CUDA_SUCCESS) return UNHANDLED_CUDA_ERROR;
  if (type != BYTES) return INVALID_ARGUMENT;
  return launch(
      own, stream,
      [=, &own](size_t capture, Lock& lock) {
        gather(own, from, to, {{}, count, capture}, lock);
      },
      [&own] { ++own.group->launched[own.rank]; });
}

extern "C" int ncclSend(char* from, size_t count, int type, int peer, void* communicator,
                        CUstream stream) {
  return list(__func__, {true, from, count, peer}, type, communicator, stream);
}

extern "C" int ncclRecv(char* to, size_t count, int type, int peer, void* communicator,
                        CUstream stream) {
  return list(__func__, {false, to, count, peer}, type, communicator, stream);
}

extern "C" int ncclGroupStart() {
  listed.is_open = true;
  return SUCCESS;
}

extern "C" int ncclGroupEnd() {
  listed.is_open = false;
  return listed.messages.empty() ? SUCCESS : launch_listed();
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
