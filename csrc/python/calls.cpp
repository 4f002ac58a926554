#include "python/calls.h"

#include <tuple>
#include <vector>

#include "recurrent_backward.h"
#include "sampling.h"
#include "tensor_ops.h"

namespace tg::python {
namespace {

// A function's arguments are evaluated in no fixed order, but those in braces are read from left to right.
template <class Operation, class... Values>
Call with(Operation operation, std::tuple<Values...> values) {
  return [=](const Machine& machine) { std::apply([&](const auto&... each) { operation(machine, each...); }, values); };
}

Activation activation(Arguments& in) { return static_cast<Activation>(in.integer()); }

Attention attention_problem(const Tensor& out, Arguments& in) {
  return {out,           in.tensor(), in.tensor(), in.tensor(), in.optional(),
          in.optional(), in.number(), in.number(), in.flag()};
}

DeltaRule delta_problem(const Tensor& out, Arguments& in) {
  return {out, in.tensor(), in.tensor(), in.tensor(), in.tensor(), in.tensor(), in.tensor(), in.optional()};
}

SelectiveScan scan_problem(const Tensor& out, Arguments& in) {
  return {out, in.tensor(), in.tensor(), in.tensor(), in.tensor(), in.tensor(), in.tensor()};
}

template <class Gradients>
Gradients six_gradients(const Tensor& first, Arguments& in) {
  return {first, in.tensor(), in.tensor(), in.tensor(), in.tensor(), in.tensor()};
}

// A contiguous floating-point tensor that must hold `rows` of `width`.
Tensor dense(Arguments& in, int64_t rows, int64_t width) {
  const Tensor view = in.contiguous();
  require(view.is_floating() && view.rows() == rows && view.width() == width,
          "a tensor does not fit the packed weight");
  return view;
}

Activations activations(Arguments& in, int64_t& columns) {
  const Tensor x = in.contiguous().as_rows();
  columns = x.width();
  return {x.data, x.rows(), x.dtype, in.flag()};
}

// The weights, then the output of `rows` rows, then the bias or None.
Projection projection(Arguments& in, const Activations& input, int64_t columns, int64_t rows) {
  const Weights weights = in.weights();
  const Tensor out = dense(in, rows, weights.rows), bias = in.optional().as_rows({1, 1, 1, weights.rows});
  require(weights.columns == columns && out.dtype == input.dtype && (!bias || bias.dtype == input.dtype),
          "the tensors of a matmul do not fit together");
  return {weights, out.data, bias.data};
}

Call prepare_linear(Arguments& in) {
  int64_t columns;
  const Activations input = activations(in, columns);
  std::vector<Projection> projections;
  do {
    projections.push_back(projection(in, input, columns, input.tokens));
  } while (!in.empty());
  return with(linear, std::tuple{projections, input});
}

Call prepare_linear_backward(Arguments& in) {
  const Tensor grad = in.contiguous().as_rows();
  const Weights weights = in.weights();
  const Tensor out = dense(in, grad.rows(), weights.columns);
  require(grad.width() == weights.rows && grad.dtype == out.dtype, "the tensors of a matmul do not fit together");
  return with(linear_backward, std::tuple{weights, Activations{grad.data, grad.rows(), grad.dtype, true}, out.data});
}

Call prepare_experts(Arguments& in) {
  int64_t columns;
  const Activations input = activations(in, columns);
  const auto ids = in.ids();
  require(std::ssize(ids) % input.tokens == 0, "each input needs as many experts as the others");
  return with(experts, std::tuple{projection(in, input, columns, std::ssize(ids)), input, ids});
}

Call prepare_dequantize(Arguments& in) {
  const Weights weights = in.weights();
  const Tensor out = dense(in, weights.rows, weights.columns);
  return with(dequantize, std::tuple{weights, out.dtype, out.data});
}

Call prepare_gather(Arguments& in) {
  const Weights weights = in.weights();
  const auto ids = in.ids();
  const Tensor out = dense(in, std::ssize(ids), weights.columns);
  return with(gather, std::tuple{weights, ids, out.dtype, out.data});
}

Call prepare_encode(Arguments& in) {
  const Weights weights = in.weights();
  const Tensor values = dense(in, weights.rows, weights.columns), importance = in.optional().as_rows(values.shape);
  require(values.dtype == Dtype::kFloat32 && importance.dtype == Dtype::kFloat32, "the encoders take float32");
  return [=](const Machine& machine) {
    encode(machine, weights.format, reinterpret_cast<const float*>(values.data), weights.rows, weights.columns,
           reinterpret_cast<const float*>(importance.data), const_cast<uint8_t*>(weights.blocks));
  };
}

Call prepare_pointwise(const Tensor& out, Arguments& in) {
  const auto operation = static_cast<Pointwise>(in.integer());
  std::vector<Tensor> inputs;
  while (!in.empty()) inputs.push_back(in.tensor());
  return with(pointwise, std::tuple{out, operation, inputs});
}

}  // namespace

Call prepare(std::string_view name, Arguments in) {
  if (name == "linear") return prepare_linear(in);
  if (name == "linear_backward") return prepare_linear_backward(in);
  if (name == "experts") return prepare_experts(in);
  if (name == "dequantize") return prepare_dequantize(in);
  if (name == "gather") return prepare_gather(in);
  if (name == "encode") return prepare_encode(in);

  // The rest take the arguments that their headers give them, the first of which is the output.
  const Tensor out = in.tensor();
  if (name == "pointwise") return prepare_pointwise(out, in);
  if (name == "reduce")
    return with(reduce, std::tuple{out, static_cast<Reduction>(in.integer()), in.tensor(), in.optional()});
  if (name == "accumulate") return with(accumulate, std::tuple{out, in.tensor(), in.optional()});
  if (name == "search") return with(search, std::tuple{out, in.tensor(), in.tensor(), in.flag()});
  if (name == "softmax") return with(softmax, std::tuple{out, in.tensor()});
  if (name == "top_k")
    return with(top_k, std::tuple{out, in.tensor(), in.tensor(), static_cast<Ranking>(in.integer())});
  if (name == "take") return with(take, std::tuple{out, in.tensor(), in.tensor()});
  if (name == "put") return with(put, std::tuple{out, in.tensor(), in.tensor(), in.flag()});
  if (name == "sample")
    return with(sample, std::tuple{Sampling{out, in.tensor(), in.tensor(), in.tensor(), in.tensor(), in.tensor(),
                                            in.optional(), in.optional(), in.optional(), in.integer(), in.number(),
                                            in.number(), in.integer(), in.number(), in.number()}});
  if (name == "store") return with(store, std::tuple{out, in.optional(), in.tensor()});
  if (name == "dense_linear")
    return with(dense_linear, std::tuple{out, in.tensor(), in.tensor(), in.optional(), in.optional()});
  if (name == "shrink_rank") return with(shrink_rank, std::tuple{out, in.tensor(), in.tensor(), in.number()});
  if (name == "expand_rank") return with(expand_rank, std::tuple{out, in.tensor(), in.tensor()});
  if (name == "sum_outer_products") return with(sum_outer_products, std::tuple{out, in.tensor(), in.tensor()});
  if (name == "strided_experts") return with(strided_experts, std::tuple{out, in.tensor(), in.tensor(), in.ids()});
  if (name == "selective_scan") return with(selective_scan, std::tuple{scan_problem(out, in)});
  if (name == "selective_scan_backward")
    return with(selective_scan_backward,
                std::tuple{six_gradients<ScanGradients>(out, in), scan_problem(in.tensor(), in)});
  if (name == "gated") return with(gated, std::tuple{out, in.tensor(), in.tensor(), activation(in)});
  if (name == "gated_backward")
    return with(gated_backward, std::tuple{out, in.tensor(), in.tensor(), in.tensor(), in.tensor(), activation(in)});
  if (name == "rms_norm") return with(rms_norm, std::tuple{out, in.tensor(), in.optional(), in.number(), in.number()});
  if (name == "rms_norm_backward")
    return with(rms_norm_backward, std::tuple{out, in.tensor(), in.tensor(), in.optional(), in.number(), in.number()});
  if (name == "rotate")
    return with(rotate, std::tuple{out, in.tensor(), in.tensor(), in.tensor(), in.integer(), in.flag()});
  if (name == "hadamard") return with(hadamard, std::tuple{out, in.tensor(), in.optional(), in.integer(), in.flag()});
  if (name == "attention") return with(attention, std::tuple{attention_problem(out, in)});
  if (name == "attention_backward")
    return with(attention_backward, std::tuple{out, in.tensor(), in.tensor(), attention_problem(in.tensor(), in)});
  if (name == "cross_entropy") return with(cross_entropy, std::tuple{out, in.tensor(), in.ids(), in.integer()});
  if (name == "cross_entropy_backward")
    return with(cross_entropy_backward, std::tuple{out, in.tensor(), in.tensor(), in.ids(), in.integer()});
  if (name == "causal_convolution")
    return with(causal_convolution, std::tuple{out, in.tensor(), in.tensor(), in.optional(), in.tensor(), in.flag()});
  if (name == "causal_convolution_backward")
    return with(causal_convolution_backward,
                std::tuple{out, in.tensor(), in.tensor(), in.tensor(), in.optional(), in.flag()});
  if (name == "delta_rule_backward")
    return with(delta_rule_backward,
                std::tuple{six_gradients<DeltaRuleGradients>(out, in), delta_problem(in.tensor(), in)});
  require(name == "delta_rule", "there is no such operation");
  return with(delta_rule, std::tuple{delta_problem(out, in)});
}

}  // namespace tg::python
