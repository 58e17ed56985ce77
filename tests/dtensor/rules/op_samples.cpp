#include "dtensor/rules/op_samples.h"

#include <tessera/runtime/support/text.h>

namespace tessera::testing {
namespace {

using Sizes = std::vector<int64_t>;

Tensors make_inputs(std::string_view patterns, Draw& draw) {
  std::map<char, int64_t> letters;
  const auto size_of = [&](char letter) -> int64_t {
    return isdigit(letter)
               ? letter - '0'
               : letters.try_emplace(letter, isupper(letter) ? draw.between(1, 5) : draw.size())
                     .first->second;
  };
  const auto star = draw.shape(draw.one_of<int64_t>({0, 1, 2, 2, 3, 3}));
  Tensors inputs;
  for (const auto& pattern : detail::split(patterns, ',')) {
    Sizes sizes;
    for (const char letter : pattern.substr(0, pattern.find_first_of("?:"))) {
      if (letter != '~') {
        std::ranges::copy(letter == '*' ? star : Sizes{size_of(letter)}, std::back_inserter(sizes));
      }
    }
    sizes = pattern.starts_with('~') ? draw.broadcastable(sizes) : sizes;
    inputs.push_back(pattern.ends_with('?') ? draw.integers(sizes, 0, 1).to(at::kBool)
                     : pattern.find(':') != std::string::npos
                         ? draw.integers(sizes, 0, size_of(pattern.back()) - 1)
                         : draw.reals(sizes).requires_grad_());
  }
  return inputs;
}

int64_t reduction(Draw& draw) {
  return draw.below(3);
}

at::Tensor attention(const Tensors& x, int64_t group, const std::optional<at::Tensor>& mask,
                     bool causal) {
  const auto query = x[0].narrow(2, 0, group).flatten(1, 2).contiguous();
  return at::scaled_dot_product_attention(query, x[1].contiguous(), x[2].contiguous(), mask, 0,
                                          causal, {}, group > 1);
}

Tensors fused_step(const Tensors& inputs, int64_t kind) {
  Tensors x;
  std::ranges::transform(inputs, std::back_inserter(x),
                         [](auto& input) { return constant(input).contiguous().abs(); });
  const Tensors steps{at::full({}, 3.0)};
  if (kind < 2) {
    (kind == 0 ? at::_ops::_fused_adam_::call : at::_ops::_fused_adamw_::call)(
        {x[0]}, {x[1]}, {x[2]}, {x[3]}, {}, steps, 0.1, 0.9, 0.95, 0.1, 1e-8, false, false, {}, {});
  } else if (kind == 2) {
    at::_fused_sgd_({x[0]}, {x[1]}, {x[2]}, 0.1, 0.9, 0.1, 0, false, false, false);
  } else {
    at::_fused_adagrad_({x[0]}, {x[1]}, {x[2]}, steps, 0.1, 0.1, 0.1, 1e-8, false);
  }
  return x;
}

// clang-format off
std::vector<OpSampler> arithmetic() {
  return {
      OP("~*,~*", x[0] + x[1]), OP("~*,~*", x[0] * x[1]), OP("~*,~*", x[0] / x[1]), OP("*", x[0] * 3 + 1),
      OP("*,~*", x[0].add_(x[1])), OP("*,~*", x[0].mul_(x[1])), OP("*,~*", x[0].copy_(x[1])),
      OP("*", x[0].fill_(5)), OP("*", x[0].zero_()), OP("*", x[0].relu_()), OP("*", x[0].to(at::kFloat)),
      OP("ab:5,ab", x[0].sum(0).copy_(constant(x[1]).sum(0))), OP("ab:5", x[0].sum(0).div(2) + x[0].sum(0).add(0.5)),
      OP("*", x[0].mul(4).to(at::kLong)), OP("~*?,~*,~*", at::where(x[0], x[1], x[2])),
      OP("*", at::zeros_like(x[0]) + at::ones_like(x[0]) + at::full_like(x[0], 2)),
      OP("*", at::empty_like(x[0]).fill_(1)), OP("*", x[0].new_zeros(draw.shape(2))),
      OP("*", x[0].new_ones(x[0].sizes()) + x[0].new_full(x[0].sizes(), 2)),
      OP("*", x[0].new_empty(x[0].sizes()).fill_(1)), OP("abc", x[0].new_ones({x[0].size(0), draw.size()})),
      OP("*", x[0].new_empty_strided(x[0].sizes(), x[0].strides()).fill_(1)),
      OP("*,~*?", x[0].masked_fill(x[1], 2)),
      OP("*", at::log_sigmoid(x[0])), OP("aB,B", at::prelu(x[0], x[1])),
      OP("*,*", at::view_as_real(at::complex(x[0], x[1]).conj() * 2 + at::_conj_physical(at::complex(x[1], x[0])))),
      OP("*2", at::imag(at::view_as_complex(x[0].contiguous()).conj()) * 1),
      OP("*,*,*,*", fused_step(x, 0)), OP("*,*,*,*", fused_step(x, 1)),
      OP("*,*,*,*", fused_step(x, 2)), OP("*,*,*,*", fused_step(x, 3)),
      OP("*,ab", at::_foreach_norm({x[0], x[1]})), OP("Ab,C", at::_foreach_max({constant(x[0]), constant(x[1])})),
      OP("mk,kn", x[0].mm(x[1])), OP("bmk,bkn", x[0].bmm(x[1])), OP("mk,k", x[0].mv(x[1])),
      OP("k,k", x[0].dot(x[1])), OP("k,k", x[0].vdot(x[1])), OP("k,kn", x[0].matmul(x[1])),
      OP("bamk,akn", x[0].matmul(x[1])), OP("*k,nk,n", at::linear(x[0], x[1], x[2])),
      OP("~mn,mk,kn", x[0].addmm(x[1], x[2], 2, 3)), OP("mn,mk,kn", x[0].addmm_(x[1], x[2], 2, 3)),
      OP("~m,mk,k", x[0].addmv(x[1], x[2], 2, 3)), OP("~bmn,bmk,bkn", x[0].baddbmm(x[1], x[2], 2, 3)),
      OP("~mn,bmk,bkn", x[0].addbmm(x[1], x[2], 2, 3)), OP("~mn,m,n", x[0].addr(x[1], x[2], 2, 3)),
      OP("abc,cbd", at::einsum("abc,cbd->ad", x)),
      OP("mk,kn,mn", [&] { auto out = constant(x[2]); return at::mm_out(out, constant(x[0]), constant(x[1])); }()),
  };
}

std::vector<OpSampler> reductions() {
  return {
      OP("*", x[0].sum()), OP("*", x[0].sum(draw.dims(x[0]), draw.flag())), OP("*?", x[0].sum(draw.dims(x[0]))),
      OP("*", x[0].mean()), OP("*", x[0].mean(draw.dims(x[0]), draw.flag())),
      OP("*", x[0].nansum(draw.dims(x[0]))), OP("*?", x[0].count_nonzero(draw.dims(x[0]))),
      OP("*", x[0].prod()), OP("*", x[0].prod(draw.dim(x[0]), draw.flag())),
      OP("*", x[0].amax(draw.dims(x[0]), draw.flag())), OP("*", x[0].amin(draw.dims(x[0]))),
      OP("*:5", x[0].amax(draw.dims(x[0]))), OP("*", constant(x[0]).log().amax(draw.dims(x[0]))),
      OP("*", x[0].max()), OP("*", x[0].min()), OP("*", x[0].max(draw.dim(x[0]), draw.flag())),
      OP("*", x[0].min(draw.dim(x[0]), draw.flag())), OP("*", x[0].argmax()),
      OP("*", x[0].log().argmax(draw.dim(x[0]), draw.flag())), OP("*", x[0].argmin(draw.dim(x[0]))),
      OP("*", constant(x[0]).aminmax(draw.dim(x[0]), draw.flag())),
      OP("*?", x[0].any()), OP("*?", x[0].all(draw.dim(x[0]), draw.flag())), OP("*", x[0].relu().any(draw.dims(x[0]))),
      OP("*?", x[0]._is_all_true()), OP("*?", x[0]._is_any_true()),
      OP("ABC", x[0].var(draw.dims(x[0]), 0, draw.flag())), OP("A3", x[0].add(counting({3}) * 4).std()),
      OP("AB", at::var_mean(x[0], draw.dims(x[0]), 0, draw.flag())), OP("A4", at::std_mean(x[0] + counting({4}) * 4, 1)),
      OP("*", at::linalg_vector_norm(x[0], draw.one_of<double>({0, 1, 2, 3, INFINITY, -INFINITY}), draw.dims(x[0]), draw.flag())),
      OP("*", x[0].norm()), OP("*", x[0].logsumexp(draw.dims(x[0]), draw.flag())),
      OP("*", x[0].median(draw.dim(x[0]))), OP("*", x[0].nanmedian()), OP("*", x[0].mode(draw.dim(x[0]))),
      OP("*", x[0].kthvalue(1, draw.dim(x[0]))), OP("*", x[0].sort(true, draw.dim(x[0]), draw.flag())),
      OP("*", x[0].topk(draw.below(3), draw.dim(x[0]))), OP("*", x[0].cumsum(draw.dim(x[0]))),
      OP("*", x[0].cumsum_(draw.dim(x[0]))), OP("*", x[0].cumprod(draw.dim(x[0]))),
      OP("*", x[0].cummax(draw.dim(x[0]))), OP("*", x[0].cummin(draw.dim(x[0]))),
      OP("*", x[0].logcumsumexp(draw.dim(x[0]))), OP("*4", at::glu(x[0])),
      OP("*", x[0].softmax(draw.dim(x[0]))), OP("*", x[0].log_softmax(draw.dim(x[0]))),
      OP("*", at::_safe_softmax(x[0], draw.dim(x[0]))), OP("AB", x[0].trace()), OP("*,*", x[0].dist(x[1])),
  };
}

std::vector<OpSampler> rearrangements() {
  return {
      OP("*", x[0].reshape(draw.reshaping(x[0]))), OP("abcd", x[0].reshape(draw.reshaping(x[0]))),
      OP("abc", x[0].flatten(0, 1).reshape(x[0].sizes())), OP("*", at::_unsafe_view(x[0].contiguous(), -1)),
      OP("*", x[0].permute(draw.permutation(x[0].dim()))), OP("*", x[0].transpose(draw.dim(x[0]), draw.dim(x[0]))),
      OP("ab", x[0].t()), OP("ab", x[0].t_()), OP("a1b", x[0].squeeze_()), OP("*", x[0].unsqueeze_(0)),
      OP("*", x[0].squeeze()), OP("*", x[0].squeeze(draw.dim(x[0]))), OP("*", x[0].unsqueeze(draw.dim(x[0]))),
      OP("~*,*", x[0].expand_as(x[1])), OP("*", x[0].alias()), OP("*", at::lift_fresh(x[0])),
      OP("*", constant(x[0]).view(at::kLong)), OP("*", x[0].select(draw.dim(x[0]), draw.between(-3, 3))),
      OP("*", x[0].slice(draw.dim(x[0]), draw.between(-4, 3), draw.between(-2, 6), draw.one_of({1, 1, 2}))),
      OP("*", x[0].split(draw.between(1, 3), draw.dim(x[0]))), OP("*5", x[0].split_with_sizes({1, 0, 4}, -1)),
      OP("*", x[0].unsafe_split(2, draw.dim(x[0]))), OP("5*", x[0].unsafe_split_with_sizes({3, 2})),
      OP("*", x[0].unbind(draw.dim(x[0]))), OP("abc", x[0].diagonal(draw.between(-1, 1), 0, 2)),
      OP("*", x[0].unfold(draw.dim(x[0]), 2, draw.between(1, 2))),
      OP("4A", x[0].clone(at::MemoryFormat::Contiguous).as_strided({2, 2}, {2, 1})),
      OP("ab,cb,db", at::cat(x)), OP("*,*", at::cat(x, draw.dim(x[0]))), OP("*,*", at::stack(x, draw.dim(x[0]))),
      OP("*", x[0].flip(draw.dims(x[0]))), OP("*", x[0].roll(2, draw.dim(x[0]))), OP("*", x[0].roll(1)),
      OP("*", x[0].repeat(draw.shape(x[0].dim() + draw.below(2)))), OP("*", x[0].repeat_interleave(2, draw.dim(x[0]))),
      OP("*", at::constant_pad_nd(x[0], {draw.between(-1, 2), draw.below(3)}, draw.below(2))),
      OP("*ab", x[0].tril(draw.between(-1, 1))), OP("ab", x[0].triu_()), OP("ab", x[0].rot90()), OP("*a", x[0].diag_embed()),
      OP("a5,a2", x[0].slice_scatter(x[1], 1, 1, 3)), OP("aBc,ac", x[0].select_scatter(x[1], 1, 0)),
      OP("Vd,*:V", at::embedding(x[0], x[1], draw.between(-1, 0), draw.below(4) == 0)),
      OP("aBc,i:B", x[0].index_select(1, x[1])), OP("aBc,aic:B", x[0].gather(1, x[1])), OP("A5,1b:A", x[0].gather(0, x[1])),
      OP("aB,a1:B,a1", x[0].scatter(1, x[1], x[2])), OP("aB,ai:B", x[0].scatter_(1, x[1], 2)),
      OP("Ba,ia:B,ia", x[0].scatter_add(0, x[1], x[2])), OP("aB,ai:B,ai", x[0].scatter_reduce(1, x[1], x[2], "amax")),
      OP("aB,ai:B,ai", x[0].scatter_add_(1, x[1], x[2])), OP("3B,23:B,45", constant(x[0]).scatter_add(1, x[1], constant(x[2]))),
      OP("aB?,ai:B,ai?", x[0].scatter_add(1, x[1], x[2])), OP("aB,:B", x[0].index_select(-1, x[1].to(at::kInt))),
      OP("aB,i:B,ai", x[0].index_add(1, x[1], x[2], 2)), OP("Ba,i:B,ia", x[0].index_add_(0, x[1], x[2])),
      OP("Ba,:B,1a", x[0].index_add(0, x[1], x[2])),
      OP("aB,1:B,a1", x[0].index_copy(1, x[1], x[2])), OP("aB,i:B", x[0].index_fill(1, x[1], 2)),
      OP("aB,i:B,ai", x[0].index_reduce(1, x[1], x[2], "amin")),
      OP("aBc,*:B", x[0].index({torch::indexing::Slice(), x[1]})),
      OP("AbC,~ij:A,~ij:C", x[0].index({x[1], torch::indexing::Slice(), x[2]})),
      OP("aBCd,~ij:B,~ij:C", x[0].index({torch::indexing::Slice(), x[1] - x[0].size(1), x[2].to(at::kInt)})),
      OP("aBCd,i:B,1:C,~aid", x[0].index_put_({std::nullopt, x[1], x[2] - x[0].size(2)}, x[3], true)),
      OP("Ab?,i:A", x[0].index({x[1]})), OP("ab,a?", x[0].index({x[1]})), OP("abc,ab?", x[0].index({x[1]}).relu_()),
      OP("abc,ab?", x[0].index_put_({x[1]}, at::ones({}, x[0].options()))), OP("abc,b?,", x[0].index_put({std::nullopt, x[1]}, x[2])),
      OP("*,*?", x[0].masked_select(x[1])), OP("*?", x[0].nonzero()),
      OP("Ab,i:A", at::_unsafe_index(x[0], {x[1]})), OP("Ab,i:A,~ib", at::_unsafe_index_put(x[0], {x[1]}, x[2], true)),
      OP("Ab,i:A,~ib", x[0].index_put({x[1]}, x[2], true)), OP("Ab,1:A,~1b", x[0].index_put_({x[1]}, x[2])),
      OP("*", at::bucketize(constant(x[0]), counting({3}).to(at::kDouble))),
  };
}

std::vector<OpSampler> layers() {
  return {
      OP("*D,D,D", at::layer_norm(x[0], x[1].sizes(), x[1], x[2])), OP("aCD", at::layer_norm(x[0], x[0].sizes().slice(1))),
      OP("*D,D", at::rms_norm(x[0], x[1].sizes(), x[1], 1e-3)), OP("N4L,4,4", at::group_norm(x[0].contiguous(), 2, x[1], x[2])),
      OP("NC3,C,C,C,C", at::batch_norm(x[0], x[1], x[2], constant(x[3]).abs_(), constant(x[4]).abs_(), draw.flag(), 0.1, 1e-3, false)),
      OP("3C", at::batch_norm(x[0], {}, {}, {}, {}, true, 0.1, 1e-3, false)),
      OP("3C,C", std::get<0>(at::_native_batch_norm_legit(x[0], x[1], {}, true, 0.1, 1e-3))),
      OP("BH3L4,BHS4,BHS4", attention(x, draw.between(1, 3), {}, draw.flag())),
      OP("BH3L4,BHS4,BHS4,B1LS", attention(x, draw.between(1, 3), constant(x[3]), false)),
      OP("BH1L4,BHS4,BHS4,~BHLS", attention(x, 1, x[3], false)), OP("BH2L4,BHS4,BHS3", attention(x, 2, {}, true)),
      OP("*,*", at::mse_loss(x[0], x[1], reduction(draw))), OP("*,*", at::l1_loss(x[0], x[1], reduction(draw))),
      OP("*,*", at::smooth_l1_loss(x[0], x[1], reduction(draw))), OP("*,*", at::huber_loss(x[0], x[1], reduction(draw))),
      OP("*,*", at::soft_margin_loss(x[0], constant(x[1]), reduction(draw))),
      OP("*,*,~*", at::binary_cross_entropy(x[0].sigmoid(), x[1].sigmoid(), constant(x[2]), reduction(draw))),
      OP("*,*", at::binary_cross_entropy_with_logits(x[0], x[1], {}, {}, reduction(draw))),
      OP("*,*", at::kl_div(x[0], x[1].sigmoid(), at::Reduction::Sum)),
      OP("NC,N:C", at::cross_entropy_loss(x[0], x[1], {}, reduction(draw), draw.between(-1, 1), draw.one_of({0.0, 0.1}))),
      OP("NC,N:C,C", at::nll_loss(x[0], x[1], constant(x[2]).abs(), reduction(draw), draw.between(-1, 1))),
      OP("C,:C", at::nll_loss(x[0], x[1], {}, reduction(draw))),
      OP("NCHW,NHW:C", at::cross_entropy_loss(x[0], x[1], {}, reduction(draw))),
      OP("*C,*:C", cross_entropy(x[0], x[1], {draw.between(-1, 1), draw.one_of({0.0, 0.1}), at::Reduction::Sum})),
      OP("nI5,OI2,O", at::conv1d(x[0], x[1], x[2])), OP("NI44,OI33,O", at::conv2d(x[0], x[1], x[2], 2, 1)),
      OP("N444,4233", at::conv2d(x[0], x[1], {}, 1, 1, 1, 2)), OP("NI33,IO22,O", at::conv_transpose2d(x[0], x[1], x[2])),
      OP("NI3,OI2", at::_convolution(x[0], x[1], {}, 1, at::IntArrayRef{0}, 1, false, 0, 1, false, false, false, false)),
      OP("NC45", at::max_pool2d(x[0], 2)), OP("NC45", at::avg_pool2d(x[0], 2)), OP("C45", at::max_pool2d(x[0], 2)),
      OP("NC45", at::adaptive_avg_pool2d(x[0], {draw.between(1, 2), 1})), OP("NC45", at::adaptive_max_pool2d(x[0], {2, 3})),
      OP("NC234", at::max_pool3d(x[0], 2)), OP("NC234", at::avg_pool3d(x[0], 2)),
      OP("NC234", at::adaptive_avg_pool3d(x[0], {1, 2, 3})), OP("NC234", at::adaptive_max_pool3d(x[0], {1, 2, 3})),
      OP("NC3", at::pad(x[0], {1, 2}, draw.one_of({"reflect", "replicate"}))),
      OP("NC33", at::pad(x[0], {1, 2, 0, 1}, draw.one_of({"reflect", "replicate"}))),
      OP("NC233", at::pad(x[0], {1, 2, 0, 1, 1, 0}, draw.one_of({"reflect", "replicate"}))),
      OP("NC3", at::upsample_nearest1d(x[0], {5}) + at::upsample_linear1d(x[0], {5}, false)),
      OP("NC23", at::upsample_nearest2d(x[0], {3, 5}) + at::upsample_bilinear2d(x[0], {3, 5}, true) + at::upsample_bicubic2d(x[0], {3, 5}, true)),
      OP("NC223", at::upsample_nearest3d(x[0], {3, 2, 5}) + at::upsample_trilinear3d(x[0], {3, 2, 5}, true)),
      OP("NC3", at::_upsample_nearest_exact1d(x[0], {5})), OP("NC223", at::_upsample_nearest_exact3d(x[0], {3, 2, 5})),
      OP("NC45", at::_upsample_nearest_exact2d(x[0], {3, 2}) + at::_upsample_bilinear2d_aa(x[0], {3, 2}, false) + at::_upsample_bicubic2d_aa(x[0], {3, 2}, false)),
      OP("*423", at::pixel_shuffle(x[0], 2)), OP("NC42", at::pixel_unshuffle(x[0], 2)), OP("N423", at::channel_shuffle(x[0], 2)),
      OP("NC33", at::im2col(draw.flag() ? x[0] : x[0][0], {2, 2}, {1, 1}, {0, 0}, {1, 1})), OP("N84", at::col2im(draw.flag() ? x[0] : x[0][0], {3, 3}, {2, 2}, {1, 1}, {0, 0}, {1, 1})),
      OP("NC33,NAB2", at::grid_sampler(x[0], x[1], 0, 0, false)), OP("NC232,N1AB3", at::grid_sampler(x[0], x[1], 0, 1, true)),
      OP("CA3,CB3", at::cdist(x[0], x[1] + 4, draw.one_of({1.0, 2.0}), draw.below(3))), OP("CA3,B3", at::cdist(x[0], x[1] + 4) + at::cdist(x[0], x[1] + 4, 2, /*compute_mode=*/1)),
      OP("ABC", at::view_as_real(at::fft_fftn(x[0], {}, draw.dims(x[0])))), OP("AB3", at::fft_irfft(x[0], 5, draw.dim(x[0]))),
      OP("33", at::linalg_inv(x[0] + at::eye(3) * 8)), OP("*4", at::view_as_real(at::fft_rfft(x[0]))),
  };
}
// clang-format on

}  // namespace

OpSampler sampler(const char* patterns, const char* text, Call call) {
  return [=](Draw& draw) {
    return OpCase{text, make_inputs(patterns, draw),
                  [call, seed = draw.below(INT32_MAX)](const Tensors& inputs) {
                    Draw choices(seed);
                    return call(inputs, choices);
                  }};
  };
}

std::vector<OpSampler> written_samplers() {
  std::vector<OpSampler> all;
  for (const auto& family :
       {arithmetic(), reductions(), rearrangements(), layers(), other_samplers()}) {
    all.insert(all.end(), family.begin(), family.end());
  }
  return all;
}

}  // namespace tessera::testing
