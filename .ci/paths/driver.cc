// Runs valid one-rank calls without onnxruntime, so that a build for another processor can be certified under
// an emulator. driver_backend.py writes the calls to standard input and reads the outputs.
//
// It is also a harsher host than onnxruntime: every buffer ends at a page that cannot be touched, outputs and
// scratch memory start as NaN, and tasks run backwards, as if on five threads. A call whose weights can be
// packed runs both ways, and must give the same bits.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "collectives/meeting.h"
#include "internal/operators.h"
#include "microkernels/isa.h"
#include "schema/scope.h"

namespace moespec {
namespace {

class GuardedContext final : public Context {
 public:
  std::vector<OutputTensor> outputs;
  bool keeps_copies = false, was_asked_for_copy = false;

  ~GuardedContext() { release_scratch(0); }

  void* guarded(size_t bytes) {
    const size_t page = static_cast<size_t>(getpagesize()), usable = (bytes + page - 1) / page * page;
    void* start = mmap(nullptr, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) fail("cannot map ", bytes, " bytes");
    mappings_.emplace_back(start, usable + page);
    char* end = static_cast<char*>(start) + usable;
    if (mprotect(end, page, PROT_NONE) != 0) fail("cannot protect a page");
    return std::memset(end - bytes, 0xff, bytes);
  }

  int thread_count() const override { return 5; }
  size_t scratch_mark() const override { return mappings_.size(); }
  void release_scratch(size_t mark) override {
    for (; mappings_.size() > mark; mappings_.pop_back())
      munmap(mappings_.back().first, mappings_.back().second);
  }
  void abandon_scratch() override { mappings_.clear(); }

  const uint8_t* kept_copy(const CopyRequest& request, const std::function<void(uint8_t*)>& fill) override {
    was_asked_for_copy = true;
    if (!keeps_copies) return nullptr;
    auto* copy = static_cast<uint8_t*>(guarded(request.bytes));
    fill(copy);
    return copy;
  }

  OutputTensor allocate_output(size_t index, DType dtype, const Shape& shape) override {
    OutputTensor& output = outputs[index];
    output.dtype = dtype;
    output.shape = shape;
    output.memory = guarded(output.bytes());
    return output;
  }

 private:
  void run_tasks(int64_t tasks, const void* closure, Task task) override {
    while (tasks-- > 0) task(closure, tasks, static_cast<int>(tasks % thread_count()));
  }

  void* allocate_scratch(size_t bytes) override { return guarded((bytes + 63) / 64 * 64); }

  std::vector<std::pair<void*, size_t>> mappings_;
};

void read_bytes(void* to, size_t bytes) {
  if (std::fread(to, 1, bytes, stdin) != bytes) std::exit(0);  // The backend has gone.
}

template <class T = int64_t>
T read_number() {
  T value;
  read_bytes(&value, sizeof value);
  return value;
}

std::string read_text() {
  std::string text(static_cast<size_t>(read_number()), '\0');
  read_bytes(text.data(), text.size());
  return text;
}

void write_number(int64_t value) { std::fwrite(&value, sizeof value, 1, stdout); }

const Schema& schema_named(const std::string& name) {
  for (const Schema& schema : schemas()) {
    if (name == schema.name) return schema;
  }
  fail("there is no operator ", name);
}

GivenAttribute read_attribute(const AttributeSchema& attribute) {
  if (attribute.type == AttributeSchema::Type::kInteger) return read_number();
  if (attribute.type == AttributeSchema::Type::kNumber) return read_number<float>();
  return read_text();
}

Tensor read_tensor(GuardedContext& context) {
  Tensor tensor;
  tensor.dtype = static_cast<DType>(read_number());
  if (!tensor.present()) return tensor;
  tensor.shape.resize(static_cast<size_t>(read_number()));
  for (int64_t& extent : tensor.shape) extent = read_number();
  void* memory = context.guarded(tensor.bytes());
  read_bytes(memory, tensor.bytes());
  tensor.memory = memory;
  return tensor;
}

std::string bytes_of(const OutputTensor& tensor) { return {tensor.data<char>(), tensor.bytes()}; }

void run_internal(const InternalOperator& op, GuardedContext& context) {
  std::vector<double> attributes;
  while (attributes.size() < op.attributes.size()) attributes.push_back(read_number<double>());
  std::vector<Tensor> inputs;
  while (inputs.size() < op.inputs) inputs.push_back(read_tensor(context));
  context.outputs.resize(op.outputs.size());
  op.compute({inputs, attributes}, context);
}

void run_standard(const Schema& schema, GuardedContext& context) {
  std::vector<GivenAttribute> given;
  for (const AttributeSchema& attribute : schema.attributes) given.push_back(read_attribute(attribute));
  const Attributes attributes(schema, std::move(given));
  std::vector<Tensor> inputs;
  while (inputs.size() < schema.inputs.size()) inputs.push_back(read_tensor(context));
  const Scope scope(schema, attributes, std::move(inputs), Stage::kRun);

  context.outputs.resize(schema.outputs.size());
  for (size_t index = 0; index < schema.outputs.size(); ++index) {
    const Shape shape = scope.shape(*scope.layout(schema.outputs[index]));
    context.allocate_output(index, scope.type(schema.outputs[index]), shape);
  }
  Meeting alone(context, {{"", 1}}, "");
  const Arguments arguments{scope, context.outputs, alone.groups()};
  schema.compute(arguments, context);
  if (context.was_asked_for_copy) {
    const OutputTensor& out = context.outputs[0];
    const std::string unpacked = bytes_of(out);
    std::memset(out.memory, 0xff, out.bytes());
    context.keeps_copies = true;
    schema.compute(arguments, context);
    if (bytes_of(out) != unpacked) fail("packed weights give other bits");
  }
}

void serve_call() {
  const std::string name = read_text();
  GuardedContext context;
  const auto& all = internal_operators();
  const auto op = std::find_if(all.begin(), all.end(), [&](const auto& each) { return name == each.name; });
  op == all.end() ? run_standard(schema_named(name), context) : run_internal(*op, context);
  for (const OutputTensor& output : context.outputs) {
    write_number(static_cast<int64_t>(output.bytes()));
    std::fwrite(output.memory, 1, output.bytes(), stdout);
  }
}

}  // namespace
}  // namespace moespec

int main() {
  try {
    std::puts(moespec::active_isa_name());
    while (std::fflush(stdout) == 0) moespec::serve_call();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
  }
  return 1;
}
