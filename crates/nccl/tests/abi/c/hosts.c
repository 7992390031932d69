/* Ranks on several hosts, which NCCL_HOSTID pretends. */

#include <rccl/rccl.h>

#include "check.h"

/* More than one host can hold. */
#define MANY 66

/* Each host is a process, and each of its ranks a thread. */
static void on_hosts(int hosts, int size, void (*body)(ncclComm_t, int, int)) {
  setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
  ncclUniqueId id = new_id();
  for (int host = 0; host < hosts; host++) {
    if (fork_rank() != 0) continue;
    pthread_t threads[MANY];
    Rank ranks[MANY];
    setenv("NCCL_HOSTID", (char[]){'a' + host, 0}, 1);
    for (int rank = host; rank < size; rank += hosts) {
      ranks[rank] = (Rank){body, id, rank, size};
      CHECK(pthread_create(&threads[rank], NULL, live, &ranks[rank]) == 0);
    }
    for (int rank = host; rank < size; rank += hosts) pthread_join(threads[rank], NULL);
    exit(0);
  }
  CHECK(failed_children() == 0);
}

static void add_by_host(ncclComm_t comm, int rank, int size) {
  /* (2^24 + 0) + (1 + 1). In the order of the ranks, each 1 would be rounded away. */
  float value = (float[]){16777216, 1, 0, 1}[rank];
  OK(ncclAllReduce(&value, &value, 1, ncclFloat, ncclSum, comm, NULL));
  CHECK(size == 4 && value == 16777218);
}

static void order(void) { on_hosts(2, 4, add_by_host); }

static void ask_for_teams(ncclComm_t comm, int rank, int size) {
  ncclTeam_t teams[] = {ncclTeamWorld(comm), ncclTeamLsa(comm), ncclTeamRail(comm)};
  HOLDS(teams, size, rank, 1, 1, 0, 1, size, rank, 1);
  ncclCommProperties_t props = NCCL_COMM_PROPERTIES_INITIALIZER;
  OK(ncclCommQueryProperties(comm, &props));
  CHECK(props.nLsaTeams == size && props.hostRmaSupport);
}

static void teams(void) { on_hosts(2, 3, ask_for_teams); }

static void call_with_many(ncclComm_t comm, int rank, int size) {
  int sent[MANY] = {rank}, received[MANY];
  OK(ncclAllReduce(sent, received, 1, ncclInt, ncclSum, comm, NULL));
  CHECK(received[0] == size * (size - 1) / 2);

  /* Every part but the last is taken in before the refusal, and no pair of ranks has to connect. */
  size_t counts[MANY], starts[MANY];
  for (int peer = 0; peer < size; peer++) counts[peer] = 1, starts[peer] = peer + 1 < size ? (size_t)peer : SIZE_MAX;
  REFUSED(ncclAlltoAllv(sent, counts, starts, received, counts, starts, ncclInt, comm, NULL), "sdispls[65]");
}

static void many_ranks(void) { on_hosts(11, MANY, call_with_many); }

MAIN(SCENARIO(order), SCENARIO(teams), SCENARIO(many_ranks))
