// Tests the C ABI of collectives, with two ranks in one process.

#include <semaphore.h>
#include <stdatomic.h>

#include "check.h"
#include "tfwire.h"

enum { LENGTH = 200 * 1000 };
static int32_t numbers[2][LENGTH];

typedef struct {
  sem_t done;
  atomic_int releases;
  size_t length;
  tfwire_outcome outcome;
  char message[256];
} Call;

static void release(void* call) { ((Call*)call)->releases++; }

static void done(void* context, const tfwire_outcome* outcome) {
  Call* call = context;
  call->outcome = *outcome;
  copy_text(call->message, sizeof call->message, outcome->message);
  sem_post(&call->done);
}

static tfwire_collective sum(Call* call, const int32_t* values, size_t length) {
  *call = (Call){.length = length};
  sem_init(&call->done, 0, 0);
  return (tfwire_collective){.name = "w",
                             .operation = "allreduce",
                             .reduction = "sum",
                             .dtype = "int32",
                             .shape = &call->length,
                             .shape_len = 1,
                             .data = {values, length * 4},
                             .release = release,
                             .done = done,
                             .release_context = call,
                             .done_context = call};
}

// Has both ranks sum so many numbers, and waits for them.
static void run(tfwire_group* groups[2], Call calls[2], size_t first_length, size_t second_length) {
  uint64_t id;
  for (int rank = 0; rank < 2; rank++) {
    const tfwire_collective it =
        sum(&calls[rank], numbers[rank], rank ? second_length : first_length);
    CHECK_OK(tfwire_group_start(groups[rank], &it, 1, &id));
  }
  for (int rank = 0; rank < 2; rank++) sem_wait(&calls[rank].done);
}

// With a driver or without, this is no GPU's memory.
static void host_memory_is_refused_as_a_gpus_and_released(tfwire_group* group) {
  Call call;
  tfwire_collective it = sum(&call, numbers[0], 1);
  it.done = NULL;
  const tfwire_gpu_output output = {.data = numbers[1], .len = 4};
  tfwire_group_request* request = NULL;
  CHECK(tfwire_group_submit_on_gpu(group, &it, &output, 1, NULL, 0, &request) ==
        TFWIRE_INVALID_ARGUMENT);
  CHECK(strstr(tfwire_last_error(), "its input: ") && call.releases == 1 && request == NULL);
  CHECK(tfwire_group_submit_on_gpu(group, &it, NULL, 1, NULL, 0, &request) != TFWIRE_OK);
  CHECK(strstr(tfwire_last_error(), "outputs is null") && call.releases == 2);
}

static void a_failed_start_releases_all_and_completes_none(tfwire_group* group) {
  const char* complaints[] = {"name",  "string", "gossip",  "reduction",
                              "shape", "done",   "4 bytes", "group"};
  for (int fault = 0; fault < 8; fault++) {
    Call calls[3];
    tfwire_collective all[3];
    uint64_t id;
    for (int i = 0; i < 3; i++) all[i] = sum(&calls[i], numbers[0], 2);
    if (fault == 0) all[1].name = NULL;
    if (fault == 1) all[1].dtype = "string";
    if (fault == 2) all[1].operation = "gossip";
    if (fault == 3) all[1].reduction = NULL;
    if (fault == 4) all[1].shape = NULL;
    if (fault == 5) all[1].done = NULL;
    if (fault == 6) all[1].data.len = 4;
    CHECK_REFUSED(tfwire_group_start(fault == 7 ? NULL : group, all, 3, &id), complaints[fault]);
    for (int i = 0; i < 3; i++) CHECK(calls[i].releases == 1 && sem_trywait(&calls[i].done) != 0);
  }
}

static tfwire_collective borrowed_sum(const int32_t* values, const size_t* length) {
  return (tfwire_collective){.name = "borrowed",
                             .operation = "allreduce",
                             .reduction = "sum",
                             .dtype = "int32",
                             .shape = length,
                             .shape_len = 1,
                             .data = {values, *length * 4}};
}

static void post(void* semaphore) { sem_post(semaphore); }

static void requests_work_in_place_and_into_the_pool(tfwire_group* groups[2]) {
  static int32_t own[LENGTH];
  const size_t length = LENGTH;
  memcpy(own, numbers[0], sizeof own);
  const tfwire_collective first = borrowed_sum(own, &length);
  const tfwire_collective second = borrowed_sum(numbers[1], &length);
  const tfwire_output in_place = {own, sizeof own};
  tfwire_group_request* requests[2];
  sem_t completed;
  sem_init(&completed, 0, 0);

  CHECK_OK(tfwire_group_submit(groups[0], &first, &in_place, 1, 1000, &requests[0]));
  CHECK(!tfwire_group_request_test(requests[0]));
  CHECK_REFUSED(tfwire_group_request_take(requests[0], 0, NULL), "not yet");
  CHECK_OK(tfwire_group_request_notify(requests[0], post, &completed));
  CHECK_OK(tfwire_group_submit(groups[1], &second, NULL, 1, 0, &requests[1]));
  CHECK_OK(tfwire_group_request_wait(requests[1], TFWIRE_FOREVER));
  CHECK(sem_wait(&completed) == 0 && tfwire_group_request_test(requests[0]));

  const tfwire_outcome* outcome;
  CHECK_OK(tfwire_group_request_take(requests[0], 0, NULL));
  CHECK_OK(tfwire_group_request_take(requests[1], 0, &outcome));
  CHECK(outcome->len == sizeof own && outcome->shape_len == 1 && outcome->shape[0] == LENGTH);
  for (int i = 0; i < LENGTH; i++) CHECK(own[i] == 2 * i + 1);
  CHECK(memcmp(outcome->data, own, sizeof own) == 0);
  tfwire_buffer_free(outcome->buffer);
  CHECK_REFUSED(tfwire_group_request_take(requests[1], 0, NULL), "no longer");
  for (int rank = 0; rank < 2; rank++) tfwire_group_request_free(requests[rank]);
}

static void a_request_that_is_cancelled_or_freed_leaves_its_output_alone(tfwire_group* group) {
  int32_t value = 7;
  const size_t length = 1;
  tfwire_collective lonely = borrowed_sum(&value, &length);
  const tfwire_output in_place = {&value, sizeof value};
  tfwire_group_request* request;
  CHECK_OK(tfwire_group_submit(group, &lonely, &in_place, 1, 0, &request));
  CHECK_OK(tfwire_group_request_cancel(request));
  CHECK_OK(tfwire_group_request_wait(request, TFWIRE_FOREVER));
  CHECK(tfwire_group_request_take(request, 0, NULL) == TFWIRE_CANCELLED);
  tfwire_group_request_free(request);
  CHECK_OK(tfwire_group_submit(group, &lonely, &in_place, 1, 0, &request));
  tfwire_group_request_free(request);
  CHECK(value == 7);

  CHECK_REFUSED(tfwire_group_submit(group, &lonely, NULL, 1, 0, NULL), "request");
  lonely.done = done;
  CHECK_REFUSED(tfwire_group_submit(group, &lonely, NULL, 1, 0, &request), "done must be null");
  CHECK_REFUSED(tfwire_group_request_wait(NULL, 0), "request");
  CHECK(!tfwire_group_request_test(NULL));
}

static void a_process_alone_is_a_world_of_one(void) {
  tfwire_place place;
  tfwire_group* group = NULL;
  const size_t other = 1;
  CHECK(tfwire_world_place(&place) == TFWIRE_FAILED_PRECONDITION);
  CHECK_OK(tfwire_world_join());
  CHECK(tfwire_world_place(&place) == TFWIRE_OK && place.rank == 0 && place.size == 1);
  CHECK_REFUSED(tfwire_world_group(&other, 1, &group), "[1]");
  CHECK_OK(tfwire_world_group(NULL, 0, &group));
  CHECK_OK(tfwire_world_leave());

  Call call;
  uint64_t id;
  const tfwire_collective late = sum(&call, numbers[0], 1);
  CHECK_OK(tfwire_group_start(group, &late, 1, &id));
  CHECK(sem_wait(&call.done) == 0 && strstr(call.message, "rank 0 has left"));
  tfwire_group_free(group);
}

static void keep_answer(void* kept, size_t rank, tfwire_bytes question, tfwire_answer* answer) {
  CHECK(rank == 1 && question.len > 0);
  ((void**)kept)[0] = answer;
}

static void note_decided(void* kept, const tfwire_result* result) {
  CHECK(result->status == TFWIRE_OK);
  ((void**)kept)[1] = kept;
}

static void rosters_form_a_group_only_of_ranks_that_answer(tfwire_endpoint* const endpoints[2]) {
  tfwire_rosters* rosters;
  const char* member;
  CHECK_OK(tfwire_endpoint_member(endpoints[1], &member));
  CHECK_OK(tfwire_rosters_new(endpoints[0], &rosters));
  CHECK_REFUSED(tfwire_rosters_decide(rosters, 0, 0, 2, NULL, note_decided, NULL), "ask");
  for (int answers = 0; answers < 2; answers++) {
    void* kept[2] = {NULL, NULL};
    bool is_decided;
    tfwire_group* group;
    CHECK_OK(tfwire_rosters_decide(rosters, answers, 0, 2, keep_answer, note_decided, kept));
    CHECK(tfwire_rosters_find(rosters, answers, &is_decided, &group) == TFWIRE_OK && !is_decided);
    if (answers) {
      CHECK_OK(tfwire_answer_give(kept[0], TFWIRE_OK, (tfwire_bytes){member, strlen(member)},
                                  (tfwire_bytes){NULL, 0}));
    } else {
      tfwire_answer_free(kept[0]);
    }
    CHECK_OK(tfwire_rosters_find(rosters, answers, &is_decided, &group));
    CHECK(kept[1] != NULL && is_decided && (group != NULL) == answers);
    tfwire_group_free(group);
  }
  tfwire_rosters_free(rosters);
}

static void serve(void* context, tfwire_request* request, tfwire_bytes key) {
  CHECK(!"a group's request reached the program" && context && request && key.len);
}

int main(void) {
  tfwire_endpoint* endpoints[2];
  tfwire_group* groups[2];
  char members[1024] = "";
  for (int rank = 0; rank < 2; rank++) {
    const char* member;
    CHECK_OK(
        tfwire_endpoint_open(rank ? "b" : "a", "127.0.0.1", "tcp", serve, NULL, &endpoints[rank]));
    CHECK_OK(tfwire_endpoint_member(endpoints[rank], &member));
    strcat(strcat(members, member), "\n");
    for (int i = 0; i < LENGTH; i++) numbers[rank][i] = i + rank;
  }
  CHECK_REFUSED(tfwire_group_form(endpoints[0], "pair", "", &groups[0]), "among");
  CHECK(tfwire_group_form(endpoints[0], "pair", "tfwire-collectives/0 a b", &groups[0]) !=
        TFWIRE_OK);
  CHECK(strstr(tfwire_last_error(), "a rank speaks tfwire-collectives/0"));
  for (int rank = 0; rank < 2; rank++) {
    CHECK_OK(tfwire_group_form(endpoints[rank], "pair", members, &groups[rank]));
  }
  a_failed_start_releases_all_and_completes_none(groups[1]);
  host_memory_is_refused_as_a_gpus_and_released(groups[1]);
  rosters_form_a_group_only_of_ranks_that_answer(endpoints);

  a_request_that_is_cancelled_or_freed_leaves_its_output_alone(groups[1]);
  requests_work_in_place_and_into_the_pool(groups);

  Call calls[2];
  run(groups, calls, 1, 2);
  CHECK(calls[1].outcome.status == TFWIRE_FAILED_PRECONDITION &&
        strstr(calls[1].message, "int32[2] on b"));
  run(groups, calls, LENGTH, LENGTH);
  for (int rank = 0; rank < 2; rank++) {
    const tfwire_outcome* outcome = &calls[rank].outcome;
    CHECK(outcome->status == TFWIRE_OK && outcome->len == LENGTH * 4 && calls[rank].releases == 1);
    for (int i = 0; i < LENGTH; i++) CHECK(((const int32_t*)outcome->data)[i] == 2 * i + 1);
    tfwire_buffer_free(outcome->buffer);
  }
  CHECK_OK(tfwire_group_abort(groups[1], TFWIRE_ABORTED, (tfwire_bytes){"enough", 6}));
  run(groups, calls, 1, 1);
  CHECK(calls[0].outcome.status == TFWIRE_ABORTED && strstr(calls[0].message, "failed: enough"));
  for (int rank = 0; rank < 2; rank++) {
    tfwire_endpoint_free(endpoints[rank]);
    tfwire_group_free(groups[rank]);
  }

  a_process_alone_is_a_world_of_one();
  printf("tfwire %s\n", tfwire_version());
  return 0;
}
