#include "dtensor/rules/op_samples.h"

namespace tessera::testing {
namespace {

at::Tensor well_conditioned(const at::Tensor& square) {
  return square.mm(square.t()) + at::eye(square.size(0)) * 8;
}

at::Tensor channels_last(const at::Tensor& images) {
  return images.contiguous(at::MemoryFormat::ChannelsLast);
}

at::Tensor packed_recurrence(const Tensors& x) {
  const auto lengths = at::zeros_like(x[3]).add(at::tensor({3, 1}));
  const auto [data, batch_sizes] = at::_pack_padded_sequence(x[0], lengths, false);
  const auto state = at::zeros({1, 2, 2}, at::kDouble);
  const auto output =
      at::rnn_tanh(data, batch_sizes, state, {x[1], x[2]}, false, 1, 0, true, false);
  return std::get<0>(at::_pad_packed_sequence(std::get<0>(output), batch_sizes, false, 0, 3));
}

/// A plain tensor that is filled from a distributed one, a row at a time.
at::Tensor filled_by_rows(const at::Tensor& source) {
  auto result = at::zeros(source.sizes(), at::kDouble);
  for (int64_t row = 0; row < source.size(0); ++row) {
    result[row] = source[row] * 2;
  }
  return result * source;
}

/// Has `write` fill an `out=` argument that is a transposed view of `memory`.
template <typename Write>
at::Tensor into_transposed(const at::Tensor& memory, Write write) {
  auto out = constant(memory).transpose(0, 1);
  write(out);
  return out;
}

}  // namespace

// clang-format off
std::vector<OpSampler> other_samplers() {
  return {
      // Targets that are transposed, or that are views of an operand.
      OP("ABMK,ABKN,BAMN", into_transposed(x[2], [&](auto& out) { at::matmul_out(out, constant(x[0]), constant(x[1])); })),
      OP("AMK,KN,MAN", into_transposed(x[2], [&](auto& out) { at::matmul_out(out, constant(x[0]), constant(x[1])); })),
      OP("MK,NK,NM", into_transposed(x[2], [&](auto& out) { at::linear_out(out, constant(x[0]), constant(x[1])); })),
      OP("ABC,BA", into_transposed(x[1], [&](auto& out) { at::sum_out(out, constant(x[0]), 2); })),
      OP("AB,BA", into_transposed(x[1], [&](auto& out) { at::cumsum_out(out, constant(x[0]), draw.below(2)); })),
      OP("ABC,BA", into_transposed(x[1], [&](auto& out) { at::quantile_out(out, constant(x[0]), 0.4, 2); })),
      OP("AB,AB", [&] { auto out = constant(x[0]); return at::sub_out(out, constant(x[1]), out); }()),
      OP("AB,BK,KA", x[0].t().addmm_(x[1], x[2])), OP("2AB", x[0][0].add_(x[0][1], 2)), OP("A2", x[0].select(1, 1).copy_(x[0].select(1, 0))),
      OP("AA,A", x[0].diagonal().mul_(x[1].detach())), OP("AB,BA", x[0].t().lerp_(x[1], 0.25)),
      // Batches that broadcast, and may be empty.
      OP("a1MK,1bKN", x[0].matmul(x[1])), OP("aMK,KN", x[0].matmul(x[1])), OP("MK,abKN", x[0].matmul(x[1])), OP("K,abKN", x[0].matmul(x[1])),
      OP("abMK,K", x[0].matmul(x[1])), OP("a133,b3N", at::linalg_solve(x[0] + at::eye(3) * 8, x[1].unsqueeze(0))),
      OP("a1MK,1bNK", at::cdist(x[0], x[1] + 0.01)), OP("a1K,1bK", at::linalg_vecdot(x[0], x[1])), OP("a1K,1bK", at::einsum("...k,...k->...", x)),
      OP("*:4", at::_unique2(x[0], true, true, true)), OP("a:3", at::unique_consecutive(x[0], true, true)),
      OP("A:4", at::bincount(x[0])), OP("*", at::histc(constant(x[0]), 4, -2, 2)), OP("A*:4", at::one_hot(x[0])),
      OP("*,a", at::isin(constant(x[0]), constant(x[1]))), OP("a,*", at::searchsorted(std::get<0>(constant(x[0]).sort()), constant(x[1]).contiguous())),
      OP("AB", x[0].quantile(0.3, draw.dim(x[0]))), OP("*", x[0].argsort(true, draw.dim(x[0]), false)), OP("a3", x[0].diff()),
      OP("A3,*:3", x[0].take(x[1])), OP("A3,1:3,1", x[0].put_(x[1], x[2])), OP("aB,ai:B", x[0].take_along_dim(x[1], 1)),
      OP("*,*?,*", x[0].masked_scatter(x[1], x[2])), OP("*,*?", x[0].index_put_({x[1]}, at::ones({}, at::kDouble))),
      OP("a,a:3", x[0].repeat_interleave(x[1], 0)), OP("AB", constant(x[0]).fill_diagonal_(3)), OP("Ab", filled_by_rows(x[0])),
      OP("a,b", at::meshgrid(x, "ij")), OP("ab,cd", at::kron(x[0].contiguous(), x[1].contiguous())), OP("a,b", at::outer(x[0], x[1])),
      OP("abc,bcd", at::tensordot(x[0], x[1], {1, 2}, {0, 1})), OP("a3,a3", at::linalg_cross(x[0], x[1])), OP("ab,cd", at::block_diag(x)),
      OP("abc", x[0].movedim(0, 2).tile({2, 1})), OP("a5", (draw.flag() ? x[0] : constant(x[0])).narrow_copy(1, 1, 3)), OP("a5", x[0].chunk(3, 1)),
      OP("a5,1:5", x[0].tensor_split(x[1], 1)), OP("AA,A", x[0].diagonal_scatter(x[1])), OP("a", x[0].diag()),
      OP("AB", x[0].renorm(2, 0, 0.7)), OP("AB,A1", at::_weight_norm(x[0].contiguous(), x[1], 0)), OP("AB", F::normalize(x[0])),
      OP("AB,AB", at::cosine_similarity(x[0], x[1])), OP("A4", x[0].cov()),
      OP("33,3B", at::linalg_solve(well_conditioned(x[0]), x[1])), OP("33", at::linalg_cholesky(well_conditioned(x[0]))),
      OP("33", at::linalg_det(well_conditioned(x[0]))), OP("AA", x[0].matrix_exp()), OP("AA", x[0].matrix_power(3)),
      OP("AB", at::linalg_svdvals(constant(x[0]))), OP("AB", at::linalg_matrix_norm(x[0])),
      OP("NI,NJ,OIJ,O", at::bilinear(x[0], x[1], x[2], x[3])),
      OP("VD,4:V", std::get<0>(at::embedding_bag(x[0], x[1], at::tensor({0, 1}, at::kLong), false, draw.below(2)))),
      OP("NC5", at::max_pool1d(x[0], 2)), OP("NC5", at::max_pool1d(constant(x[0]), 2)), OP("NC5", at::avg_pool1d(x[0], 2)),
      OP("NC34", at::adaptive_avg_pool2d(channels_last(x[0]), {1, 1})), OP("NI44,OI33", at::conv2d(channels_last(x[0]), x[1]).relu()),
      OP("NC33,C,C", at::batch_norm(channels_last(x[0]), x[1], x[2], {}, {}, true, 0.1, 1e-3, false)),
      OP("NC3,C,C,C,C", at::instance_norm(x[0], x[1], x[2], constant(x[3]), constant(x[4]).abs_(), true, 0.1, 1e-3, false)),
      OP("NC3", at::pad(x[0], {1, 2}, "circular")),
      OP("LNI,1N2,1N2,8I,82", at::lstm(x[0], {x[1], x[2]}, {x[3], x[4]}, false, 1, 0, true, false, false)),
      OP("LNI,1N2,6I,62", at::gru(x[0], x[1], {x[2], x[3]}, false, 1, 0, true, false, false)),
      OP("N3I,2N2,2I,22,2I,22", at::rnn_tanh(x[0], x[1], {x[2], x[3], x[4], x[5]}, false, 1, 0, true, true, true)),
      OP("32I,2I,22,2:2", packed_recurrence(x)),
      OP("5N4,N2:3,N:2", at::ctc_loss(x[0].log_softmax(2), x[1] + 1, x[2] + 4, x[2] + 1)),
      OP("*,*", x[0].isclose(x[1])), OP("*", x[0].log().nanmean(draw.dims(x[0]))), OP("AB", constant(x[0]).log().nanquantile(0.5)),
      OP("*?", x[0].argwhere()), OP("aB", at::trapezoid(x[0])), OP("A4", at::gradient(x[0], 1, 1)), OP("a", at::combinations(x[0])),
      OP("A", at::linalg_vander(x[0], 3)), OP("33", at::linalg_pinv(well_conditioned(x[0]))), OP("AB", at::linalg_matrix_rank(x[0])),
      OP("33", at::linalg_eigvalsh(well_conditioned(x[0]))), OP("N23", at::affine_grid_generator(x[0], {x[0].size(0), 1, 2, 3}, false)),
      OP("A8", at::view_as_real(at::stft(x[0], 4, 2, 4, at::ones({4}, at::kDouble), false, true, true))),
      OP("VD,a:V", [&] { auto table = constant(x[0]); return at::embedding_renorm_(table, x[1], 0.5, 2); }()),
      OP("A3", at::pdist(x[0] + counting({x[0].size(0), 1}) * 4)),
      OP("NC,N:C", at::multi_margin_loss(x[0], x[1])), OP("NC,NC", at::cross_entropy_loss(x[0], x[1].softmax(1))),
  };
}
// clang-format on

}  // namespace tessera::testing
