// A stream, as a program in C uses it.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tfwire.h"

#define CHECK(condition)                                                              \
  if (!(condition)) {                                                                 \
    fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, tfwire_last_error()); \
    exit(1);                                                                          \
  }

// Repeats a call that takes `&wait` until it is no longer pending.
#define AWAIT(expected, seconds, call)       \
  do {                                       \
    tfwire_wait wait = {.timeout = seconds}; \
    tfwire_status status;                    \
    do {                                     \
      status = call;                         \
    } while (!status && wait.is_pending);    \
    CHECK(status == expected);               \
  } while (0)

static tfwire_bytes text(const char* string) { return (tfwire_bytes){string, strlen(string)}; }

int main(void) {
  tfwire_publisher* publisher = NULL;
  tfwire_subscriber* subscriber = NULL;
  tfwire_signature* signature = NULL;
  tfwire_element* element = NULL;
  char *urls = NULL, options[200];

  CHECK(tfwire_publisher_open(NULL, &publisher) == TFWIRE_INVALID_ARGUMENT);
  CHECK(tfwire_publisher_open("{\"url\": 1}", &publisher) == TFWIRE_INVALID_ARGUMENT);
  CHECK(!tfwire_publisher_open("{\"urls\": [\"wire://127.0.0.1:0\"], \"bind\": true}", &publisher));
  CHECK(!tfwire_publisher_urls(publisher, &urls));
  snprintf(options, sizeof options, "{\"urls\": %s, \"bind\": false}", urls);
  tfwire_report_free(urls);
  CHECK(!tfwire_subscriber_new(options, &subscriber));
  CHECK(
      !tfwire_signature_new("[{\"path\": [], \"position\": 0, \"dtype\": \"int16\"}]", &signature));
  AWAIT(TFWIRE_DEADLINE_EXCEEDED, 0.1, tfwire_subscriber_recv(subscriber, NULL, &wait, &element));

  int16_t items[2][3] = {{0, 1, 2}, {3, 4, 5}};
  const size_t shape[] = {3, 2};
  const ptrdiff_t strides[] = {2, 6};
  tfwire_component sent = {text("[]"), text("<i2"), 2, shape, strides, NULL, 0, false};
  AWAIT(TFWIRE_INVALID_ARGUMENT, 60, tfwire_publisher_send(publisher, &sent, 1, &wait));
  sent.data = items;
  AWAIT(TFWIRE_OK, 60, tfwire_publisher_send(publisher, &sent, 1, &wait));
  AWAIT(TFWIRE_OK, 60, tfwire_publisher_close(publisher, &wait));
  tfwire_publisher_free(publisher);

  const tfwire_component* got = NULL;
  tfwire_buffer* buffer = NULL;
  size_t count = 0;
  AWAIT(TFWIRE_OK, 60, tfwire_subscriber_recv(subscriber, signature, &wait, &element));
  CHECK(!tfwire_element_components(element, &got, &count) && count == 1);
  CHECK(got->rank == 2 && got->shape[0] == 3 && got->len == sizeof items);
  CHECK(tfwire_element_keep(element, 1, &buffer) == TFWIRE_INVALID_ARGUMENT);
  CHECK(!tfwire_element_keep(element, 0, &buffer));
  const void* transposed = got->data;
  tfwire_element_free(element);

  AWAIT(TFWIRE_OK, 60, tfwire_subscriber_recv(subscriber, signature, &wait, &element));
  CHECK(element == NULL);
  tfwire_subscriber_free(subscriber);
  tfwire_signature_free(signature);
  CHECK((uintptr_t)transposed % 64 == 0);
  CHECK(!memcmp(transposed, (int16_t[]){0, 3, 1, 4, 2, 5}, sizeof items));
  tfwire_buffer_free(buffer);
  printf("tfwire %s streams\n", tfwire_version());
  return 0;
}
