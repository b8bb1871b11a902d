// A stand-in for the part of NCCL that Baton uses, between the cards of one process.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <memory>

#include "card.h"

using emulator::Lock;

namespace {

constexpr int SUCCESS = 0;
constexpr int INVALID_ARGUMENT = 4;
constexpr int BYTES = 1;
constexpr std::chrono::seconds PATIENCE(180);

// What each rank has brought to one exchange.
using Round = std::map<int, std::vector<char>>;

struct Group {
  size_t ranks;
  std::shared_ptr<Round> open = std::make_shared<Round>();
};

struct Communicator {
  std::shared_ptr<Group> group;
  int rank;
  CUcontext card;
};

void gather(const Communicator& own, const char* from, char* to, size_t bytes, Lock& lock) {
  Group& group = *own.group;
  if (!own.card->check(from, bytes) || !own.card->check(to, group.ranks * bytes)) return;
  const std::shared_ptr<Round> round = group.open;
  round->emplace(own.rank, std::vector(from, from + bytes));
  if (round->size() == group.ranks) group.open = std::make_shared<Round>();
  CUctx_st::close();
  emulator::progress.notify_all();
  if (!emulator::progress.wait_for(lock, PATIENCE, [&] { return round->size() == group.ranks; })) {
    return own.card->fail("an exchange", "a rank never came");
  }
  own.card->open();
  for (const auto& [rank, part] : *round) {
    if (part.size() != bytes) return own.card->fail("an exchange", "the ranks' sizes differ");
    std::memcpy(to + rank * bytes, part.data(), bytes);
  }
}

}  // namespace

extern "C" int ncclCommInitAll(void** communicators, int ranks, const int* devices) {
  const auto group = std::make_shared<Group>(Group{size_t(ranks)});
  for (int rank = 0; rank < ranks; ++rank) {
    if (std::count(devices, devices + ranks, devices[rank]) > 1) return INVALID_ARGUMENT;
    CUcontext card = nullptr;
    cuDevicePrimaryCtxRetain(&card, devices[rank]);
    communicators[rank] = new Communicator{group, rank, card};
  }
  return SUCCESS;
}

extern "C" int ncclAllGather(const char* from, char* to, size_t count, int type,
                             const void* communicator, CUstream stream) {
  const Communicator own = *static_cast<const Communicator*>(communicator);
  if (type != BYTES || own.card != stream->card) return INVALID_ARGUMENT;
  const Lock lock(emulator::everything);
  stream->push([=](Lock& held) { gather(own, from, to, count, held); });
  return SUCCESS;
}

extern "C" int ncclCommAbort(void* communicator) {
  delete static_cast<Communicator*>(communicator);
  return SUCCESS;
}
