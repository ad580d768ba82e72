// Preloaded in the guest, this has Soft-RoCE behave as the drivers of real cards do.
//
// Always:
//   - Registering and deregistering take 100 us, as on mlx5.
//   - A queue pair that has been reset cannot be used again, and inlines at most 101 bytes, as on
//   irdma.
//   - Seven retries are not for ever, which they are on Soft-RoCE alone.
//   - The devices are listed in no useful order.
//   - The first GID of each port is another container's.
// A test finds the variables below with dlsym, to count calls or to ask for more.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#undef ibv_query_port

atomic_long strict_registrations, strict_deregistrations, strict_relaxed_registrations;
// What pinning a page adds to a registration, in nanoseconds.
atomic_long strict_page_time;
// So many of the next attempts to connect a queue pair time out.
atomic_long strict_timeouts;
// Each has a bit for the devices rxe0, rxe1 and so on.
atomic_long strict_unplugged_devices, strict_fast_devices;
// If set, a forked child does not inherit registered pages, as before Linux 5.13.
atomic_long strict_old_kernel;

#define REAL(function, version) \
  ((typeof(&function))dlvsym(RTLD_NEXT, #function, "IBVERBS_" version))

enum { CALL_TIME = 100000, MOST_INLINED = 101, MOST_RESET = 4096, SPEED_NDR = 128 };

static pthread_mutex_t reset_lock = PTHREAD_MUTEX_INITIALIZER;
static struct ibv_qp* reset_pairs[MOST_RESET];

static void take_time(long nanoseconds) {
  nanosleep(&(struct timespec){nanoseconds / 1000000000, nanoseconds % 1000000000}, NULL);
}

static int is_among(long devices, struct ibv_context* context) {
  return devices >> (context->device->name[strlen("rxe")] - '0') & 1;
}

// Puts `to` in the first place that holds `from`, and says whether there was one.
static int replace_reset(struct ibv_qp* from, struct ibv_qp* to) {
  int place = 0;
  pthread_mutex_lock(&reset_lock);
  while (place < MOST_RESET && reset_pairs[place] != from) place++;
  if (place < MOST_RESET) reset_pairs[place] = to;
  pthread_mutex_unlock(&reset_lock);
  return place < MOST_RESET;
}

static void advise_pages(void* start, size_t len, int advice) {
  size_t before = (uintptr_t)start % getpagesize();
  if (strict_old_kernel) madvise((char*)start - before, before + len, advice);
}

struct ibv_device** ibv_get_device_list(int* count) {
  struct ibv_device** list = REAL(ibv_get_device_list, "1.1")(count);
  // The last name comes first.
  for (int sorted = 1; list && count && sorted < *count; sorted++) {
    for (int at = sorted; at > 0 && strcmp(list[at - 1]->name, list[at]->name) < 0; at--) {
      struct ibv_device* device = list[at];
      list[at] = list[at - 1];
      list[at - 1] = device;
    }
  }
  return list;
}

static int (*real_query_port)(struct ibv_context*, uint8_t, struct ibv_port_attr*, size_t);

static int query_port(struct ibv_context* context, uint8_t port, struct ibv_port_attr* found,
                      size_t len) {
  int status = real_query_port(context, port, found, len);
  if (status == 0 && is_among(strict_fast_devices, context)) found->active_speed = SPEED_NDR;
  return status;
}

struct ibv_context* ibv_open_device(struct ibv_device* device) {
  struct ibv_context* context = REAL(ibv_open_device, "1.1")(device);
  if (context) {
    // The header calls it inline, through the context.
    real_query_port = verbs_get_ctx(context)->query_port;
    verbs_get_ctx(context)->query_port = query_port;
  }
  return context;
}

ssize_t _ibv_query_gid_table(struct ibv_context* context, struct ibv_gid_entry* entries,
                             size_t most, uint32_t flags, size_t entry_size) {
  static const uint8_t foreign[16] = {[10] = 0xff, 0xff, 10, 9, 8, 7};
  ssize_t count = REAL(_ibv_query_gid_table, "1.11")(context, entries, most, flags, entry_size);
  for (ssize_t at = 0; at < count; at++) {
    if (entries[at].gid_index == 0) memcpy(entries[at].gid.raw, foreign, sizeof foreign);
  }
  return count;
}

enum ibv_fork_status ibv_is_fork_initialized(void) {
  return strict_old_kernel ? IBV_FORK_ENABLED : REAL(ibv_is_fork_initialized, "1.13")();
}

struct ibv_mr* ibv_reg_mr_iova2(struct ibv_pd* domain, void* start, size_t len, uint64_t iova,
                                unsigned access) {
  strict_registrations++;
  strict_relaxed_registrations += (access & IBV_ACCESS_RELAXED_ORDERING) != 0;
  take_time(CALL_TIME + strict_page_time * (long)(len / getpagesize()));
  struct ibv_mr* region = REAL(ibv_reg_mr_iova2, "1.8")(domain, start, len, iova, access);
  if (region) advise_pages(start, len, MADV_DONTFORK);
  return region;
}

struct ibv_mr*(ibv_reg_mr)(struct ibv_pd * domain, void* start, size_t len, int access) {
  return ibv_reg_mr_iova2(domain, start, len, (uintptr_t)start, access);
}

int ibv_dereg_mr(struct ibv_mr* region) {
  strict_deregistrations++;
  take_time(CALL_TIME);
  advise_pages(region->addr, region->length, MADV_DOFORK);
  return REAL(ibv_dereg_mr, "1.1")(region);
}

struct ibv_qp* ibv_create_qp(struct ibv_pd* domain, struct ibv_qp_init_attr* wanted) {
  if (wanted->cap.max_inline_data > MOST_INLINED) {
    errno = EINVAL;
    return NULL;
  }
  return REAL(ibv_create_qp, "1.1")(domain, wanted);
}

int ibv_modify_qp(struct ibv_qp* pair, struct ibv_qp_attr* wanted, int mask) {
  struct ibv_qp_attr changed = *wanted;
  if (replace_reset(pair, pair)) return EINVAL;
  if (mask & IBV_QP_STATE && wanted->qp_state == IBV_QPS_RESET) replace_reset(NULL, pair);
  if (mask & IBV_QP_AV && strict_timeouts > 0) {
    strict_timeouts--;
    return ETIMEDOUT;
  }
  // Its packets go to a queue pair that does not exist.
  if (is_among(strict_unplugged_devices, pair->context)) changed.dest_qp_num = 0xfffff;
  if (changed.retry_cnt == 7) changed.retry_cnt = 6;
  return REAL(ibv_modify_qp, "1.1")(pair, &changed, mask);
}

int ibv_destroy_qp(struct ibv_qp* pair) {
  replace_reset(pair, NULL);
  return REAL(ibv_destroy_qp, "1.1")(pair);
}
