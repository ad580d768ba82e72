// The C interface of tfwire. Generated from ffi/src by `make headers`; do not edit.
//
// A function that returns a tfwire_status checks its pointers and writes its outputs only on
// success. After a failure, tfwire_last_error() says why. Every function may be called on any
// thread, and inside a callback. Callbacks run on the endpoint's own thread and must not wait.

#ifndef TFWIRE_H
#define TFWIRE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Memory from the pool.
typedef struct tfwire_buffer tfwire_buffer;

// Serves tensors to the holders of its ticket, and fetches them from other endpoints.
typedef struct tfwire_endpoint tfwire_endpoint;

// A reference to ranks that do collectives together.
typedef struct tfwire_group tfwire_group;

// A reference to a connection.
typedef struct tfwire_peer tfwire_peer;

// A peer's request for a tensor.
typedef struct tfwire_request tfwire_request;

// `TFWIRE_OK`, or why not. From 1 to 16 these are the codes of gRPC and TensorFlow, and a peer may
// fail a request with any of those.
typedef uint32_t tfwire_status;

// A run of bytes with no terminator.
typedef struct tfwire_bytes {
  // May be null if `len` is zero.
  const void *data;
  // The length.
  size_t len;
} tfwire_bytes;

// Takes a peer's request for `key`, which is valid during the call.
//
// Answer it exactly once, now or later, with `tfwire_request_reply` or `tfwire_request_fail`.
// Keys that start with "tfwire/" are reserved.
typedef void (*tfwire_serve)(void *context, struct tfwire_request *request, struct tfwire_bytes key);

// Says that tfwire has let go of data that it was lent.
typedef void (*tfwire_release)(void *context);

// How a collective ended. All but `buffer` and its bytes is valid only during the callback.
typedef struct tfwire_outcome {
  // `TFWIRE_FAILED_PRECONDITION` if the ranks disagree, and `TFWIRE_UNAVAILABLE` if one has gone.
  tfwire_status status;
  // After a failure: the collective, the ranks and the first cause, in UTF-8.
  struct tfwire_bytes message;
  // The result, aligned to 64. After a join it is an int32: the rank that joined last.
  void *data;
  // Its bytes.
  size_t len;
  // Owns `data`; the callee must free it. Null after a failure.
  struct tfwire_buffer *buffer;
  // The result's dimensions.
  const size_t *shape;
  // Their number.
  size_t shape_len;
  // For each rank: the rows that came from it in an all-gather or an all-to-all, or the collectives
  // that it has missed before a join.
  const size_t *counts;
  // Their number, which is zero after any other operation.
  size_t counts_len;
} tfwire_outcome;

// One rank's part in an operation. A row is a slice along the first dimension.
typedef struct tfwire_collective {
  // It is matched with the other ranks' collectives of this name: each rank's oldest first.
  const char *name;
  // "allreduce", "reducescatter", "allgather", "broadcast", "alltoall", "barrier" or "join".
  const char *operation;
  // For the first two: "sum", "average", "min", "max" or "product".
  const char *reduction;
  // For a broadcast, the root, of which it is enough that the root itself knows. For an all-to-all,
  // the rows that go to each rank, unless they are equally many.
  const int64_t *arguments;
  // Their number, which may be zero.
  size_t arguments_len;
  // NumPy's name for the type of the elements, or "bfloat16".
  const char *dtype;
  // The dimensions.
  const size_t *shape;
  // Their number.
  size_t shape_len;
  // The elements, in row-major order. They are only read, and a broadcast needs only the root's.
  struct tfwire_bytes data;
  // Says that this rank starts nothing else meanwhile, so that a deadlock is reported sooner.
  bool is_blocking;
  // Called exactly once, when `data` is no longer read, even if the start fails. It may be null.
  tfwire_release release;
  // Called exactly once, unless the start fails. After a success, `release` comes first.
  void (*done)(void *context, const struct tfwire_outcome *outcome);
  // For `release`.
  void *release_context;
  // For `done`.
  void *done_context;
} tfwire_collective;

// How a fetch ended. All but `buffer` and its bytes is valid only during the callback.
typedef struct tfwire_result {
  // `TFWIRE_OK` if the tensor has arrived whole.
  tfwire_status status;
  // After a failure: the peer, the tensor and the first cause, in UTF-8.
  struct tfwire_bytes message;
  // After a failure: what the peer passed to `tfwire_request_fail`.
  struct tfwire_bytes details;
  // The sender's description of the tensor.
  struct tfwire_bytes meta;
  // The tensor's bytes, which may be changed. In a buffer they are aligned to 64.
  void *data;
  // Their number.
  size_t len;
  // Owns `data`; the callee must free it. Null after a failure or `tfwire_peer_fetch_into`.
  struct tfwire_buffer *buffer;
} tfwire_result;

// Takes the end of a fetch.
typedef void (*tfwire_done)(void *context, const struct tfwire_result *result);

// Where a rank is.
typedef struct tfwire_place {
  // Among all ranks.
  size_t rank;
  // Their number.
  size_t size;
  // Among the ranks of its host.
  size_t local_rank;
  // Their number.
  size_t local_size;
  // Among the ranks with its local rank.
  size_t cross_rank;
  // Their number.
  size_t cross_size;
} tfwire_place;

// Success.
#define TFWIRE_OK 0

// The caller cancelled.
#define TFWIRE_CANCELLED 1

// An argument or a setting is wrong, or a pointer is null.
#define TFWIRE_INVALID_ARGUMENT 3

// A fetch's timeout passed.
#define TFWIRE_DEADLINE_EXCEEDED 4

// No living peer is known by that alias.
#define TFWIRE_NOT_FOUND 5

// Memory or a stated limit ran out.
#define TFWIRE_RESOURCE_EXHAUSTED 8

// A transport cannot be used, here or towards that peer.
#define TFWIRE_FAILED_PRECONDITION 9

// The endpoint was closed.
#define TFWIRE_ABORTED 10

// A fault in tfwire, such as a panic.
#define TFWIRE_INTERNAL 13

// The peer is lost.
#define TFWIRE_UNAVAILABLE 14

// tfwire does not carry this, and has sent nothing of it. Take your own path, if you have one.
#define TFWIRE_NO_ROUTE 100

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Opens an endpoint.
//
// `name` is for errors and logs. `host` is the name or address by which peers know this machine.
// `transport` is the only one to use, or null for the best towards each peer. `TFWIRE_NO_ROUTE`
// says that tfwire is switched off, or that `transport` is null and `host` cannot be listened on.
tfwire_status tfwire_endpoint_open(const char *name,
                                   const char *host,
                                   const char *transport,
                                   tfwire_serve serve,
                                   void *context,
                                   struct tfwire_endpoint **endpoint);

// Gives the text that a peer needs to connect. It holds the token, and lasts as long as the endpoint.
tfwire_status tfwire_endpoint_ticket(const struct tfwire_endpoint *endpoint,
                                     const char **ticket);

// Gives the line that stands for the endpoint in `tfwire_group_form`. It holds the ticket.
tfwire_status tfwire_endpoint_member(const struct tfwire_endpoint *endpoint, const char **member);

// Starts to connect to the endpoint behind `ticket`, and remembers it as `alias`.
//
// Fetches wait until the connection stands. A null ticket says that the peer runs without tfwire:
// the status is then `TFWIRE_NO_ROUTE` or, if a transport was named, `TFWIRE_FAILED_PRECONDITION`.
tfwire_status tfwire_endpoint_connect(const struct tfwire_endpoint *endpoint,
                                      const char *alias,
                                      const char *ticket,
                                      struct tfwire_peer **peer);

// Finds the peer that was connected as `alias`.
//
// `TFWIRE_NOT_FOUND` says that there is none, or that it is lost: get its ticket and connect.
// `TFWIRE_NO_ROUTE` says that it is known to be out of tfwire's reach.
tfwire_status tfwire_endpoint_find(const struct tfwire_endpoint *endpoint,
                                   const char *alias,
                                   struct tfwire_peer **peer);

// Closes and frees an endpoint, which may be null.
//
// Its fetches complete with `TFWIRE_ABORTED` and its replies are released. It waits for that, except
// inside one of the endpoint's callbacks. Its peers, requests and buffers stay safe to use and free.
void tfwire_endpoint_free(struct tfwire_endpoint *endpoint);

// Takes the endpoint's place in a group.
//
// `members` has a line from `tfwire_endpoint_member` for each rank, in order. Each of them makes this
// call, at any time, with the same `members` and the same `id`, which has no spaces and which none has
// used before. Without `has_stall_timeout`, a rank that is late is only logged.
tfwire_status tfwire_group_form(const struct tfwire_endpoint *endpoint,
                                const char *id,
                                const char *members,
                                bool has_stall_timeout,
                                struct tfwire_group **group);

// Starts all of `collectives` or none. Small all-reduces that start together are fused.
//
// Their ids count up from `first_id`. Their callbacks must not wait, and may run inside any call on a
// group, this one too.
tfwire_status tfwire_group_start(const struct tfwire_group *group,
                                 const struct tfwire_collective *collectives,
                                 size_t count,
                                 uint64_t *first_id);

// Has a collective fail soon with `TFWIRE_CANCELLED`, unless every rank has started it.
tfwire_status tfwire_group_cancel(const struct tfwire_group *group, uint64_t id);

// Fails every collective of the group with this cause, at every rank, now and from now on.
tfwire_status tfwire_group_abort(const struct tfwire_group *group,
                                 tfwire_status status,
                                 struct tfwire_bytes message);

// Frees a reference, which may be null. With the last one this rank leaves, which ends the group.
void tfwire_group_free(struct tfwire_group *group);

// Asks for the tensor `key`, which need not exist yet, and gives an id to cancel it by.
//
// If this succeeds, `done` is called exactly once, and never inside this call or a cancel.
// With a `timeout_ms` of zero it waits for as long as the peer lives.
tfwire_status tfwire_peer_fetch(const struct tfwire_peer *peer,
                                struct tfwire_bytes key,
                                uint64_t timeout_ms,
                                tfwire_done done,
                                void *context,
                                uint64_t *id);

// As `tfwire_peer_fetch`, but the tensor must have `len` bytes, and lands at `data`.
//
// Leave that memory alone until `done` is called, even after a cancel.
tfwire_status tfwire_peer_fetch_into(const struct tfwire_peer *peer,
                                     struct tfwire_bytes key,
                                     void *data,
                                     size_t len,
                                     uint64_t timeout_ms,
                                     tfwire_done done,
                                     void *context,
                                     uint64_t *id);

// Has a fetch complete soon with `TFWIRE_CANCELLED`, unless it has completed.
tfwire_status tfwire_peer_cancel(const struct tfwire_peer *peer, uint64_t id);

// Frees a reference, which may be null. The connection and its fetches go on.
void tfwire_peer_free(struct tfwire_peer *peer);

// Gives a buffer, which may be null, back to the pool.
void tfwire_buffer_free(struct tfwire_buffer *buffer);

// The version of the library, such as `0.1.0`.
const char *tfwire_version(void);

// Reports what each transport has carried in this process: `{name: {"bytes_sent": …, …}}`.
tfwire_status tfwire_report_stats(char **json);

// Reports the pool's memory in bytes: `{"cap": …, "idle": …, "staging": …, "tensors": …}`.
tfwire_status tfwire_report_pool(char **json);

// Tries every transport, and reports `{name: {"usable": …, "reason": …, "plugin": …}}`.
tfwire_status tfwire_report_transports(char **json);

// Reports every setting: `{name: {"value": …, "default": …, "help": …}}`. An unset value is null.
tfwire_status tfwire_report_settings(char **json);

// Frees a report, which may be null.
void tfwire_report_free(char *json);

// Counts a tensor that went round tfwire, under the name of the caller's own `path`.
tfwire_status tfwire_count(const char *path, bool was_sent, uint64_t bytes);

// Sends a tensor, and frees the request. `meta` describes it and is copied; `data` is not.
//
// Leave `data` alone until `release`, which may be null, is called. That happens exactly once,
// whatever this returns: when the peer has the tensor, has cancelled or is lost, and perhaps inside
// this call. A bad argument fails the peer's fetch too.
tfwire_status tfwire_request_reply(struct tfwire_request *request,
                                   struct tfwire_bytes meta,
                                   struct tfwire_bytes data,
                                   tfwire_release release,
                                   void *context);

// Fails the peer's fetch, and frees the request. A `status` outside 1 to 16 arrives as 2, unknown.
tfwire_status tfwire_request_fail(struct tfwire_request *request,
                                  tfwire_status status,
                                  struct tfwire_bytes message,
                                  struct tfwire_bytes details);

// Why the last call that failed on this thread did. It is valid until the next one fails.
const char *tfwire_last_error(void);

// Finds the job's other ranks from the variables of `tfwire run`, `TF_CONFIG`, mpirun or Slurm, and
// waits for them. With none of those the process is alone. It does nothing if the process has joined.
tfwire_status tfwire_world_join(void);

// Ends the job's groups, and waits for the collectives that are running. All may then join again.
tfwire_status tfwire_world_leave(void);

// Says where this rank is. Before joining, the status is `TFWIRE_FAILED_PRECONDITION`.
tfwire_status tfwire_world_place(struct tfwire_place *place);

// Gives the group of these ranks, which rise and include this one, or of all if `count` is zero.
//
// The first call forms it. Have all ranks pass a barrier between that and its first collective.
tfwire_status tfwire_world_group(const size_t *ranks, size_t count, struct tfwire_group **group);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TFWIRE_H */
