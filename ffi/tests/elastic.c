// The generations of a job of one rank.

#include "check.h"

static tfwire_generation generation(void) {
  tfwire_generation found;
  CHECK_OK(tfwire_world_generation(&found));
  return found;
}

int main(void) {
  CHECK(tfwire_world_reform(0) == TFWIRE_FAILED_PRECONDITION);
  CHECK_OK(tfwire_world_join());
  CHECK_OK(tfwire_world_admit_newcomers(true));
  CHECK(generation().number == 0 && !generation().is_newcomer && !generation().needs_reforming);

  CHECK_REFUSED(tfwire_world_reform(-2), "step");
  CHECK_OK(tfwire_world_reform(7));
  CHECK(generation().number == 1 && generation().step == 7 && !generation().has_newcomers);

  CHECK_OK(tfwire_world_retire(8));
  CHECK(tfwire_world_reform(8) == TFWIRE_FAILED_PRECONDITION);
  CHECK_OK(tfwire_world_leave());
  printf("tfwire %s elastic\n", tfwire_version());
  return 0;
}
