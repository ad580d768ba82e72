// What the C tests share. The first check that fails is printed, and the program exits with 1.
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tfwire.h"

#define CHECK(condition)                                                                \
  do {                                                                                  \
    if (!(condition)) {                                                                 \
      fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, tfwire_last_error()); \
      exit(1);                                                                          \
    }                                                                                   \
  } while (0)
#define CHECK_OK(call) CHECK((call) == TFWIRE_OK)
// The call is refused, with an error that names the argument.
#define CHECK_REFUSED(call, name) \
  CHECK((call) == TFWIRE_INVALID_ARGUMENT && strstr(tfwire_last_error(), name))

static inline void copy_text(char* target, size_t room, tfwire_bytes bytes) {
  snprintf(target, room, "%.*s", (int)bytes.len, (const char*)bytes.data);
}
