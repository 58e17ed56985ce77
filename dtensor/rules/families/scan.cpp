#include <ATen/ATen.h>

#include <tessera/dtensor/rules/rule_table.h>

namespace tessera::detail {

// These work along the dims given, which must be whole, and treat the others independently.
void add_scan_rules(RuleTable& rule) {
  rule(
      "sort topk cumsum cumprod cummax cummin logcumsumexp glu glu_backward _safe_softmax "
      "_fft_r2c _fft_c2r _fft_c2c",
      [](const OpCall& call) {
        const int64_t ndim = call.tensor().dim();
        const auto labels = label_dims(ndim, call.dims("dim", ndim));
        Rule made = Rule().input("self grad_output", labels).needs_elements();
        for (size_t output = 0; output < call.schema().returns().size(); ++output) {
          made.output(labels);
        }
        return made;
      });
}

}  // namespace tessera::detail
