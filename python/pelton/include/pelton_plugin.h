// The interface between Pelton and a plugin that adds devices. Generated from crates/abi: do not edit.
// SPDX-License-Identifier: MIT OR Apache-2.0
//
// - Each struct begins with its size, and fields are only ever appended. Set `size` to sizeof the struct, and read no
//   field that lies past the size of a struct from Pelton.
// - A function that fails returns a status other than PELTON_OK, and writes the reason to `why`. Texts are UTF-8.
// - No exception, panic or longjmp may leave a function, in either direction. In C++, use PELTON_GUARDED.
// - What Pelton passes is valid only during the call.
// - Any thread may call any function, several at once, also with the same device, instance, buffer or program.
// - A program is released before its instance, and everything before the devices are closed.

#ifndef PELTON_PLUGIN_H
#define PELTON_PLUGIN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define PELTON_LINKAGE extern "C"
#else
#define PELTON_LINKAGE
#endif

// Goes before the definition of the entry function.
#ifdef _WIN32
#define PELTON_EXPORT PELTON_LINKAGE __declspec(dllexport)
#else
#define PELTON_EXPORT PELTON_LINKAGE __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
#include <cstdio>
#include <exception>

// The body of a function that returns a status, with any exception turned into a failure.
#define PELTON_GUARDED(why, ...) \
  try { __VA_ARGS__ } catch (const std::exception &error) { \
    return std::snprintf(why, PELTON_TEXT_BYTES, "%s", error.what()), PELTON_FAILED; \
  } catch (...) { \
    return std::snprintf(why, PELTON_TEXT_BYTES, "an unknown exception was thrown"), PELTON_FAILED; \
  }
#endif

// Changes only if an old plugin could no longer work. Appending a field does not change it.
#define PELTON_ABI_VERSION 1

// The room in a `why`, `text` or `key` that Pelton passes, the final zero included.
#define PELTON_TEXT_BYTES 1024

// A size or an attribute that is not known yet. `supports` sees it, and so does the `compile` of a plugin that
// `binds_sizes`.
#define PELTON_UNKNOWN -9223372036854775807

// Elements on a device, in any layout. They change only if they are donated, or shared with another library.
typedef struct PeltonBuffer PeltonBuffer;

// The plugin's context for one device. Like the next three, it is a struct that the plugin defines.
typedef struct PeltonDevice PeltonDevice;

// The plugin with one set of options. All instances share the devices and their buffers.
typedef struct PeltonInstance PeltonInstance;

// A compiled graph.
typedef struct PeltonProgram PeltonProgram;

// The outcome of a call. Each failure becomes the Python exception of its kind.
typedef int32_t PeltonStatus;

// A bool is a byte that holds 0 or 1. Later releases may add dtypes.
typedef uint32_t PeltonDType;

// What a run may do with one of its inputs.
typedef uint8_t PeltonAccess;

// Which field of a `PeltonDatum` holds its value.
typedef uint32_t PeltonDatumKind;

// The options of an instance, sorted by name. Python's True and False are "1" and "0".
typedef struct PeltonOptions {
  size_t size;
  size_t count;
  const char *const *names;
  const char *const *values;
} PeltonOptions;

// The type of a tensor.
typedef struct PeltonType {
  size_t size;
  PeltonDType dtype;
  size_t rank;
  const int64_t *dims;
  // What its elements take in the host's memory, or 0 if a size is unknown.
  size_t bytes;
} PeltonType;

// A named setting of a node. Exactly one of the four pointers is not null.
typedef struct PeltonAttribute {
  size_t size;
  const char *name;
  // Of the integers, the reals, or the bytes of the text or data.
  size_t count;
  const int64_t *integers;
  const double *reals;
  const char *text;
  const uint8_t *data;
} PeltonAttribute;

// One operation. Its inputs and outputs are positions in its graph's `values`.
typedef struct PeltonNode {
  size_t size;
  // Such as "add" or "matmul". The guide lists them all, with their attributes.
  const char *op;
  size_t input_count;
  const size_t *inputs;
  size_t output_count;
  const size_t *outputs;
  size_t attribute_count;
  const struct PeltonAttribute *const *attributes;
} PeltonNode;

// Nodes in an order in which they can run. Each value is a graph input or the output of one node. There are no
// branches or loops: Pelton runs those itself, around such graphs.
typedef struct PeltonGraph {
  size_t size;
  size_t value_count;
  const struct PeltonType *const *values;
  size_t input_count;
  const size_t *inputs;
  size_t node_count;
  const struct PeltonNode *const *nodes;
  // They are distinct outputs of nodes.
  size_t output_count;
  const size_t *outputs;
  // The same graph in Pelton's stored format: a key for a cache, and what `Graph::from_bytes` reads in Rust.
  size_t encoded_bytes;
  const uint8_t *encoded;
  // How many symbols its unknown sizes are made of.
  size_t symbol_count;
} PeltonGraph;

// One run of a program.
typedef struct PeltonRun {
  size_t size;
  // One for each input of the graph. One buffer may appear several times.
  struct PeltonBuffer *const *inputs;
  // For the plugin to fill with a new buffer for each output. If the run fails, Pelton releases those not null.
  struct PeltonBuffer **outputs;
  // Left at 0 if the work is done. Otherwise the plugin sets a number for `wait`, never lower than an earlier
  // one of the device. Later calls may use the outputs at once, so the device must keep their order.
  uint64_t ticket;
  void *host;
  // Answers the "host_callback" node with this `function` attribute. It takes and fills row-major elements in the
  // host's memory. Call it within `run`, on the same thread, and hold no lock: it may call the plugin again. If it
  // fails, return its status, and the user gets the original error.
  PeltonStatus (*call_host)(void *host, int64_t function, const void *const *arguments, void *const *results);
  // One for each input.
  const PeltonAccess *accesses;
  // The value of each of the graph's symbols, in the order of their names. Equal values mean equal sizes.
  const int64_t *symbols;
  // Calls `visit` with the graph as this run has it, in which every size is known, and gives its status.
  PeltonStatus (*with_sizes)(void *host,
                             PeltonStatus (*visit)(void *context, const struct PeltonGraph *graph),
                             void *context);
  // Left null, or set to a new buffer in which the device notes whether the inputs' values have failed the run.
  // `run` then need not wait to know that. Pelton gives the buffer to `judge`, and releases it as any other.
  struct PeltonBuffer *flag;
} PeltonRun;

// Python's None, int, float or str.
typedef struct PeltonDatum {
  size_t size;
  PeltonDatumKind kind;
  int64_t integer;
  double real;
  const char *text;
} PeltonDatum;

// One call from Python of a named function.
typedef struct PeltonCall {
  size_t size;
  size_t argument_count;
  const struct PeltonDatum *const *arguments;
  void *host;
  // Copies the result or, if `name` is not null, one item of a result that is a dict.
  void (*give)(void *host, const char *name, const struct PeltonDatum *datum);
} PeltonCall;

// A function that the plugin adds for Python.
typedef struct PeltonFunction {
  size_t size;
  const char *name;
  PeltonStatus (*call)(struct PeltonInstance *instance, const struct PeltonCall *call, char *why);
} PeltonFunction;

// Where a buffer's elements are, in the terms of DLPack.
typedef struct PeltonMemory {
  size_t size;
  // Of the first element.
  uint64_t address;
  // One for each axis, in elements.
  int64_t *strides;
  // Whether no other buffer is a view of the same memory.
  bool is_private;
} PeltonMemory;

// One step in which the devices of several processes take part.
typedef struct PeltonExchange {
  size_t size;
  // "sum", "prod", "max" or "min" for an all-reduce; "all_gather", "reduce_scatter", "broadcast", "reduce", "send"
  // or "recv".
  const char *kind;
  // The root, or the other end.
  size_t rank;
  // Null for "recv".
  struct PeltonBuffer *operand;
  // Null for "send".
  const struct PeltonType *result_type;
  // For the plugin to set to a new buffer of that type.
  struct PeltonBuffer *result;
  // As that of a run.
  uint64_t ticket;
} PeltonExchange;

// All that a plugin offers. Functions marked optional may be null.
typedef struct PeltonPlugin {
  size_t size;
  // `PELTON_ABI_VERSION`
  uint32_t abi_version;
  // Of this build: major, minor and patch. Of several builds, the newest that starts is taken.
  uint32_t version[3];
  // Among the available providers, a higher one is listed first. The CPU's is 0, and it comes after its equals.
  int32_t priority;
  // The first call. It checks the driver and counts the devices. After a failure, nothing else is called.
  PeltonStatus (*start)(size_t *device_count, char *why);
  // Optional. The last call, after all else has been released. No thread of the plugin may outlive it.
  void (*stop)(void);
  // Optional. The first call in the child of a fork. If it is null or fails, the child never calls the plugin
  // again, not even to release anything, and gives `why` to whoever uses it.
  PeltonStatus (*after_fork)(char *why);
  // Optional. Names the hardware, for people.
  void (*describe_device)(size_t index, char *text);
  // Called when a device is first used, and not again unless it fails.
  PeltonStatus (*open_device)(size_t index, struct PeltonDevice **device, char *why);
  void (*close_device)(struct PeltonDevice *device);
  // Optional. Options with equal keys share an instance, and an empty key shares with none. Without this function,
  // equal options share.
  PeltonStatus (*sharing_key)(const struct PeltonOptions *options, char *key, char *why);
  PeltonStatus (*create_instance)(const struct PeltonOptions *options, struct PeltonInstance **instance, char *why);
  void (*destroy_instance)(struct PeltonInstance *instance);
  // Copies `ty->bytes` of row-major elements into a new buffer.
  PeltonStatus (*upload)(struct PeltonDevice *device,
                         const struct PeltonType *ty,
                         const void *elements,
                         struct PeltonBuffer **buffer,
                         char *why);
  // The inverse of `upload`. It returns when the elements are there.
  PeltonStatus (*download)(struct PeltonDevice *device,
                           struct PeltonBuffer *buffer,
                           void *elements,
                           size_t bytes,
                           char *why);
  // Unfinished runs may still be using the buffer.
  void (*release_buffer)(struct PeltonDevice *device, struct PeltonBuffer *buffer);
  // Optional. Gives back the memory that is kept for reuse.
  void (*empty_cache)(struct PeltonDevice *device);
  // Whether the only node of the graph can be compiled, whatever its unknown sizes turn out to be. Answer false
  // for an operation, a dtype or an attribute that the plugin has never heard of.
  bool (*supports)(struct PeltonInstance *instance, struct PeltonDevice *device, const struct PeltonGraph *graph);
  // All nodes of the graph are supported. All its sizes are known, unless the plugin `binds_sizes`.
  PeltonStatus (*compile)(struct PeltonInstance *instance,
                          struct PeltonDevice *device,
                          const struct PeltonGraph *graph,
                          struct PeltonProgram **program,
                          char *why);
  // Unfinished runs may still be using the program.
  void (*release_program)(struct PeltonProgram *program);
  // It may return before the work is done. A failure that the inputs' values cause comes from it, or from `judge`.
  PeltonStatus (*run)(struct PeltonProgram *program, struct PeltonRun *run, char *why);
  // Optional if no run gives a ticket. Starts any work that is held back, and waits for at most `nanoseconds` until
  // all runs up to the ticket are done.
  PeltonStatus (*wait)(struct PeltonDevice *device, uint64_t ticket, uint64_t nanoseconds, bool *is_done, char *why);
  size_t function_count;
  const struct PeltonFunction *const *functions;
  // Optional if no run gives a flag. Waits for the flag, and gives the failure that it notes.
  PeltonStatus (*judge)(struct PeltonDevice *device, struct PeltonBuffer *flag, char *why);
  // Optional. Copies a buffer of this plugin's to another of its devices, or to the same. If `*target` is null, it
  // sets that to a new buffer. Otherwise that is a shared, row-major buffer of the same type, which it fills.
  // It may set two `tickets` as a run does: those of `from` and of `to`. After `PELTON_UNSUPPORTED`, Pelton copies
  // through the host.
  PeltonStatus (*copy)(struct PeltonDevice *from,
                       struct PeltonBuffer *source,
                       struct PeltonDevice *to,
                       struct PeltonBuffer **target,
                       uint64_t *tickets,
                       char *why);
  // Optional. Tells where a buffer is, so that another library can use it. Unless `stream` is -1, it also makes
  // that stream, as DLPack numbers it, wait for all runs so far.
  PeltonStatus (*export_memory)(struct PeltonDevice *device,
                                struct PeltonBuffer *buffer,
                                int64_t stream,
                                struct PeltonMemory *memory,
                                char *why);
  // Optional. Makes a buffer in another library's memory, which Pelton keeps until the runs that use it are done.
  PeltonStatus (*import_memory)(struct PeltonDevice *device,
                                const struct PeltonType *ty,
                                const struct PeltonMemory *memory,
                                struct PeltonBuffer **buffer,
                                char *why);
  // Optional. All ranks make their calls in the same order, once the plugin's function "join" has connected them.
  PeltonStatus (*exchange)(struct PeltonDevice *device, struct PeltonExchange *exchange, char *why);
  // Whether `compile` takes a graph with unknown sizes, to which each run gives values. Otherwise Pelton compiles
  // again for each set of sizes.
  bool binds_sizes;
} PeltonPlugin;

// The one function that a plugin exports, by default as `pelton_plugin`. It only returns the table, which lasts until
// the library is unloaded.
typedef const struct PeltonPlugin *(*PeltonEntry)(void);

#define PELTON_OK 0

#define PELTON_FAILED 1

#define PELTON_INVALID_VALUE 2

#define PELTON_OUT_OF_RANGE 3

#define PELTON_DIVISION_BY_ZERO 4

#define PELTON_OUT_OF_MEMORY 5

#define PELTON_UNSUPPORTED 6

#define PELTON_BOOL 0

#define PELTON_INT8 1

#define PELTON_INT16 2

#define PELTON_INT32 3

#define PELTON_INT64 4

#define PELTON_UINT8 5

#define PELTON_UINT16 6

#define PELTON_UINT32 7

#define PELTON_UINT64 8

#define PELTON_FLOAT16 9

#define PELTON_BFLOAT16 10

#define PELTON_FLOAT32 11

#define PELTON_FLOAT64 12

// It must stay as it is. An output may be a view of it.
#define PELTON_KEPT 0

// Nothing reads this buffer after a run that succeeds, so outputs may be written over it, unless another buffer is a
// view of the same memory. After a run that fails, also by its `flag`, it must be as it was.
#define PELTON_DONATED 1

// Another library may write it later, so no output may be a view of it.
#define PELTON_SHARED 2

#define PELTON_NONE 0

#define PELTON_INTEGER 1

#define PELTON_REAL 2

#define PELTON_TEXT 3

#endif  /* PELTON_PLUGIN_H */
