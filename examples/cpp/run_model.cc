// Runs moespec operators from C++, with no Python: routes three tokens, and sorts them by expert.
//
//   c++ -std=c++17 run_model.cc -I<onnxruntime>/include -L<onnxruntime>/lib -lonnxruntime -o run_model
//   ORT_DISABLE_TELEMETRY=1 ./run_model path/to/libmoespec.so routing.onnx
//
// routing.onnxtxt is that model as text. Only the line with RegisterCustomOpsLibrary differs from any other
// onnxruntime program.
#include <onnxruntime_cxx_api.h>

#include <array>
#include <cstdint>
#include <iostream>

namespace {

constexpr int64_t kTokens = 3, kExperts = 4, kWidth = 1;

template <size_t kCount>
Ort::Value matrix(std::array<float, kCount>& values, int64_t columns) {
  const std::array<int64_t, 2> shape{kTokens, columns};
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  return Ort::Value::CreateTensor(memory, values.data(), values.size(), shape.data(), shape.size());
}

void run(const char* library, const char* model) {
  const Ort::Env environment;
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(library);
  Ort::Session session(environment, model, options);

  std::array<float, kTokens * kWidth> x{10, 20, 30};
  std::array<float, kTokens * kExperts> logits{0, 3, 1, 2, /**/ 5, 4, 0, 0, /**/ 0, 1, 0, 9};
  const std::array inputs{matrix(x, kWidth), matrix(logits, kExperts)};
  const std::array input_names{"x", "logits"};
  const std::array output_names{"rows", "counts"};
  const auto outputs = session.Run(Ort::RunOptions(), input_names.data(), inputs.data(), inputs.size(),
                                   output_names.data(), output_names.size());

  const float* row = outputs[0].GetTensorData<float>();
  for (int64_t expert = 0; expert < kExperts; ++expert) {
    std::cout << "expert " << expert << ":";
    for (int64_t count = outputs[1].GetTensorData<int64_t>()[expert]; count > 0; --count)
      std::cout << ' ' << *row++;
    std::cout << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: run_model path/to/libmoespec.so routing.onnx\n";
    return 2;
  }
  try {
    run(argv[1], argv[2]);
  } catch (const Ort::Exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
