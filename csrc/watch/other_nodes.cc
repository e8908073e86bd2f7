#include "watch/other_nodes.h"

#include <algorithm>
#include <ranges>

namespace stepwatch {
namespace {

constexpr int64_t kPulsesASecond = 2048;
constexpr int64_t kDigestsASecond = 1024;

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
  peer.refused = false;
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

Contacts OtherNodes::Testify(int64_t now_ns, bool is_closing) const {
  Contacts contacts;
  for (const auto& [name, peer] : nodes_) {
    if (!peer.has_said_goodbye() && (peer.IsUnheard(now_ns) || (is_closing && peer.refused))) {
      contacts.absent.push_back({peer.name, peer.heard_ns, now_ns - peer.heard_ns, peer.refused});
    } else {
      ++contacts.heard;
    }
  }
  return contacts;
}

std::vector<Chunk> OtherNodes::Copies(int64_t now_ns, bool only_of_the_absent, size_t most) const {
  std::vector<Chunk> chunks;
  for (const auto& [name, peer] : nodes_) {
    if (chunks.size() >= most) break;
    if (only_of_the_absent && (peer.state.is_last || !peer.IsUnheard(now_ns))) continue;
    for (const auto& [rank, copy] : peer.copies) chunks.push_back({rank, Copy{copy}});
  }
  return chunks;
}

bool OtherNodes::AreUpToDate(int64_t now_ns) const {
  const auto is_whole = [](const Digest& copy) { return copy.next_event == copy.tick.events; };
  return std::ranges::all_of(nodes_ | std::views::values, [&](const Peer& peer) {
    return peer.IsGone(now_ns) || (now_ns - peer.heard_ns < peer.cadence.late_ns() &&
                                   std::ranges::all_of(peer.copies | std::views::values, is_whole));
  });
}

bool OtherNodes::HaveDone(int64_t order, int64_t now_ns) const {
  return std::ranges::all_of(nodes_ | std::views::values, [&](const Peer& peer) {
    return peer.IsGone(now_ns) || peer.state.orders_done >= order;
  });
}

bool OtherNodes::AreGone(int64_t now_ns) const {
  return std::ranges::all_of(nodes_ | std::views::values,
                             [&](const Peer& peer) { return peer.IsGone(now_ns); });
}

}  // namespace stepwatch
