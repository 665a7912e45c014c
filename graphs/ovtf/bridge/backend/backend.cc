#include "ovtf_backend.h"

#include <openvino/core/version.hpp>
#include <openvino/op/matmul.hpp>
#include <openvino/op/parameter.hpp>
#include <openvino/op/relu.hpp>
#include <openvino/runtime/core.hpp>
#include <string>

namespace {

ov::CompiledModel compile() {
  const ov::PartialShape matrix = ov::PartialShape::dynamic(2);
  const auto x = std::make_shared<ov::op::v0::Parameter>(ov::element::f32, matrix);
  const auto weights = std::make_shared<ov::op::v0::Parameter>(ov::element::f32, matrix);
  const auto result = std::make_shared<ov::op::v0::Relu>(std::make_shared<ov::op::v0::MatMul>(x, weights));
  const auto model = std::make_shared<ov::Model>(ov::OutputVector{result}, ov::ParameterVector{x, weights});

  // Never destroyed: at exit, its threads would race with the unloading of their libraries.
  auto *core = new ov::Core;
  return core->compile_model(model, "CPU");
}

ov::Tensor matrix(const float *values, size_t rows, size_t columns) {
  return ov::Tensor(ov::element::f32, {rows, columns}, const_cast<float *>(values));
}

}  // namespace

const char *ovtf_dense_relu(const float *x, const float *weights, float *result, size_t rows, size_t inner,
                            size_t columns) {
  try {
    static auto *model = new ov::CompiledModel(compile());
    ov::InferRequest request = model->create_infer_request();
    request.set_input_tensor(0, matrix(x, rows, inner));
    request.set_input_tensor(1, matrix(weights, inner, columns));
    request.set_output_tensor(matrix(result, rows, columns));
    request.infer();
    return nullptr;
  } catch (const std::exception &error) {
    thread_local std::string message;
    message = error.what();
    return message.c_str();
  }
}

const char *ovtf_openvino_version() { return ov::get_openvino_version().buildNumber; }
