// Tests calls and pool memory as a C program uses them.

#include <semaphore.h>
#include <stdio.h>
#include <string.h>

#include "check.h"
#include "tfwire.h"

enum { LARGE = 3 * 1000 * 1000 };
static unsigned char tensor[LARGE];
static sem_t asked, answered, released, hung_up, observed;
static tfwire_call* call;

// What the last question or answer held.
static struct {
  tfwire_status status;
  char note[32], message[128];
  size_t count;
  bool is_whole;
} last;

static tfwire_bytes text(const char* string) { return (tfwire_bytes){string, strlen(string)}; }

static void post(void* semaphore) { sem_post(semaphore); }

static void keep(void* semaphore, const tfwire_received* received) {
  last.status = received->head.status;
  copy_text(last.note, sizeof last.note, received->head.meta);
  copy_text(last.message, sizeof last.message, received->head.message);
  last.count = received->count;
  last.is_whole = true;
  for (size_t i = 0; i < received->count; i++) {
    const tfwire_result it = received->tensors[i];
    last.is_whole &=
        !memcmp(&it.len, it.meta.data, it.meta.len) && !memcmp(it.data, tensor, it.len);
    tfwire_buffer_free(it.buffer);
  }
  sem_post(semaphore);
}

static void take(void* context, tfwire_call* taken, tfwire_bytes method, uint64_t lane,
                 const tfwire_received* question) {
  CHECK(method.len == 3 && !memcmp(method.data, "run", 3) && lane == 5);
  call = taken;
  keep(context, question);
}

static void refuse(void* context, tfwire_request* request, tfwire_bytes key) {
  (void)context;
  tfwire_request_fail(request, TFWIRE_NOT_FOUND, key, text(""));
}

static void observe(void* semaphore, const tfwire_transfer* transfer) {
  if (transfer->is_call && transfer->bytes == LARGE + 7) sem_post(semaphore);
}

static tfwire_message message(const char* note) {
  static const size_t sizes[] = {7, LARGE};
  static const tfwire_part parts[] = {{{&sizes[0], sizeof *sizes}, {tensor, 7}},
                                      {{&sizes[1], sizeof *sizes}, {tensor, LARGE}}};
  return (tfwire_message){text(note), parts, 2, post, &released};
}

static uint64_t ask(tfwire_peer* peer) {
  uint64_t id = 0;
  CHECK_OK(tfwire_peer_call(peer, "run", 5, message("why"), keep, &answered, &id));
  sem_wait(&asked);
  CHECK(!strcmp(last.note, "why") && last.count == 2 && last.is_whole);
  sem_wait(&released);
  return id;
}

static tfwire_status outcome(void) {
  sem_wait(&answered);
  return last.status;
}

static void calls_end_in_every_way(tfwire_peer* peer) {
  ask(peer);
  CHECK_OK(tfwire_call_answer(call, message("because")));
  CHECK(outcome() == TFWIRE_OK && !strcmp(last.note, "because") && last.count == 2 &&
        last.is_whole);
  CHECK(sem_wait(&released) == 0 && sem_trywait(&observed) == 0);

  ask(peer);
  CHECK_OK(tfwire_call_fail(call, 11, text("no more"), text("")));
  CHECK(outcome() == 11 && !strcmp(last.message, "no more"));

  ask(peer);
  tfwire_message dangling = message("");
  dangling.tensors = NULL;
  CHECK_REFUSED(tfwire_call_answer(call, dangling), "tensors");
  CHECK(sem_trywait(&released) == 0 && outcome() == TFWIRE_INVALID_ARGUMENT);

  const uint64_t id = ask(peer);
  CHECK_OK(tfwire_call_watch(call, post, post, &hung_up));
  CHECK_OK(tfwire_peer_hang_up(peer, id));
  CHECK(outcome() == TFWIRE_CANCELLED && sem_wait(&hung_up) == 0 && sem_wait(&hung_up) == 0);
  CHECK_OK(tfwire_call_answer(call, message("late")));
  CHECK(sem_trywait(&released) == 0);
}

static void an_interrupted_call_waits_for_its_callee(tfwire_peer* peer) {
  const uint64_t id = ask(peer);
  CHECK_OK(tfwire_call_watch(call, post, post, &hung_up));
  CHECK_OK(tfwire_peer_interrupt(peer, id));
  CHECK(sem_wait(&hung_up) == 0 && sem_trywait(&answered) != 0);
  CHECK_OK(tfwire_call_fail(call, TFWIRE_CANCELLED, text("stopped"), text("")));
  CHECK(outcome() == TFWIRE_CANCELLED && sem_wait(&hung_up) == 0);
}

static void a_timer_expires_or_is_cancelled(void) {
  static sem_t events;
  sem_init(&events, 0, 0);
  tfwire_timer* timer = NULL;
  CHECK_OK(tfwire_timer_start(1000, post, post, &events, &timer));
  CHECK(sem_wait(&events) == 0 && sem_wait(&events) == 0);
  tfwire_timer_free(timer);

  CHECK_OK(tfwire_timer_start(UINT64_MAX, post, post, &events, &timer));
  tfwire_timer_free(timer);
  CHECK(sem_wait(&events) == 0 && sem_trywait(&events) != 0);

  CHECK_REFUSED(tfwire_timer_start(0, NULL, post, &events, &timer), "expired");
  CHECK(sem_trywait(&events) == 0);
  tfwire_timer_free(NULL);
}

static void bad_arguments_are_refused(tfwire_endpoint* server, tfwire_peer* peer) {
  uint64_t id = 0;
  CHECK_REFUSED(tfwire_peer_call(NULL, "run", 0, message(""), keep, NULL, &id), "peer");
  CHECK_REFUSED(tfwire_peer_call(peer, NULL, 0, message(""), keep, NULL, &id), "method");
  CHECK_REFUSED(tfwire_peer_call(peer, "run", 0, message(""), NULL, NULL, &id), "done");
  CHECK_REFUSED(tfwire_call_answer(NULL, message("")), "call");
  CHECK_REFUSED(tfwire_call_watch(NULL, NULL, post, &released), "call");
  for (int i = 0; i < 5; i++) CHECK(sem_trywait(&released) == 0);
  CHECK_REFUSED(tfwire_call_fail(NULL, 1, text(""), text("")), "call");
  CHECK_REFUSED(tfwire_peer_hang_up(NULL, 0), "peer");
  CHECK_REFUSED(tfwire_peer_interrupt(NULL, 0), "peer");
  CHECK_REFUSED(tfwire_peer_check(NULL), "peer");
  CHECK_REFUSED(tfwire_endpoint_take_calls(server, NULL, NULL), "asked");
  CHECK_REFUSED(tfwire_observe(NULL, NULL), "observer");
  CHECK_REFUSED(tfwire_allocate(1, NULL), "data");
  CHECK(tfwire_endpoint_take_calls(server, take, NULL) != TFWIRE_OK);
}

static void only_large_memory_comes_from_the_pool(void) {
  void *small = tensor, *large = NULL;
  CHECK_OK(tfwire_allocate(100, &small));
  CHECK_OK(tfwire_allocate(LARGE, &large));
  memset(large, 1, LARGE);
  CHECK(small == NULL && (uintptr_t)large % 4096 == 0);
  CHECK(tfwire_deallocate(large) && !tfwire_deallocate(large) && !tfwire_deallocate(NULL));
  CHECK(tfwire_allocate(SIZE_MAX, &large) == TFWIRE_RESOURCE_EXHAUSTED);
}

int main(void) {
  sem_t* semaphores[] = {&asked, &answered, &released, &hung_up, &observed};
  for (size_t i = 0; i < 5; i++) sem_init(semaphores[i], 0, 0);
  for (size_t i = 0; i < LARGE; i++) tensor[i] = (unsigned char)(i % 251);
  tfwire_endpoint *server = NULL, *client = NULL;
  tfwire_peer* peer = NULL;
  const char* ticket = NULL;
  CHECK_OK(tfwire_observe(observe, &observed));
  CHECK_OK(tfwire_endpoint_open("server", "127.0.0.1", "tcp", refuse, NULL, &server));
  CHECK_OK(tfwire_endpoint_open("client", "127.0.0.1", "tcp", refuse, NULL, &client));
  CHECK_OK(tfwire_endpoint_take_calls(server, take, &asked));
  CHECK_OK(tfwire_endpoint_ticket(server, &ticket));
  CHECK_OK(tfwire_endpoint_connect(client, "server", ticket, &peer));

  calls_end_in_every_way(peer);
  an_interrupted_call_waits_for_its_callee(peer);
  a_timer_expires_or_is_cancelled();
  bad_arguments_are_refused(server, peer);
  only_large_memory_comes_from_the_pool();

  CHECK_OK(tfwire_peer_check(peer));
  tfwire_endpoint_free(client);
  CHECK(tfwire_peer_check(peer) == TFWIRE_ABORTED);
  tfwire_peer_free(peer);
  tfwire_endpoint_free(server);
  printf("tfwire %s\n", tfwire_version());
  return 0;
}
