// Prints each case as moespec_case.h sees it, and writes its inputs back, in turn, as its outputs.
// It is valid C and C++. Usage: echo_cases CASES OUTPUTS [RANK [MISUSE]]

#include "moespec_case.h"

static void misuse(MoespecCase* c, const char* kind) {
  const int64_t negative[] = {-1}, vast[] = {INT64_MAX, INT64_MAX};
  if (!strcmp(kind, "attribute")) moespec_int(c, "nothing");
  if (!strcmp(kind, "name")) moespec_output(c, "nothing", "float32", 0, NULL);
  if (!strcmp(kind, "dtype")) moespec_output(c, c->outputs[0].name, "half", 0, NULL);
  if (!strcmp(kind, "negative")) moespec_output(c, c->outputs[0].name, "int8", 1, negative);
  if (!strcmp(kind, "vast")) moespec_output(c, c->outputs[0].name, "int8", 2, vast);
  if (!strcmp(kind, "twice")) moespec_output(c, c->outputs[0].name, "int8", 0, NULL);
  if (!strcmp(kind, "early")) moespec_write(c);
}

int main(int argc, char** argv) {
  MoespecCase c;
  moespec_open(&c, argv[1], argv[2], argc > 3 ? atoi(argv[3]) : MOESPEC_ALL_RANKS);
  while (moespec_next(&c)) {
    if (argc > 4) misuse(&c, argv[4]);
    printf("%s %s %d/%d", c.id, c.op, c.rank, c.ranks);
    for (int i = 0; i < c.attribute_count; i++) {
      const char *name = c.attributes[i].name, *text = moespec_text(&c, name);
      if (strchr(text, '.') || strstr(text, "e-")) {
        printf(" %s=%.9g", name, (double)moespec_float(&c, name));
      } else if (*text && strchr("-0123456789", *text)) {
        printf(" %s=%lld", name, (long long)moespec_int(&c, name));
      } else {
        printf(" %s=%s", name, text);
      }
    }
    for (int i = 0; i < c.input_count; i++) {
      const MoespecTensor* t = moespec_input(&c, c.inputs[i].name);
      unsigned long long sum = 0;
      for (size_t at = 0; at < t->bytes; at++) sum += (at + 1) * ((const unsigned char*)t->data)[at];
      printf(" %s:%s:%llu", t->name, t->dtype, sum);
      for (int axis = 0; axis < t->ndim; axis++) printf(":%lld", (long long)t->shape[axis]);
    }
    printf("\n");
    for (int i = 0; i < c.output_count && c.input_count; i++) {
      const MoespecTensor* t = &c.inputs[i % c.input_count];
      void* out = moespec_output(&c, c.outputs[i].name, t->dtype, t->ndim, t->shape);
      if (out) memcpy(out, t->data, t->bytes);
    }
    moespec_write(&c);
  }
  if (moespec_close(&c)) return 0;
  fprintf(stderr, "%s\n", c.error);
  return 2;
}
