// Teams, addresses in windows, resources and multimem.
#pragma once

#include "expect.h"

// Compares the arithmetic on teams with a search, for every rank of 12 and every way to factor them.
inline void team_arithmetic() {
  for (int rank = 0; rank < 12; ++rank) {
    for (int inner : {1, 2, 3, 4, 6, 12}) {
      const ncclTeam parent = {12, rank, 2};
      for (ncclTeam part : {ncclTeamInnerFactor(parent, inner), ncclTeamOuterFactor(parent, inner)}) {
        const bool is_run = part.stride == 2 && part.nRanks == inner;
        int members = 0, others = 0;
        for (int peer = 0; peer < 12; ++peer) {
          const bool is_member = is_run ? peer / inner == rank / inner : peer % inner == rank % inner;
          CHECK(ncclTeamRankIsMember(part, parent, peer) == is_member);
          CHECK(!is_member || ncclTeamRankToTeam(part, parent, peer) == members);
          CHECK(is_member ? ncclTeamRankToTeam(parent, part, members++) == peer
                          : ncclTeamRankInDifference(parent, part, others++) == peer);
        }
      }
    }
  }
  const ncclSymPtr<int> start = ncclSymPtr<char>(nullptr, 40);
  CHECK((start + 3).offset == 52 && (start - 2u).offset == 32 && start - (start + 5) == -5 && start + 1 != start);
}

struct Addresses {
  void *of_lsa_rank[8], *registered;
};

// Each rank writes its number into its own word of every teammate's part, by each kind of address in turn.
__global__ void reach_the_team(int* verdict, ncclDevComm comm, ncclSymPtr<int> words, Addresses from_host) {
  const ncclTeam team = ncclTeamLsa(comm), world = ncclTeamWorld(comm);
  ncclLsaBarrierSession<ncclCoopThread> barrier({}, comm, ncclTeamTagLsa(), 0);
  barrier.sync({}, cuda::memory_order_acq_rel);
  for (int peer = 0; peer < team.nRanks; ++peer) {
    const int number = ncclTeamRankToWorld(comm, team, peer);
    int* const theirs = words.lsaPtr(peer);
    EXPECT(theirs == words.peerPtr(number) && theirs == words.peerPtr(world, number));
    EXPECT(theirs == from_host.of_lsa_rank[peer]);
    EXPECT(ncclTeamRankToLsa(comm, world, number) == peer && (theirs == words.localPtr()) == (number == comm.rank));
    theirs[team.rank] = 100 + comm.rank;
  }
  barrier.sync({}, cuda::memory_order_acq_rel);
  for (int peer = 0; peer < team.nRanks; ++peer) EXPECT(words.localPtr()[peer] == 100 + comm.rank - team.rank + peer);
  EXPECT(ncclFindWindow(ncclCoopThread(), comm, (char*)from_host.registered + words.offset) == words.window);
  EXPECT(ncclFindWindow(ncclCoopThread(), comm, (char*)from_host.registered - 1) == nullptr);
}

// The ranks register parts of different sizes, which start `step` bytes further into their allocations each.
inline void reach_parts(Rank& rank, const Window<int>& verdicts, const ncclDevComm& comm, size_t step) {
  const size_t lead = 4096 + rank.rank * step, bytes = 4096 * (1 + rank.rank), offset = 64;
  char* const part = rank.allocate<char>(lead + bytes) + lead;
  ncclWindow_t window;
  NCCL(ncclCommWindowRegister(rank.comm, part, bytes, &window, NCCL_WIN_DEFAULT));
  Addresses addresses = {{}, part};
  for (int peer = 0; peer < rank.size; ++peer) {
    void* address;
    NCCL(ncclGetPeerDevicePointer(window, offset, peer, &address));
    const int lsa_rank = peer - rank.rank + comm.lsaRank;
    const bool is_teammate = lsa_rank >= 0 && lsa_rank < comm.lsaSize;
    if (is_teammate) NCCL(ncclGetLsaDevicePointer(window, offset, lsa_rank, &addresses.of_lsa_rank[lsa_rank]));
    CHECK(address == (is_teammate ? addresses.of_lsa_rank[lsa_rank] : nullptr));
  }
  PASSES(rank, verdicts, reach_the_team, 1, 1, comm, ncclSymPtr<int>(window, offset), addresses);
  CHECK(rank.read(Window<int>{{}, (int*)(part + offset), 1})[0] == 100 + rank.rank - comm.lsaRank);

  void* address;
  FAILS(ncclGetLsaDevicePointer(window, bytes, comm.lsaRank, &address), ncclInvalidArgument, "is outside");
  FAILS(ncclGetLsaDevicePointer(window, 0, comm.lsaSize, &address), ncclInvalidArgument, "lsaRank");
  FAILS(ncclGetPeerDevicePointer(window, 0, rank.size, &address), ncclInvalidArgument, "peer");
  FAILS(ncclGetPeerDevicePointer(window, 0, 0, nullptr), ncclInvalidArgument, "outPtr is null");
  CHECK(ncclGetLsaMultimemDevicePointer(window, 0, &address) == ncclSuccess && address == nullptr);
  NCCL(ncclCommWindowDeregister(rank.comm, window));
  FAILS(ncclGetPeerDevicePointer(window, 0, 0, &address), ncclInvalidArgument, "has been deregistered");
}

inline void addresses(Rank& rank, int lsa_size) {
  const Window<int> verdicts = rank.window<int>(1);
  const ncclDevComm comm = rank.dev_comm(lsa_barriers(1));
  CHECK(rank.properties.deviceApiSupport && rank.properties.nLsaTeams == rank.size / lsa_size);
  for (ncclTeam team : {ncclTeamLsa(comm), ncclTeamLsa(rank.comm)}) {
    CHECK(team.nRanks == lsa_size && team.rank == rank.rank % lsa_size);
  }
  for (ncclTeam team : {ncclTeamRail(comm), ncclTeamRail(rank.comm)}) {
    CHECK(team.stride == lsa_size && team.rank == rank.rank / lsa_size);
  }
  for (size_t step : {0, 2 << 20, 4100}) reach_parts(rank, verdicts, comm, step);

  // Kernels that were built for NCCL and take only a window read these words of it.
  const std::vector<uint64_t> record = rank.read(Window<uint64_t>{{}, (uint64_t*)verdicts.start.window, 4});
  void* last;
  NCCL(ncclGetLsaDevicePointer(verdicts.start.window, 0, lsa_size - 1, &last));
  CHECK(record[2] == (uint64_t(rank.rank) << 32 | comm.lsaRank));
  CHECK(record[1] + (lsa_size - 1) * (record[3] << 32) == uint64_t(last));
}

struct Granted {
  ncclDevResourceHandle small, aligned;
  ncclLsaBarrierHandle barriers;
  ncclTeam pair;
};

// Only the ranks of one pair meet, and then only those of the other.
__global__ void use_resources(int* verdict, ncclDevComm comm, Granted granted) {
  const char* const small = ncclGetResourceBuffer(comm, granted.small).localPtr();
  int* const aligned = (int*)ncclGetResourceBufferLocalPointer(comm, granted.aligned);
  EXPECT(size_t(small) % 128 == 0 && size_t(aligned) % 8192 == 0);
  for (int at = 0; at < 200; ++at) EXPECT(small[at] == 0);
  ncclLsaBarrierSession<ncclCoopThread> all({}, comm, ncclTeamTagLsa(), 0);
  for (int turn = 0; turn < 2; ++turn) {
    if (comm.rank % 2 == turn) {
      ncclLsaBarrierSession<ncclCoopThread> barrier({}, comm, granted.pair, granted.barriers, 2);
      *(int*)ncclGetResourceBufferPeerPointer(comm, granted.aligned, granted.pair, 1 - granted.pair.rank) =
          1 + comm.rank;
      barrier.sync({}, cuda::memory_order_acq_rel);
      EXPECT(*aligned == 1 + (comm.rank + 2) % 4);
    }
    all.sync({}, cuda::memory_order_acq_rel);
  }
}

// For 4 ranks.
inline void resources(Rank& rank) {
  Granted granted = {};
  granted.pair = ncclTeamOuterFactor(ncclTeamLsa(rank.comm), 2);
  ncclDevResourceRequirements entries[3] = {};
  NCCL(ncclLsaBarrierCreateRequirement(granted.pair, 3, &granted.barriers, &entries[1]));
  entries[0].bufferSize = 200, entries[0].outBufferHandle = &granted.small;
  entries[2].bufferSize = 3 << 20, entries[2].bufferAlign = 8192, entries[2].outBufferHandle = &granted.aligned;
  entries[0].next = &entries[1], entries[1].next = &entries[2];
  ncclDevCommRequirements_t requirements = lsa_barriers(1);
  requirements.resourceRequirementsList = entries;
  const Window<int> verdicts = rank.window<int>(1);
  for (int life = 0; life < 2; ++life) {
    // A group reads the requirements at once, and answers at its end.
    ncclDevComm comm = {};
    ncclDevCommRequirements_t passing = requirements;
    NCCL(ncclGroupStart());
    NCCL(ncclDevCommCreate(rank.comm, &passing, &comm));
    passing.lsaBarrierCount = 0;
    CHECK(comm.nRanks == 0);
    NCCL(ncclGroupEnd());
    PASSES(rank, verdicts, use_resources, 1, 1, comm, granted);
    NCCL(ncclDevCommDestroy(rank.comm, &comm));
    FAILS(ncclDevCommDestroy(rank.comm, &comm), ncclInvalidArgument, "has been destroyed");
  }
}

// Every rank has its number in the first value. The team's first rank adds those up, and gives all the sum in the
// second.
__global__ void multicast(int* verdict, ncclDevComm comm, ncclTeam team, ncclMultimemHandle handle,
                          ncclLsaBarrierHandle barriers, ncclSymPtr<float> values, void* from_host) {
  const ncclCoopCta block;
  ncclLsaBarrierSession<ncclCoopCta> barrier(block, comm, team, barriers, 0, true, handle);
  float* const all = values.multimemPtr(handle);
  EXPECT(all == from_host);
  if (threadIdx.x == 0) values.localPtr()[0] = 1 + comm.rank, values.localPtr()[1] = -1;
  barrier.sync(block, cuda::memory_order_acq_rel);
  if (team.rank == 0 && threadIdx.x == 1) oxcclMultimemStore(all + 1, oxcclMultimemLoadSum(all));
  barrier.sync(block, cuda::memory_order_acq_rel);
  float sum = 0;
  for (int peer = 0; peer < team.nRanks; ++peer) sum += 1 + ncclTeamRankToWorld(comm, team, peer);
  EXPECT(values.localPtr()[1] == sum);
  barrier.sync(block, cuda::memory_order_acq_rel);
}

// For LSA teams of 4 ranks.
inline void multimem(Rank& rank) {
  CHECK(rank.properties.multimemSupport);
  const Window<int> verdicts = rank.window<int>(1);
  const auto window = [&](size_t step) {
    ncclWindow_t made;
    const size_t lead = 260 + rank.rank * step;
    NCCL(ncclCommWindowRegister(rank.comm, rank.allocate<char>(lead + 64) + lead, 64, &made, NCCL_WIN_COLL_SYMMETRIC));
    return made;
  };
  const ncclWindow_t early = window(2 << 20), uneven = window(4096), dropped = window(0);
  if (rank.rank == 1) NCCL(ncclCommWindowDeregister(rank.comm, dropped));

  const ncclTeam lsa = ncclTeamLsa(rank.comm);
  const ncclTeam teams[] = {lsa, ncclTeamInnerFactor(lsa, 2), ncclTeamOuterFactor(lsa, 2)};
  ncclMultimemHandle handles[3];
  ncclLsaBarrierHandle barriers[3];
  ncclTeamRequirements wanted[3];
  ncclDevResourceRequirements entries[3];
  for (int nth = 0; nth < 3; ++nth) {
    NCCL(ncclLsaBarrierCreateRequirement(teams[nth], 1, &barriers[nth], &entries[nth]));
    entries[nth].next = nth < 2 ? &entries[nth + 1] : nullptr;
    wanted[nth] = {nth < 2 ? &wanted[nth + 1] : nullptr, teams[nth], true, &handles[nth]};
  }
  ncclDevCommRequirements_t requirements = lsa_barriers(0);
  requirements.lsaMultimem = true, requirements.teamRequirementsList = wanted;
  requirements.resourceRequirementsList = entries;
  const ncclDevComm comm = rank.dev_comm(requirements);
  CHECK(comm.lsaMultimem.mcBasePtr == handles[0].mcBasePtr);

  void *address, *of_lsa;
  for (int life = 0; life < 3; ++life) {
    const ncclWindow_t used = life == 0 ? early : window(0);
    NCCL(ncclGetLsaMultimemDevicePointer(used, 8, &of_lsa));
    for (int nth = 0; nth < 3; ++nth) {
      NCCL(ncclGetMultimemDevicePointer(used, 8, handles[nth], &address));
      CHECK((address == of_lsa) == (nth == 0));
      PASSES(rank, verdicts, multicast, 1, 32, comm, teams[nth], handles[nth], barriers[nth],
             ncclSymPtr<float>(used, 8), address);
      // The next team's first writes must not meet this one's last reads.
      NCCL(ncclAllReduce(verdicts.memory, verdicts.memory, 1, ncclInt, ncclMax, rank.comm, rank.stream));
    }
    NCCL(ncclCommWindowDeregister(rank.comm, used));
  }
  FAILS(ncclGetLsaMultimemDevicePointer(uneven, 0, &address), ncclInvalidUsage, "has no multimem");
  FAILS(ncclGetMultimemDevicePointer(uneven, 0, {&address}, &address), ncclInvalidArgument, "not a handle");
  wanted[0].team = {3, 0, 1};
  ncclDevComm unmade;
  FAILS(ncclDevCommCreate(rank.comm, &requirements, &unmade), ncclInvalidArgument, "is not a factor");
}
