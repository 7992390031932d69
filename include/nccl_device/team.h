// Teams, on the device and on the host. Every team holds this rank, which is how their ranks relate to each other.

#ifndef OXCCL_NCCL_DEVICE_TEAM_H_
#define OXCCL_NCCL_DEVICE_TEAM_H_

#include "nccl_device/types.h"

// In a team's place, these also choose the barriers that a device communicator has for it.
struct ncclTeamTagWorld {};
struct ncclTeamTagLsa {};
struct ncclTeamTagRail {};

// Splits `parent` into runs of innerSize ranks. The inner factor is this rank's run, and the outer one has the rank in
// the same place of every run.
OXCCL_HOST_DEVICE ncclTeam ncclTeamInnerFactor(ncclTeam parent, int innerSize) {
  return {innerSize, parent.rank % innerSize, parent.stride};
}
OXCCL_HOST_DEVICE ncclTeam ncclTeamOuterFactor(ncclTeam parent, int innerSize) {
  return {parent.nRanks / innerSize, parent.rank / innerSize, parent.stride * innerSize};
}

OXCCL_HOST_DEVICE ncclTeam ncclTeamWorld(const ncclDevComm& comm) { return {comm.nRanks, comm.rank, 1}; }
OXCCL_HOST_DEVICE ncclTeam ncclTeamLsa(const ncclDevComm& comm) { return {comm.lsaSize, comm.lsaRank, 1}; }
OXCCL_HOST_DEVICE ncclTeam ncclTeamRail(const ncclDevComm& comm) {
  return ncclTeamOuterFactor(ncclTeamWorld(comm), comm.lsaSize);
}

namespace oxccl {
// How far `rank` of `team` is from this rank, in the communicator.
OXCCL_HOST_DEVICE int distance_to(ncclTeam team, int rank) { return (rank - team.rank) * team.stride; }
}  // namespace oxccl

// The number that `rank` of `from` has in `to`, and whether it has one.
OXCCL_HOST_DEVICE int ncclTeamRankToTeam(ncclTeam to, ncclTeam from, int rank) {
  return to.rank + oxccl::distance_to(from, rank) / to.stride;
}
OXCCL_HOST_DEVICE bool ncclTeamRankIsMember(ncclTeam to, ncclTeam from, int rank) {
  const int number = ncclTeamRankToTeam(to, from, rank);
  return oxccl::distance_to(from, rank) % to.stride == 0 && number >= 0 && number < to.nRanks;
}

OXCCL_HOST_DEVICE int ncclTeamRankToWorld(const ncclDevComm& comm, ncclTeam team, int rank) {
  return comm.rank + oxccl::distance_to(team, rank);
}
OXCCL_HOST_DEVICE int ncclTeamRankToLsa(const ncclDevComm& comm, ncclTeam team, int rank) {
  return comm.lsaRank + oxccl::distance_to(team, rank);
}

// The index-th rank of `parent`, from 0, among those that its part `subset` lacks.
OXCCL_HOST_DEVICE int ncclTeamRankInDifference(ncclTeam parent, ncclTeam subset, int index) {
  const int one_end = ncclTeamRankToTeam(parent, subset, 0), step = subset.stride / parent.stride;
  const int lowest = step > 0 ? one_end : one_end + (subset.nRanks - 1) * step, gap = (step > 0 ? step : -step) - 1;
  if (index < lowest) return index;
  // Each full gap between two of the subset's ranks puts one more of them before the answer.
  const int passed = gap == 0 ? subset.nRanks : 1 + (index - lowest) / gap;
  return index + (passed < subset.nRanks ? passed : subset.nRanks);
}

#endif
