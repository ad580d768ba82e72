// Tests how a C program finds its tasks, learns of their end, and names its graphs' nodes.

#include <sched.h>
#include <semaphore.h>
#include <string.h>

#include "check.h"
#include "tfwire.h"

static sem_t searched, closed, released;
static tfwire_answer* pending;
static uint64_t timeout;
static int asks;

// What the last search has found, and the contexts of all so far.
static struct {
  tfwire_status status;
  char meta[16], message[256], order[16];
  tfwire_peer* peer;
} last;

static tfwire_bytes text(const char* string) { return (tfwire_bytes){string, strlen(string)}; }

static void serve(void* context, tfwire_request* request, tfwire_bytes key) {
  (void)context;
  tfwire_request_reply(request, key, text(""), NULL, NULL);
}

static void ask(void* context, uint64_t timeout_ms, tfwire_answer* answer) {
  (void)context;
  asks++;
  timeout = timeout_ms;
  pending = answer;
}

static void found(void* name, const tfwire_result* result, tfwire_peer* peer) {
  last.status = result->status;
  copy_text(last.meta, sizeof last.meta, result->meta);
  copy_text(last.message, sizeof last.message, result->message);
  strcat(last.order, name);
  tfwire_peer_free(last.peer);
  last.peer = peer;
  sem_post(&searched);
}

static tfwire_status outcome(void) {
  sem_wait(&searched);
  return last.status;
}

static void on_close(void* context, const tfwire_result* result) {
  (void)context;
  CHECK(result->status == TFWIRE_UNAVAILABLE);
  sem_post(&closed);
}

static void release(void* context) {
  (void)context;
  sem_post(&released);
}

static void calls_wait_in_order_for_one_search(tfwire_route* route, const char* ticket) {
  CHECK(tfwire_route_get(route, found, "") == TFWIRE_NOT_FOUND);
  CHECK_OK(tfwire_route_find(route, ask, found, "a"));
  CHECK_OK(tfwire_route_find(route, ask, found, "b"));
  CHECK(asks == 1 && timeout == 0 && sem_trywait(&searched) != 0);
  CHECK_OK(tfwire_answer_give(pending, TFWIRE_OK, text(ticket), text("")));
  sem_wait(&searched);
  CHECK(outcome() == TFWIRE_OK && !strcmp(last.order, "ab") && !strcmp(last.meta, "probe"));
  while (tfwire_route_get(route, found, "") != TFWIRE_OK) sched_yield();
  CHECK(outcome() == TFWIRE_OK && last.peer != NULL);
}

static void only_a_subscription_that_is_kept_hears_of_the_end(tfwire_endpoint* server) {
  tfwire_subscription *kept = NULL, *freed = NULL;
  CHECK_OK(tfwire_peer_on_close(last.peer, on_close, release, NULL, &kept));
  CHECK_OK(tfwire_peer_on_close(last.peer, on_close, release, NULL, &freed));
  tfwire_subscription_free(freed);
  CHECK(sem_trywait(&released) == 0);
  tfwire_endpoint_free(server);
  CHECK(sem_wait(&released) == 0 && sem_trywait(&closed) == 0 && sem_trywait(&closed) != 0);
  tfwire_subscription_free(kept);
  CHECK(tfwire_peer_on_close(last.peer, on_close, release, NULL, &kept) == TFWIRE_UNAVAILABLE);
  CHECK(sem_trywait(&released) == 0);
}

static void a_lost_task_is_asked_again_with_a_deadline(tfwire_route* route) {
  CHECK(tfwire_route_get(route, found, "") == TFWIRE_NOT_FOUND);
  CHECK_OK(tfwire_route_find(route, ask, found, ""));
  CHECK(asks == 2 && timeout > 0);
  CHECK_OK(tfwire_answer_give(pending, TFWIRE_DEADLINE_EXCEEDED, text("too late"), text("")));
  CHECK(outcome() == TFWIRE_UNAVAILABLE && strstr(last.message, "ps was lost") && !last.peer);
}

static void only_a_freed_answer_says_that_a_task_lacks_tfwire(tfwire_endpoint* client) {
  CHECK_OK(tfwire_endpoint_resolve(client, "stock", 1, ask, found, ""));
  CHECK_OK(tfwire_answer_give(pending, TFWIRE_INVALID_ARGUMENT, text("aborted"), text("")));
  CHECK(outcome() == TFWIRE_INVALID_ARGUMENT);
  CHECK_OK(tfwire_endpoint_resolve(client, "stock", 1, ask, found, ""));
  tfwire_answer_free(pending);
  CHECK(outcome() == TFWIRE_NO_ROUTE && asks == 4);
  CHECK_OK(tfwire_endpoint_resolve(client, "stock", 1, ask, found, ""));
  CHECK(outcome() == TFWIRE_NO_ROUTE && asks == 4);
}

int main(void) {
  sem_init(&searched, 0, 0);
  sem_init(&closed, 0, 0);
  sem_init(&released, 0, 0);
  tfwire_endpoint *client = NULL, *server = NULL;
  const char* ticket = NULL;
  tfwire_route* route = NULL;
  CHECK_OK(tfwire_endpoint_open("worker", "localhost", NULL, serve, NULL, &client));
  CHECK_OK(tfwire_endpoint_open("ps", "localhost", NULL, serve, NULL, &server));
  CHECK_OK(tfwire_endpoint_ticket(server, &ticket));
  CHECK_OK(tfwire_route_new(client, "ps", 7, text("probe"), &route));

  calls_wait_in_order_for_one_search(route, ticket);
  CHECK_OK(tfwire_endpoint_resolve(client, "ps", 7, ask, found, ""));
  CHECK(outcome() == TFWIRE_OK && asks == 1);
  only_a_subscription_that_is_kept_hears_of_the_end(server);
  a_lost_task_is_asked_again_with_a_deadline(route);
  only_a_freed_answer_says_that_a_task_lacks_tfwire(client);

  char* name = NULL;
  CHECK_OK(tfwire_match_name("cond/_7/sum", "", false, &name));
  CHECK(!strcmp(name, "cond/sum"));
  tfwire_report_free(name);
  tfwire_route_free(route);
  tfwire_endpoint_free(client);
  printf("tfwire %s\n", tfwire_version());
  return 0;
}
