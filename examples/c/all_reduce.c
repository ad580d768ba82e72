// Sums a number over the ranks of a job, in place.
//
//   tfwire run -n 3 ./all_reduce

#include <stdio.h>
#include <stdlib.h>
#include <tfwire.h>

static void check(tfwire_status status) {
  if (status == TFWIRE_OK) return;
  fprintf(stderr, "%s\n", tfwire_last_error());
  exit(1);
}

int main(void) {
  tfwire_place place;
  tfwire_group* group;
  check(tfwire_world_join());
  check(tfwire_world_place(&place));
  check(tfwire_world_group(NULL, 0, &group));

  float total = (float)place.rank + 1;
  const tfwire_collective sum = {.name = "total",
                                 .operation = "allreduce",
                                 .reduction = "sum",
                                 .dtype = "float32",
                                 .data = {&total, sizeof total}};
  const tfwire_output in_place = {&total, sizeof total};
  tfwire_group_request* request;
  check(tfwire_group_submit(group, &sum, &in_place, 1, TFWIRE_FOREVER, &request));
  check(tfwire_group_request_take(request, 0, NULL));
  printf("rank %zu has %g\n", place.rank, total);

  tfwire_group_request_free(request);
  tfwire_group_free(group);
  return 0;
}
