// The example behind a C++ front whose `compile` throws for some operations.

#include <pelton_plugin.h>

#include <stdexcept>
#include <cstring>

extern "C" const PeltonPlugin *pelton_plugin(void);

static PeltonStatus compile(PeltonInstance *instance, PeltonDevice *device, const PeltonGraph *graph,
                            PeltonProgram **program, char *why) {
  PELTON_GUARDED(why, {
    const char *op = graph->nodes[0]->op;
    if (std::strcmp(op, "subtract") == 0) throw std::length_error("the kernel is too long");
    if (std::strcmp(op, "divide") == 0) throw 7;
    return pelton_plugin()->compile(instance, device, graph, program, why);
  })
}

PELTON_EXPORT const PeltonPlugin *throwing_plugin(void) {
  static PeltonPlugin table = *pelton_plugin();
  table.compile = compile;
  return &table;
}
