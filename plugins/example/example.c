// A whole plugin for Pelton: two devices that compute a few float32 operations in memory of their own.
// docs/plugins.md walks through it.
// SPDX-License-Identifier: MIT OR Apache-2.0

#include <pelton_plugin.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define FAIL(status, ...) (snprintf(why, PELTON_TEXT_BYTES, __VA_ARGS__), status)

enum { DEVICES = 2, MOST_AXES = 8, MOST_OPERANDS = 8 };

// Nothing but counters ever changes once it is made. So the plugin needs no lock, and a fork cannot harm it.
static atomic_llong instances, instances_made, devices_opened, programs, compilations, runs;

static bool equal(const char *a, const char *b) { return strcmp(a, b) == 0; }

// ---- Devices and their memory ----

struct PeltonDevice {
  atomic_llong buffers;
};

struct PeltonBuffer {
  size_t bytes;
  _Alignas(max_align_t) unsigned char elements[];
};

static PeltonDevice devices[DEVICES];

// A real plugin loads its driver here, and fails if that is missing or too old.
static PeltonStatus start(size_t *device_count, char *why) {
  (void)why;
  *device_count = DEVICES;
  return PELTON_OK;
}

static PeltonStatus after_fork(char *why) {
  (void)why;
  return PELTON_OK;
}

static void describe_device(size_t index, char *text) {
  snprintf(text, PELTON_TEXT_BYTES, "imaginary accelerator %zu", index);
}

static PeltonStatus open_device(size_t index, PeltonDevice **device, char *why) {
  (void)why;
  devices_opened++;
  *device = &devices[index];
  return PELTON_OK;
}

static void close_device(PeltonDevice *device) { (void)device; }

// It is filled with zeros.
static PeltonStatus new_buffer(PeltonDevice *device, size_t bytes, PeltonBuffer **buffer, char *why) {
  *buffer = calloc(1, sizeof **buffer + bytes);
  if (!*buffer) return FAIL(PELTON_OUT_OF_MEMORY, "no room for %zu bytes", bytes);
  (*buffer)->bytes = bytes;
  device->buffers++;
  return PELTON_OK;
}

static void release_buffer(PeltonDevice *device, PeltonBuffer *buffer) {
  device->buffers--;
  free(buffer);
}

static PeltonStatus upload(PeltonDevice *device, const PeltonType *type, const void *elements, PeltonBuffer **buffer,
                           char *why) {
  PeltonStatus status = new_buffer(device, type->bytes, buffer, why);
  if (status == PELTON_OK) memcpy((*buffer)->elements, elements, type->bytes);
  return status;
}

static PeltonStatus download(PeltonDevice *device, PeltonBuffer *buffer, void *elements, size_t bytes, char *why) {
  (void)device;
  if (bytes != buffer->bytes) return FAIL(PELTON_FAILED, "the buffer has %zu bytes, not %zu", buffer->bytes, bytes);
  memcpy(elements, buffer->elements, bytes);
  return PELTON_OK;
}

// ---- Instances ----

struct PeltonInstance {
  char without[256];  // Operations to refuse, as in ",matmul,sum,". That helps to find a faulty kernel.
  bool is_verbose;    // Prints each node that is compiled.
};

static PeltonStatus create_instance(const PeltonOptions *options, PeltonInstance **instance, char *why) {
  PeltonInstance made = {0};
  for (size_t i = 0; i < options->count; i++) {
    const char *name = options->names[i], *value = options->values[i];
    if (equal(name, "verbose")) {
      made.is_verbose = equal(value, "1");
    } else if (!equal(name, "without")) {
      return FAIL(PELTON_INVALID_VALUE, "there is no option \"%s\"; the options are verbose and without", name);
    } else if (snprintf(made.without, sizeof made.without, ",%s,", value) >= (int)sizeof made.without) {
      return FAIL(PELTON_INVALID_VALUE, "the option \"without\" is too long");
    }
  }
  if (!(*instance = malloc(sizeof made))) return FAIL(PELTON_OUT_OF_MEMORY, "no room for an instance");
  **instance = made;
  instances++;
  instances_made++;
  return PELTON_OK;
}

static void destroy_instance(PeltonInstance *instance) {
  instances--;
  free(instance);
}

// ---- Operations: each is one nest of loops around `y = formula(y, a, b)` ----

typedef enum { COPY, NEGATE, ADD, SUBTRACT, MULTIPLY, DIVIDE, RELU, RELU_GRAD, ADD_UP, ADD_PRODUCT } Formula;

static float apply(Formula formula, float y, float a, float b) {
  switch (formula) {
    case NEGATE: return -a;
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case DIVIDE: return a / b;
    case RELU: return a < 0 ? 0 : a;
    case RELU_GRAD: return b <= 0 ? 0 : a;
    case ADD_UP: return y + a;
    case ADD_PRODUCT: return y + a * b;
    default: return a;
  }
}

// One loop: how often it turns, and by how many elements each turn moves in the result and the operands.
typedef struct {
  int64_t turns, y, a, b;
} Loop;

typedef struct {
  size_t depth;
  Loop loops[MOST_AXES + 1];
} Nest;

static void compute(Formula formula, const Loop *loop, size_t depth, float *y, const float *a, const float *b) {
  if (depth == 0) *y = apply(formula, *y, *a, *b);
  for (int64_t i = 0; depth > 0 && i < loop->turns; i++) {
    compute(formula, loop + 1, depth - 1, y + i * loop->y, a + i * loop->a, b + i * loop->b);
  }
}

// Of the axis so many places before the last. It is 0 where the tensor broadcasts.
static int64_t stride(const PeltonType *type, size_t from_end) {
  if (from_end >= type->rank || type->dims[type->rank - 1 - from_end] == 1) return 0;
  int64_t elements = 1;
  for (size_t axis = type->rank - from_end; axis < type->rank; axis++) elements *= type->dims[axis];
  return elements;
}

static const PeltonAttribute *attribute(const PeltonNode *node, const char *name) {
  for (size_t i = 0; i < node->attribute_count; i++) {
    if (equal(node->attributes[i]->name, name)) return node->attributes[i];
  }
  return NULL;
}

// A node with the types of its result and operands. If it has one operand, `b` is `a`.
typedef struct {
  const PeltonNode *node;
  const PeltonType *y, *a, *b;
} Typed;

static Nest elementwise(Typed it) {
  Nest nest = {.depth = it.y->rank};
  for (size_t axis = 0; axis < nest.depth; axis++) {
    size_t from_end = nest.depth - 1 - axis;
    nest.loops[axis] = (Loop){it.y->dims[axis], stride(it.y, from_end), stride(it.a, from_end), stride(it.b, from_end)};
  }
  return nest;
}

static Nest reshaping(Typed it) { return (Nest){1, {{(int64_t)(it.y->bytes / sizeof(float)), 1, 1, 0}}}; }

static Nest permuting(Typed it) {
  Nest nest = elementwise(it);
  const int64_t *order = attribute(it.node, "order")->integers;
  for (size_t axis = 0; axis < nest.depth; axis++) {
    nest.loops[axis].a = nest.loops[axis].b = stride(it.a, nest.depth - 1 - (size_t)order[axis]);
  }
  return nest;
}

// Whether it keeps them or not, the result is laid out as the operand with the summed axes at size 1.
static Nest summing(Typed it) {
  int64_t dims[MOST_AXES];
  const PeltonAttribute *axes = attribute(it.node, "axes");
  for (size_t axis = 0; axis < it.a->rank; axis++) dims[axis] = it.a->dims[axis];
  for (size_t i = 0; i < axes->count; i++) dims[axes->integers[i]] = 1;
  PeltonType kept = {.rank = it.a->rank, .dims = dims};
  Nest nest = elementwise((Typed){it.node, it.a, it.a, it.a});
  for (size_t axis = 0; axis < nest.depth; axis++) nest.loops[axis].y = stride(&kept, nest.depth - 1 - axis);
  return nest;
}

// The loops over the result's rows and columns each move in one operand, and one more runs along the products.
static Nest multiplying(Typed it) {
  Nest nest = elementwise(it);
  nest.loops[nest.depth - 2].b = nest.loops[nest.depth - 1].a = 0;
  nest.loops[nest.depth++] = (Loop){it.a->dims[it.a->rank - 1], 0, stride(it.a, 0), stride(it.b, 1)};
  return nest;
}

typedef struct {
  const char *name;
  Formula formula;
  Nest (*nest)(Typed);  // Null for the one that the host answers.
} Operation;

static const Operation operations[] = {
    {"add", ADD, elementwise},           {"subtract", SUBTRACT, elementwise},
    {"multiply", MULTIPLY, elementwise}, {"divide", DIVIDE, elementwise},
    {"negative", NEGATE, elementwise},   {"broadcast_to", COPY, elementwise},
    {"relu", RELU, elementwise},         {"relu_grad", RELU_GRAD, elementwise},
    {"reshape", COPY, reshaping},        {"permute_dims", COPY, permuting},
    {"sum", ADD_UP, summing},            {"matmul", ADD_PRODUCT, multiplying},
    {"host_callback", COPY, NULL},
};

static const Operation *find_operation(const PeltonInstance *instance, const char *name) {
  char item[64];
  snprintf(item, sizeof item, ",%s,", name);
  for (size_t i = 0; i < COUNT(operations); i++) {
    if (equal(operations[i].name, name) && !strstr(instance->without, item)) return &operations[i];
  }
  return NULL;
}

static bool supports(PeltonInstance *instance, PeltonDevice *device, const PeltonGraph *graph) {
  (void)device;
  const PeltonNode *node = graph->nodes[0];
  const Operation *operation = find_operation(instance, node->op);
  if (!operation || node->input_count > MOST_OPERANDS || node->output_count > MOST_OPERANDS) return false;
  for (size_t i = 0; operation->nest && i < graph->value_count; i++) {
    if (graph->values[i]->dtype != PELTON_FLOAT32 || graph->values[i]->rank > MOST_AXES) return false;
  }
  return true;
}

// ---- Programs ----

typedef struct {
  const Operation *operation;
  Nest nest;
  int64_t function;  // Of a host callback.
  size_t input_count, inputs[MOST_OPERANDS], output_count, outputs[MOST_OPERANDS];
} Step;

typedef struct {
  enum { TEMPORARY, INPUT, OUTPUT } role;
  size_t position;  // Among the inputs or the outputs.
  size_t bytes;
} Value;

// The graph is gone when `compile` returns, so this holds all that a run needs of it.
struct PeltonProgram {
  PeltonDevice *device;
  size_t value_count, step_count;
  Value *values;
  Step steps[];
};

static Step compile_node(const PeltonInstance *instance, const PeltonGraph *graph, const PeltonNode *node) {
  Step step = {.input_count = node->input_count, .output_count = node->output_count};
  step.operation = find_operation(instance, node->op);
  for (size_t i = 0; i < node->input_count; i++) step.inputs[i] = node->inputs[i];
  for (size_t i = 0; i < node->output_count; i++) step.outputs[i] = node->outputs[i];
  if (step.operation->nest) {
    const PeltonType *a = graph->values[node->inputs[0]], *b = graph->values[node->inputs[node->input_count - 1]];
    step.nest = step.operation->nest((Typed){node, graph->values[node->outputs[0]], a, b});
  } else {
    step.function = attribute(node, "function")->integers[0];
  }
  if (instance->is_verbose) fprintf(stderr, "example: compiled %s\n", node->op);
  return step;
}

static PeltonStatus compile(PeltonInstance *instance, PeltonDevice *device, const PeltonGraph *graph,
                            PeltonProgram **program, char *why) {
  PeltonProgram *made = malloc(sizeof *made + graph->node_count * sizeof(Step) + graph->value_count * sizeof(Value));
  if (!made) return FAIL(PELTON_OUT_OF_MEMORY, "no room for a program of %zu nodes", graph->node_count);
  Value *values = (Value *)&made->steps[graph->node_count];
  *made = (PeltonProgram){device, graph->value_count, graph->node_count, values};
  for (size_t i = 0; i < graph->value_count; i++) values[i] = (Value){TEMPORARY, 0, graph->values[i]->bytes};
  for (size_t i = 0; i < graph->input_count; i++) values[graph->inputs[i]] = (Value){INPUT, i, 0};
  for (size_t i = 0; i < graph->output_count; i++) {
    values[graph->outputs[i]].role = OUTPUT, values[graph->outputs[i]].position = i;
  }
  for (size_t i = 0; i < graph->node_count; i++) made->steps[i] = compile_node(instance, graph, graph->nodes[i]);
  programs++;
  compilations++;
  *program = made;
  return PELTON_OK;
}

static void release_program(PeltonProgram *program) {
  programs--;
  free(program);
}

// These buffers happen to be in the host's memory. Another device would copy a callback's values there and back.
static PeltonStatus run_step(const Step *step, PeltonBuffer *const *buffers, const PeltonRun *request) {
  const void *arguments[MOST_OPERANDS];
  void *results[MOST_OPERANDS];
  for (size_t i = 0; i < step->input_count; i++) arguments[i] = buffers[step->inputs[i]]->elements;
  for (size_t i = 0; i < step->output_count; i++) results[i] = buffers[step->outputs[i]]->elements;
  if (!step->operation->nest) return request->call_host(request->host, step->function, arguments, results);
  const float *a = arguments[0], *b = arguments[step->input_count - 1];
  compute(step->operation->formula, step->nest.loops, step->nest.depth, results[0], a, b);
  return PELTON_OK;
}

// All is done when it returns, so it gives no ticket, and the table needs no `wait`.
static PeltonStatus run(PeltonProgram *program, PeltonRun *request, char *why) {
  PeltonBuffer **buffers = calloc(program->value_count + 1, sizeof *buffers);
  if (!buffers) return FAIL(PELTON_OUT_OF_MEMORY, "no room for a run");
  PeltonStatus status = PELTON_OK;
  for (size_t i = 0; status == PELTON_OK && i < program->value_count; i++) {
    const Value *value = &program->values[i];
    if (value->role == INPUT) buffers[i] = request->inputs[value->position];
    if (value->role != INPUT) status = new_buffer(program->device, value->bytes, &buffers[i], why);
    if (value->role == OUTPUT) request->outputs[value->position] = buffers[i];
  }
  for (size_t i = 0; status == PELTON_OK && i < program->step_count; i++) {
    status = run_step(&program->steps[i], buffers, request);
  }
  for (size_t i = 0; i < program->value_count; i++) {
    if (buffers[i] && program->values[i].role == TEMPORARY) release_buffer(program->device, buffers[i]);
  }
  free(buffers);
  runs++;
  return status;
}

// ---- Functions for Python ----

static void give_integer(const PeltonCall *call, const char *name, int64_t integer) {
  call->give(call->host, name, &(PeltonDatum){.size = sizeof(PeltonDatum), .kind = PELTON_INTEGER, .integer = integer});
}

static PeltonStatus stats(PeltonInstance *instance, const PeltonCall *call, char *why) {
  (void)instance;
  if (call->argument_count != 0) return FAIL(PELTON_INVALID_VALUE, "it takes no arguments");
  give_integer(call, "buffers", devices[0].buffers + devices[1].buffers);
  give_integer(call, "programs", programs);
  give_integer(call, "instances", instances);
  give_integer(call, "instances_made", instances_made);
  give_integer(call, "devices_opened", devices_opened);
  give_integer(call, "compilations", compilations);
  give_integer(call, "runs", runs);
  return PELTON_OK;
}

static PeltonStatus computes(PeltonInstance *instance, const PeltonCall *call, char *why) {
  if (call->argument_count != 1 || call->arguments[0]->kind != PELTON_TEXT) {
    return FAIL(PELTON_INVALID_VALUE, "it takes the name of an operation");
  }
  give_integer(call, NULL, find_operation(instance, call->arguments[0]->text) != NULL);
  return PELTON_OK;
}

static const PeltonFunction *const functions[] = {
    &(const PeltonFunction){sizeof(PeltonFunction), "stats", stats},
    &(const PeltonFunction){sizeof(PeltonFunction), "computes", computes},
};

// ---- The table ----

PELTON_EXPORT const PeltonPlugin *pelton_plugin(void) {
  static const PeltonPlugin table = {
      .size = sizeof table, .abi_version = PELTON_ABI_VERSION, .version = {1, 0, 0}, .priority = -1,
      .start = start, .after_fork = after_fork,
      .describe_device = describe_device, .open_device = open_device, .close_device = close_device,
      .create_instance = create_instance, .destroy_instance = destroy_instance,
      .upload = upload, .download = download, .release_buffer = release_buffer,
      .supports = supports, .compile = compile, .release_program = release_program, .run = run,
      .function_count = COUNT(functions), .functions = functions,
  };
  return &table;
}
