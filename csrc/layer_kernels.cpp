// Gathers the layer kernels. The build compiles this file once per vector width, named by TG_ISA.
#include "layers/attention_backward.h"
#include "layers/attention_few.h"
#include "layers/attention_many.h"
#include "layers/convolution.h"
#include "layers/cross_entropy.h"
#include "layers/delta_rule.h"
#include "layers/delta_rule_backward.h"
#include "layers/dense_linear.h"
#include "layers/elementwise.h"
#include "layers/hadamard.h"
#include "layers/low_rank.h"
#include "layers/norm.h"
#include "layers/rotation.h"
#include "layers/scores.h"
#include "layers/selective_scan.h"
#include "layers/selective_scan_backward.h"

namespace tg::TG_ISA {

extern const LayerKernels layer_kernels;
constinit const LayerKernels layer_kernels = {
    .copy = copy_row,
    .add = add_rows,
    .curve = curve,
    .gated = gated,
    .gated_backward = gated_backward,
    .rms_norm = rms_norm,
    .rms_norm_backward = rms_norm_backward,
    .rotate = rotate,
    .hadamard = hadamard,
    .attend_few = attend_few,
    .attend_many = attend_many,
    .attend_backward = attend_backward,
    .cross_entropy = cross_entropy,
    .cross_entropy_backward = cross_entropy_backward,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .delta_rule_backward = delta_rule_backward,
    .selective_scan = selective_scan,
    .selective_scan_backward = selective_scan_backward,
    .block_tops = block_tops,
    .exponentials = exponentials,
    .dot_rows = dot_rows,
    .dot_tokens = dot_tokens,
    .expand_rank = expand_rank,
    .sum_outer_products = sum_outer_products,
    .dot_strided = dot_strided,
    .sum_columns = sum_columns,
};

}  // namespace tg::TG_ISA
