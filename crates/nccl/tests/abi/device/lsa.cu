// The device API apart from GIN. The argument names a scenario.

#include <climits>
#include <functional>
#include <map>

#include "coops.h"
#include "failures.h"
#include "windows.h"

int main(int argc, char** argv) {
  const auto on = [](Placement placement, auto body) { return [=] { return run_ranks(placement, body); }; };
  const auto in_teams_of = [](int size) { return [=](Rank& rank) { addresses(rank, size); }; };
  const auto alone = [](auto body) { return [=] { return body(), 0; }; };
  const std::map<std::string, std::function<int()>> scenarios = {
      {"coops", on({3, 1, 1}, coops)},
      {"coops_in_processes", on({2, 2, 1}, coops)},
      {"many_barriers", on({2, 1, 1}, many_barriers)},
      {"low_latency", on({3, 1, 1}, low_latency)},
      {"team_arithmetic", alone(team_arithmetic)},
      {"addresses", on({4, 2, 1}, in_teams_of(4))},
      {"addresses_on_two_hosts", on({4, 2, 2}, in_teams_of(2))},
      {"addresses_without_peer_access", on({2, 2, 1}, in_teams_of(1))},
      {"resources", on({4, 1, 1}, resources)},
      {"multimem", on({4, 2, 1}, multimem)},
      {"multimem_on_two_hosts", on({8, 2, 2}, multimem)},
      {"refusals", on({2, 2, 1}, refusals)},
      {"in_the_background", alone(in_the_background)},
      {"abort_ends_waits", on({2, 2, 1}, abort_ends_waits)},
      {"a_peer_dies", on({2, 2, 1}, a_peer_dies)},
      {"a_peer_dies_in_a_cluster", on({4, 4, 2}, a_peer_dies_in_a_cluster)},
      {"one_leaves_and_one_is_late", on({3, 3, 1}, one_leaves_and_one_is_late)},
      {"a_late_peer_hides_no_death", on({3, 3, 1}, a_late_peer_hides_no_death)},
      {"all_peers_leave", on({3, 3, 1}, all_peers_leave)},
      {"destroy_beside_a_held_stream", on({2, 2, 1}, destroy_beside_a_held_stream)},
      {"destroy_beside_a_peers_kernel", on({2, 1, 1}, destroy_beside_a_peers_kernel)},
      {"timeout", on({2, 2, 1}, timeout)},
      {"a_barrier_too_many", on({1, 1, 1}, a_barrier_too_many)},
      {"destroy_with_a_kernel_running", on({2, 2, 1}, destroy_with_a_kernel_running)},
  };
  if (argc != 2 || scenarios.count(argv[1]) == 0) FAIL("no such scenario");
  return scenarios.at(argv[1])();
}
