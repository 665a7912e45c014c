#include "ovtf_backend.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace ovtf {

namespace tf = tensorflow;

REGISTER_OP("OpenvinoDenseRelu")
    .Input("x: float")
    .Input("weights: float")
    .Output("result: float")
    .SetShapeFn([](tf::shape_inference::InferenceContext *context) {
      context->set_output(0, context->Matrix(context->Dim(context->input(0), 0), context->Dim(context->input(1), 1)));
      return absl::OkStatus();
    });

class DenseRelu : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(tf::OpKernelContext *context) override {
    const tf::Tensor &x = context->input(0), &weights = context->input(1);
    OP_REQUIRES(context, x.dims() == 2 && weights.dims() == 2 && x.dim_size(1) == weights.dim_size(0),
                absl::InvalidArgumentError("x and weights must be matrices that can be multiplied"));
    tf::Tensor *result = nullptr;
    OP_REQUIRES_OK(context, context->allocate_output(0, {x.dim_size(0), weights.dim_size(1)}, &result));
    const char *error = ovtf_dense_relu(x.flat<float>().data(), weights.flat<float>().data(),
                                        result->flat<float>().data(), x.dim_size(0), x.dim_size(1), weights.dim_size(1));
    OP_REQUIRES(context, error == nullptr, absl::InternalError(error));
  }
};

REGISTER_KERNEL_BUILDER(Name("OpenvinoDenseRelu").Device(tf::DEVICE_CPU), DenseRelu);

}  // namespace ovtf
