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

// A `timeout_us` that never passes.
#define TFWIRE_FOREVER 18446744073709551615ull

// As the `dynamic` of a `tfwire_table`: it is static, and its `shard` points to float16 values.
#define TFWIRE_STATIC_FLOAT16 -1

// Takes another task's answer to a question.
typedef struct tfwire_answer tfwire_answer;

// Memory from the pool.
typedef struct tfwire_buffer tfwire_buffer;

// A peer's call.
typedef struct tfwire_call tfwire_call;

// Calls one service.
typedef struct tfwire_client tfwire_client;

// Tensors that have arrived. Their items may be changed, and unless there are none are aligned to 64.
typedef struct tfwire_element tfwire_element;

// Serves tensors to the holders of its ticket, and fetches them from other endpoints.
typedef struct tfwire_endpoint tfwire_endpoint;

// A reference to ranks that do collectives together.
typedef struct tfwire_group tfwire_group;

// The collectives of one `tfwire_group_submit`.
typedef struct tfwire_group_request tfwire_group_request;

// A reference to a connection.
typedef struct tfwire_peer tfwire_peer;

// A large tensor that waits to be told where to land.
typedef struct tfwire_placement tfwire_placement;

// Sends elements to the readers of a stream.
typedef struct tfwire_publisher tfwire_publisher;

// A peer's request for a tensor.
typedef struct tfwire_request tfwire_request;

// An element that has room in a publisher's buffer, and has yet to be sent. It is for one thread at a time.
typedef struct tfwire_reserved tfwire_reserved;

// Decides for each of a framework's groups, alike at every rank, whether tfwire reaches all of it.
// A group is known by a key that all its ranks use.
typedef struct tfwire_rosters tfwire_rosters;

// How calls reach one task. That is found out for the first call, and again after the task was lost.
typedef struct tfwire_route tfwire_route;

// Answers the calls of those that hold its ticket, each with any number of tensors.
typedef struct tfwire_service tfwire_service;

// The tensors that a reader expects of each element.
typedef struct tfwire_signature tfwire_signature;

// Reads a stream up to its end.
typedef struct tfwire_subscriber tfwire_subscriber;

// A callback that waits for the end of a connection.
typedef struct tfwire_subscription tfwire_subscription;

// An action that runs after a delay.
typedef struct tfwire_timer tfwire_timer;

// A point in a stream. Until it is recorded, it counts as reached.
typedef struct tfwire_ve_event tfwire_ve_event;

// Copies and callbacks that run in order, on a thread of their own.
//
// After a fault of the card a stream still runs to its end, but copies nothing. So whoever has
// waited for a copy asks `tfwire_ve_status` whether it was made.
typedef struct tfwire_ve_stream tfwire_ve_stream;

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

// A tensor to send.
typedef struct tfwire_part {
  // Its description, which is copied.
  struct tfwire_bytes meta;
  // Its bytes, which are not.
  struct tfwire_bytes data;
} tfwire_part;

// Says that tfwire has let go of data that it was lent.
typedef void (*tfwire_release)(void *context);

// A question or an answer to send.
//
// Leave the bytes of the note and the tensors alone until `release`, which may be null, is called.
// That happens exactly once, whatever the function that takes this returns, and perhaps inside it.
typedef struct tfwire_message {
  // Whatever is not a tensor, at any length.
  struct tfwire_bytes note;
  // The tensors.
  const struct tfwire_part *tensors;
  // Their number.
  size_t count;
  // Says that the peer has it all, has hung up or is lost.
  tfwire_release release;
  // For `release`.
  void *context;
} tfwire_message;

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
  // Owns `data`; the callee must free it. Null after a failure, or if `data` is the caller's own.
  struct tfwire_buffer *buffer;
} tfwire_result;

// A question or an answer that has arrived, or why it has not. It is valid only during the callback.
typedef struct tfwire_received {
  // The failure or, as its `meta`, the note. It has no buffer.
  struct tfwire_result head;
  // The callee must free the buffer of each.
  const struct tfwire_result *tensors;
  // Their number.
  size_t count;
} tfwire_received;

// Takes the end of a call.
typedef void (*tfwire_answered)(void *context, const struct tfwire_received *answer);

// Takes a call. Answer it exactly once, now or later, with `tfwire_call_answer` or `tfwire_call_fail`.
//
// In a lane it may run inside the answer to the call before.
typedef void (*tfwire_asked)(void *context,
                             struct tfwire_call *call,
                             struct tfwire_bytes method,
                             uint64_t lane,
                             const struct tfwire_received *question);

// Where memory lives: one of `TFWIRE_MEMORY_*`.
typedef uint32_t tfwire_memory_kind;

// Memory of any kind. tfwire waits for no stream: the work that uses it must have ended.
typedef struct tfwire_segment {
  // May be null if `len` is zero.
  void *data;
  // The length in bytes.
  size_t len;
  // The address space that `data` points into.
  tfwire_memory_kind kind;
} tfwire_segment;

// Takes a placement, to give memory to or to free, at any time and on any thread. `meta` describes the
// tensor during this call, and `len` is its size.
typedef void (*tfwire_placer)(void *context,
                              struct tfwire_placement *placement,
                              struct tfwire_bytes meta,
                              size_t len);

// Takes the end of a fetch.
typedef void (*tfwire_done)(void *context, const struct tfwire_result *result);

// Asks a task for its ticket, with `timeout_ms` as the deadline unless that is 0. Do not wait: now or later,
// give `answer` the ticket or the error, or free it if the task runs without tfwire.
typedef void (*tfwire_ask_ticket)(void *context, uint64_t timeout_ms, struct tfwire_answer *answer);

// Takes the end of a search for a task. The callee must free `peer`, which is null if no connection was
// found or made. The status `TFWIRE_NO_ROUTE` says to reach the task by another path.
typedef void (*tfwire_found)(void *context,
                             const struct tfwire_result *result,
                             struct tfwire_peer *peer);

// Takes a peer's request for `key`, which is valid during the call.
//
// Answer it exactly once, now or later, with `tfwire_request_reply` or `tfwire_request_fail`.
// Keys that start with "tfwire/" are reserved.
typedef void (*tfwire_serve)(void *context, struct tfwire_request *request, struct tfwire_bytes key);

// A tensor or an answer that has arrived. It is valid only during the callback.
typedef struct tfwire_transfer {
  // The tensor's key, or the call's method.
  struct tfwire_bytes name;
  // Whether it is the answer to a call.
  bool is_call;
  // Who sent it.
  struct tfwire_bytes peer;
  // What carried it.
  struct tfwire_bytes transport;
  // The size of the tensor, or of the answer's tensors.
  uint64_t bytes;
  // Since it was asked for.
  uint64_t nanoseconds;
} tfwire_transfer;

// Takes note of a transfer.
typedef void (*tfwire_observer)(void *context, const struct tfwire_transfer *transfer);

// A collective that has ended. It is valid only during the callback.
typedef struct tfwire_span {
  // What it was matched by.
  struct tfwire_bytes name;
  // Such as `allreduce`.
  struct tfwire_bytes operation;
  // The size of this rank's tensor.
  uint64_t bytes;
  // Since it was started.
  uint64_t nanoseconds;
  // The part of that which passed before the last rank had started it.
  uint64_t waited_nanoseconds;
  // The name of that rank.
  struct tfwire_bytes last_rank;
} tfwire_span;

// Takes note of a collective. It must neither wait nor call into a group.
typedef void (*tfwire_span_observer)(void *context, const struct tfwire_span *span);

// The members of a job between two changes.
typedef struct tfwire_generation {
  // From 0. It rises with each change, perhaps by more than one.
  uint64_t number;
  // The last step that all members had finished when it was agreed.
  uint64_t step;
  // This process has come to a running job. Its collectives fail until `tfwire_world_reform` has let it
  // in.
  bool is_newcomer;
  // A newcomer waits for all ranks to call `tfwire_world_reform`. Only rank 0 knows, and must tell the
  // others.
  bool has_newcomers;
  // A group has ended because a rank is lost or is re-forming, and `tfwire_world_reform` would mend that.
  bool needs_reforming;
} tfwire_generation;

// One rank's part in a call that all ranks of a group make: on tables, or `tfwire_group_compare`.
//
// Such a call waits for the others, so a callback must not make it. What is wrong with one rank's
// tables, ids or files is an error at every rank.
typedef struct tfwire_exchange {
  // The ranks that make the call.
  const struct tfwire_group *group;
  // It is matched with the other ranks' calls of this name: each rank's oldest first.
  const char *name;
  // Says that this rank starts nothing else meanwhile, so that a deadlock is reported sooner.
  bool is_blocking;
  // Asked every 50 ms until all ranks have come. If it says so, the call fails. It may be null.
  bool (*is_cancelled)(void *context);
  // For `is_cancelled`.
  void *context;
} tfwire_exchange;

// How a collective ended. All but `buffer` and its bytes is valid only during the callback.
typedef struct tfwire_outcome {
  // `TFWIRE_FAILED_PRECONDITION` if the ranks disagree, and `TFWIRE_UNAVAILABLE` if one has gone.
  tfwire_status status;
  // After a failure: the collective, the ranks and the first cause, in UTF-8.
  struct tfwire_bytes message;
  // The result, aligned to 64, or nothing if it went to a `tfwire_output`. After a join it is an int32:
  // the rank that joined last.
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
  // Called exactly once, when `data` is no longer read, even if the start fails. It may be null, and then
  // `data` is read only until the collective completes.
  tfwire_release release;
  // Called exactly once, unless the start fails. After a success, `release` comes first.
  // It is null for `tfwire_group_submit`.
  void (*done)(void *context, const struct tfwire_outcome *outcome);
  // For `release`.
  void *release_context;
  // For `done`.
  void *done_context;
} tfwire_collective;

// GPU memory for a collective's result, which the caller leaves alone until that completes.
typedef struct tfwire_gpu_output {
  // It may be the input. It is not used if there is `allocate`.
  void *data;
  // Any other than the result's is an error at this rank.
  size_t len;
  // For a result whose shape depends on the other ranks. It is called at most once, on tfwire's thread,
  // and gives memory for that shape, or null. Work that is on the stream by then ends before that is
  // touched.
  void *(*allocate)(void *context, const size_t *shape, size_t shape_len);
  // For `allocate`.
  void *context;
} tfwire_gpu_output;

// The caller's own memory for a collective's result, which it leaves alone until that completes.
//
// It may be the input. After a failure its contents are unspecified, unless the collective was cancelled or
// the ranks disagreed: then it is untouched.
typedef struct tfwire_output {
  // If it is null, the result goes into the pool.
  void *data;
  // Any other than the result's is an error at this rank.
  size_t len;
} tfwire_output;

// Has `question`, which is valid during the call, fetched from `rank`, where the request goes to
// `tfwire_rosters_serve`. Do not wait: give or free `answer`, now or later.
typedef void (*tfwire_ask)(void *context,
                           size_t rank,
                           struct tfwire_bytes question,
                           struct tfwire_answer *answer);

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

// One tensor of an element.
typedef struct tfwire_component {
  // Where it is in the element's lists and dicts, as JSON such as `[0,"image"]`.
  struct tfwire_bytes path;
  // A name such as `float32` or `string` or, to send, one of NumPy's type strings such as `>f4`.
  //
  // On `wire://`, `unsendable` stands for a value that is no tensor. Its items are one string, which a
  // reader that wants this component gets as an error.
  struct tfwire_bytes dtype;
  // The number of dimensions.
  size_t rank;
  // Their sizes.
  const size_t *shape;
  // To send, the bytes from item to item along each dimension. Null if they follow row by row.
  const ptrdiff_t *strides;
  // The first item. Strings are each one's length in 64 bits, and then all their bytes.
  void *data;
  // The number of bytes, unless there are strides.
  size_t len;
  // Whether it is plain numbers of 64 bits, which take the type that the reader asks for.
  bool is_literal;
} tfwire_component;

// One wait, over as many calls as it takes. Set `timeout` and zero the rest.
//
// A call that takes it blocks for at most 50 ms. If it returns `TFWIRE_OK` with `is_pending` set, it
// has done nothing: see to signals and cancellation, and then call it again, or do not.
typedef struct tfwire_wait {
  // The seconds after which the call fails with `TFWIRE_DEADLINE_EXCEEDED`. Negative is never.
  double timeout;
  // The seconds so far.
  double waited;
  // Whether the last call is still to do.
  bool is_pending;
} tfwire_wait;

// One rank's view of a table of floats.
typedef struct tfwire_table {
  // The same at every rank.
  const char *name;
  // The length of a row.
  size_t dimension;
  // The rank that has all rows. If it is negative, id k belongs to rank k mod N.
  int64_t owner;
  // The number of a dynamic table, or else 0 or `TFWIRE_STATIC_FLOAT16` for a static one, which the next
  // three describe.
  int64_t dynamic;
  // The rows of all ranks together.
  size_t rows;
  // This rank's, by rising id. Only an update and a load write to it, and then none may overlap.
  float *shard;
  // Its floats.
  size_t shard_len;
} tfwire_table;

// The tables of a dump.
typedef struct tfwire_dump {
  // A path that all ranks share.
  struct tfwire_bytes folder;
  // Each table, followed by an optimizer's slots for it.
  const struct tfwire_table *tables;
  // For each of those: "" if it is a table, or else the optimizer and the slot, such as "Adam-m".
  const char *const *slots;
  // Their number.
  size_t count;
} tfwire_dump;

// A result in the pool's memory.
typedef struct tfwire_memory {
  // Aligned to 64.
  void *data;
  // Its bytes.
  size_t len;
  // Owns `data`; the caller must free it.
  struct tfwire_buffer *buffer;
} tfwire_memory;

// A row's first values, which depend only on this and its id.
typedef struct tfwire_initializer {
  // "random" (within 0.05 of 0), "uniform" (from 0 to 1), "normal", "zeros", "ones" or a number. Except
  // for a slot, also "uniform(LOW, HIGH)", "normal(MEAN, DEVIATION)" or "truncated_normal(MEAN,
  // DEVIATION)".
  const char *distribution;
  // Another gives other values.
  uint64_t seed;
} tfwire_initializer;

// What a dynamic table is made with.
typedef struct tfwire_dynamic_options {
  // The length of a row.
  size_t dimension;
  // For a new key.
  struct tfwire_initializer initializer;
  // Unless it is 0, a key beyond so many evicts the one that was read or inserted longest ago.
  size_t capacity;
  // Whether lookups refuse wider ids, and dumps have 32-bit keys.
  bool has_int32_keys;
  // Whether it stores its rows as float16. They are given and taken as floats all the same.
  bool is_float16;
  // Whether it notes when each row was last written, for `tfwire_dynamic_keys`.
  bool tracks_changes;
  // The chance that a lookup with the filter inserts a new key.
  float admission;
} tfwire_dynamic_options;

// All that decides which keys a dynamic table's filter will admit, and what new rows will hold.
typedef struct tfwire_random_state {
  // That of its initializer.
  uint64_t seed;
  // The lookups that have used its filter.
  uint64_t draws;
} tfwire_random_state;

// A run of floats.
typedef struct tfwire_floats {
  // May be null if `len` is zero.
  const float *data;
  // Their number.
  size_t len;
} tfwire_floats;

// What one rank looks up in one table.
typedef struct tfwire_batch {
  // Of all samples.
  const int64_t *ids;
  // Their number.
  size_t ids_len;
  // Whether `layout` has two numbers for each id, of which the first is its sample, as in a sparse
  // tensor. Otherwise it has 0 and then the end of each sample's ids, as in a ragged one.
  bool has_coordinates;
  // Which ids belong to which sample.
  const int64_t *layout;
  // Its numbers.
  size_t layout_len;
  // With coordinates, the number of samples.
  size_t samples;
  // Whether there are `weights`.
  bool is_weighted;
  // One for each id.
  struct tfwire_floats weights;
  // "sum", "mean" or "sqrtn".
  const char *combiner;
} tfwire_batch;

// What else a lookup in one table can be told.
typedef struct tfwire_lookup_options {
  // For the keys that a dynamic table lacks: "insert"; "filter", which inserts each with the table's
  // chance of admission; or "zeros", with which the lookup changes nothing. A key that is not inserted
  // gives zeros and gets no gradient.
  const char *unknown_keys;
  // Whether there is a `padding`.
  bool has_padding;
  // An id that stands for none: it has no row, and does not count in a mean.
  int64_t padding;
  // 0, or if the ids were floats, the least magnitude at which their type confuses integers. Such an id
  // is refused.
  uint64_t float_limit;
  // Null, or a batch with the layout that the weights came in. One unlike that of the ids is refused.
  const struct tfwire_batch *weights_layout;
} tfwire_lookup_options;

// Ordinary memory.
#define TFWIRE_MEMORY_HOST 0

// An NVIDIA GPU's, in its primary context.
#define TFWIRE_MEMORY_CUDA 1

// An NEC Vector Engine's.
#define TFWIRE_MEMORY_VE 2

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

// A message of a stream is malformed.
#define TFWIRE_DATA_LOSS 15

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Gives a buffer, which may be null, back to the pool.
void tfwire_buffer_free(struct tfwire_buffer *buffer);

// Why the last call that failed on this thread did. It is valid until the next one fails.
const char *tfwire_last_error(void);

// Passes on what was fetched, and frees the answer. Unless `status` is `TFWIRE_OK`, `text` says why nothing
// was.
tfwire_status tfwire_answer_give(struct tfwire_answer *answer,
                                 tfwire_status status,
                                 struct tfwire_bytes text,
                                 struct tfwire_bytes details);

// Frees an answer, which may be null. That says that tfwire does not reach its task.
void tfwire_answer_free(struct tfwire_answer *answer);

// Calls the peer, and gives an id to hang up by.
//
// If this succeeds, `done` is called exactly once, and never inside this call or a hang-up.
// Calls with the same `lane`, unless it is 0, run one at a time and complete in the order in which they
// were made. When one fails, the calls that were made before the caller learned of that fail too, without
// reaching the handler.
tfwire_status tfwire_peer_call(const struct tfwire_peer *peer,
                               const char *method,
                               uint64_t lane,
                               struct tfwire_message question,
                               tfwire_answered done,
                               void *context,
                               uint64_t *id);

// Has a call complete soon with `TFWIRE_CANCELLED`, unless it has completed, and tells the peer.
tfwire_status tfwire_peer_hang_up(const struct tfwire_peer *peer, uint64_t id);

// Tells the peer that a call is no longer wanted. Unlike after a hang-up, the call completes only once the
// peer has ended it, so the caller may then free what the peer was working on.
tfwire_status tfwire_peer_interrupt(const struct tfwire_peer *peer,
                                    uint64_t id);

// Has `asked` take the peers' calls, which fail until this is done. It can be done once.
//
// `context` must last until the endpoint is freed and every call is answered.
tfwire_status tfwire_endpoint_take_calls(const struct tfwire_endpoint *endpoint,
                                         tfwire_asked asked,
                                         void *context);

// Has `hung_up` called if the caller hangs up or is lost before the answer: inside this call, if it has.
//
// `release`, which may be null, is called exactly once, whatever this returns: after `hung_up`, or when
// that can no longer happen.
tfwire_status tfwire_call_watch(const struct tfwire_call *call,
                                tfwire_release hung_up,
                                tfwire_release release,
                                void *context);

// Sends the answer, and frees the call. A bad answer fails the call too.
tfwire_status tfwire_call_answer(struct tfwire_call *call, struct tfwire_message answer);

// Fails a call, and frees it. A `status` outside 1 to 16 arrives as 2, unknown.
tfwire_status tfwire_call_fail(struct tfwire_call *call,
                               tfwire_status status,
                               struct tfwire_bytes message,
                               struct tfwire_bytes details);

// Succeeds if tfwire can move `memory`, and otherwise says why not.
tfwire_status tfwire_segment_check(struct tfwire_segment memory);

// Pins `data` for copies to a GPU, if it lies in a large buffer of the pool and the process uses a GPU,
// and gives whether it has. It stays pinned for as long as the buffer lasts.
tfwire_status tfwire_pin(struct tfwire_bytes data,
                         bool *is_pinned);

// As `tfwire_request_reply`, from memory of any kind. A transport that takes the kind moves it
// directly; for any other it is staged in chunks.
tfwire_status tfwire_request_reply_from(struct tfwire_request *request,
                                        struct tfwire_bytes meta,
                                        struct tfwire_segment memory,
                                        tfwire_release release,
                                        void *context);

// As `tfwire_peer_fetch`, but a tensor over `TFWIRE_INLINE` waits until `place` has found it memory.
//
// `place` is called at most once, before `done` and with the same context. The result has a buffer
// unless the tensor has landed in memory that was given.
tfwire_status tfwire_peer_fetch_placed(const struct tfwire_peer *peer,
                                       struct tfwire_bytes key,
                                       tfwire_placer place,
                                       uint64_t timeout_ms,
                                       tfwire_done done,
                                       void *context,
                                       uint64_t *id);

// Has the tensor land in `memory`, and frees the placement. Leave that memory alone until the fetch's
// `done` is called, which may have happened already. After a bad argument it lands in a buffer.
tfwire_status tfwire_placement_give(struct tfwire_placement *placement,
                                    struct tfwire_segment memory);

// Frees a placement, which may be null. Its tensor lands in a buffer.
void tfwire_placement_free(struct tfwire_placement *placement);

// Finds the connection to `task`, or else has `ask` get its ticket and connects.
//
// `incarnation` tells the lives of a task apart, and tasks of different clusters. If this succeeds, `found`
// is called exactly once: inside this call if the task is known, and otherwise inside the call that gives
// or frees the answer. `ask` is called at most once, inside this call.
tfwire_status tfwire_endpoint_resolve(const struct tfwire_endpoint *endpoint,
                                      const char *task,
                                      uint64_t incarnation,
                                      tfwire_ask_ticket ask,
                                      tfwire_found found,
                                      void *context);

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

// Gives how long to wait for the ticket of a peer that is not found, or 0 for no limit.
//
// One that was never reached may just be busy. One that was lost may be frozen.
tfwire_status tfwire_endpoint_patience(const struct tfwire_endpoint *endpoint,
                                       const char *alias,
                                       uint64_t *timeout_ms);

// Closes and frees an endpoint, which may be null.
//
// Its fetches complete with `TFWIRE_ABORTED` and its replies are released. It waits for that, except
// inside one of the endpoint's callbacks. Its peers, requests and buffers stay safe to use and free.
void tfwire_endpoint_free(struct tfwire_endpoint *endpoint);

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

// Succeeds unless the connection has ended, and then says why.
tfwire_status tfwire_peer_check(const struct tfwire_peer *peer);

// Has `closed` called, as a fetch's callback is, with the reason why the connection has ended.
//
// If it has ended already, this fails with that reason. `release`, which may be null, is called exactly
// once, whatever this returns: after `closed`, or when that can no longer happen.
tfwire_status tfwire_peer_on_close(const struct tfwire_peer *peer,
                                   tfwire_done closed,
                                   tfwire_release release,
                                   void *context,
                                   struct tfwire_subscription **subscription);

// Ends and frees a subscription, which may be null. It does not wait for a callback that has begun.
void tfwire_subscription_free(struct tfwire_subscription *subscription);

// Frees a reference, which may be null. The connection and its fetches go on.
void tfwire_peer_free(struct tfwire_peer *peer);

// As `tfwire_peer_fetch_into`, to memory of any kind.
tfwire_status tfwire_peer_fetch_to(const struct tfwire_peer *peer,
                                   struct tfwire_bytes key,
                                   struct tfwire_segment memory,
                                   uint64_t timeout_ms,
                                   tfwire_done done,
                                   void *context,
                                   uint64_t *id);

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

// Makes a route to a task, which is named as for `tfwire_endpoint_resolve`. The task must answer a fetch of
// the key `probe`, and may describe itself in the reply's `meta`.
tfwire_status tfwire_route_new(const struct tfwire_endpoint *endpoint,
                               const char *task,
                               uint64_t incarnation,
                               struct tfwire_bytes probe,
                               struct tfwire_route **route);

// Calls `found` inside this call, with what the last search has found. The status is `TFWIRE_NOT_FOUND`
// instead if a search is needed, or is under way.
tfwire_status tfwire_route_get(const struct tfwire_route *route,
                               tfwire_found found,
                               void *context);

// Starts a search, or joins the one that is under way. `ask` is as for `tfwire_endpoint_resolve`.
//
// If this succeeds, `found` is called exactly once, with the probe's `meta`. That is on a thread that may
// block, and in the order of the calls to this.
tfwire_status tfwire_route_find(const struct tfwire_route *route,
                                tfwire_ask_ticket ask,
                                tfwire_found found,
                                void *context);

// Frees a route, which may be null. A search that is under way goes on.
void tfwire_route_free(struct tfwire_route *route);

// Gives whether `TFWIRE_ALLOCATOR` asks for `tfwire_allocate` to be used.
tfwire_status tfwire_wants_to_allocate(bool *is_wanted);

// Gives `len` bytes from the pool, aligned to 4096. They hold whatever they held last.
//
// It gives null if they are too few for that to pay.
tfwire_status tfwire_allocate(size_t len, void **data);

// Takes back what `tfwire_allocate` gave. For any other address it does nothing, and returns false.
bool tfwire_deallocate(void *data);

// Shows `observer` each tensor and answer that arrives in this process from now on. There is one at most.
tfwire_status tfwire_observe(tfwire_observer observer,
                             void *context);

// Shows `observer` each collective that ends in this process from now on. There is one at most.
tfwire_status tfwire_observe_collectives(tfwire_span_observer observer, void *context);

// Counts a tensor that bypassed tfwire, under the name of the caller's own `path`. `peer` may be null.
tfwire_status tfwire_count(const char *path,
                           const char *peer,
                           bool was_sent,
                           uint64_t bytes);

// Counts a call that bypassed tfwire, likewise.
tfwire_status tfwire_count_call(const char *path, const char *peer, uint64_t nanoseconds);

// The version of the library, such as `0.1.0`.
const char *tfwire_version(void);

// Reports what each transport has carried in this process:
// `{name: {"bytes_sent": …, …, "peers": {peer: {…}}, "fetch_seconds": {"p50": …, …}, "call_seconds": {…}}}`.
//
// Once a collective has ended there is also an entry `"collectives"`. It has carried nothing itself, and has
// `"count"`, `"seconds"`, `"wait_seconds"` and `"waited_for": {rank: seconds}` as well, and for tensors on
// GPUs `"gpu_path"`, which is `"nccl"` or `"staged"`, and `"gpu_path_detail"`. Likewise `"streams"`, once a
// stream has been used, with the sums of what `tfwire_publisher_stats` reports.
tfwire_status tfwire_report_stats(char **json);

// Reports the statistics and the pool's memory in Prometheus's text format.
tfwire_status tfwire_report_prometheus(char **text);

// Reports the launcher that `tfwire_world_join` would go by: `{"name": …, "size": …}`.
tfwire_status tfwire_report_launcher(char **json);

// Reports the pool's memory in bytes: `{"cap": …, "idle": …, "staging": …, "tensors": …}`.
tfwire_status tfwire_report_pool(char **json);

// Tries every transport, and reports `{name: {"usable": …, "reason": …, "plugin": …, "device": …}}`.
tfwire_status tfwire_report_transports(char **json);

// Reports every setting: `{name: {"value": …, "default": …, "help": …}}`. An unset value is null.
tfwire_status tfwire_report_settings(char **json);

// Frees a report, which may be null.
void tfwire_report_free(char *json);

// Has `expired` called after `delay_us`, on the thread of all timers, where it must not wait.
//
// `release`, which may be null, is called exactly once, whatever this returns: after `expired`, or when
// that can no longer happen.
tfwire_status tfwire_timer_start(uint64_t delay_us,
                                 tfwire_release expired,
                                 tfwire_release release,
                                 void *context,
                                 struct tfwire_timer **timer);

// Cancels and frees a timer, which may be null. It does not wait for an `expired` that has begun.
void tfwire_timer_free(struct tfwire_timer *timer);

// Starts the process on the Vector Engine, unless it runs. It lasts until this one exits.
tfwire_status tfwire_ve_open(void);

// Fails if the Vector Engine is not open, or with the first cause if it has had a fault.
tfwire_status tfwire_ve_status(void);

// Gives the address of `len` bytes on the VE, aligned to 256. The host cannot read them there.
tfwire_status tfwire_ve_allocate(size_t len, void **data);

// Takes back what `tfwire_ve_allocate` gave, once no copy uses it. Null is allowed.
tfwire_status tfwire_ve_deallocate(void *data);

// Makes an empty stream.
tfwire_status tfwire_ve_stream_new(struct tfwire_ve_stream **stream);

// Frees a stream. What it has queued still runs. Null is allowed.
void tfwire_ve_stream_free(struct tfwire_ve_stream *stream);

// Queues a copy from the host, whose bytes must stay as they are until the stream has passed it.
tfwire_status tfwire_ve_stream_write(const struct tfwire_ve_stream *stream,
                                     void *to,
                                     const void *from,
                                     size_t len);

// Queues a copy to the host, whose bytes must be left alone until the stream has passed it.
tfwire_status tfwire_ve_stream_read(const struct tfwire_ve_stream *stream,
                                    void *to,
                                    const void *from,
                                    size_t len);

// Queues a copy between two ranges of the VE's memory that do not overlap.
tfwire_status tfwire_ve_stream_copy(const struct tfwire_ve_stream *stream,
                                    void *to,
                                    const void *from,
                                    size_t len);

// Queues filling `len` bytes of the VE's memory with the four of `pattern`.
tfwire_status tfwire_ve_stream_fill(const struct tfwire_ve_stream *stream,
                                    void *to,
                                    uint32_t pattern,
                                    size_t len);

// Queues a call of `callback` with `context`. It may wait, but not for its own stream.
tfwire_status tfwire_ve_stream_then(const struct tfwire_ve_stream *stream,
                                    void (*callback)(void *context),
                                    void *context);

// Has what `stream` queues from now on wait for all that `other` has queued so far.
tfwire_status tfwire_ve_stream_follow(const struct tfwire_ve_stream *stream,
                                      const struct tfwire_ve_stream *other);

// Has what `stream` queues from now on wait for `event`, as it is recorded now.
tfwire_status tfwire_ve_stream_wait_for(const struct tfwire_ve_stream *stream,
                                        const struct tfwire_ve_event *event);

// Waits for all that `stream` has queued, or every stream if it is null. It ends as `tfwire_ve_status`.
tfwire_status tfwire_ve_synchronize(const struct tfwire_ve_stream *stream);

// Makes an event.
tfwire_status tfwire_ve_event_new(struct tfwire_ve_event **event);

// Frees an event. Streams that wait for it still do. Null is allowed.
void tfwire_ve_event_free(struct tfwire_ve_event *event);

// Moves `event` to the end of what `stream` has queued so far.
tfwire_status tfwire_ve_event_record(struct tfwire_ve_event *event,
                                     const struct tfwire_ve_stream *stream);

// Gives whether its stream has reached `event`.
tfwire_status tfwire_ve_event_is_reached(const struct tfwire_ve_event *event, bool *is_reached);

// Waits until its stream has reached `event`. It ends as `tfwire_ve_status`.
tfwire_status tfwire_ve_event_wait(const struct tfwire_ve_event *event);

// Describes this process's generation.
tfwire_status tfwire_world_generation(struct tfwire_generation *generation);

// Lets restarted tasks find the job through this rank, or stops that. They need the job's `TFWIRE_SECRET`.
tfwire_status tfwire_world_admit_newcomers(bool admits);

// Ends the job's groups, waits until the other living ranks have too, and forms the next generation with
// them.
//
// `step` is the last that this rank has finished, or -1 if it lacks the job's state. Newcomers are let in,
// and get the highest ranks. The others keep their order, so rank 0 has the state. Get the groups and the
// place anew afterwards. After an error this process has left the job: the others have gone on without it,
// or too few were left for `TFWIRE_ELASTIC_TIMEOUT`. `tfwire_world_leave` ends the wait.
tfwire_status tfwire_world_reform(int64_t step);

// Takes part in the others' `tfwire_world_reform` only to leave, so that they need not count it as lost.
tfwire_status tfwire_world_retire(uint64_t step);

// Fails at every rank, with `TFWIRE_FAILED_PRECONDITION`, unless all have the same `items`, which are lines.
//
// It is enough if they have the same `aliases` instead. The error starts with `complaint`, and names the
// items that differ. While all agree, it costs one small all-reduce.
tfwire_status tfwire_group_compare(const struct tfwire_exchange *exchange,
                                   const char *items,
                                   const char *aliases,
                                   const char *complaint);

// As `tfwire_group_submit`, but the `data` of each collective and its output are on one NVIDIA GPU.
//
// `stream` is a `CUstream` of that GPU's primary context, or null for the legacy default stream. The work
// that is on it now ends before the memory is touched. When the request completes, the results are there for
// every stream. With `allocate`, the stream must last until then. Other ranks may have their tensors in host
// memory.
tfwire_status tfwire_group_submit_on_gpu(const struct tfwire_group *group,
                                         const struct tfwire_collective *collectives,
                                         const struct tfwire_gpu_output *outputs,
                                         size_t count,
                                         void *stream,
                                         uint64_t timeout_us,
                                         struct tfwire_group_request **request);

// Copies between host memory and a GPU's, after the work on that GPU's `stream`, and waits for the copy.
tfwire_status tfwire_gpu_copy(struct tfwire_segment from,
                              struct tfwire_segment to,
                              void *stream);

// Reports the NCCL that groups will try: `{"usable": …, "reason": …, "version": …, "library": …}`.
tfwire_status tfwire_report_nccl(char **json);

// Takes the endpoint's place in a group.
//
// `members` has a line from `tfwire_endpoint_member` for each rank, in order. Each of them makes this
// call, at any time, with the same `members` and the same `id`, which has no spaces and which none has
// used before.
tfwire_status tfwire_group_form(const struct tfwire_endpoint *endpoint,
                                const char *id,
                                const char *members,
                                struct tfwire_group **group);

// Starts all of `collectives` or none. Small ones that start together share their packets.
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

// As `tfwire_world_lost_ranks`, by their places in this group. There are none until it has ended.
tfwire_status tfwire_group_lost_ranks(const struct tfwire_group *group,
                                      size_t *ranks,
                                      size_t capacity,
                                      size_t *count);

// Frees a reference, which may be null. With the last one this rank leaves, which ends the group.
void tfwire_group_free(struct tfwire_group *group);

// Gives the name that a graph's node is matched by. Free it with `tfwire_report_free`.
//
// That is `key` or, if that is empty, the name of the `node` without the parts that depend on the rest of a
// rank's graph. Set `is_keyed_by_depth` for a key that is unique only within its own function.
tfwire_status tfwire_match_name(const char *node,
                                const char *key,
                                bool is_keyed_by_depth,
                                char **name);

// Starts all of `collectives` or none, and waits for them for up to `timeout_us`, which may be zero.
//
// This is the fastest way: if the ranks come at about the same time, no other thread is woken. `outputs` is
// null, or has an entry for each. A timeout is no failure; `tfwire_group_request_test` tells of it.
tfwire_status tfwire_group_submit(const struct tfwire_group *group,
                                  const struct tfwire_collective *collectives,
                                  const struct tfwire_output *outputs,
                                  size_t count,
                                  uint64_t timeout_us,
                                  struct tfwire_group_request **request);

// Says whether all have completed. They make progress without this. For null it says no.
bool tfwire_group_request_test(const struct tfwire_group_request *request);

// Moves the group's data on this thread until all have completed, or for up to `timeout_us`.
//
// It may run callbacks, so it must not be called from one. A timeout is no failure.
tfwire_status tfwire_group_request_wait(const struct tfwire_group_request *request,
                                        uint64_t timeout_us);

// Has `completed` called once all have completed: inside this call if they have.
//
// It must not wait, and may free the request. It replaces any earlier one.
tfwire_status tfwire_group_request_notify(const struct tfwire_group_request *request,
                                          tfwire_release completed,
                                          void *context);

// Has each fail soon with `TFWIRE_CANCELLED`, unless every rank has started it. Any thread may call this.
tfwire_status tfwire_group_request_cancel(const struct tfwire_group_request *request);

// Returns the status of a collective that has completed, by its place in the submission, once.
//
// After a success it gives the `outcome`, unless that is null. Its `buffer` is the caller's to free, and the
// rest is valid until the next call of this, or until the request is freed.
tfwire_status tfwire_group_request_take(const struct tfwire_group_request *request,
                                        size_t index,
                                        const struct tfwire_outcome **outcome);

// Frees a request, which may be null.
//
// What has not completed goes on, unless it has `outputs` or no `release`. Then this cancels it and waits.
void tfwire_group_request_free(struct tfwire_group_request *request);

// Makes rosters with no group yet.
tfwire_status tfwire_rosters_new(const struct tfwire_endpoint *endpoint,
                                 struct tfwire_rosters **rosters);

// Gives whether `key` is decided, and a reference to its group: null unless tfwire runs it.
tfwire_status tfwire_rosters_find(const struct tfwire_rosters *rosters,
                                  int64_t key,
                                  bool *is_decided,
                                  struct tfwire_group **group);

// Makes sure that `key` is decided, a group of `size` in which the endpoint has `rank`. A group of one
// is left to the framework.
//
// `ask` is called only inside this call. If this succeeds, `done` is called exactly once, perhaps inside
// it, and never before each answer is given or freed.
tfwire_status tfwire_rosters_decide(const struct tfwire_rosters *rosters,
                                    int64_t key,
                                    size_t rank,
                                    size_t size,
                                    tfwire_ask ask,
                                    tfwire_done done,
                                    void *context);

// Answers another rank's `question`, and frees the request. Inside this call, `ask` may be given a question
// for that rank, with a `rank` of 0.
tfwire_status tfwire_rosters_serve(const struct tfwire_rosters *rosters,
                                   struct tfwire_request *request,
                                   struct tfwire_bytes question,
                                   tfwire_ask ask,
                                   void *context);

// Fails every group and every decision with this cause, now and from now on.
tfwire_status tfwire_rosters_abort(const struct tfwire_rosters *rosters,
                                   tfwire_status status,
                                   struct tfwire_bytes message,
                                   struct tfwire_bytes details);

// Frees rosters, which may be null, with their references to their groups.
void tfwire_rosters_free(struct tfwire_rosters *rosters);

// Finds the job's other ranks from the variables of `tfwire run`, `TF_CONFIG`, mpirun, Slurm, torchrun or
// horovodrun, and waits for them. With none of those the process is alone. It does nothing if it has joined.
tfwire_status tfwire_world_join(void);

// Tells the job's other ranks, in place of joining them, why this one cannot. It takes a few seconds at
// most.
tfwire_status tfwire_world_fail(const char *cause);

// Gives the job's ranks that are known to be lost, or to have left, rising.
//
// `count` gets their number, of which the first `capacity` are written to `ranks`.
tfwire_status tfwire_world_lost_ranks(size_t *ranks, size_t capacity, size_t *count);

// At rank 0, has the collectives of all ranks written to the file at `path`, as a Chrome trace.
//
// That lasts until `tfwire_world_stop_timeline`, or the exit. At other ranks it does nothing.
tfwire_status tfwire_world_start_timeline(struct tfwire_bytes path);

// At rank 0, ends the timeline and waits until its file is complete.
tfwire_status tfwire_world_stop_timeline(void);

// Ends the job's groups, and waits for the collectives that are running. All may then join again.
tfwire_status tfwire_world_leave(void);

// Says where this rank is. Before joining, the status is `TFWIRE_FAILED_PRECONDITION`.
tfwire_status tfwire_world_place(struct tfwire_place *place);

// Gives whether every host of the job has the same number of ranks.
tfwire_status tfwire_world_is_homogeneous(bool *is_homogeneous);

// Gives the group of these ranks, which rise and include this one, or of all if `count` is zero.
//
// The first call forms it. Have all ranks pass a barrier between that and its first collective.
tfwire_status tfwire_world_group(const size_t *ranks, size_t count, struct tfwire_group **group);

// Gives whether `TFWIRE_CHECK_SYNC` asks a trainer to check that the ranks' weights stay equal.
tfwire_status tfwire_wants_sync_checks(bool *is_wanted);

// Gives the tensors of an element, which last as long as it does.
tfwire_status tfwire_element_components(const struct tfwire_element *element,
                                        const struct tfwire_component **components,
                                        size_t *count);

// Has the items of one component outlast the element, until `buffer` is freed.
tfwire_status tfwire_element_keep(const struct tfwire_element *element,
                                  size_t index,
                                  struct tfwire_buffer **buffer);

// Frees an element, which may be null.
void tfwire_element_free(struct tfwire_element *element);

// Writes a message in the format of this name, and gives its frames as the components of `frames`.
tfwire_status tfwire_encode(const char *format,
                            const struct tfwire_component *components,
                            size_t count,
                            struct tfwire_element **frames);

// Listens, or starts to connect. The readers may come later.
//
// `options` is `{"urls": […]}` with any of `bind`, `format`, `buffer_bytes`, `readers`, `equal_shares` and
// `epochs`, which mean what they do in Python.
tfwire_status tfwire_publisher_open(const char *options,
                                    struct tfwire_publisher **publisher);

// Reports the URLs as a JSON list, with the ports that were picked. Free it with `tfwire_report_free`.
tfwire_status tfwire_publisher_urls(const struct tfwire_publisher *publisher,
                                    char **json);

// Reports `{"elements": …, "blocked_seconds": …, …}`, as in Python. Free it with `tfwire_report_free`.
tfwire_status tfwire_publisher_stats(const struct tfwire_publisher *publisher,
                                     char **json);

// Waits for room, and queues a copy of the components as one element.
tfwire_status tfwire_publisher_send(const struct tfwire_publisher *publisher,
                                    const struct tfwire_component *components,
                                    size_t count,
                                    struct tfwire_wait *wait);

// Ends this publisher's part in an epoch, without waiting. It is for `wire://`.
tfwire_status tfwire_publisher_end_epoch(const struct tfwire_publisher *publisher);

// Waits until every element has left.
tfwire_status tfwire_publisher_flush(const struct tfwire_publisher *publisher,
                                     struct tfwire_wait *wait);

// Refuses further elements, waits until the readers have the last, and ends the stream.
tfwire_status tfwire_publisher_close(const struct tfwire_publisher *publisher,
                                     struct tfwire_wait *wait);

// Leaves at once, unless it is closed, and gives how many elements had not left.
//
// Its readers on `wire://` get `TFWIRE_ABORTED`.
tfwire_status tfwire_publisher_abort(const struct tfwire_publisher *publisher, size_t *unsent);

// Aborts and frees a publisher, which may be null.
void tfwire_publisher_free(struct tfwire_publisher *publisher);

// As `tfwire_publisher_send`, but components of numbers whose `data` is null are left to be filled in place.
//
// `reserved` is null while the wait is pending. If the reader is on this host, nothing copies those
// components.
tfwire_status tfwire_publisher_reserve(const struct tfwire_publisher *publisher,
                                       const struct tfwire_component *components,
                                       size_t count,
                                       struct tfwire_wait *wait,
                                       struct tfwire_reserved **reserved);

// Gives the items of one component, row by row. They hold whatever they held last.
//
// They may be written until the commit, and read until `reserved` is freed.
tfwire_status tfwire_reserved_items(struct tfwire_reserved *reserved,
                                    size_t index,
                                    void **data,
                                    size_t *len);

// Queues a reserved element, without waiting. It must still be freed.
tfwire_status tfwire_publisher_commit(const struct tfwire_publisher *publisher,
                                      struct tfwire_reserved *reserved);

// Gives back the room of an element that has not been committed. Its items stay until it is freed.
tfwire_status tfwire_reserved_abandon(struct tfwire_reserved *reserved);

// Frees a reserved element, which may be null. If it has not been committed, it is never sent.
void tfwire_reserved_free(struct tfwire_reserved *reserved);

// Opens a service as `tfwire_endpoint_open` does an endpoint. A `port` of 0 leaves it to the settings.
tfwire_status tfwire_service_open(const char *name,
                                  const char *host,
                                  uint16_t port,
                                  tfwire_asked asked,
                                  void *context,
                                  struct tfwire_service **service);

// Gives the text that a client needs, which lasts as long as the service, and the port.
tfwire_status tfwire_service_ticket(const struct tfwire_service *service,
                                    const char **ticket,
                                    uint16_t *port);

// Closes and frees a service, which may be null. Its calls stay safe to answer.
void tfwire_service_free(struct tfwire_service *service);

// Connects to the service behind `ticket`, and waits until it has answered.
tfwire_status tfwire_client_connect(const char *ticket, struct tfwire_client **client);

// Waits for an answer, and passes it to `done` inside this call.
//
// A failure is the service's own, `TFWIRE_CANCELLED`, or `TFWIRE_NO_ROUTE` if the service is lost.
tfwire_status tfwire_client_call(const struct tfwire_client *client,
                                 const char *method,
                                 struct tfwire_bytes question,
                                 tfwire_answered done,
                                 void *context);

// Fails every call, now and from now on.
tfwire_status tfwire_client_cancel(const struct tfwire_client *client);

// Disconnects and frees a client, which may be null.
void tfwire_client_free(struct tfwire_client *client);

// Checks the options of a stream. No socket is opened until it starts.
//
// `options` is `{"urls": […]}` with any of `bind`, `format`, `on_error`, `on_lost`, `buffer_bytes`,
// `max_message_bytes` and `producers`, which mean what they do in Python, and of `buffer_elements`,
// `socket_buffer_bytes` and `shared_as`. Subscribers of a process that have the same URLs and the same
// `shared_as` share one stream; if it listens, any name will do.
tfwire_status tfwire_subscriber_new(const char *options,
                                    struct tfwire_subscriber **subscriber);

// Listens and connects, unless this or a subscriber that shares its stream has.
tfwire_status tfwire_subscriber_start(const struct tfwire_subscriber *subscriber);

// Waits for the next element. It is null while the wait is pending, and from the end of the stream or the
// epoch on.
//
// With a `signature`, which may be null, it has exactly those tensors. After an error the stream goes
// on: a bad message is `TFWIRE_DATA_LOSS`, `TFWIRE_INVALID_ARGUMENT` or `TFWIRE_RESOURCE_EXHAUSTED`,
// and a publisher that has gone without closing is `TFWIRE_ABORTED`.
tfwire_status tfwire_subscriber_recv(const struct tfwire_subscriber *subscriber,
                                     const struct tfwire_signature *signature,
                                     struct tfwire_wait *wait,
                                     struct tfwire_element **element);

// Has the next element be the first of an epoch. What is left of one that has been begun is dropped.
//
// In a stream without epochs it changes nothing.
tfwire_status tfwire_subscriber_next_epoch(const struct tfwire_subscriber *subscriber);

// Reports `{"urls": […], "skipped": …, "has_ended": …, "stats": {…}}`. Free it with `tfwire_report_free`.
tfwire_status tfwire_subscriber_report(const struct tfwire_subscriber *subscriber,
                                       char **json);

// Frees the addresses, drops what has not been read, and fails every read of the stream.
tfwire_status tfwire_subscriber_close(const struct tfwire_subscriber *subscriber);

// Frees a subscriber, which may be null. The last of a stream closes it. Elements stay valid.
void tfwire_subscriber_free(struct tfwire_subscriber *subscriber);

// Reads a signature: a JSON list of `{"path": [0], "position": 0, "dtype": "uint8", "shape": [null, 3]}`.
//
// `position` is the tensor's place in a message without keys. With `"kind": "sparse"` it is three
// components: indices, values and dense shape. With `"kind": {"ragged": {"rank": 1, "splits": "int64"}}`
// it is its values and then its row splits.
tfwire_status tfwire_signature_new(const char *json,
                                   struct tfwire_signature **signature);

// Frees a signature, which may be null.
void tfwire_signature_free(struct tfwire_signature *signature);

// Writes tables in SparseOperationKit's format, with `notes` for a load to give back.
//
// Their files are replaced all at once or not at all. The folder's other files stay.
tfwire_status tfwire_tables_dump(const struct tfwire_exchange *exchange,
                                 struct tfwire_dump dump,
                                 const char *notes);

// Fills tables from a dump by any number of ranks, and gives its notes.
//
// A file that is cut short, damaged or foreign gives the status 15, data loss, and changes nothing.
tfwire_status tfwire_tables_load(const struct tfwire_exchange *exchange,
                                 struct tfwire_dump dump,
                                 struct tfwire_memory *notes);

// Makes this rank's part of a table that takes any id, and gives its number, which is not 0.
//
// Unless `capacity` is 0, a key beyond so many evicts the one that was read or inserted longest ago.
tfwire_status tfwire_dynamic_new(size_t dimension,
                                 struct tfwire_initializer initializer,
                                 size_t capacity,
                                 bool has_int32_keys,
                                 int64_t *dynamic);

// As `tfwire_dynamic_new`, with further options.
tfwire_status tfwire_dynamic_new_with(const struct tfwire_dynamic_options *options,
                                      int64_t *dynamic);

// Makes a dynamic table for an optimizer's state, whose keys come and go with those of `dynamic`.
tfwire_status tfwire_dynamic_new_slot(int64_t dynamic,
                                      struct tfwire_initializer initializer,
                                      int64_t *slot);

// Gives the number of keys.
tfwire_status tfwire_dynamic_count(int64_t dynamic, size_t *count);

// Gives what must be saved beside the rows, if a table is to go on exactly as this one would.
tfwire_status tfwire_dynamic_random_state(int64_t dynamic, struct tfwire_random_state *state);

// Sets that.
tfwire_status tfwire_dynamic_set_random_state(int64_t dynamic, struct tfwire_random_state state);

// Frees a dynamic table, once the calls that use it have returned. Any other number is ignored.
void tfwire_dynamic_free(int64_t dynamic);

// Fills `values` with a row for each key. A key that is missing is inserted.
tfwire_status tfwire_dynamic_read(int64_t dynamic,
                                  const int64_t *keys,
                                  size_t keys_len,
                                  float *values,
                                  size_t values_len);

// Gives all keys as int64, in no set order, and a row of floats for each.
tfwire_status tfwire_dynamic_export(int64_t dynamic,
                                    struct tfwire_memory *keys,
                                    struct tfwire_memory *values);

// As `tfwire_dynamic_read`, but it changes nothing. A key that is missing gives the row that it would get.
tfwire_status tfwire_dynamic_peek(int64_t dynamic,
                                  const int64_t *keys,
                                  size_t keys_len,
                                  float *values,
                                  size_t values_len);

// As `tfwire_dynamic_read`, and gives the int64 keys that this has evicted, with a row of floats for each.
tfwire_status tfwire_dynamic_read_and_evict(int64_t dynamic,
                                            const int64_t *keys,
                                            size_t keys_len,
                                            float *values,
                                            size_t values_len,
                                            struct tfwire_memory *evicted_keys,
                                            struct tfwire_memory *evicted_values);

// Gives keys as int64. If `since` is 0, those are all, in an order that keeps their turns to be evicted.
//
// Otherwise they are those whose rows were last written at that many nanoseconds of Unix time, or later.
tfwire_status tfwire_dynamic_keys(int64_t dynamic,
                                  uint64_t since,
                                  struct tfwire_memory *keys);

// Looks up a batch in each of `count` tables. The ranks give the same tables, and batches of any sizes.
//
// `vectors` gets, for each table, a row of floats for each sample. `trace` is for the gradient.
tfwire_status tfwire_tables_lookup(const struct tfwire_exchange *exchange,
                                   const struct tfwire_table *tables,
                                   const struct tfwire_batch *batches,
                                   size_t count,
                                   struct tfwire_memory *vectors,
                                   struct tfwire_memory *trace);

// As `tfwire_tables_lookup`, with `options` for each table unless that is null.
tfwire_status tfwire_tables_lookup_with(const struct tfwire_exchange *exchange,
                                        const struct tfwire_table *tables,
                                        const struct tfwire_batch *batches,
                                        const struct tfwire_lookup_options *options,
                                        size_t count,
                                        struct tfwire_memory *vectors,
                                        struct tfwire_memory *trace);

// Takes the gradients of a lookup's `count` results back to the owners of the rows.
//
// For each table, `indices` gets distinct int64 rows of this rank's shard, or keys, and `values` a row of
// floats for each: the gradient of the sum of all ranks' losses.
tfwire_status tfwire_tables_gradient(const struct tfwire_exchange *exchange,
                                     struct tfwire_bytes trace,
                                     const struct tfwire_floats *upstream,
                                     size_t count,
                                     struct tfwire_memory *indices,
                                     struct tfwire_memory *values);

// As `tfwire_tables_gradient`, but each table's gradient stays as it arrives: a vector for each bag of ids.
//
// `tfwire_gradient_merge` and `tfwire_table_add_gradient` take those bytes, aligned as they are.
tfwire_status tfwire_tables_send_gradient(const struct tfwire_exchange *exchange,
                                          struct tfwire_bytes trace,
                                          const struct tfwire_floats *upstream,
                                          size_t count,
                                          struct tfwire_memory *gradients);

// Turns a result of `tfwire_tables_send_gradient` into those of `tfwire_tables_gradient`.
tfwire_status tfwire_gradient_merge(struct tfwire_bytes gradient,
                                    struct tfwire_memory *indices,
                                    struct tfwire_memory *values);

// Makes the shard that `rank`, of `size` ranks, has of a static table. The rest is as in `tfwire_table`.
tfwire_status tfwire_table_make_shard(size_t rows,
                                      size_t dimension,
                                      int64_t owner,
                                      size_t rank,
                                      size_t size,
                                      struct tfwire_initializer initializer,
                                      struct tfwire_memory *shard);

// As `tfwire_table_make_shard`, in float16.
tfwire_status tfwire_table_make_float16_shard(size_t rows,
                                              size_t dimension,
                                              int64_t owner,
                                              size_t rank,
                                              size_t size,
                                              struct tfwire_initializer initializer,
                                              struct tfwire_memory *shard);

// Updates this rank's rows at `indices`, which are rows of the shard or a dynamic table's keys.
//
// `how` is "add", which adds `scale` times the values, or "overwrite"; these skip a key that is missing.
// "insert" takes such a key, and "replace" also drops all the others.
tfwire_status tfwire_table_update(const struct tfwire_table *table,
                                  const char *how,
                                  float scale,
                                  const int64_t *indices,
                                  size_t indices_len,
                                  const float *values,
                                  size_t values_len);

// Adds `scale` times one of the results of `tfwire_tables_send_gradient`. A key that is missing is skipped.
tfwire_status tfwire_table_add_gradient(const struct tfwire_table *table,
                                        float scale,
                                        struct tfwire_bytes gradient);

// Takes an optimizer's step on the distinct rows at `indices`. A key that is missing is inserted.
//
// `tables` is the table and then its float32 slots, `count` in all. The `parameters` are the part of a row
// that decays first, the learning rate, and the rule's own:
//
// | `rule` | Slots | Its own parameters |
// |---|---|---|
// | "sgd" | | |
// | "momentum", "nesterov" | The velocity | The momentum |
// | "adagrad" | The sum of squares | epsilon |
// | "adam", whose rate includes the correction for bias | m, v | 1 - beta1, 1 - beta2, epsilon |
tfwire_status tfwire_table_step(const struct tfwire_table *tables,
                                size_t count,
                                const char *rule,
                                struct tfwire_floats parameters,
                                const int64_t *indices,
                                size_t indices_len,
                                struct tfwire_floats gradient);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TFWIRE_H */
