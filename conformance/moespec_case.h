// moespec_case.h reads the cases that `moespec cases` wrote, and writes outputs for `moespec judge`.
// It is C99 and C++, and needs the C library and mkdir. `moespec cases` replaces its copy of this file.
// SPDX-License-Identifier: Apache-2.0
//
//   MoespecCase c;
//   moespec_open(&c, "cases", "outputs", MOESPEC_ALL_RANKS);
//   while (moespec_next(&c)) {
//     const MoespecTensor* x = moespec_input(&c, "x");
//     void* out = moespec_output(&c, "out", x->dtype, x->ndim, x->shape);
//     if (!out) break;
//     my_kernel(x->data, moespec_float(&c, "alpha"), out);
//     moespec_write(&c);
//   }
//   if (!moespec_close(&c)) fprintf(stderr, "%s\n", c.error);
//
// The first error stays in `error`. From then on nothing is written, and moespec_next returns 0.
// Names that have "own" in them are private.

#ifndef MOESPEC_CASE_H_
#define MOESPEC_CASE_H_

#include <errno.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// C has no folders. Without POSIX, define this before the #include. Its result is ignored.
#ifndef MOESPEC_MKDIR
#include <sys/stat.h>
#define MOESPEC_MKDIR(path) mkdir(path, 0777)
#endif

enum {
  MOESPEC_ALL_RANKS = -1,
  MOESPEC_MAX_DIMS = 8,
  MOESPEC_MAX_INPUTS = 24,
  MOESPEC_MAX_OUTPUTS = 8,
  MOESPEC_MAX_ATTRIBUTES = 32,
  MOESPEC_MAX_NAME = 48,
  MOESPEC_MAX_LINE = 320,
  MOESPEC_MAX_PATH = 1024
};

// The elements are little-endian and in row-major order, and `data` is aligned as by malloc.
typedef struct {
  char name[MOESPEC_MAX_NAME];
  const char* dtype;  // "float32", "bfloat16", "int64", ...
  int ndim;
  int64_t shape[MOESPEC_MAX_DIMS];
  size_t count;  // of elements
  size_t bytes;
  void* data;
  int64_t own_offset;
} MoespecTensor;

typedef struct {
  char name[MOESPEC_MAX_NAME];
  char value[MOESPEC_MAX_NAME];
} MoespecAttribute;

// One rank's part of the current case. Its tensors last until moespec_next or moespec_close.
typedef struct {
  char id[MOESPEC_MAX_LINE];
  char op[MOESPEC_MAX_NAME];
  int rank, ranks;
  int attribute_count, input_count, output_count;
  MoespecAttribute attributes[MOESPEC_MAX_ATTRIBUTES];
  MoespecTensor inputs[MOESPEC_MAX_INPUTS];
  MoespecTensor outputs[MOESPEC_MAX_OUTPUTS];  // Each has only its name until moespec_output.
  char error[MOESPEC_MAX_PATH + MOESPEC_MAX_LINE];

  const char *own_cases, *own_outputs;
  FILE* own_index;
  int own_rank;
  long own_line_number;
  char own_line[MOESPEC_MAX_LINE], own_path[MOESPEC_MAX_PATH];
} MoespecCase;

// ---- The interface. Unless a comment says otherwise, an int is 1 for success and 0 for an error.

// Checks the whole index, and then removes what an earlier run wrote for these cases under `outputs`, so that
// a run that stops early leaves no stale pass. A process that is one of several ranks gives its `rank`, and
// sees only its own part of each case. Both strings must last until moespec_close.
static inline int moespec_open(MoespecCase* c, const char* cases, const char* outputs, int rank);
// Loads the next case. Returns 0 after the last one too.
static inline int moespec_next(MoespecCase* c);
// Frees everything. Returns 0 if there was an error at any time.
static inline int moespec_close(MoespecCase* c);

// NULL if the case lacks the input.
static inline const MoespecTensor* moespec_input(const MoespecCase* c, const char* name);
// Any attribute as text, or NULL if the case lacks it. Defaults are filled in.
static inline const char* moespec_text(const MoespecCase* c, const char* name);
// An attribute that is absent, or is no such number, gives 0 and is an error.
static inline int64_t moespec_int(MoespecCase* c, const char* name);
static inline float moespec_float(MoespecCase* c, const char* name);

// Memory for an output, or NULL for an error. Every byte is 0xFF, so a float that is left unwritten is NaN.
static inline void* moespec_output(MoespecCase* c, const char* name, const char* dtype, int ndim,
                                   const int64_t* shape);
// Call one of these two for each case. A case with neither is not run.
static inline int moespec_write(MoespecCase* c);
static inline int moespec_refuse(MoespecCase* c, const char* reason);

// ---- Errors and tensors

static inline int moespec_own_fail(MoespecCase* c, const char* format, ...) {
  if (!c->error[0]) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(c->error, sizeof c->error, format, arguments);
    va_end(arguments);
  }
  return 0;
}

typedef struct {
  const char* name;
  unsigned char bytes, onnx_code;
} MoespecOwnType;

static inline const MoespecOwnType* moespec_own_type(const char* name) {
  static const MoespecOwnType types[] = {
      {"float32", 4, 1}, {"uint8", 1, 2},   {"int8", 1, 3},      {"uint16", 2, 4},        {"int16", 2, 5},
      {"int32", 4, 6},   {"int64", 8, 7},   {"bool", 1, 9},      {"float16", 2, 10},      {"float64", 8, 11},
      {"uint32", 4, 12}, {"uint64", 8, 13}, {"bfloat16", 2, 16}, {"float8_e4m3fn", 1, 17}};
  for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
    if (!strcmp(types[i].name, name)) return &types[i];
  }
  return NULL;
}

// Returns 0 for an unknown dtype, and for a shape that a .pb file of 2 GiB cannot hold.
static inline int moespec_own_describe(MoespecTensor* t, const char* dtype, int ndim, const int64_t* shape) {
  const MoespecOwnType* type = moespec_own_type(dtype);
  if (!type || ndim < 0 || ndim > MOESPEC_MAX_DIMS) return 0;
  const int64_t most = (SIZE_MAX < INT32_MAX ? (int64_t)SIZE_MAX : INT32_MAX) / type->bytes;
  int64_t count = 1;
  for (int i = 0; i < ndim; i++) {
    if (shape[i] < 0) return 0;
    count = count && shape[i] > most / count ? most + 1 : count * shape[i];
    t->shape[i] = shape[i];
  }
  t->dtype = type->name;
  t->ndim = ndim;
  t->count = (size_t)count;
  t->bytes = t->count * type->bytes;
  return count <= most;
}

static inline int moespec_own_allocate(MoespecCase* c, MoespecTensor* t) {
  t->data = malloc(t->bytes ? t->bytes : 1);
  return t->data || moespec_own_fail(c, "%s: there is no memory for %s", c->id, t->name);
}

static inline void moespec_own_forget(MoespecCase* c) {
  for (int i = 0; i < c->input_count; i++) free(c->inputs[i].data);
  for (int i = 0; i < c->output_count; i++) free(c->outputs[i].data);
  memset(c->inputs, 0, sizeof c->inputs);
  memset(c->outputs, 0, sizeof c->outputs);
  c->attribute_count = c->input_count = c->output_count = 0;
  c->id[0] = c->op[0] = 0;
}

// ---- The index, cases.txt

static inline int moespec_own_damaged(MoespecCase* c) {
  return moespec_own_fail(c, "%s/cases.txt is damaged or cut short at line %ld; write the cases again",
                          c->own_cases, c->own_line_number);
}

static inline char* moespec_own_read_line(MoespecCase* c) {
  c->own_line_number++;
  char* end = fgets(c->own_line, sizeof c->own_line, c->own_index) ? strchr(c->own_line, '\n') : NULL;
  if (!end) return NULL;
  if (end > c->own_line && end[-1] == '\r') end--;
  *end = 0;
  return c->own_line;
}

// Takes the first word off a line. It is empty at the line's end.
static inline const char* moespec_own_word(char** rest) {
  const char* word = *rest;
  *rest += strcspn(word, " ");
  if (**rest) *(*rest)++ = 0;
  return word;
}

static inline int moespec_own_copy(char* to, size_t size, const char* text) {
  if (strlen(text) >= size) return 0;
  memcpy(to, text, strlen(text) + 1);
  return 1;
}

static inline int moespec_own_integer(const char* text, int64_t* number) {
  char* end;
  errno = 0;
  *number = strtoll(text, &end, 10);
  return *text && !*end && !errno;
}

// An id becomes a path, which must stay inside its folder.
static inline int moespec_own_is_id(const char* id) {
  const char* letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=./";
  return *id && *id != '/' && !id[strspn(id, letters)] && !strstr(id, "..");
}

static inline int moespec_own_parse_case(MoespecCase* c, char* rest) {
  int64_t rank, ranks;
  if (!moespec_own_copy(c->id, sizeof c->id, moespec_own_word(&rest)) || !moespec_own_is_id(c->id) ||
      !moespec_own_copy(c->op, sizeof c->op, moespec_own_word(&rest)) ||
      !moespec_own_integer(moespec_own_word(&rest), &rank) || !moespec_own_integer(rest, &ranks) ||
      rank < 0 || rank >= ranks || ranks > INT16_MAX) {
    return 0;
  }
  c->rank = (int)rank;
  c->ranks = (int)ranks;
  return 1;
}

static inline int moespec_own_parse_input(MoespecTensor* t, char* rest) {
  int64_t shape[MOESPEC_MAX_DIMS] = {0};
  int ndim = 0;
  if (!moespec_own_copy(t->name, sizeof t->name, moespec_own_word(&rest))) return 0;
  const char* dtype = moespec_own_word(&rest);
  if (!moespec_own_integer(moespec_own_word(&rest), &t->own_offset)) return 0;
  while (*rest) {
    if (ndim == MOESPEC_MAX_DIMS || !moespec_own_integer(moespec_own_word(&rest), &shape[ndim++])) return 0;
  }
  return t->own_offset >= 0 && t->own_offset <= INT32_MAX && moespec_own_describe(t, dtype, ndim, shape);
}

static inline int moespec_own_parse_member(MoespecCase* c, const char* kind, char* rest) {
  if (!strcmp(kind, "attribute") && c->attribute_count < MOESPEC_MAX_ATTRIBUTES) {
    MoespecAttribute* a = &c->attributes[c->attribute_count++];
    return moespec_own_copy(a->name, sizeof a->name, moespec_own_word(&rest)) &&
           moespec_own_copy(a->value, sizeof a->value, rest);
  }
  if (!strcmp(kind, "input") && c->input_count < MOESPEC_MAX_INPUTS) {
    return moespec_own_parse_input(&c->inputs[c->input_count++], rest);
  }
  return !strcmp(kind, "output") && c->output_count < MOESPEC_MAX_OUTPUTS &&
         moespec_own_copy(c->outputs[c->output_count++].name, MOESPEC_MAX_NAME, rest);
}

// Reads the next entry of the wanted rank, without its data. Returns 0 after the last one too.
static inline int moespec_own_read_entry(MoespecCase* c) {
  do {
    moespec_own_forget(c);
    if (c->error[0] || !c->own_index) return 0;
    char* rest = moespec_own_read_line(c);
    if (rest && !strcmp(rest, "finish")) return 0;
    if (!rest || strcmp(moespec_own_word(&rest), "case") || !moespec_own_parse_case(c, rest)) {
      return moespec_own_damaged(c);
    }
    while ((rest = moespec_own_read_line(c)) && strcmp(rest, "end")) {
      const char* kind = moespec_own_word(&rest);
      if (!moespec_own_parse_member(c, kind, rest)) return moespec_own_damaged(c);
    }
    if (!rest) return moespec_own_damaged(c);
  } while (c->own_rank != MOESPEC_ALL_RANKS && c->own_rank != c->rank);
  return 1;
}

static inline int moespec_own_rewind(MoespecCase* c) {
  rewind(c->own_index);
  c->own_line_number = 0;
  const char* line = moespec_own_read_line(c);
  if (line && !strcmp(line, "moespec-cases 1")) return !c->error[0];
  return moespec_own_fail(c, "%s/cases.txt is no index, or not one that this moespec_case.h reads",
                          c->own_cases);
}

// ---- The files of a case

// Sets own_path to ROOT/ID[/rank_R]/test_data_set_0/NAME, or to .../NAME_NUMBER.pb if the number is not -1.
static inline int moespec_own_locate(MoespecCase* c, const char* root, const char* name, int number) {
  char rank[24] = "", ending[24] = "";
  if (c->ranks > 1) snprintf(rank, sizeof rank, "/rank_%d", c->rank);
  if (number >= 0) snprintf(ending, sizeof ending, "_%d.pb", number);
  const int length = snprintf(c->own_path, sizeof c->own_path, "%s/%s%s/test_data_set_0/%s%s", root, c->id,
                              rank, name, ending);
  return (length > 0 && length < MOESPEC_MAX_PATH) || moespec_own_fail(c, "this path is too long: %s", root);
}

static inline int moespec_own_fail_on_file(MoespecCase* c, const char* verb) {
  return moespec_own_fail(c, "%s cannot be %s: %s", c->own_path, verb, strerror(errno));
}

static inline int moespec_own_load(MoespecCase* c, int number) {
  MoespecTensor* t = &c->inputs[number];
  if (!moespec_own_locate(c, c->own_cases, "input", number)) return 0;
  FILE* file = fopen(c->own_path, "rb");
  if (!file) return moespec_own_fail_on_file(c, "read");
  // The elements end the file, so its size is checked before any memory is taken.
  if (fseek(file, 0, SEEK_END) || ftell(file) != t->own_offset + (int64_t)t->bytes) {
    moespec_own_fail(c, "%s does not have the size that cases.txt gives; copy the cases again", c->own_path);
  } else if (moespec_own_allocate(c, t) &&
             (fseek(file, (long)t->own_offset, SEEK_SET) || fread(t->data, 1, t->bytes, file) != t->bytes)) {
    moespec_own_fail_on_file(c, "read");
  }
  fclose(file);
  return !c->error[0];
}

static inline void moespec_own_remove(MoespecCase* c, const char* name, int number) {
  FILE* file = moespec_own_locate(c, c->own_outputs, name, number) ? fopen(c->own_path, "rb") : NULL;
  if (!file) return;
  fclose(file);
  if (remove(c->own_path)) moespec_own_fail_on_file(c, "removed");
}

static inline FILE* moespec_own_create(MoespecCase* c, const char* name, int number) {
  if (!c->id[0]) moespec_own_fail(c, "there is no current case");
  if (c->error[0] || !moespec_own_locate(c, c->own_outputs, name, number)) return NULL;
  for (char* slash = strchr(c->own_path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
    *slash = 0;
    (void)MOESPEC_MKDIR(c->own_path);
    *slash = '/';
  }
  FILE* file = fopen(c->own_path, "wb");
  if (!file) moespec_own_fail_on_file(c, "written");
  return file;
}

static inline int moespec_own_finish(MoespecCase* c, FILE* file) {
  const int failed = ferror(file);
  return !(fclose(file) || failed) || moespec_own_fail_on_file(c, "written");
}

// A field of a protobuf message: its tag, and a number in groups of seven bits.
static inline void moespec_own_put_field(FILE* file, int tag, uint64_t number) {
  fputc(tag, file);
  for (; number > 0x7F; number >>= 7) fputc((int)(number & 0x7F) | 0x80, file);
  fputc((int)number, file);
}

// ---- The interface's definitions

static inline int moespec_open(MoespecCase* c, const char* cases, const char* outputs, int rank) {
  const uint16_t one = 1;
  memset(c, 0, sizeof *c);
  c->own_cases = cases;
  c->own_outputs = outputs;
  c->own_rank = rank;
  if (!*(const unsigned char*)&one) return moespec_own_fail(c, "this machine is not little-endian");
  if (!*cases || !*outputs) return moespec_own_fail(c, "the name of a folder is empty");
  if (rank < MOESPEC_ALL_RANKS) return moespec_own_fail(c, "%d is no rank", rank);
  const int length = snprintf(c->own_path, sizeof c->own_path, "%s/cases.txt", cases);
  if (length < 0 || length >= MOESPEC_MAX_PATH)
    return moespec_own_fail(c, "this path is too long: %s", cases);
  c->own_index = fopen(c->own_path, "rb");
  if (!c->own_index) return moespec_own_fail_on_file(c, "read");

  moespec_own_rewind(c);
  while (moespec_own_read_entry(c)) continue;
  moespec_own_rewind(c);
  while (moespec_own_read_entry(c)) {
    moespec_own_remove(c, "refused.txt", -1);
    for (int i = 0; i < c->output_count; i++) moespec_own_remove(c, "output", i);
  }
  return moespec_own_rewind(c);
}

static inline int moespec_next(MoespecCase* c) {
  int loaded = moespec_own_read_entry(c);
  for (int i = 0; loaded && i < c->input_count; i++) loaded = moespec_own_load(c, i);
  if (!loaded) moespec_close(c);
  return loaded;
}

static inline int moespec_close(MoespecCase* c) {
  moespec_own_forget(c);
  if (c->own_index) fclose(c->own_index);
  c->own_index = NULL;
  return !c->error[0];
}

static inline const MoespecTensor* moespec_input(const MoespecCase* c, const char* name) {
  for (int i = 0; i < c->input_count; i++) {
    if (!strcmp(c->inputs[i].name, name)) return &c->inputs[i];
  }
  return NULL;
}

static inline const char* moespec_text(const MoespecCase* c, const char* name) {
  for (int i = 0; i < c->attribute_count; i++) {
    if (!strcmp(c->attributes[i].name, name)) return c->attributes[i].value;
  }
  return NULL;
}

static inline int64_t moespec_int(MoespecCase* c, const char* name) {
  const char* text = moespec_text(c, name);
  int64_t number;
  if (text && moespec_own_integer(text, &number)) return number;
  return moespec_own_fail(c, "%s has no integer attribute %s", c->id, name);
}

static inline float moespec_float(MoespecCase* c, const char* name) {
  const char* text = moespec_text(c, name);
  char* end = NULL;
  const double number = text && *text ? strtod(text, &end) : 0;
  if (end && !*end) return (float)number;
  return (float)moespec_own_fail(c, "%s has no float attribute %s", c->id, name);
}

static inline void* moespec_output(MoespecCase* c, const char* name, const char* dtype, int ndim,
                                   const int64_t* shape) {
  MoespecTensor* t = c->outputs;
  while (t < c->outputs + c->output_count && strcmp(t->name, name)) t++;
  if (t == c->outputs + c->output_count) {
    moespec_own_fail(c, "%s has no output %s", c->id, name);
  } else if (t->data) {
    moespec_own_fail(c, "%s: the output %s was made twice", c->id, name);
  } else if (!moespec_own_describe(t, dtype, ndim, shape)) {
    moespec_own_fail(c, "%s: the output %s has an unknown dtype or an impossible shape", c->id, name);
  }
  return !c->error[0] && moespec_own_allocate(c, t) ? memset(t->data, 0xFF, t->bytes) : NULL;
}

static inline int moespec_write(MoespecCase* c) {
  enum { kDims = 0x08, kDataType = 0x10, kRawData = 0x4A };  // the tags of ONNX's TensorProto
  int written = 0;
  for (int i = 0; i < c->output_count; i++) {
    const MoespecTensor* t = &c->outputs[i];
    FILE* file = t->data ? moespec_own_create(c, "output", i) : NULL;
    if (!file) continue;
    for (int axis = 0; axis < t->ndim; axis++) moespec_own_put_field(file, kDims, (uint64_t)t->shape[axis]);
    moespec_own_put_field(file, kDataType, moespec_own_type(t->dtype)->onnx_code);
    moespec_own_put_field(file, kRawData, t->bytes);
    fwrite(t->data, 1, t->bytes, file);
    written += moespec_own_finish(c, file);
  }
  if (!written) moespec_own_fail(c, "%s: moespec_write needs an output from moespec_output", c->id);
  return !c->error[0];
}

static inline int moespec_refuse(MoespecCase* c, const char* reason) {
  FILE* file = moespec_own_create(c, "refused.txt", -1);
  if (!file) return 0;
  fputs(reason, file);
  return moespec_own_finish(c, file);
}

#endif  // MOESPEC_CASE_H_
