#include "analysis/lost_nodes.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "analysis/words.h"

namespace stepwatch {
namespace {

constexpr size_t kHostsNamed = 3;

// What the records say of one node that went unheard.
struct Silenced {
  const Absence* absence = nullptr;
  const Contacts* witness = nullptr;
  const Contacts* own = nullptr;  // from its own record, if there is one
  int witnesses = 0;

  bool lived_on() const { return own != nullptr && !own->absent.empty(); }
};

class Testimony {
 public:
  explicit Testimony(const Job& job) : job_(job), limit_ns_(MeasureSilence(job).limit_ns) {
    for (const Digest* rank : job.by_rank) {
      if (rank != nullptr) ranks_by_node_[rank->identity.origin.node].push_back(rank);
    }
    absl::flat_hash_map<std::string_view, const Contacts*> by_node;
    for (const Contacts& contacts : job.contacts) by_node[contacts.witness] = &contacts;
    for (const Contacts& witness : job.contacts) {
      for (const Absence& absence : witness.absent) {
        Silenced& node = nodes[absence.name.node];
        node = {&absence, &witness, by_node[absence.name.node], node.witnesses + 1};
      }
    }
    // Both sides of a cut complain, and the judge's side knows more.
    std::erase_if(nodes, [&](const auto& entry) {
      const Silenced& node = entry.second;
      return node.lived_on() ? !node.witness->is_judge
                             : !node.absence->went_on && HasEnded(entry.first);
    });
  }

  bool JobStoodStillBefore(const Silenced& node) {
    return WitnessWentOnNs(node) < -limit_ns_ &&
           std::ranges::all_of(
               ranks_by_node_[node.absence->name.node],
               [&](const Digest* rank) { return QuietNs(*rank) >= limit_ns_; });
  }
  Ranks RanksOf(const Contacts& witness) {
    Ranks ranks;
    for (const Digest* rank : ranks_by_node_[witness.witness]) ranks.push_back(rank->identity.rank);
    return ranks;
  }
  Ranks RanksOf(const Silenced& node) const {
    Ranks ranks = node.absence->name.ranks.List();
    std::erase_if(ranks, [&](int32_t rank) { return rank < 0 || rank >= job_.size(); });
    return ranks;
  }

  std::map<std::string_view, Silenced> nodes;

 private:
  bool HasEnded(std::string_view node) const {
    const auto ranks = ranks_by_node_.find(node);
    return ranks != ranks_by_node_.end() &&
           std::ranges::all_of(ranks->second, [](const Digest* rank) {
             return !IsSurvivor(*rank) || rank->left_ns != 0;
           });
  }

  int64_t WitnessWentOnNs(const Silenced& node) const {
    const auto ranks = ranks_by_node_.find(node.witness->witness);
    if (ranks == ranks_by_node_.end()) return 0;
    return std::ranges::max(ranks->second, {}, &Digest::progress_ns)->progress_ns -
           node.absence->last_heard_ns;
  }

  const Job& job_;
  int64_t limit_ns_;
  absl::flat_hash_map<std::string_view, std::vector<const Digest*>> ranks_by_node_;
};

enum class Side { kTheAbsent, kTheWitness, kEither };

// A monitor that has lost most nodes may be the one that is cut off.
Side SideAtFault(const std::vector<Silenced>& lost) {
  const Silenced& first = lost.front();
  const auto is_surely_dead = [](const Silenced& node) {
    return node.absence->refused || node.witnesses > 1 || (node.own != nullptr && !node.lived_on());
  };
  if (first.witness->heard >= std::ssize(lost) || std::ranges::all_of(lost, is_surely_dead))
    return Side::kTheAbsent;
  const auto lived_on = std::ranges::count_if(lost, &Silenced::lived_on);
  if (lived_on > 1) return Side::kTheWitness;
  // Of two nodes, the one without the store is the one that the job has lost.
  return first.witness->is_judge && lost.size() == 1 && lived_on == 0 ? Side::kTheAbsent
                                                                      : Side::kEither;
}

Finding DescribeLoss(const Job& job, Testimony& testimony, const std::vector<Silenced>& lost) {
  Finding finding{.kind = "node_lost"};
  std::set<std::string> hosts;
  std::set<std::string> pods;
  Ranks absent;
  for (const Silenced& node : lost) {
    hosts.insert(node.absence->name.host);
    if (!node.absence->name.pod.empty()) pods.insert(node.absence->name.pod);
    std::ranges::copy(testimony.RanksOf(node), std::back_inserter(absent));
  }
  std::ranges::sort(absent);
  const Silenced& first = lost.front();
  const Ranks witness = testimony.RanksOf(*first.witness);
  if (!witness.empty()) finding.step = job.Find(witness.front())->step_number;
  const std::string named =
      absl::StrCat(hosts.size() <= kHostsNamed ? absl::StrJoin(hosts, ", ")
                                               : absl::StrCat(hosts.size(), " hosts"),
                   " (", RankList(absent), ")");
  finding.evidence.push_back(absl::StrCat("the monitor of ", RanksWithHosts(job, witness),
                                          " heard nothing from there for ",
                                          Duration(first.absence->unheard_ns)));
  const bool is_cut = std::ranges::any_of(lost, &Silenced::lived_on);
  finding.cause = is_cut ? "network" : "vanished";
  finding.advice = "check the links, the switch ports and the kernel log of those hosts.";
  if (is_cut)
    finding.evidence.emplace_back("both sides ran on, and each recorded losing the other");

  const Side side = SideAtFault(lost);
  if (side == Side::kTheWitness) {
    finding.ranks = witness;
    finding.summary = RanksWithHosts(job, witness) + " lost the network to most other nodes";
  } else if (side == Side::kEither) {
    std::ranges::merge(witness, absent, std::back_inserter(finding.suspects));
    finding.summary = absl::StrCat(RanksWithHosts(job, witness), " lost contact with ", named);
    if (!is_cut) finding.cause = "unknown";
  } else {
    finding.ranks = std::move(absent);
    finding.hosts.assign(hosts.begin(), hosts.end());
    finding.pods.assign(pods.begin(), pods.end());
    finding.summary = named + (is_cut ? " was cut off from the network" : " went silent");
    if (!is_cut) {
      finding.advice =
          "see whether it is up, in the scheduler's log and its console; if so, check its network.";
    }
  }
  return finding;
}

// torch raises these where a store or a peer is out of reach.
bool RaisedOfTheNetwork(const Digest& rank) {
  return rank.raised && absl::StrContains(rank.raised->type, "Dist") &&
         rank.raised->type.ends_with("Error");
}

}  // namespace

Outage::Outage(const Job& job) : job_(job) {
  if (std::ranges::all_of(job.contacts, [](const Contacts& of) { return of.absent.empty(); })) {
    return;
  }
  Testimony testimony(job);
  rest_ = job;
  std::vector<Silenced> lost;
  for (const auto& [name, node] : testimony.nodes) {
    // If the job went on, only the monitor was lost, or the way to the judge.
    if (!node.absence->went_on) {
      lost.push_back(node);
    } else if (!node.lived_on()) {
      Forget(testimony.RanksOf(node));
      rest_->has_other_nodes = true;
    }
  }
  if (lost.empty()) return;
  finding_ = DescribeLoss(job, testimony, lost);
  came_later_ = std::ranges::all_of(
      lost, [&](const Silenced& node) { return testimony.JobStoodStillBefore(node); });
  for (const Silenced& node : lost) {
    const Ranks ranks = testimony.RanksOf(node);
    if (came_later_) {
      std::ranges::copy(ranks, std::back_inserter(rest_->unheard));
    } else {
      Forget(ranks);
    }
  }
}

void Outage::Forget(const Ranks& ranks) {
  for (const int32_t number : ranks) {
    const Digest*& rank = rest_->by_rank[number];
    // A rank that had died of its own fault by then is still news.
    if (rank != nullptr && (rank->failed_ns != 0 || IsSurvivor(*rank) || rank->teardown)) {
      rank = nullptr;
    }
  }
}

void Outage::Explain(std::vector<Finding>& findings) const {
  if (!finding_) return;
  Finding loss = *finding_;
  if (!came_later_) {
    std::erase_if(findings, [&](const Finding& finding) {
      if (loss.waiting.empty()) loss.waiting = finding.waiting;
      if (finding.kind == "rank_died") return RaisedOfTheNetwork(*job_.Find(finding.ranks.front()));
      return finding.kind != "preempted";
    });
  }
  findings.insert(std::ranges::find(findings, "preempted", &Finding::kind), std::move(loss));
}

}  // namespace stepwatch
