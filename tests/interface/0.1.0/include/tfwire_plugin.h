// The plug-in table of tfwire. Generated from transports/api by `make headers`; do not edit.
//
// The plug-in NAME is a library libtfwire_NAME.so that exports
//     const TfwirePluginTable *tfwire_plugin_NAME(void);
// Each function in the tables does what the Rust trait method of its name does.

#ifndef TFWIRE_PLUGIN_H
#define TFWIRE_PLUGIN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The longest [`Link::offer`], in bytes.
#define TfwireMaxOffer (32 << 10)

// The longest [`Exposed::key`], in bytes.
#define TfwireMaxKey (1 << 10)

// The most segments that one message is gathered from or scattered to.
#define TfwireMaxSegments 8

// The version of both tables. It changes when anything changes other than by growing at the end.
#define TfwireAbiVersion 1

// How much a log line matters.
enum TfwireLevel
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // The user should act.
  TfwireLevel_Warn = 0,
  // The user may want to know.
  TfwireLevel_Info = 1,
  // For whoever looks for a fault.
  TfwireLevel_Debug = 2,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum TfwireLevel TfwireLevel;
#else
typedef uint32_t TfwireLevel;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// Where memory lives.
enum TfwireMemoryKind
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // Ordinary memory, which the CPU can read.
  TfwireMemoryKind_Host = 0,
  // An NVIDIA GPU's.
  TfwireMemoryKind_Cuda = 1,
  // An NEC Vector Engine's.
  TfwireMemoryKind_Ve = 2,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum TfwireMemoryKind TfwireMemoryKind;
#else
typedef uint32_t TfwireMemoryKind;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// The kinds of operation.
enum TfwireOpKind
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // Sends `segments`.
  TfwireOpKind_Send = 0,
  // Receives into `segments`.
  TfwireOpKind_Recv = 1,
  // Reads from `key` at `offset` into the only segment.
  TfwireOpKind_Read = 2,
  // Writes the only segment to `key` at `offset`.
  TfwireOpKind_Write = 3,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum TfwireOpKind TfwireOpKind;
#else
typedef uint32_t TfwireOpKind;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// What the peer may do with exposed memory.
enum TfwireAccess
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // [`Op::Read`].
  TfwireAccess_Read = 0,
  // [`Op::Write`].
  TfwireAccess_Write = 1,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum TfwireAccess TfwireAccess;
#else
typedef uint32_t TfwireAccess;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// How a table starts, in every version.
typedef struct TfwireHeader {
  // The ABI version that it was built for.
  uint32_t version;
  // The size of the whole table in bytes.
  uint32_t size;
} TfwireHeader;

// Bytes that are lent for the length of a call. Text is UTF-8 with no terminator.
typedef struct TfwireBytes {
  // May be null if `len` is zero.
  const uint8_t *data;
  // The length.
  size_t len;
} TfwireBytes;

// Takes bytes from the callee, so that no allocation crosses the boundary.
typedef struct TfwireSink {
  // For `write`.
  void *context;
  // Appends bytes.
  void (*write)(void *context, struct TfwireBytes bytes);
} TfwireSink;

// Takes one declared setting.
typedef void (*TfwireDeclare)(void *context,
                              struct TfwireBytes name,
                              struct TfwireBytes fallback,
                              struct TfwireBytes help);

// Zero, or the number of an error kind: 1 unusable, 2 unreachable, 3 refused, 4 broken.
// A function that fails writes its message to its last argument.
typedef uint32_t TfwireStatus;

// A function with its state. The receiver owns it, and may use it on any thread.
typedef struct TfwireClosure {
  // For both functions.
  void *context;
  // Runs it: a job at most once, a waker any number of times.
  void (*call)(void *context);
  // Frees it, exactly once.
  void (*release)(void *context);
} TfwireClosure;

// A range of addresses. It owns nothing: the call that takes it says how long it must stay valid.
typedef struct TfwireSegment {
  // The first byte.
  uint8_t *data;
  // The length in bytes.
  size_t len;
  // The address space that `data` points into.
  TfwireMemoryKind kind;
} TfwireSegment;

// A mapping that the pool made, and reuses for one buffer after another.
typedef struct TfwireAllocation {
  // Never used again in this process, though the address may be.
  uint64_t id;
  // All of it.
  struct TfwireSegment memory;
} TfwireAllocation;

// What the host does for a plug-in. The plug-in copies the table, and calls `release` once.
typedef struct TfwireHostTable {
  struct TfwireHeader header;
  void *context;
  void (*release)(void *context);
  // Writes the address as text.
  void (*address)(void *context, struct TfwireSink address);
  // Writes nothing if the setting is unset.
  void (*setting)(void *context, struct TfwireBytes name, struct TfwireSink value);
  void (*log)(void *context, TfwireLevel level, struct TfwireBytes message);
  size_t (*helpers)(void *context);
  void (*spawn)(void *context, struct TfwireClosure job);
  TfwireStatus (*allocate)(void *context,
                           size_t len,
                           struct TfwireSegment *memory,
                           struct TfwireSink error);
  void (*free)(void *context, struct TfwireSegment memory);
  bool (*allocation)(void *context, struct TfwireSegment memory, struct TfwireAllocation *found);
} TfwireHostTable;

// A set of [`MemoryKind`]s: a bit for each, by its number.
typedef uint32_t TfwireMemoryKinds;
// The empty set.
#define TfwireMemoryKinds_NONE 0

// What a link can do. The core chunks and stages around whatever is missing.
typedef struct TfwireCapabilities {
  // The most bytes in one operation. It is at least [`Capabilities::MIN_LEN`].
  size_t max_len;
  // The memory that messages can leave from and land in. Between endpoints it includes the host's.
  // Any other kind is a message's only segment.
  TfwireMemoryKinds messages;
  // The memory that [`Op::Read`] can land in, and beside the host's, that may be [exposed](Link::expose).
  TfwireMemoryKinds read;
  // The memory that [`Op::Write`] can leave from.
  TfwireMemoryKinds write;
} TfwireCapabilities;
// The size of message that every link carries.
#define TfwireCapabilities_MIN_LEN (128 << 10)
// Messages of any size in host memory, and nothing more.
#define TfwireCapabilities_MESSAGES (TfwireCapabilities){ .max_len = Tfwireusize_MAX, .messages = TfwireMemoryKinds_HOST, .read = TfwireMemoryKinds_NONE, .write = TfwireMemoryKinds_NONE }

// An operation. The list and the key are lent for the call, the memory until it completes.
typedef struct TfwireRawOp {
  // What to do.
  TfwireOpKind kind;
  // Local memory.
  const struct TfwireSegment *segments;
  // The length of that list.
  size_t segment_count;
  // The peer's key.
  struct TfwireBytes key;
  // A position in the peer's exposed memory.
  uint64_t offset;
} TfwireRawOp;

// Takes one completion: the bytes moved, or a status with its message.
typedef void (*TfwireComplete)(void *context,
                               uint64_t id,
                               size_t len,
                               TfwireStatus status,
                               struct TfwireBytes message);

// What to sleep on. With no descriptor and a negative timeout, the waker alone.
typedef struct TfwireRawWait {
  // A descriptor, or -1.
  int32_t fd;
  // Wake when it can be read.
  bool readable;
  // Wake when it can be written.
  bool writable;
  // Without a descriptor: how long to sleep. Zero says that there is work already.
  int64_t timeout_us;
} TfwireRawWait;

// What a plug-in does. No function is null, and the table lives as long as the process.
typedef struct TfwirePluginTable {
  struct TfwireHeader header;
  void (*name)(struct TfwireSink name);
  void (*settings)(void *context, TfwireDeclare declare);
  TfwireStatus (*check)(const struct TfwireHostTable *host, struct TfwireSink error);
  TfwireStatus (*open)(const struct TfwireHostTable *host, void **transport, struct TfwireSink error);
  void (*transport_free)(void *transport);
  bool (*needs_socket)(void *transport);
  void (*forget)(void *transport, struct TfwireAllocation allocation);
  TfwireStatus (*link)(void *transport,
                       bool is_dialer,
                       struct TfwireClosure waker,
                       void **link,
                       struct TfwireSink error);
  void (*link_free)(void *link);
  TfwireStatus (*offer)(void *link, struct TfwireSink offer, struct TfwireSink error);
  // `socket` is -1, or a descriptor that the plug-in now owns.
  TfwireStatus (*connect)(void *link,
                          struct TfwireBytes offer,
                          int32_t socket,
                          struct TfwireSink error);
  TfwireStatus (*is_connected)(void *link, bool *connected, struct TfwireSink error);
  void (*capabilities)(void *link, struct TfwireCapabilities *capabilities);
  TfwireStatus (*post)(void *link,
                       uint64_t id,
                       const struct TfwireRawOp *op,
                       struct TfwireSink error);
  TfwireStatus (*progress)(void *link,
                           void *context,
                           TfwireComplete complete,
                           bool *moved,
                           struct TfwireSink error);
  TfwireStatus (*arm)(void *link, struct TfwireRawWait *wait, struct TfwireSink error);
  TfwireStatus (*expose)(void *link,
                         struct TfwireSegment memory,
                         TfwireAccess access,
                         uint64_t *id,
                         struct TfwireSink key,
                         struct TfwireSink error);
  void (*withdraw)(void *link, uint64_t id);
  bool (*close)(void *link);
} TfwirePluginTable;

#endif  /* TFWIRE_PLUGIN_H */
