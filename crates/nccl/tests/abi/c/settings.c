/* The parameter calls, and small jobs whose log settings.rs reads. */

#include <limits.h>
#include <stdint.h>

#include "check.h"

static ncclParamHandle_t bind_to(const char* key) {
  ncclParamHandle_t handle = NULL;
  OK(ncclParamBind(&handle, key));
  return handle;
}

static int reads(const char* key, const char* expected) {
  const char* value;
  int length;
  OK(ncclParamGetParameter(key, &value, &length));
  return !strcmp(value, expected) && length == (int)strlen(expected);
}

static void write_file(const char* path, const char* text) {
  FILE* file = fopen(path, "w");
  CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

/* The types, numbers and spellings are those that NCCL 2.32.7 gives. */
static void types(void) {
  uint64_t u64;
  uint32_t u32;
  int32_t i32;
  const char* text;
  char raw[16];
  int length;
  OK(ncclParamGetU64(bind_to("NCCL_DEBUG_SUBSYS"), &u64));
  CHECK(u64 == 0x1081 && reads("NCCL_DEBUG_SUBSYS", "INIT,ENV,BOOTSTRAP"));
  OK(ncclParamGetU32(bind_to("NCCL_DEBUG_TIMESTAMP_LEVELS"), &u32));
  CHECK(u32 == 0x44 && reads("NCCL_DEBUG_TIMESTAMP_LEVELS", "WARN,ATTN"));
  OK(ncclParamGetStr(bind_to("NCCL_DEBUG_TIMESTAMP_FORMAT"), &text));
  CHECK(!strcmp(text, "[%F %T] "));
  OK(ncclParamGet(bind_to("NCCL_DEBUG_TIMESTAMP_FORMAT"), raw, 9, &length));
  CHECK(length == 9 && !memcmp(raw, "[%F %T] ", 9));
  OK(ncclParamGetStr(bind_to("NCCL_DEBUG_FILE"), &text));
  CHECK(!*text);

  ncclParamHandle_t ctas = bind_to("NCCL_MAX_CTAS");
  OK(ncclParamGetI32(ctas, &i32));
  CHECK(i32 == INT_MIN && reads("NCCL_MAX_CTAS", ""));
  setenv("NCCL_MAX_CTAS", "0x10", 1);
  setenv("NCCL_DEBUG", "attn", 1);
  setenv("NCCL_DEBUG_SUBSYS", "^init, Coll", 1);
  OK(ncclParamGetI32(ctas, &i32));
  CHECK(i32 == 16 && reads("NCCL_MAX_CTAS", "16"));
  OK(ncclParamGet(bind_to("NCCL_DEBUG"), &i32, sizeof i32, &length));
  CHECK(length == 4 && i32 == 6 && reads("NCCL_DEBUG", "ATTN"));
  OK(ncclParamGetU64(bind_to("NCCL_DEBUG_SUBSYS"), &u64));
  CHECK(u64 == ~(uint64_t)3);
}

static void keys(void) {
  const char** table;
  int count, seen = 0, length;
  char raw[4096];
  OK(ncclParamGetAllParameterKeys(&table, &count));
  for (int i = 0; i < count; i++) {
    OK(ncclParamGet(bind_to(table[i]), raw, sizeof raw, &length));
    CHECK(length > 0 && (i == 0 || strcmp(table[i - 1], table[i]) < 0));
    seen += !strcmp(table[i], "NCCL_DEBUG") || !strcmp(table[i], "OXCCL_TIMEOUT");
  }
  CHECK(seen == 2);
}

static void refusals(void) {
  ncclParamHandle_t handle, ctas = bind_to("NCCL_MAX_CTAS");
  union {
    int8_t i8; int16_t i16; int32_t i32; int64_t i64;
    uint8_t u8; uint16_t u16; uint32_t u32; uint64_t u64;
  } out = {.u64 = 7};
  const char *text = "stale", **table;
  int length = 1;
  REFUSED(ncclParamBind(&handle, "NCCL_NVLS_ENABLE"), "NCCL_NVLS_ENABLE is not a setting");
  REFUSED(ncclParamBind(&handle, NULL), "key is null");
  REFUSED(ncclParamBind(NULL, "NCCL_DEBUG"), "out is null");
  REFUSED(ncclParamGetParameter("DEBUG", &text, &length), "DEBUG is not a setting");
  CHECK(text == NULL && length == 0);
  REFUSED(ncclParamGetParameter("NCCL_DEBUG", NULL, &length), "value is null");
  REFUSED(ncclParamGetAllParameterKeys(&table, NULL), "tableLen is null");
  REFUSED(ncclParamGetI32(NULL, &out.i32), "not a handle");
  REFUSED(ncclParamGetI32((ncclParamHandle_t)&out, &out.i32), "not a handle");
  REFUSED(ncclParamGetI32(ctas, NULL), "out is null");
  REFUSED(ncclParamGetI8(ctas, &out.i8), "read it with ncclParamGetI32");
  REFUSED(ncclParamGetI16(ctas, &out.i16), "another type");
  REFUSED(ncclParamGetI64(ctas, &out.i64), "another type");
  REFUSED(ncclParamGetU8(ctas, &out.u8), "another type");
  REFUSED(ncclParamGetU16(ctas, &out.u16), "another type");
  REFUSED(ncclParamGetU32(ctas, &out.u32), "another type");
  REFUSED(ncclParamGetU64(ctas, &out.u64), "another type");
  REFUSED(ncclParamGetStr(ctas, &text), "another type");
  length = 1;
  REFUSED(ncclParamGet(ctas, &out, 3, &length), "takes 4 bytes");
  REFUSED(ncclParamGet(ctas, &out, -1, &length), "maxLen -1");
  CHECK(out.u64 == 7 && length == 0);
  setenv("NCCL_MAX_CTAS", "many", 1);
  FAILS(ncclParamGetI32(ctas, &out.i32), ncclInvalidUsage, "NCCL_MAX_CTAS=many");
}

static void rereading(void) {
  ncclComm_t comm;
  write_file(".nccl.conf", "# Ours.\nNCCL_MAX_CTAS=many\n");
  FAILS(ncclCommInitRank(&comm, 1, new_id(), 0), ncclInvalidUsage, "NCCL_MAX_CTAS=many is not valid (");
  CHECK(strstr(ncclGetLastError(NULL), "/.nccl.conf:2)"));
  write_file(".nccl.conf", "NCCL_MAX_CTAS=4\n");
  CHECK(reads("NCCL_MAX_CTAS", "4"));
  write_file(".nccl.conf", "NCCL_MAX_CTAS=5\n");
  CHECK(reads("NCCL_MAX_CTAS", "4"));
  ncclResetDebugInit();
  CHECK(reads("NCCL_MAX_CTAS", "5"));
  write_file(".nccl.conf", "NCCL_MAX_CTAS=6\n");
  ncclResetDebugInitInternal();
  CHECK(reads("NCCL_MAX_CTAS", "6"));
}

static void dump(void) { ncclParamDumpAll(); }

static void set_up(void) {
  ncclComm_t comms[2];
  OK(ncclCommInitAll(comms, 2, NULL));
  destroy_all(comms, 2);
}

/* Two communicators of two ranks, then an error. */
static void job(void) {
  for (int i = 0; i < 2; i++) {
    ncclComm_t comms[2];
    OK(ncclCommInitAll(comms, 2, NULL));
    check_usable(comms, 2);
    destroy_all(comms, 2);
  }
  REFUSED(ncclGetVersion(NULL), "version");
}

/* As Python clients do. */
static void set_after_loading(void) {
  int version;
  OK(ncclGetVersion(&version));
  new_id();
  CHECK(reads("NCCL_DEBUG", "NONE"));
  setenv("NCCL_DEBUG", "INFO", 1);
  job();
  setenv("NCCL_NVLS_ENABLE", "0", 1);
  ncclResetDebugInit();
  job();
}

static void forked(void) {
  job();
  if (fork_rank() == 0) job(), exit(0);
  CHECK(failed_children() == 0);
}

static void late_rank(void) {
  ncclComm_t comm;
  setenv("OXCCL_WARN_AFTER", "0.05", 1);
  setenv("OXCCL_TIMEOUT", "1", 1);
  FAILS(ncclCommInitRank(&comm, 2, new_id(), 0), ncclRemoteError, "rank 1");
}

MAIN(SCENARIO(types), SCENARIO(keys), SCENARIO(refusals), SCENARIO(rereading), SCENARIO(dump), SCENARIO(set_up),
     SCENARIO(job), SCENARIO(set_after_loading), SCENARIO(forked), SCENARIO(late_rank))
