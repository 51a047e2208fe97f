// The example, with its table changed by the statements in ALTER, and the parts that they can put there.

#define _POSIX_C_SOURCE 200809L
#define pelton_plugin example_table
#include "example.c"
#undef pelton_plugin

#include <time.h>
#include <unistd.h>

#ifndef ENTRY
#define ENTRY pelton_plugin
#endif

#define PART __attribute__((unused)) static

// With room for what a later header might append.
static struct {
  PeltonPlugin known;
  char later[64];
} whole;
#define table whole.known

static void nap(long milliseconds) { nanosleep(&(struct timespec){0, milliseconds * 1000000}, NULL); }

// ---- Each call is watched: it can be logged, and made to fail ----

static bool logs;
static char failing[64];
static PeltonStatus failure = PELTON_FAILED;

static bool fails(const char *event) {
  if (logs) dprintf(STDOUT_FILENO, "%s\n", event);
  return equal(failing, event);
}

PART void fail_in(const char *event) { snprintf(failing, sizeof failing, "%s", event); }

#define WATCHED(name, parameters, ...) \
  static PeltonStatus watched_##name parameters { \
    return fails(#name) ? FAIL(failure, #name " went wrong") : name(__VA_ARGS__); \
  }
#define LOGGED(name, parameters, ...) \
  static void watched_##name parameters { fails(#name), name(__VA_ARGS__); }

WATCHED(start, (size_t *count, char *why), count, why)
WATCHED(after_fork, (char *why), why)
WATCHED(open_device, (size_t index, PeltonDevice **made, char *why), index, made, why)
WATCHED(create_instance, (const PeltonOptions *options, PeltonInstance **made, char *why), options, made, why)
WATCHED(upload, (PeltonDevice *on, const PeltonType *type, const void *from, PeltonBuffer **made, char *why),
        on, type, from, made, why)
WATCHED(download, (PeltonDevice *on, PeltonBuffer *from, void *to, size_t bytes, char *why), on, from, to, bytes, why)
WATCHED(compile, (PeltonInstance *in, PeltonDevice *on, const PeltonGraph *graph, PeltonProgram **made, char *why),
        in, on, graph, made, why)
WATCHED(run, (PeltonProgram *program, PeltonRun *request, char *why), program, request, why)
LOGGED(close_device, (PeltonDevice *device), device)
LOGGED(destroy_instance, (PeltonInstance *instance), instance)
LOGGED(release_buffer, (PeltonDevice *device, PeltonBuffer *buffer), device, buffer)
LOGGED(release_program, (PeltonProgram *program), program)

static void log_stop(void) { fails("stop"); }
static void log_empty_cache(PeltonDevice *device) { (void)device, fails("empty_cache"); }
__attribute__((destructor)) static void log_unloading(void) { fails("unloaded"); }

// ---- Other ways to start and to share ----

#ifdef NEEDS_SYMBOL
void absent_driver_call(void);
void use_driver(void) { absent_driver_call(); }
#endif

PART PeltonStatus find_no_device(size_t *count, char *why) {
  (void)why;
  *count = 0;
  return PELTON_OK;
}

PART PeltonStatus refuse_driver(size_t *count, char *why) {
  (void)count;
  return FAIL(PELTON_FAILED, "version %u needs a newer driver", table.version[0]);
}

// These two leave other threads time to ask for the same.
PART PeltonStatus create_slowly(const PeltonOptions *options, PeltonInstance **made, char *why) {
  return nap(30), create_instance(options, made, why);
}

PART PeltonStatus open_slowly(size_t index, PeltonDevice **made, char *why) {
  return nap(30), open_device(index, made, why);
}

PART PeltonStatus share_unless_without_differs(const PeltonOptions *options, char *key, char *why) {
  (void)why;
  strcpy(key, "without ");
  for (size_t i = 0; i < options->count; i++) {
    if (equal(options->names[i], "without")) snprintf(key, PELTON_TEXT_BYTES, "without %s", options->values[i]);
  }
  return PELTON_OK;
}

PART PeltonStatus share_with_none(const PeltonOptions *options, char *key, char *why) {
  (void)options, (void)key;
  return fails("sharing_key") ? FAIL(failure, "sharing_key went wrong") : PELTON_OK;
}

// ---- Other ways to run ----

PART PeltonStatus give_no_output(PeltonProgram *program, PeltonRun *request, char *why) {
  (void)program, (void)request, (void)why;
  return PELTON_OK;
}

PART PeltonStatus fail_after_giving_outputs(PeltonProgram *program, PeltonRun *request, char *why) {
  run(program, request, why);
  return FAIL(PELTON_FAILED, "it broke at the end");
}

PART PeltonStatus fail_with_a_bad_text(PeltonProgram *program, PeltonRun *request, char *why) {
  (void)program, (void)request;
  memset(why, 0xff, PELTON_TEXT_BYTES);
  return 77;
}

// With `binds_sizes`, a program is only a promise to compile for the sizes of each run.
typedef struct {
  PeltonInstance *instance;
  PeltonDevice *device;
  size_t symbol_count;
  PeltonRun *request;
  char *why;
} Unbound;

PART PeltonStatus compile_unbound(PeltonInstance *instance, PeltonDevice *device, const PeltonGraph *graph,
                                  PeltonProgram **made, char *why) {
  (void)why, fails("compile");
  Unbound *unbound = malloc(sizeof *unbound);
  *unbound = (Unbound){instance, device, graph->symbol_count, NULL, NULL};
  *made = (PeltonProgram *)unbound;
  return PELTON_OK;
}

PART void release_unbound(PeltonProgram *program) { free(program); }

static PeltonStatus run_sized(void *context, const PeltonGraph *graph) {
  const Unbound *it = context;
  PeltonProgram *program;
  PeltonStatus status = compile(it->instance, it->device, graph, &program, it->why);
  if (status == PELTON_OK) status = run(program, it->request, it->why), release_program(program);
  return status;
}

PART PeltonStatus run_unbound(PeltonProgram *program, PeltonRun *request, char *why) {
  Unbound it = *(Unbound *)program;
  it.request = request, it.why = why;
  for (size_t i = 0; i < it.symbol_count; i++) dprintf(STDOUT_FILENO, "size %d\n", (int)request->symbols[i]);
  return request->with_sizes(request->host, run_sized, &it);
}

// Runs count as unfinished for as long as they are held.
static atomic_ullong last_ticket;
static atomic_bool is_held;

PART PeltonStatus run_with_ticket(PeltonProgram *program, PeltonRun *request, char *why) {
  request->ticket = ++last_ticket;
  return watched_run(program, request, why);
}

PART PeltonStatus wait_for_ticket(PeltonDevice *device, uint64_t ticket, uint64_t nanoseconds, bool *is_done,
                                  char *why) {
  (void)device;
  if (fails("wait")) return FAIL(failure, "wait went wrong");
  if (ticket > last_ticket) return FAIL(PELTON_FAILED, "no run gave that ticket");
  if (is_held && nanoseconds > 0) nap(1);
  *is_done = !is_held;
  return PELTON_OK;
}

// Prints each node that it is asked about, as Python's `(op, input types, output types, attributes),`.
static void print_types(const PeltonGraph *graph, const size_t *values, size_t count) {
  printf("[");
  for (size_t i = 0; i < count; i++) {
    const PeltonType *type = graph->values[values[i]];
    printf("(%u, [", type->dtype);
    for (size_t axis = 0; axis < type->rank; axis++) printf("%lld,", (long long)type->dims[axis]);
    printf("], %zu),", type->bytes);
  }
  printf("], ");
}

PART bool print_node(PeltonInstance *instance, PeltonDevice *device, const PeltonGraph *graph) {
  const PeltonNode *node = graph->nodes[0];
  printf("('%s', ", node->op);
  print_types(graph, node->inputs, node->input_count);
  print_types(graph, node->outputs, node->output_count);
  printf("{");
  for (size_t i = 0; i < node->attribute_count; i++) {
    const PeltonAttribute *it = node->attributes[i];
    printf("'%s': [", it->name);
    for (size_t at = 0; at < it->count; at++) {
      if (it->integers) printf("%lld,", (long long)it->integers[at]);
      if (it->reals) printf("%.17g,", it->reals[at]);
      if (it->data) printf("%d,", it->data[at]);
    }
    if (it->text) printf("'%s'", it->text);
    printf("],");
  }
  printf("}),\n");
  fflush(stdout);
  return supports(instance, device, graph);
}

// ---- Functions by which a test steers it ----

#define FUNCTION(name) \
  static PeltonStatus name(__attribute__((unused)) PeltonInstance *instance, const PeltonCall *call, \
                           __attribute__((unused)) char *why)

FUNCTION(set_failure) {
  fail_in(call->arguments[0]->text);
  if (call->argument_count > 1) failure = (PeltonStatus)call->arguments[1]->integer;
  return PELTON_OK;
}

FUNCTION(hold) {
  is_held = call->arguments[0]->integer;
  return PELTON_OK;
}

FUNCTION(set_logs) {
  logs = call->arguments[0]->integer;
  return PELTON_OK;
}

FUNCTION(echo) {
  if (call->argument_count > 0) call->give(call->host, NULL, call->arguments[0]);
  return PELTON_OK;
}

PELTON_EXPORT const PeltonPlugin *ENTRY(void) {
  static const PeltonFunction added[] = {
      {sizeof *added, "fail_in", set_failure}, {sizeof *added, "hold", hold},
      {sizeof *added, "log", set_logs},        {sizeof *added, "echo", echo},
  };
  static const PeltonFunction *all[COUNT(functions) + COUNT(added)];
  for (size_t i = 0; i < COUNT(all); i++) all[i] = i < COUNT(added) ? &added[i] : functions[i - COUNT(added)];
  table = *example_table();
  table.function_count = COUNT(all), table.functions = all;
  table.start = watched_start, table.stop = log_stop, table.after_fork = watched_after_fork;
  table.open_device = watched_open_device, table.close_device = watched_close_device;
  table.create_instance = watched_create_instance, table.destroy_instance = watched_destroy_instance;
  table.upload = watched_upload, table.download = watched_download, table.release_buffer = watched_release_buffer;
  table.compile = watched_compile, table.release_program = watched_release_program, table.run = watched_run;
  table.empty_cache = log_empty_cache;
  ALTER;
  return &table;
}
