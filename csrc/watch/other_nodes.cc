#include "watch/other_nodes.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace stepwatch {
namespace {

constexpr int64_t kPulsesASecond = 2048;
constexpr int64_t kDigestsASecond = 1024;
// Ranks may finish a step or two without a peer.
constexpr int64_t kStepsThatNeedEveryNode = 3;

}  // namespace

Cadence Cadence::Of(int32_t world_size, size_t ranks_on_node) {
  const int64_t nodes = world_size / std::max<int64_t>(static_cast<int64_t>(ranks_on_node), 1);
  const int64_t pulse_ns = std::max(kSecond / 4, nodes * kSecond / kPulsesASecond);
  return {pulse_ns, std::max(2 * pulse_ns, world_size * kSecond / kDigestsASecond)};
}

void OtherNodes::Receive(std::string_view bytes, int32_t world_size, size_t own_ranks,
                         int64_t now_ns) {
  auto bulletin = Decoder(bytes).Read<Bulletin>();
  const auto [entry, is_new] = nodes_.try_emplace(bulletin.from.node);
  if (is_new) latest_arrival_ns_ = now_ns;
  Peer& peer = entry->second;
  peer.heard_ns = now_ns;
  peer.refused = peer.is_unheard = peer.went_on = false;
  peer.steps_when_late.reset();
  peer.RetractExits();
  if (bulletin.serial <= peer.serial) return;
  peer.serial = bulletin.serial;
  peer.state = bulletin.state;
  // A follower sets the pace in both directions.
  peer.cadence = Cadence::Of(world_size, bulletin.from.ranks.At(0) == 0
                                             ? own_ranks
                                             : static_cast<size_t>(bulletin.from.ranks.size()));
  peer.name = std::move(bulletin.from);

  for (const RankNews& news : bulletin.ranks) {
    // Out of the map meanwhile, so that bad bytes leave no half of a digest behind.
    auto held = peer.copies.extract(news.rank);
    Digest copy = held ? std::move(held.mapped()) : Digest();
    ApplyNews(news, copy);
    if (copy.identity.rank == news.rank && copy.identity.world_size == world_size &&
        copy.identity.is_possible()) {
      peer.copies.emplace(news.rank, std::move(copy));
    }
  }
}

size_t OtherNodes::CountRanks() const {
  size_t count = 0;
  for (const auto& [name, peer] : nodes_) count += peer.copies.size();
  return count;
}

// A container or a node often goes the moment that its ranks do, before their exits are told.
void OtherNodes::Peer::PresumeExits() {
  for (auto& [rank, copy] : copies) {
    if (copy.exit || !(copy.teardown || state.has_left)) continue;
    copy.exit = Exit{.time_ns = copy.tick.now_ns};
    presumed_gone.push_back(rank);
  }
}

void OtherNodes::Peer::RetractExits() {
  for (const int32_t rank : std::exchange(presumed_gone, {})) copies.at(rank).exit.reset();
}

void OtherNodes::Listen(int64_t now_ns, int64_t steps) {
  now_ns_ = now_ns;
  for (auto& [name, peer] : nodes_) {
    const int64_t unheard_ns = now_ns - peer.heard_ns;
    if (peer.state.is_last || unheard_ns < peer.cadence.late_ns()) continue;
    peer.steps_when_late = peer.steps_when_late.value_or(steps);
    peer.went_on |= steps >= *peer.steps_when_late + kStepsThatNeedEveryNode;
    peer.is_unheard = unheard_ns >= peer.cadence.absent_ns();
    if (peer.is_unheard) peer.went_on ? peer.RetractExits() : peer.PresumeExits();
  }
}

void OtherNodes::NoteRefusal() {
  for (auto& [name, peer] : nodes_) peer.refused = true;
}

bool OtherNodes::AddTo(Job& job) const {
  bool has_unrecorded_rank = false;
  for (const auto& [name, peer] : nodes_) {
    job.launchers = std::max(job.launchers, peer.state.launcher);
    has_unrecorded_rank |= peer.state.has_unrecorded_rank;
    for (const auto& [rank, copy] : peer.copies) {
      if (rank < job.size() && job.by_rank[rank] == nullptr) job.by_rank[rank] = &copy;
      job.has_copies = true;
    }
  }
  return has_unrecorded_rank;
}

Contacts OtherNodes::Testify(bool is_closing) const {
  Contacts contacts;
  for (const auto& [name, peer] : nodes_) {
    const bool said_goodbye = peer.state.is_last || (peer.state.has_left && !peer.went_on);
    if (!said_goodbye && (peer.is_unheard || (is_closing && peer.refused))) {
      contacts.absent.push_back(
          {peer.name, peer.heard_ns, now_ns_ - peer.heard_ns, peer.refused, peer.went_on});
    } else {
      ++contacts.heard;
    }
  }
  return contacts;
}

size_t OtherNodes::CountUnheard() const {
  return std::ranges::count(nodes_ | std::views::values, true, &Peer::is_unheard);
}

std::vector<Chunk> OtherNodes::Copies(bool only_of_the_unheard, size_t most) const {
  std::vector<Chunk> chunks;
  for (const auto& [name, peer] : nodes_) {
    if (chunks.size() >= most) break;
    if (only_of_the_unheard && !peer.is_unheard) continue;
    for (const auto& [rank, copy] : peer.copies) chunks.push_back({rank, Copy{copy}});
  }
  return chunks;
}

bool OtherNodes::AreUpToDate() const {
  const auto is_whole = [](const Digest& copy) { return copy.next_event == copy.tick.events; };
  return std::ranges::all_of(nodes_ | std::views::values, [&](const Peer& peer) {
    return peer.is_gone() || (now_ns_ - peer.heard_ns < peer.cadence.late_ns() &&
                              std::ranges::all_of(peer.copies | std::views::values, is_whole));
  });
}

bool OtherNodes::HaveDone(int64_t order) const {
  return std::ranges::all_of(nodes_ | std::views::values, [&](const Peer& peer) {
    return peer.is_gone() || peer.state.orders_done >= order;
  });
}

bool OtherNodes::AreGone() const {
  return std::ranges::all_of(nodes_ | std::views::values, &Peer::is_gone);
}

}  // namespace stepwatch
