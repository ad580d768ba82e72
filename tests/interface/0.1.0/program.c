// A program written for the headers beside it. It must work with every later libtfwire.
// It passes structs by value, in arrays and as outputs, over the transport that its argument names,
// and prints the counters.

#include <assert.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tfwire.h"

enum { LENGTH = 700 * 1000 };
static int32_t numbers[LENGTH];
static sem_t finished;

static void must(tfwire_status status) {
  if (status == TFWIRE_OK) return;
  fprintf(stderr, "status %u: %s\n", status, tfwire_last_error());
  exit(1);
}

static tfwire_bytes text(const char* it) { return (tfwire_bytes){it, strlen(it)}; }

static void serve(void* context, tfwire_request* request, tfwire_bytes key) {
  const tfwire_segment memory = {numbers, sizeof numbers, TFWIRE_MEMORY_HOST};
  must(tfwire_request_reply_from(request, key, memory, NULL, NULL));
}

static void fetched(void* context, const tfwire_result* result) {
  assert(result->status == TFWIRE_OK && result->meta.len == strlen("numbers"));
  assert(result->len == sizeof numbers && memcmp(result->data, numbers, result->len) == 0);
  tfwire_buffer_free(result->buffer);
  sem_post(&finished);
}

static void asked(void* context, tfwire_call* call, tfwire_bytes method, uint64_t lane,
                  const tfwire_received* question) {
  static const tfwire_part parts[] = {{{"a", 1}, {numbers, 4}}, {{"b", 1}, {numbers + 1, 8}}};
  must(tfwire_call_answer(call, (tfwire_message){.tensors = parts, .count = 2}));
}

static void answered(void* context, const tfwire_received* answer) {
  assert(answer->head.status == TFWIRE_OK && answer->count == 2);
  const tfwire_result* second = &answer->tensors[1];
  assert(second->len == 8 && memcmp(second->data, numbers + 1, 8) == 0);
  sem_post(&finished);
}

static void fetch_and_call(tfwire_endpoint* const endpoints[2]) {
  const char* ticket;
  tfwire_peer* peer;
  uint64_t id;
  must(tfwire_endpoint_ticket(endpoints[0], &ticket));
  must(tfwire_endpoint_take_calls(endpoints[0], asked, NULL));
  must(tfwire_endpoint_connect(endpoints[1], "first", ticket, &peer));
  must(tfwire_peer_fetch(peer, text("numbers"), 0, fetched, NULL, &id));
  sem_wait(&finished);
  must(tfwire_peer_call(peer, "parts", 0, (tfwire_message){.count = 0}, answered, NULL, &id));
  sem_wait(&finished);
  tfwire_peer_free(peer);
}

static void reduced(void* length, const tfwire_outcome* outcome) {
  assert(outcome->status == TFWIRE_OK && outcome->shape_len == 1);
  assert(outcome->shape[0] == *(size_t*)length);
  for (size_t i = 0; i < outcome->shape[0]; i++) {
    assert(((const int32_t*)outcome->data)[i] == 2 * numbers[i]);
  }
  tfwire_buffer_free(outcome->buffer);
  sem_post(&finished);
}

static void reduce_two_tensors_at_once(tfwire_endpoint* const endpoints[2]) {
  size_t lengths[] = {3, LENGTH};
  tfwire_collective both[2];
  const char* member[2];
  for (int i = 0; i < 2; i++) {
    both[i] = (tfwire_collective){.name = i == 0 ? "small" : "large",
                                  .operation = "allreduce",
                                  .reduction = "sum",
                                  .dtype = "int32",
                                  .shape = &lengths[i],
                                  .shape_len = 1,
                                  .data = {numbers, lengths[i] * sizeof *numbers},
                                  .done = reduced,
                                  .done_context = &lengths[i]};
    must(tfwire_endpoint_member(endpoints[i], &member[i]));
  }
  char members[4096];
  snprintf(members, sizeof members, "%s\n%s", member[0], member[1]);
  tfwire_group* groups[2];
  for (int rank = 0; rank < 2; rank++) {
    uint64_t id;
    must(tfwire_group_form(endpoints[rank], "pair", members, &groups[rank]));
    must(tfwire_group_start(groups[rank], both, 2, &id));
  }
  for (int i = 0; i < 4; i++) sem_wait(&finished);
  for (int rank = 0; rank < 2; rank++) tfwire_group_free(groups[rank]);
}

static void an_output_keeps_its_size(void) {
  struct {
    tfwire_place place;
    size_t behind;
  } it = {.behind = 12345};
  must(tfwire_world_join());
  must(tfwire_world_place(&it.place));
  assert(it.place.size == 1 && it.place.cross_size == 1 && it.behind == 12345);
  must(tfwire_world_leave());
}

int main(int argc, char** argv) {
  assert(argc == 2);
  sem_init(&finished, 0, 0);
  for (int i = 0; i < LENGTH; i++) numbers[i] = i;
  tfwire_endpoint* endpoints[2];
  must(tfwire_endpoint_open("first", "127.0.0.1", argv[1], serve, NULL, &endpoints[0]));
  must(tfwire_endpoint_open("second", "127.0.0.1", argv[1], serve, NULL, &endpoints[1]));
  fetch_and_call(endpoints);
  reduce_two_tensors_at_once(endpoints);
  an_output_keeps_its_size();

  char* counters;
  must(tfwire_report_stats(&counters));
  puts(counters);
  tfwire_report_free(counters);
  for (int i = 0; i < 2; i++) tfwire_endpoint_free(endpoints[i]);
  return 0;
}
