// The plug-in `released`, written for the headers beside it. It must work with every later tfwire.
// It sends each message over the host's socket, behind its length.

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tfwire_plugin.h"

enum { UNUSABLE = 1, REFUSED = 3, BROKEN = 4 };

typedef struct Operation {
  struct Operation* next;
  uint64_t id;
  uint64_t len;
  // The bytes moved so far, with those of `len`.
  size_t moved;
  TfwireSegment segments[TfwireMaxSegments];
  size_t count;
} Operation;

typedef struct {
  int socket;
  TfwireClosure waker;
  // By TfwireOpKind_Send and TfwireOpKind_Recv.
  Operation* queues[2];
} Link;

static TfwireBytes text(const char* it) { return (TfwireBytes){(const uint8_t*)it, strlen(it)}; }

static TfwireStatus fail(TfwireSink error, TfwireStatus status, const char* message) {
  error.write(error.context, text(message));
  return status;
}

static void name(TfwireSink name) { name.write(name.context, text("released")); }

static void settings(void* context, TfwireDeclare declare) {
  declare(context, text("TFWIRE_RELEASED_NOTE"), text(""), text("Is read, and has no effect."));
}

static void count_bytes(void* count, TfwireBytes bytes) { *(size_t*)count += bytes.len; }
static void do_nothing(void* context) {}

// Calls each function of the host's table.
static TfwireStatus check(const TfwireHostTable* table, TfwireSink error) {
  if (table->header.version != TfwireAbiVersion || table->header.size < sizeof *table) {
    return fail(error, UNUSABLE, "the host is of another version");
  }
  const TfwireHostTable host = *table;
  size_t address_len = 0, note_len = 0;
  host.address(host.context, (TfwireSink){&address_len, count_bytes});
  host.setting(host.context, text("TFWIRE_RELEASED_NOTE"), (TfwireSink){&note_len, count_bytes});
  host.log(host.context, TfwireLevel_Debug, text("the released plug-in is open"));
  if (host.helpers(host.context) > 0) {
    host.spawn(host.context, (TfwireClosure){NULL, do_nothing, do_nothing});
  }
  TfwireSegment memory;
  TfwireAllocation found;
  TfwireStatus status = host.allocate(host.context, 1 << 20, &memory, error);
  if (status == 0) {
    if (address_len == 0 || !host.allocation(host.context, memory, &found) ||
        found.memory.len < memory.len || found.memory.kind != TfwireMemoryKind_Host) {
      status = fail(error, UNUSABLE, "the host's answers are wrong");
    }
    host.free(host.context, memory);
  }
  host.release(host.context);
  return status;
}

static TfwireStatus open_transport(const TfwireHostTable* host, void** transport,
                                   TfwireSink error) {
  // It has no state, and a handle means nothing to the host.
  *transport = NULL;
  return check(host, error);
}

static bool needs_socket(void* transport) { return true; }
static void forget(void* transport, TfwireAllocation allocation) {}

static TfwireStatus new_link(void* transport, bool is_dialer, TfwireClosure waker, void** handle,
                             TfwireSink error) {
  Link* link = *handle = malloc(sizeof *link);
  *link = (Link){.socket = -1, .waker = waker};
  return 0;
}

static void free_link(void* handle) {
  Link* link = handle;
  if (link->socket >= 0) close(link->socket);
  link->waker.release(link->waker.context);
  free(link);
}

static TfwireStatus offer(void* link, TfwireSink offer, TfwireSink error) {
  offer.write(offer.context, text("hello"));
  return 0;
}

static TfwireStatus connect_link(void* link, TfwireBytes offer, int32_t socket, TfwireSink error) {
  ((Link*)link)->socket = socket;
  const bool is_right = offer.len == 5 && memcmp(offer.data, "hello", 5) == 0;
  return is_right ? 0 : fail(error, BROKEN, "the offer is wrong");
}

static TfwireStatus is_connected(void* link, bool* connected, TfwireSink error) {
  *connected = true;
  return 0;
}

static void capabilities(void* link, TfwireCapabilities* capabilities) {
  *capabilities = (TfwireCapabilities){.max_len = 1 << 20, .messages = 1 << TfwireMemoryKind_Host};
}

static TfwireStatus post(void* link, uint64_t id, const TfwireRawOp* op, TfwireSink error) {
  if (op->kind > TfwireOpKind_Recv) return fail(error, BROKEN, "it only has messages");
  Operation** last = &((Link*)link)->queues[op->kind];
  while (*last != NULL) last = &(*last)->next;
  Operation* operation = *last = malloc(sizeof *operation);
  *operation = (Operation){.id = id, .count = op->segment_count};
  for (size_t i = 0; i < op->segment_count; i++) {
    operation->segments[i] = op->segments[i];
    operation->len += op->segments[i].len;
  }
  return 0;
}

// The next bytes to move, or none if the message does not fit.
static TfwireSegment next_run(Operation* it) {
  if (it->moved < sizeof it->len) {
    return (TfwireSegment){.data = (uint8_t*)&it->len + it->moved,
                           .len = sizeof it->len - it->moved};
  }
  size_t offset = it->moved - sizeof it->len;
  const size_t left = it->len - offset;
  for (size_t i = 0; i < it->count; i++) {
    if (offset < it->segments[i].len) {
      const size_t len = it->segments[i].len - offset;
      return (TfwireSegment){.data = it->segments[i].data + offset, .len = len < left ? len : left};
    }
    offset -= it->segments[i].len;
  }
  return (TfwireSegment){.len = 0};
}

static TfwireStatus progress(void* handle, void* context, TfwireComplete complete, bool* moved,
                             TfwireSink error) {
  Link* link = handle;
  for (int kind = TfwireOpKind_Recv; kind >= TfwireOpKind_Send; kind--) {
    Operation* it = link->queues[kind];
    if (it == NULL) continue;
    const TfwireSegment run = next_run(it);
    const ssize_t count = kind == TfwireOpKind_Send
                              ? send(link->socket, run.data, run.len, MSG_NOSIGNAL)
                              : recv(link->socket, run.data, run.len, 0);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) continue;
    if (count <= 0) return fail(error, BROKEN, "the connection has ended");
    *moved = true;
    it->moved += count;
    if (it->moved >= sizeof it->len && it->moved - sizeof it->len == it->len) {
      complete(context, it->id, it->len, 0, (TfwireBytes){NULL, 0});
      link->queues[kind] = it->next;
      free(it);
    }
  }
  return 0;
}

static TfwireStatus arm(void* handle, TfwireRawWait* wait, TfwireSink error) {
  const Link* link = handle;
  *wait = (TfwireRawWait){.fd = link->socket,
                          .readable = link->queues[TfwireOpKind_Recv] != NULL,
                          .writable = link->queues[TfwireOpKind_Send] != NULL,
                          .timeout_us = -1};
  return 0;
}

static TfwireStatus expose(void* link, TfwireSegment memory, TfwireAccess access, uint64_t* id,
                           TfwireSink key, TfwireSink error) {
  return fail(error, REFUSED, "it only has messages");
}

static void withdraw(void* link, uint64_t id) {}

static bool close_link(void* link) {
  for (Operation** queue = ((Link*)link)->queues; queue < ((Link*)link)->queues + 2; queue++) {
    while (*queue != NULL) {
      Operation* first = *queue;
      *queue = first->next;
      free(first);
    }
  }
  return true;
}

const TfwirePluginTable* tfwire_plugin_released(void) {
  static const TfwirePluginTable table = {
      .header = {TfwireAbiVersion, sizeof table},
      .name = name,
      .settings = settings,
      .check = check,
      .open = open_transport,
      .transport_free = do_nothing,
      .needs_socket = needs_socket,
      .forget = forget,
      .link = new_link,
      .link_free = free_link,
      .offer = offer,
      .connect = connect_link,
      .is_connected = is_connected,
      .capabilities = capabilities,
      .post = post,
      .progress = progress,
      .arm = arm,
      .expose = expose,
      .withdraw = withdraw,
      .close = close_link,
  };
  return &table;
}
